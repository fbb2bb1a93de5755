"""What the tracker remembers about a region, and about the thread's present active in one."""

from collections import deque
from dataclasses import dataclass, field

from hpctune.regions.hot_lines import HotLines
from hpctune.regions.tree import CallNode, CallStack
from hpctune.regions.visit_lengths import MAX_STRAY_HITS
from hpctune.regions.windows import WindowCutter
from hpctune.regions.work import WorkMeasure, WorkSearch


@dataclass(slots=True)
class RegionState:
    search: WorkSearch
    measure: WorkMeasure | None = None
    successor: CallNode | None = None  # the region entered after it last time
    unseen_successor: CallStack | None = None  # where that was, if it came at once and too close for a probe
    hot_lines: HotLines = field(default_factory=HotLines)
    counted_entry: int = 0  # of the function whose calls are counted,
    counted_at: int = 0  # and where the probe for that sits
    entered_s: float = 0.0
    reviewed_s: float = 0.0
    strays_s: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_STRAY_HITS))
    brief_visits: int = 0
    worked_at_s: float = 0.0  # its own time at its last window
    has_progress: bool = False

    @property
    def counter(self) -> CallNode | None:
        return self.measure.counter if self.measure else self.search.on_trial

    def add_sample(self, address: int) -> None:
        if address != self.counted_at:  # a sample at the probe itself shows the cost of its trap, not a loop
            self.hot_lines.add(address)

    def move_count(self, counter: CallNode, taken: int) -> bool:
        """Count calls at the entry, or where they return to if that is beside a loop. True on a change."""
        if self.counted_entry == counter.entry and not self.hot_lines.is_hot(self.counted_at):
            return False
        places = [place for place in (counter.entry, counter.return_address) if place not in (0, taken)]
        self.counted_at = next((place for place in places if not self.hot_lines.is_hot(place)), 0)
        self.counted_entry = counter.entry if self.counted_at else 0
        return True


@dataclass(slots=True)
class ActiveRegion:
    """An unbroken stretch in one region."""

    call: CallNode
    region: RegionState
    since_s: float
    return_address: int
    from_entry: bool = False  # a probe saw it begin, or saw the return just before it
    presumed_by: RegionState | None = (
        None  # it followed that one last time, and no sample has confirmed it yet
    )
    cutter: WindowCutter | None = None
    doubted_s: float | None = None  # when a sample first lay elsewhere
    reading: float | None = None  # the last total of progress marks or instructions
    wait_s: float = 0.0  # the region's, at that reading
    time_s: float = 0.0
