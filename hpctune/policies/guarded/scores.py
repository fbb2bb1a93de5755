"""What each arm of a region promises and risks, ready for quick decisions."""

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE, TOP
from hpctune.policies.guarded.evidence import Floats
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.policy import JobState

# The price of time, rung by rung: how much energy a setting must save for each unit of time it adds.
PRICES = np.array(
    [0, 0.05, 0.1, 0.16, 0.23, 0.3, 0.4, 0.5, 0.62, 0.75, 0.9, 1.1, 1.35, 1.7, 2.2, 3, 5, 10, 50]
)

TRIAL_SIGMAS = 2.0  # a trial must be affordable even if it is this much slower than expected
LASTING_RUNG = 11  # what is learned is valued at no higher price: dearer time is a passing debt
ROUGH_WEIGHT = 2.0  # of the chance that the surface is rougher than it has seemed
LIFE_S = 10.0  # as the power and the nodes that follow may change
MIN_GAIN = 0.003  # the node's own setting wins unless another is this much better


class Scores:
    """Energy plus priced time, in units of the region's energy at the reference. Lower is better."""

    def __init__(self, learner: RegionLearner, state: JobState, time_exponent: int) -> None:
        self._learner, self._made_s = learner, state.now_s
        time, power = self._beliefs = learner.time, learner.power
        self._noise = [comparisons.variance for comparisons in learner.comparisons]
        self.is_metered = bool(learner.watts)
        self.watts = (learner.watts or state.mean_w) + state.offset_w
        # The offset does not fall with the clocks, nor does the power of nodes that do not follow.
        self._reach = state.following_share * (1 - state.offset_w / self.watts) if self.watts else 1.0
        self.loss = learner.loss
        self.worst_loss: Floats = -np.expm1(
            -np.maximum(time.highest, time.mean + TRIAL_SIGMAS * np.sqrt(time.variance))
        )
        self.time: Floats = np.exp(time.mean)
        self.energy: Floats = self.time * (1 + self._reach * np.expm1(power.mean))
        # A product of energy and time prices time at their ratio, which tuning lowers to about 0.85.
        dearness = (state.mean_w + state.offset_w) / self.watts if state.mean_w and self.watts else 1.0
        self.prices: Floats = dearness * (PRICES + 0.85 * time_exponent)
        self.fallback = TOP if learner.top_differs else REFERENCE
        handicap = np.full(len(self.time), MIN_GAIN)
        handicap[REFERENCE], handicap[TOP] = 0.0, 0.0 if learner.top_differs else np.inf
        self.table: Floats = self.energy + handicap + self.prices[:, None] * self.time
        self.best = self.table.argmin(axis=1)  # at each rung
        self.best_loss: Floats = self.loss[self.best]
        self._hopes: dict[int, tuple[Floats, Floats]] = {}
        self._against: dict[int, tuple[Floats, Floats]] = {}

    def is_stale(self, now_s: float) -> bool:
        return self._beliefs[0] is not self._learner.time or now_s - self._made_s > LIFE_S

    def doubts(self, arm: int) -> tuple[Floats, Floats]:
        """The variances of each arm's time and power against this one's."""
        if arm not in self._against:
            time, power = (belief.variance_against(arm) for belief in self._beliefs)
            self._against[arm] = time, power * self._reach**2
        return self._against[arm]

    def hope(self, rung: int, pending: Floats) -> Floats:
        """What one trial of each arm is expected to gain for every later step, once those pending are in."""
        rung = min(rung, LASTING_RUNG)
        if rung not in self._hopes:
            best, belief = int(self.best[rung]), self._beliefs[0]
            time, power = self.doubts(best)
            per_time, per_power = (self.energy + self.prices[rung] * self.time) ** 2, self.energy**2
            # The second row is for the chance that the surface is rougher than is believed.
            doubt = per_time * np.array([time, time + belief.if_rough]) + per_power * power + 1e-12
            z = np.minimum((self.table[rung] - self.table[rung, best]) / np.sqrt(doubt), 10)
            # The expected improvement, with a rational stand-in for the normal distribution's tail.
            improvement = np.sqrt(doubt / (2 * np.pi)) * np.exp(-(z**2) / 2) / (1 + z * (1.1 + z))
            telling = doubt / (per_time * self._noise[0] + per_power * self._noise[1])
            self._hopes[rung] = (
                [1, belief.rough_chance * ROUGH_WEIGHT] @ (improvement * telling / (1 + telling)),
                telling[0],
            )
        gain, telling = self._hopes[rung]
        return gain / (1 + pending * telling) ** 2

    def telling(self, arm: int, pending: float) -> float:
        """The variance of the time lost so far that one comparison of this arm with the reference removes."""
        variance, noise = float(self._beliefs[0].variance[arm]), self._noise[0]
        return float(
            self._learner.doubt()[1][arm] ** 2 / (variance + noise) / (1 + pending * variance / noise) ** 2
        )
