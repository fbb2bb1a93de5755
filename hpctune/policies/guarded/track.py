"""One region's schedule of steps, on the leader."""

from collections import deque
from typing import NamedTuple

from hpctune.model.tree import depth_of
from hpctune.policies.guarded.arms import REFERENCE
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.guarded.messages import LETTER_PERIOD_S, MIN_STEP_S, TICK_S, Step

LONG_AGO_S = -1e9


class Delays(NamedTuple):
    """All are zero on one node."""

    lead_s: float = 0.0  # for a plan to reach every node
    lag_s: float = 0.0  # for a report to come back
    skew_s: float = 0.0  # between two nodes' starts of the same step

    @classmethod
    def for_job(cls, node_count: int) -> "Delays":
        depth = depth_of(node_count - 1)
        if not depth:
            return cls()
        return cls(LETTER_PERIOD_S * (depth + 2), LETTER_PERIOD_S * (depth + 1), TICK_S * (depth + 1) / 2)


class Track:
    def __init__(self, learner: RegionLearner, delays: Delays) -> None:
        self.learner = learner
        self.steps = deque([Step(0, LONG_AGO_S, REFERENCE)])  # those not settled yet
        self.held_until_s = 0.0
        self.last_reference_step = 0
        self._delays = delays
        self._heard: deque[tuple[float, float]] = deque()  # when a report came, and its busiest rank's share

    def heard(self, now_s: float) -> None:
        self._heard.append((now_s, self.learner.report.busiest))
        while self._heard[0][0] < now_s - self._patience_s:
            self._heard.popleft()

    @property
    def _patience_s(self) -> float:
        return 2 * self.learner.report.cycle_s + self._delays.lag_s + MIN_STEP_S

    def is_running(self, now_s: float) -> bool:
        return now_s - self._heard[-1][0] <= self._patience_s

    @property
    def busiest(self) -> float:
        return max(share for _, share in self._heard)

    @property
    def share(self) -> float:
        """Of the job's time, while the region is running."""
        return min(1.0, self.learner.report.window_s / self.learner.report.cycle_s)

    def step_s(self, by_clock: bool) -> float:
        """The length of a step. One that ends by the clock must hold a whole window, wherever that falls."""
        report = self.learner.report
        return max(MIN_STEP_S, report.cycle_s + by_clock * (report.window_s + self._delays.skew_s + TICK_S))

    def add_step(self, arm: int, start_s: float) -> None:
        self.steps.append(Step(self.steps[-1].number + 1, start_s, arm))
        self.learner.untold[self.steps[-1].number] = arm
        if arm == REFERENCE:
            self.last_reference_step = self.steps[-1].number

    def settle(self, now_s: float) -> None:
        """Hand the learner the steps whose reports must all be in."""
        wait_s = self._delays.lag_s and self._delays.lag_s + self.learner.report.window_s / 2
        while len(self.steps) > 1 and self.steps[1].start_s + wait_s <= now_s:
            step = self.steps.popleft()
            self.learner.settle(step.number, step.arm)
            if step.number == self.last_reference_step:  # if it gave no reading, it does not count
                self.last_reference_step = self.learner.chapter.last_reference_step

    def promised_s(self, now_s: float, end_s: float) -> float:
        """The most that the steps already decided can lose up to `end_s`, and have not yet reported."""
        known_s = now_s - (self._delays.lag_s and (self._delays.lag_s + self.learner.report.window_s) / 2)
        total_s = 0.0
        for step in reversed(self.steps):
            total_s += (
                max(0.0, end_s - max(step.start_s, known_s)) * self.learner.outlook.worst_loss[step.arm]
            )
            end_s = step.start_s
        return float(total_s * self.share)
