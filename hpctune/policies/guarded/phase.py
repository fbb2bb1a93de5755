"""What the tuner believes about one phase of one region, and which settings it favours."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.evidence import Evidence, Floats
from hpctune.policies.guarded.surface import Belief, priors
from hpctune.policies.tuner import RoundResult

FREEDOM = 3.0  # The noise in time is taken to follow Student's t with so many degrees of freedom.
GAP_SHARE = 0.5  # This share of the squared difference between a slot's neighbours adds to its variance.
# A slow trial may have met an outlier, so its slowdown is in doubt until the setting has been tried again.
# The doubt is a share of that slowdown: so many times the outliers' standard deviation, up to a limit.
DOUBT_PER_OUTLIER_STD, MAX_DOUBT = 8.0, 0.6
DOUBT_AGE_S = 150.0  # It grows until this age, since a young job has better trials to spend its time on.
DISCOUNTED_WEIGHT = 0.1  # of evidence that may no longer hold
MIN_GAIN = 0.003  # The node's own setting wins unless another is this much better.
MIN_SIGMA = 0.002  # of a comparison, so that none is final
TRAIL_LENGTH = 300


class PhaseBeliefs:
    """Pairs are of time per unit of work and of metered power."""

    def __init__(self, arms: Arms, unit: str, reference: tuple[float, float]) -> None:
        self._arms, self.unit = arms, unit
        self.reference = reference  # logarithms of the pace and the watts at the node's own setting
        self.recalled = Evidence(), Evidence()  # from earlier runs
        self.own = Evidence(), Evidence()
        self.noise = 0.0, 0.0  # the variance of one comparison
        self._outlier_std = 0.0
        self.was_discounted = False
        self.seconds = 0.0
        self.comparisons: Counter[int] = Counter()  # by arm, with one for each round
        self.top_differs = False
        self.trail: list[int] = []
        self._beliefs: dict[bool, tuple[Belief, Belief]] = {}

    def beliefs(self, top_differs: bool) -> tuple[Belief, Belief]:
        """`top_differs` if the top setting is not the node's own, since other ranks run lower beside it."""
        self.top_differs = top_differs
        if top_differs not in self._beliefs:
            own = self.doubted(min(1.0, self.seconds / DOUBT_AGE_S))
            pairs = zip(priors(self._arms.grid, top_differs), self.recalled, own, strict=True)
            time, power = (Belief(prior, recalled + own) for prior, recalled, own in pairs)
            self._beliefs = {top_differs: (time, power)}
        return self._beliefs[top_differs]

    def doubted(self, share: float = 1.0) -> tuple[Evidence, Evidence]:
        """This run's evidence, weakened where one outlier could otherwise rule a clock out for good."""
        time, power = self.own
        doubt = share * min(MAX_DOUBT, DOUBT_PER_OUTLIER_STD * self._outlier_std)
        if not doubt or not len(time.arms):
            return self.own
        stds = [doubt * max(0.0, effect) / self.comparisons[arm] ** 2 for arm, effect in time.alone().items()]
        return time.blurred(np.square(stds)), power

    def learn(self, result: RoundResult) -> None:
        self.noise = result.time_variance + MIN_SIGMA**2, result.power_variance + MIN_SIGMA**2
        self._outlier_std = math.sqrt(result.outlier_variance)
        base = self._arms.numbers[result.base]
        if not result.comparisons:
            return
        belief = self.beliefs(self.top_differs)[0]
        belief_variances = belief.variance_against(base)
        for each in result.comparisons:
            arm = self._arms.numbers[each.setting]
            # Where a slot's neighbours disagree, the job's pace at that moment is uncertain.
            variances = self.noise[0] + GAP_SHARE * each.gaps**2
            # As under Student's t, a comparison that is far from the belief counts for less.
            misses = each.time - belief.mean[arm] + belief.mean[base]
            variances *= (FREEDOM + misses**2 / (belief_variances[arm] + variances)) / (FREEDOM + 1)
            time, weight = np.average(each.time, weights=1 / variances, returned=True)
            power_variance = self.noise[1] / len(each.power)
            self.own = (
                self.own[0] + Evidence.of_difference(arm, base, float(time), 1 / float(weight)),
                self.own[1] + Evidence.of_difference(arm, base, float(each.power.mean()), power_variance),
            )
            self.comparisons.update((arm, base))
            self._beliefs = {}
            if len(self.trail) < TRAIL_LENGTH and arm != REFERENCE:
                self.trail.append(arm)

    def discount(self) -> None:
        """The region has changed although its power has not, so the evidence may no longer hold."""
        self.was_discounted, self._beliefs = True, {}
        self.recalled = Evidence(), Evidence()
        self.own = self.own[0] * DISCOUNTED_WEIGHT, self.own[1] * DISCOUNTED_WEIGHT


@dataclass(frozen=True)
class Prospects:
    """For each arm of a phase, against the node's own setting."""

    phase: PhaseBeliefs
    time_belief: Belief
    power_belief: Belief
    watts: float  # at the node's own setting, with the offset
    metered_share: float  # of those watts
    time: Floats
    objective: Floats  # energy, or energy times a power of the time
    loss: Floats  # the share of the time on the arm that the account will charge

    def scores(self, price: Floats | float) -> Floats:
        """The objective plus priced time, in watts. Lower is better. A column of prices gives a row each."""
        return self.watts * self.objective + price * (self.loss / (1 - self.loss))


def prospects(
    phase: PhaseBeliefs, top_differs: bool, offset_w: float, time_exponent: int, unmeasured_loss: Floats
) -> Prospects:
    time_belief, power_belief = phase.beliefs(top_differs)
    metered_w = math.exp(phase.reference[1])
    watts = metered_w + offset_w
    # What the account has not measured, it charges in full. Energy is expected to suffer half of that.
    time = np.exp(time_belief.mean + unmeasured_loss / 2)
    power = (metered_w * np.exp(power_belief.mean) + offset_w) / watts
    loss = np.minimum(0.95, -np.expm1(-time_belief.mean) + unmeasured_loss)
    objective = power * time ** (1 + time_exponent)
    return Prospects(phase, time_belief, power_belief, watts, metered_w / watts, time, objective, loss)
