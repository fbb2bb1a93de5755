"""What the agent knows of each rank, and the node's totals by region and stack."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from hpctune.protocol.messages import Worked
from hpctune.model.settings import CallPath
from hpctune.store.records import RegionRecord
from hpctune.model.settings import Setting
from hpctune.store.records import StackRecord

MAX_STACKS = 20_000  # past this, a new stack counts for its nearest known caller


@dataclass(eq=False)
class RankState:
    number: int
    cpus: list[int]
    joined_s: float
    left_s: float | None = None
    region: CallPath | None = None
    booked_s: float = 0.0  # how far its time and energy are entered in the tally
    booked_j: float = 0.0
    request: Setting = field(default_factory=Setting)
    applied: deque[tuple[float, Setting]] = field(default_factory=lambda: deque(maxlen=64))
    regions: list[CallPath] = field(default_factory=list)

    def main_setting(self, start_s: float, end_s: float) -> tuple[Setting, float] | None:
        """The setting that the hardware held longest in this span, and for what share of it."""
        held_s: dict[Setting, float] = defaultdict(float)
        until_s = end_s
        for since_s, setting in reversed(self.applied):
            if since_s < until_s:
                held_s[setting] += until_s - max(since_s, start_s)
                until_s = since_s
            if until_s <= start_s:
                setting = max(held_s, key=held_s.__getitem__)
                return setting, held_s[setting] / (end_s - start_s)
        return None


@dataclass
class _RegionTotals:
    time_s: float = 0.0
    energy_j: float = 0.0
    unit: str | None = None
    work: float = 0.0
    windows: int = 0


class Tally:
    def __init__(self) -> None:
        self._regions: dict[CallPath, _RegionTotals] = defaultdict(_RegionTotals)
        self._stacks: dict[CallPath, float] = defaultdict(float)

    def book(self, rank: RankState, time_s: float, total_j: float, sharers: int) -> None:
        """Charge the rank's region with the time since the last call, and its share of the node's energy."""
        if time_s <= rank.booked_s:
            return
        if rank.region is not None:
            totals = self._regions[rank.region]
            totals.time_s += time_s - rank.booked_s
            totals.energy_j += (total_j - rank.booked_j) / sharers
        rank.booked_s, rank.booked_j = time_s, total_j

    def add_window(self, window: Worked) -> None:
        totals = self._regions[window.region]
        totals.work = window.work + (totals.work if totals.unit == window.unit else 0)
        totals.unit = window.unit
        totals.windows += 1

    def add_stacks(self, stacks: list[tuple[CallPath, float]]) -> None:
        for path, time_s in stacks:
            while len(self._stacks) >= MAX_STACKS and path not in self._stacks and len(path) > 1:
                path = path[:-1]
            self._stacks[path] += time_s

    def stacks(self) -> list[StackRecord]:
        return [StackRecord(path, time_s) for path, time_s in self._stacks.items()]

    def regions(self, ranks: list[RankState], metered: bool) -> list[RegionRecord]:
        """Leaves out what passed for a region only while the program started."""
        current = {path for rank in ranks for path in rank.regions}
        current |= {rank.region for rank in ranks if rank.region}
        return [
            RegionRecord(
                path, t.time_s / len(ranks), t.energy_j if metered else None, t.unit, t.work, t.windows
            )
            for path, t in self._regions.items()
            if t.windows or path in current
        ]
