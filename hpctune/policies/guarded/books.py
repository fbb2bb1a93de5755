"""The job's totals, and its measured saving and slowdown."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from hpctune.policies.guarded.chapter import Sum
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.guarded.messages import Report
from hpctune.store.records import Estimate

INTERVAL_SIGMAS = 2.2  # 1.96 would do if the strength of the drift were known and there were no outliers
MIN_STEPS_TO_REPORT = 10
MAX_MARGIN_PERCENT = 10.0
SIDE_BY_SIDE = 1.2  # regions overlap when their critical ranks' times add up to this much of any one rank's


@dataclass
class Books:
    """Means over the nodes that report."""

    spent_s: float = 0.0
    node_seconds: float = 0.0
    energy_j: float = 0.0
    overhead: float = 0.0  # hpctune's own share of the time

    def take(self, report: Report) -> None:
        self.spent_s = max(self.spent_s, report.spent_s)
        self.node_seconds += report.node_seconds
        self.energy_j += report.energy_j
        if report.node_seconds:
            self.overhead = report.overhead_share

    @property
    def power_w(self) -> float:
        return self.energy_j / (self.node_seconds or 1.0)

    def overlap(self, learners: Collection[RegionLearner]) -> float:
        """How many regions run at once."""
        return max(1.0, sum(learner.spent_s for learner in learners) / (self.spent_s or 1.0))

    def estimates(
        self, learners: Collection[RegionLearner], now_s: float
    ) -> tuple[Estimate, Estimate] | None:
        """The saving and the slowdown so far, overhead included; None on too little evidence."""
        if not any(learner.settled_step >= MIN_STEPS_TO_REPORT for learner in learners):
            return None
        losses, savings = zip(*(learner.account() for learner in learners), strict=True)
        overlap = self.overlap(learners)  # regions side by side each see the whole node's gain
        lost, saved = sum(losses, Sum()) * (1 / overlap), sum(savings, Sum()) * (1 / overlap)
        if overlap > SIDE_BY_SIDE:
            lost = max(lost, *losses, key=lambda loss: loss.value)
        energy_j = self.power_w * now_s
        untuned_j, untuned_s = energy_j + saved.value, now_s - lost.value
        if min(energy_j, untuned_j, untuned_s, saved.variance) <= 0:
            return None
        bare = 1 - self.overhead
        saving = _estimate(
            1 - energy_j / untuned_j / bare, math.sqrt(saved.variance) * energy_j / untuned_j**2
        )
        slowdown = _estimate(now_s / untuned_s / bare - 1, math.sqrt(lost.variance) * now_s / untuned_s**2)
        return (saving, slowdown) if saving.high - saving.percent <= MAX_MARGIN_PERCENT else None


def _estimate(share: float, sigma: float) -> Estimate:
    return Estimate(*(round(100 * (share + side * INTERVAL_SIGMAS * sigma), 3) for side in (0, -1, 1)))
