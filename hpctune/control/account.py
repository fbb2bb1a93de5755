"""Enters a node's time and energy, by region and setting."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from hpctune.control.energy import EnergyHistory
from hpctune.control.ranks import RankState
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.events import Window
from hpctune.model.settings import CallPath
from hpctune.policies.policy import Policy


@dataclass
class RegionTotals:
    """Each rank counts for its share of the node."""

    time_s: float = 0.0
    energy_j: float = 0.0
    unit: str | None = None
    work: float = 0.0
    work_s: float = 0.0
    windows: int = 0


class EnergyAccount:
    def __init__(self, start_s: float, energy: EnergyHistory) -> None:
        self._start_s, self._energy = start_s, energy
        self.regions: defaultdict[CallPath, RegionTotals] = defaultdict(RegionTotals)
        self.tuned_s = self.suspended_s = self.unsure_s = 0.0
        self._suspended_j = self._kept_s = 0.0
        self._kept: list[Entry] = []

    def book(self, rank: RankState, until_s: float, policy: Policy) -> None:
        """Charge an observed rank's region with the time since the last call."""
        since_s, region = rank.booked_s, rank.region
        if until_s <= since_s:
            return
        rank.booked_s = until_s
        if region is not None:
            seconds = rank.share * (until_s - since_s)
            joules = rank.share * (self._energy.at_j(until_s) - self._energy.at_j(since_s))
            self.regions[region].time_s += seconds
            self.regions[region].energy_j += joules
            policy.spend(region, rank.shares(since_s, until_s), seconds, joules)

    def count(self, window: Window) -> None:
        totals = self.regions[window.region]
        if totals.unit != window.unit:
            totals.unit, totals.work, totals.work_s = window.unit, 0.0, 0.0
        totals.work += window.work
        totals.work_s += window.end_s - window.start_s
        totals.windows += 1

    def leave_out(self, since_s: float, until_s: float) -> None:
        self.suspended_s += until_s - since_s
        self._suspended_j += self._energy.at_j(until_s) - self._energy.at_j(since_s)

    def elapsed_s(self, now_s: float) -> float:
        return now_s - self._start_s - self.suspended_s

    def mean_w(self, now_s: float) -> float:
        metered_s = self.elapsed_s(now_s) - self._energy.unmetered_s
        return (self._energy.total_j - self._suspended_j) / metered_s if metered_s > 0 else 0.0

    def keep(self, tuned: list[Entry], unsure_s: float) -> None:
        """The entries of a policy that has ended."""
        self._kept += self._doubted(tuned, unsure_s)
        self._kept_s = self.tuned_s

    def _doubted(self, tuned: list[Entry], unsure_s: float) -> list[Entry]:
        share = unsure_s / max(unsure_s, self.tuned_s - self._kept_s) if unsure_s else 0.0
        return [_discounted(entry, share) for entry in tuned]

    def close(self, now_s: float, tuned: list[Entry], overhead_s: float) -> NodeAccount:
        """`tuned` are the policy's entries. The rest of the time saves nothing."""
        seconds = self.elapsed_s(now_s)
        tuned = self._kept + self._doubted(tuned, self.unsure_s)
        rest = Entry(
            None,
            max(0.0, seconds - sum(entry.seconds for entry in tuned)),
            max(0.0, self._energy.total_j - self._suspended_j - sum(entry.joules for entry in tuned)),
        )
        unmetered_s = min(self._energy.unmetered_s, seconds) if self._energy.has_read else seconds
        tuned_s = min(self.tuned_s, seconds)
        return NodeAccount([*tuned, rest], bool(tuned), tuned_s, overhead_s, unmetered_s, self.suspended_s)


def _discounted(entry: Entry, unsure_share: float) -> Entry:
    """Knobs that were overruled saved nothing, for anything up to that share of the time."""
    kept = 1 - unsure_share / 2
    doubt_j = abs(entry.saved_j) * unsure_share / 4
    return replace(
        entry, lost_s=entry.lost_s * kept, saved_j=entry.saved_j * kept, sigma_j=entry.sigma_j + doubt_j
    )
