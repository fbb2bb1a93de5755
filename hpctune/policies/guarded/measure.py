"""From noisy, drifting readings to each arm's effect against the reference. No shape is assumed.

A reading is its arm's value, plus a level that wanders as a random walk, plus noise with heavy tails.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

MAX_RAMPS = 20  # the level is a sum of ramps, each over its own stretch of steps
MIN_RAMP_STEPS = 5
DRIFT_RATIOS = np.geomspace(1e-4, 0.1, 7)  # the walk's variance per step, in units of the noise's
OUTLIER_SIGMAS = 2.0
CLIPPED_VARIANCE = 0.9  # what clipping there leaves of a normal variance
NORMAL_DISTRUST = 0.008  # and how much weight it takes from normal readings
MIN_NOISE = 5e-4


@dataclass(frozen=True, slots=True)
class Noise:
    """One reading's standard deviation, and the degrees of freedom behind it."""

    sigma: float = 0.025
    freedom: float = 1.0


@dataclass(frozen=True, slots=True)
class Effects:
    """Logarithms of ratios to the reference, for the arms that were tried."""

    arms: Ints
    values: Floats
    covariance: Floats


@dataclass(frozen=True, slots=True)
class Measured:
    effects: Effects
    noise: Noise
    reference_now: float  # what a reference reading would be at the latest step
    reference_variance: float  # the part of the covariance that all effects share
    trust: Floats  # for each reading: 1, or less for an outlier


def measure(
    steps: Floats, arms: Ints, values: Floats, weights: Floats, trust: Floats, guess: Noise
) -> Measured:
    """Weighted least squares with one round of outlier weighting; pass `trust` back in for the next.

    One of the readings must be of arm 0, the reference.
    """
    tried, column = np.unique(arms, return_inverse=True)
    span = steps.max() - steps.min()
    count = int(min(MAX_RAMPS, max(1, span // MIN_RAMP_STEPS)))
    width = max(span, 1) / count
    ramps = ((steps - steps.min())[:, None] / width - np.arange(count)).clip(0, 1)

    weight = weights * trust
    members = np.zeros((len(tried), len(values)))
    members[column, np.arange(len(values))] = weight
    arm_weight = members.sum(axis=1)
    members /= arm_weight[:, None]
    arm_ramps, arm_means = members @ ramps, members @ values
    ramps -= arm_ramps[column]
    centred = values - arm_means[column]

    weighted = ramps.T * weight
    strengths, shapes = np.linalg.eigh(weighted @ ramps)
    pull = shapes.T @ (weighted @ centred)
    freedom = len(values) - len(tried) + guess.freedom
    guessed_squares = guess.freedom * guess.sigma**2
    spread = _drift_spread(strengths, pull, float(weight @ centred**2) + guessed_squares, freedom, width)
    rises = shapes @ (spread * pull)
    residuals = centred - ramps @ rises
    freedom -= spread @ strengths

    # A reading pulls its own arm's mean towards itself, so its residual is scaled up before it is judged.
    scaled = np.abs(residuals) * np.sqrt(weights)
    judged = scaled / np.sqrt(np.maximum(1 - weight / arm_weight[column], 0.2))
    variance = (scaled**2 @ trust**2 + guessed_squares) / freedom
    for _ in range(3):
        new_trust = np.minimum(1, OUTLIER_SIGMAS * np.sqrt(variance) / np.maximum(judged, 1e-12))
        variance = (scaled**2 @ new_trust**2 / CLIPPED_VARIANCE + guessed_squares) / freedom
    variance = max(variance, MIN_NOISE**2)
    doubted = variance * (1 + 3 / freedom)  # stands in for the wider tails of Student's t
    # Among a few references, an outlier that is too small to stand out does harm.
    doubted *= 1 + min(1.0, 20 * max(0.0, 1 - new_trust.mean() - NORMAL_DISTRUST))
    # Wander that is too quick for the ramps makes neighbouring readings err alike.
    clipped = residuals * new_trust
    doubted *= 1 + 3 * max(0.0, clipped[1:] @ clipped[:-1] / (clipped @ clipped + guessed_squares))

    at_start = arm_means - arm_ramps @ rises
    exposure = (arm_ramps[1:] - arm_ramps[0]) @ shapes
    covariance = (exposure * spread) @ exposure.T + np.diag(1 / arm_weight[1:]) + 1 / arm_weight[0]
    return Measured(
        Effects(tried[1:], at_start[1:] - at_start[0], doubted * covariance),
        Noise(float(np.sqrt(variance)), float(freedom)),
        float(at_start[0] + rises.sum()),
        float(doubted / arm_weight[0]),
        new_trust,
    )


def _drift_spread(strengths: Floats, pull: Floats, squares: float, freedom: float, width: float) -> Floats:
    """The posterior variance of each shape of drift, averaged over how strong the drift may be."""
    prior = (DRIFT_RATIOS * width)[:, None]
    spreads = prior / (1 + prior * strengths)
    left = np.maximum(squares - spreads @ pull**2, 1e-18)
    log_odds = (np.log(spreads / prior).sum(axis=1) - freedom * np.log(left)) / 2
    odds = np.exp(log_odds - log_odds.max())
    averaged: Floats = odds @ spreads / odds.sum()
    return averaged
