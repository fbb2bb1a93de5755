"""Deals out a thread's few hardware breakpoints."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence

from hpctune.regions.tree import CallNode
from hpctune.regions.visit_lengths import MAX_STRAY_HITS
from hpctune.sampling.sampler import Probe

EDGE_HITS = 8  # allowed to an entry or return probe between two looks
STRAY_PERIOD_S = 5.0
LINE_BYTES = 64
RECENT_SAMPLES = 512
HOT_SAMPLES = 3  # A line with fewer costs under half a percent.


class HotLines:
    """The cache lines of the latest samples, which show what code is too busy to have a probe beside it.

    An armed probe slows everything in its cache line, hit or not: a tight loop 2 to 4 times on AMD Zen 4.
    """

    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._samples: Counter[int] = Counter()

    def add(self, address: int) -> None:
        self._recent.append(address // LINE_BYTES)
        self._samples[self._recent[-1]] += 1
        if len(self._recent) > RECENT_SAMPLES:
            oldest = self._recent.popleft()
            self._samples[oldest] -= 1
            if not self._samples[oldest]:
                del self._samples[oldest]

    def is_hot(self, address: int) -> bool:
        return self._samples.get(address // LINE_BYTES, 0) >= HOT_SAMPLES


class ProbeAllocator:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.edges: set[int] = set()  # the entries and returns that are armed,
        self.withheld: set[int] = set()  # and those that lie too near the code that is running
        self.counting: set[int] = set()
        self._strays_s: dict[CallNode, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_STRAY_HITS))

    def allocate(
        self,
        counting: Sequence[Probe],
        next_edges: Sequence[int],
        undecided: Iterable[int],
        other_edges: Sequence[int],
        hot_lines: HotLines,
    ) -> list[Probe]:
        """Most needed first: the count of the work, the edges that the thread should cross next, the entries
        of calls of unknown length, a second count, and the entries of other regions."""
        self.withheld = {edge for edge in (*next_edges, *other_edges) if hot_lines.is_hot(edge)}
        wanted = [
            *counting[:1],
            *(_edge(edge) for edge in next_edges if edge not in self.withheld),
            *map(_edge, undecided),  # These are needed so briefly that they may lie in hot code.
            *counting[1:],
            *(_edge(edge) for edge in other_edges if edge not in self.withheld),
        ]
        chosen: dict[int, Probe] = {}
        for probe in wanted:
            if probe.address and len(chosen) < self.slots:
                chosen.setdefault(probe.address, probe)
        self.edges = {address for address, probe in chosen.items() if probe.urgent}
        self.counting = chosen.keys() - self.edges
        return list(chosen.values())

    def note_stray(self, region: CallNode, time_s: float) -> None:
        """Each hit wakes the watcher, so a region whose function is busy elsewhere is left to the samples."""
        strays_s = self._strays_s[region]
        strays_s.append(time_s)
        if len(strays_s) == MAX_STRAY_HITS and time_s - strays_s[0] < STRAY_PERIOD_S:
            region.has_other_callers, region.entry = True, 0


def _edge(address: int) -> Probe:
    return Probe(address, EDGE_HITS, urgent=True)
