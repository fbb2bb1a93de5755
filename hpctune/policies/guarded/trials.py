"""Chooses the settings that are worth a trial: those whose result the rest of the job will repay."""

import numpy as np
from numpy.typing import NDArray

from hpctune.policies.guarded.evidence import Floats
from hpctune.policies.guarded.phase import Prospects

MAX_SETTINGS = 4  # in a round
REPEATS = (1, 3, 9)  # the slots that one may take
SWITCH_COST = 0.005  # of a slot's energy, which a trial must promise beyond its own cost


def expected_improvement(shortfall: Floats, variance: Floats) -> Floats:
    """Of a score that is believed to be worse than the best by `shortfall`."""
    sigma = np.sqrt(variance + 1e-12)
    z = np.minimum(abs(shortfall) / sigma, 10)
    # The fraction stands in for the normal distribution's tail, which numpy lacks.
    by_chance: Floats = sigma / np.sqrt(2 * np.pi) * np.exp(-(z**2) / 2) / (1 + z * (1.1 + z))
    return by_chance + np.maximum(-shortfall, 0)


def worthwhile_trials(
    prospects: Prospects,
    measured: list[int],
    price: float,
    allowed: NDArray[np.bool_],
    slots_left: float,
    count: int,
) -> list[int]:
    """An arm for each slot, the best first. Each is chosen as if the earlier ones' results were known."""
    scores = prospects.scores(price) / prospects.watts
    base = min(measured, key=scores.__getitem__)
    shortfall = scores - scores[base]
    per_time, per_power = (1 + price / prospects.watts) ** 2, prospects.metered_share**2
    time, power = prospects.time_belief, prospects.power_belief
    variance = per_time * time.variance_against(base) + per_power * power.variance_against(base)
    noise = per_time * prospects.phase.noise[0] + per_power * prospects.phase.noise[1]
    allowed, promised = allowed.copy(), 0.0
    allowed[base] = False
    chosen: list[int] = []
    for _ in range(MAX_SETTINGS):
        repeats = np.array([each for each in REPEATS if each <= count - len(chosen)])[:, None]
        if not len(repeats):
            break
        # A noisy trial moves the belief by only a part of its uncertainty, so it may need several slots.
        gain = expected_improvement(shortfall + promised, variance**2 / (variance + noise / repeats))
        worth = np.where(allowed, slots_left * gain - repeats * (shortfall + SWITCH_COST), -np.inf)
        if worth.max() <= 0:
            break
        row, arm = map(int, np.unravel_index((worth / np.sqrt(repeats)).argmax(), worth.shape))
        chosen += [arm] * REPEATS[row]
        allowed[arm], promised = False, max(promised, -float(shortfall[arm]))
        shared = per_time * time.covariance_against(base, arm)
        shared += per_power * power.covariance_against(base, arm)
        variance = np.maximum(variance - shared**2 / (shared[arm] + noise / REPEATS[row]), 0.1 * variance)
    return chosen
