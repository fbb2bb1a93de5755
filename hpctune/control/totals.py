"""A node's seconds and joules, in all and by region."""

from collections import defaultdict
from dataclasses import dataclass

from hpctune.control.energy import EnergyHistory
from hpctune.control.ranks import RankState
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.events import Window
from hpctune.model.settings import CallPath


@dataclass
class RegionTotals:
    """Each rank counts for its share of the node."""

    time_s: float = 0.0
    energy_j: float = 0.0
    unit: str | None = None
    work: float = 0.0
    work_s: float = 0.0
    windows: int = 0


class NodeTotals:
    def __init__(self, start_s: float, energy: EnergyHistory) -> None:
        self._start_s, self._energy = start_s, energy
        self.regions: defaultdict[CallPath, RegionTotals] = defaultdict(RegionTotals)
        self.tuned_s = self.suspended_s = 0.0
        self.unmeasured_worst_s = 0.0  # the most that a power cap can have cost outside tuned regions
        self._suspended_j, self._resumed_s = 0.0, start_s

    def book(self, region: CallPath, share: float, since_s: float, until_s: float) -> None:
        self.regions[region].time_s += share * (until_s - since_s)
        self.regions[region].energy_j += share * self._energy.joules(since_s, until_s)

    def move_back(self, rank: RankState, region: CallPath | None, since_s: float) -> None:
        """A change of region may be recognised late. The time booked since then was the new region's."""
        since_s = max(since_s, self._resumed_s, rank.entered_s)
        if since_s < rank.booked_s:
            if rank.region is not None:
                self.book(rank.region, -rank.share, since_s, rank.booked_s)
            if region is not None:
                self.book(region, rank.share, since_s, rank.booked_s)

    def count(self, window: Window) -> None:
        totals = self.regions[window.region]
        if totals.unit != window.unit:
            totals.unit, totals.work, totals.work_s = window.unit, 0.0, 0.0
        totals.work += window.work
        totals.work_s += window.end_s - window.start_s
        totals.windows += 1

    def leave_out(self, since_s: float, until_s: float) -> None:
        self.suspended_s += until_s - since_s
        self._resumed_s = until_s
        self._suspended_j += self._energy.joules(since_s, until_s)

    def elapsed_s(self, now_s: float) -> float:
        return now_s - self._start_s - self.suspended_s

    def close(self, now_s: float, tuned: list[Entry], overhead_s: float) -> NodeAccount:
        """`tuned` are the account's entries. The rest of the time saves nothing."""
        seconds = self.elapsed_s(now_s)
        rest_s = max(0.0, seconds - sum(entry.seconds for entry in tuned))
        rest_j = max(0.0, self._energy.total_j - self._suspended_j - sum(entry.joules for entry in tuned))
        # As in the account, time that nothing has measured counts for half of its worst case.
        half_s = min(self.unmeasured_worst_s, rest_s) / 2
        sigma_j = rest_j * half_s / rest_s if half_s else 0.0
        rest = Entry(None, rest_s, rest_j, lost_s=half_s, sigma_j=sigma_j, unmeasured_s=half_s)
        unmetered_s = min(self._energy.unmetered_s, seconds) if self._energy.has_read else seconds
        tuned_s = min(self.tuned_s, seconds)
        return NodeAccount([*tuned, rest], bool(tuned), tuned_s, overhead_s, unmetered_s, self.suspended_s)
