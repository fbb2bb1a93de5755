"""The account of the whole job: the regions' losses against the time that the bound allows."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from hpctune.control.account.region import Loss, RegionAccount
from hpctune.model.account import Entry
from hpctune.model.plan import Observation
from hpctune.model.settings import CallPath, Grid, Setting, WorstCase

MAX_REGIONS = 64  # Further ones stay at the node's own setting.
RECENT_S = 20.0
MAX_BOOST = 2.0
BOOST_MARGIN = 1.1  # It is learned from the least that was measured.
SURE_SIGMAS = 4.0  # Among thousands of nodes, some always seem slow by chance.


class Account:
    """A source is a rank that reports windows. The job is as slow as the source that has lost most."""

    def __init__(self, max_slowdown_percent: float) -> None:
        self.max_loss = 1 - 1 / (1 + max_slowdown_percent / 100)  # as a share of the job's time
        self.regions: dict[CallPath, RegionAccount] = {}
        self._seconds: defaultdict[str, defaultdict[CallPath, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._recent_s: defaultdict[str, defaultdict[CallPath, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._recent_total_s = 0.0
        self.boost = 1.0  # See `WorstCase`.
        self._last_boost = 1.0
        self._joint_squares = self._separate_squares = 0.0

    def add(self, observation: Observation, base: Setting) -> bool:
        """Ranks count work differently, so one speaks for a region until it falls silent."""
        region = self.regions.get(observation.region)
        if region is None:
            if len(self.regions) >= MAX_REGIONS:
                return False
            region = self.regions[observation.region] = RegionAccount(observation)
            self.spend(observation.source, observation.region, observation.seconds, 0.0)
        log = region.log
        if log.source != observation.source and observation.end_s - log.heard_s < 2 * log.cycle_s + 1:
            return False
        region.add(observation, base)
        return True

    def spend(
        self, source: str, path: CallPath, seconds: float, worst_s: float, node_share: float = 1.0
    ) -> None:
        """`node_share` is the share of the node that the source stands for."""
        if region := self.regions.get(path):
            region.node_s += node_share * seconds
            self._seconds[source][path] += seconds
            self._recent_s[source][path] += seconds
            if source == region.log.source:
                region.spend(seconds, worst_s)

    def age(self, passed_s: float, elapsed_s: float) -> None:
        kept = math.exp(-passed_s / max(RECENT_S, elapsed_s / 5))
        self._recent_total_s = kept * (self._recent_total_s + passed_s) if self.regions else 0.0
        for recent_s in self._recent_s.values():
            for path in recent_s:
                recent_s[path] *= kept

    def recent_shares(self) -> list[dict[CallPath, float]]:
        """For each source, the share of the recent time that it has spent in each region."""
        shares = []
        for recent_s in self._recent_s.values():
            total_s = max(self._recent_total_s, sum(recent_s.values()), 1e-9)
            shares.append({path: seconds / total_s for path, seconds in recent_s.items()})
        return shares

    def note_stretches(self, grid: Grid, core_scale: float) -> None:
        """A top step may hide turbo. If two rounds in a row pass the worst case, that was too hopeful."""
        boosts = [
            stretch * (1 - WorstCase(core_scale).loss(grid, setting))
            for region in self.regions.values()
            for setting, stretch in region.stretches.items()
        ]
        if boosts:
            if min(max(boosts), self._last_boost) > self.boost:
                self.boost = min(MAX_BOOST, BOOST_MARGIN * min(max(boosts), self._last_boost))
            self._last_boost = max(boosts)

    def note_placebos(self) -> None:
        """Regions share their slots, so noise in the node's speed can move their errors together."""
        by_slot: defaultdict[int, list[float]] = defaultdict(list)
        for region in self.regions.values():
            for slot, error_s in region.placebos.items():
                by_slot[slot].append(error_s)
        for errors_s in by_slot.values():
            self._joint_squares += sum(errors_s) ** 2
            self._separate_squares += sum(error_s**2 for error_s in errors_s)

    @property
    def correlation(self) -> float:
        """By how much the variance of a sum over regions exceeds the sum of their variances."""
        return max(1.0, self._joint_squares / self._separate_squares) if self._separate_squares else 1.0

    def losses(self) -> list[Loss]:
        """Of each source, in the order of `recent_shares`."""
        by_region = {path: region.loss() for path, region in self.regions.items() if region.seconds}
        return [
            self.summed(
                (by_region[p], s / self.regions[p].seconds) for p, s in spent.items() if p in by_region
            )
            for spent in self._seconds.values()
        ]

    def summed(self, parts: Iterable[tuple[Loss, float]]) -> Loss:
        """Each loss comes with a factor."""
        measured_s = variance_s2 = unmeasured_s = worst_s = 0.0
        for loss, factor in parts:
            measured_s += factor * loss.measured_s
            variance_s2 += factor**2 * loss.variance_s2
            unmeasured_s += factor * loss.unmeasured_s
            worst_s += factor * loss.worst_s
        return Loss(measured_s, self.correlation * variance_s2, unmeasured_s, worst_s)

    def surely_lost_s(self) -> float:
        losses = self.losses()
        return max(
            (each.measured_s - SURE_SIGMAS * math.sqrt(each.variance_s2) for each in losses), default=0.0
        )

    def entries(self, spent: list[Entry], unsure_share: float) -> list[Entry]:
        """For `unsure_share` of the tuned time, the knobs may have been overruled and saved nothing."""
        entries, kept = [], 1 - unsure_share / 2
        for each in spent:
            region = self.regions.get(each.region or ())
            if region and (entry := region.entry(each, self.correlation)):
                sigma_j = entry.sigma_j + abs(entry.saved_j) * unsure_share / 4
                entries.append(
                    replace(entry, lost_s=kept * entry.lost_s, saved_j=kept * entry.saved_j, sigma_j=sigma_j)
                )
        return entries
