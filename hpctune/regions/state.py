"""What the tracker remembers about a region, and about the thread's present stretch in one."""

from hpctune.regions.counting import CallCounter
from hpctune.regions.instructions import InstructionCounter
from hpctune.regions.probes import HotLines
from hpctune.regions.tree import CallNode, CallStack
from hpctune.regions.windows import WindowCutter
from hpctune.regions.work import WorkMeasure, WorkSearch

_DECAY = 1 - 1 / 32  # Each new sample scales the weight of the older ones by this.


class RegionState:
    def __init__(self, search: WorkSearch) -> None:
        self.search = search
        self.measure: WorkMeasure | None = None
        self.successor: CallNode | None = None  # the region entered after it last time
        self.is_followed_at_once = False  # by that one
        self.unseen_successor: CallStack | None = None  # where, if it came at once and too close for a probe
        self.hot_lines = HotLines()
        self.entered_s = 0.0
        self.brief_visits = 0
        self.worked_at_s = 0.0  # its own time at its last window
        self.has_progress = False
        self._sampled_s = self._waited_s = 0.0

    @property
    def counter(self) -> CallCounter | None:
        return self.measure.counter if self.measure else None

    @property
    def wait_share(self) -> float:
        return self._waited_s / self._sampled_s if self._sampled_s else 0.0

    def add_sample(self, stack: CallStack, weight_s: float) -> None:
        self._sampled_s = _DECAY * self._sampled_s + weight_s
        self._waited_s = _DECAY * self._waited_s + (weight_s if stack.waiting else 0)


class ActiveRegion:
    """An unbroken stretch in one region."""

    def __init__(
        self, call: CallNode, region: RegionState, since_s: float, return_address: int, from_entry: bool
    ) -> None:
        self.call, self.region, self.since_s, self.return_address = call, region, since_s, return_address
        self.from_entry = from_entry  # a probe saw it begin, or saw the return just before it
        self.was_seen_to_begin = False  # by a probe; a callee's return resumes a region too
        self.began_at_probe = False  # so the watcher woke, and armed the counting probe at once
        self.has_counted = False
        self.presumed_by: RegionState | None = None  # it followed that one last time; no sample says so yet
        self.seen_elsewhere_s: float | None = None  # when a sample first lay elsewhere
        self.cutter: WindowCutter | None = None
        self.progress: float | None = None  # the last total of the marks
        self.instructions: InstructionCounter | None = None

    def start_windows(self) -> None:
        region, measure = self.region, self.region.measure
        self.cutter = self.instructions = None
        if measure and measure.kind != "visit":
            self.cutter = WindowCutter(self.call, measure.unit, region.search.window_s, measure.counter)
            self.instructions = InstructionCounter() if measure.kind == "instructions" else None
