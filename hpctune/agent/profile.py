"""Where the node's ranks spent their time: by stack and over time, as the watchers say, and by region."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from hpctune.control.totals import RegionTotals
from hpctune.model.activity import Activity, ActivityChange
from hpctune.model.settings import CallPath
from hpctune.protocol.messages import Sampled
from hpctune.store.records import RegionRecord, StackRecord

MAX_STACKS = 20_000  # Past this, a new stack counts for its nearest known caller.
MAX_ACTIVITY_CHANGES = 2_000


class NodeProfile:
    def __init__(self) -> None:
        self._stacks: dict[CallPath, float] = defaultdict(float)
        self._regions: dict[int, list[CallPath]] = {}  # by rank
        self._activity: list[ActivityChange] = []
        self.python_functions: dict[str, bool] = {}  # whether each belongs to a library
        self.work_totals: dict[str, float] = {}  # by unit, of the rank that has counted most
        self.loop_units: set[str] = set()

    def add(self, rank: int, sampled: Sampled) -> None:
        self._regions[rank] = sampled.regions
        self.add_stacks(sampled.stacks)
        self.python_functions |= sampled.python_functions
        for unit, total in sampled.work_totals.items():
            if total < self.work_totals.get(unit, 0.0):
                continue
            self.work_totals[unit] = total
            if unit in sampled.loop_units:
                self.loop_units.add(unit)
            else:
                self.loop_units.discard(unit)
        if rank == min(self._regions):
            self._add_activity(sampled.activity)

    def add_stacks(self, stacks: list[tuple[CallPath, float]]) -> None:
        for path, time_s in stacks:
            while len(self._stacks) >= MAX_STACKS and path not in self._stacks and len(path) > 1:
                path = path[:-1]
            self._stacks[path] += time_s

    def _add_activity(self, changes: list[ActivityChange]) -> None:
        if changes:
            # A lower rank that reports late replaces what another said of the same time.
            while self._activity and self._activity[-1][0] >= changes[0][0]:
                self._activity.pop()
        self._activity += changes
        if len(self._activity) > MAX_ACTIVITY_CHANGES:
            self._activity = _without_the_briefest(self._activity)

    def activity(self, start_s: float) -> Activity:
        codes: dict[CallPath, int] = {}
        path = [codes.setdefault(path, len(codes)) for _, path in self._activity]
        return Activity(list(codes), [round(time_s - start_s, 2) for time_s, _ in self._activity], path)

    def stacks(self) -> list[StackRecord]:
        return [StackRecord(path, time_s) for path, time_s in self._stacks.items()]

    def regions(
        self, totals: Mapping[CallPath, RegionTotals], running: set[CallPath | None], metered: bool
    ) -> list[RegionRecord]:
        """Leaves out what passed for a region only while the program started."""
        current = running.union(*self._regions.values())
        return [
            RegionRecord(path, t.time_s, t.energy_j if metered else None, t.unit, t.work, t.windows, t.work_s)
            for path, t in totals.items()
            if t.windows or path in current
        ]


def _without_the_briefest(changes: list[ActivityChange]) -> list[ActivityChange]:
    """Joins brief neighbours in pairs, under the caller that they share or else the longer one's name."""
    durations_s = [later[0] - earlier[0] for earlier, later in pairwise(changes)]
    pairs_s = [one + other for one, other in pairwise(durations_s)]
    longest_s = sorted(pairs_s)[len(pairs_s) // 2]
    kept: list[ActivityChange] = []
    index = 0
    while index < len(changes):
        time_s, path = changes[index]
        if index < len(pairs_s) and pairs_s[index] <= longest_s:
            other = changes[index + 1][1]
            longer = path if durations_s[index] >= durations_s[index + 1] else other
            path = _shared_caller(path, other) or longer
            index += 1
        if not kept or kept[-1][1] != path:
            kept.append((time_s, path))
        index += 1
    return kept


def _shared_caller(one: CallPath, other: CallPath) -> CallPath:
    depth = 0
    while depth < min(len(one), len(other)) and one[depth] == other[depth]:
        depth += 1
    return one[:depth]
