"""What each arm of a region promises and risks, ready for quick decisions."""

from collections.abc import Sequence

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE, TOP
from hpctune.policies.guarded.measure import Floats, Noise
from hpctune.policies.guarded.surface import Belief

# The price of time, rung by rung: how much energy a setting must save for each unit of time it adds.
PRICES = np.array(
    [0, 0.05, 0.1, 0.16, 0.23, 0.3, 0.4, 0.5, 0.62, 0.75, 0.9, 1.1, 1.35, 1.7, 2.2, 3, 5, 10, 50]
)
TRIAL_SIGMAS = 2.5  # a trial must be affordable even if it is this much slower than expected
MAX_HOPE_PRICE = 0.7  # else dear time would draw slow trials, which make time dearer still
MAX_TELLING_PRICE = 2.0
MIN_GAIN = 0.003  # the node's own setting wins unless another is this much better
JOINT_REFERENCE_COST = 0.05  # a guess at what regions running alongside forgo


class Outlook:
    """Scores are energy plus priced time, in units of the region's energy at the reference."""

    def __init__(
        self,
        time: Belief,
        power: Belief,
        granted: dict[int, int],
        shared: bool,
        prices: Floats,
        rung: int,
        noise: Sequence[Noise],
    ) -> None:
        self._prices = prices
        self._noise_variance = sum(each.sigma**2 for each in noise)
        self.loss: Floats = -np.expm1(-time.mean)  # the share of the time on an arm that is extra
        self.worst_loss: Floats = -np.expm1(
            -np.maximum(time.highest, time.mean + TRIAL_SIGMAS * np.sqrt(time.variance))
        )
        real = np.arange(len(time.mean))  # what asking for each arm really gets
        real[list(granted)] = list(granted.values())
        self._time = np.exp(time.mean)[real]
        self._energy = np.exp(time.mean + power.mean)[real]
        handicap = np.full(len(time.mean), MIN_GAIN)
        handicap[REFERENCE], handicap[TOP] = (JOINT_REFERENCE_COST, 0.0) if shared else (0.0, np.inf)
        handicap[list(granted)] -= 1e-6  # keep asking: once the other ranks agree, it will be granted
        self._fallback = TOP if shared else REFERENCE
        self._scores = self._energy + handicap + prices[:, None] * self._time
        self.best: list[int] = real[self._scores.argmin(axis=1)].tolist()  # at each rung
        self.best_loss: Floats = self.loss[self.best]

        self._tried = np.append(time.tried, self._fallback)

        favourite = self.best[rung]
        self._time_doubt = time.variance_against(favourite)[real]
        self._power_doubt = power.variance_against(favourite)[real]
        # The share of the doubt about the favourite's slowdown that one reading of each arm would remove.
        overlap = (time.variance[real] - time.variance[favourite] - self._time_doubt) / 2
        self._telling = (
            overlap**2 / (self._time_doubt + noise[0].sigma ** 2) / (time.variance[favourite] or 1.0)
        )
        self._ranked: dict[int, tuple[Floats, Floats]] = {}

    def best_tried(self, max_loss: float) -> tuple[float, int]:
        """Of the arms that were measured and lose no more than this, the best score and its arm."""
        within = self._tried[(self.loss[self._tried] <= max_loss) | (self._tried == self._fallback)]
        arm = int(within[self._scores[0, within].argmin()])
        return float(self._scores[0, arm]), arm

    def choose(
        self,
        rung: int,
        affordable_loss: float,
        held_back_steps: float,
        untold: Sequence[int],
        optimism: float,
    ) -> int:
        """The affordable arm with the best score, less what can be learned from it.

        `held_back_steps` is the time that doubt keeps from being spent.
        `untold` arms have readings on the way.
        """
        price = self._prices[rung]
        if rung not in self._ranked:
            doubt = (
                self._energy + min(price, MAX_HOPE_PRICE) * self._time
            ) ** 2 * self._time_doubt + self._energy**2 * self._power_doubt
            self._ranked[rung] = doubt, optimism * np.sqrt(doubt)
        doubt, hope = self._ranked[rung]
        worth = hope + min(price, MAX_TELLING_PRICE) * held_back_steps * self._telling
        for arm in set(untold):
            count = untold.count(arm)
            worth[arm] = hope[arm] / (1 + count * doubt[arm] / self._noise_variance) ** 0.5 + (
                worth[arm] - hope[arm]
            ) / (1 + count)
        scores = np.where(self.worst_loss <= affordable_loss, self._scores[rung] - worth, np.inf)
        arm = int(scores.argmin())
        return arm if scores[arm] < np.inf else self._fallback
