"""Chooses the settings that are worth a trial: those whose result the rest of the job will repay."""

import numpy as np
from numpy.typing import NDArray

from hpctune.policies.guarded.evidence import Floats
from hpctune.policies.guarded.phase import Prospects

SWITCH_COST = 0.012  # of a slot's energy, which a trial must promise beyond its own cost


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
    """The best first. Each is chosen as if the results of those before it were known."""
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
    while len(chosen) < count:
        # One noisy trial moves the belief by only a part of its doubt.
        gain = expected_improvement(shortfall + promised, variance**2 / (variance + noise))
        worth = np.where(allowed, slots_left * gain - shortfall - SWITCH_COST, -np.inf)
        arm = int(worth.argmax())
        if worth[arm] <= 0:
            break
        chosen.append(arm)
        allowed[arm], promised = False, max(promised, -float(shortfall[arm]))
        shared = per_time * time.covariance_against(base, arm) + per_power * power.covariance_against(
            base, arm
        )
        variance = np.maximum(variance - shared**2 / (shared[arm] + noise), 0.1 * variance)
    return chosen
