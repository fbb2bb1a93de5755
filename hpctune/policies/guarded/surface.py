"""From the effects of a few arms to a belief about all of them.

The prior is a few hundred physically plausible surfaces, each with a Gaussian process on top for what
physics leaves out. Evidence weighs the surfaces, bends them, and picks how rough the process is.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpctune.policies.grid import settings_of
from hpctune.policies.guarded.measure import Effects, Floats
from hpctune.store.records import Grid

SURFACE_COUNT = 600
KEPT_SURFACES = 48
BEND_LENGTH = 0.4  # in log frequency
SHARED_POWER_STEP = 0.05  # the power that eased ranks or other regions may save on every arm


class Roughness(NamedTuple):
    """Standard deviations of a logarithm's departure from physics."""

    odds: float
    bend: float  # smooth over the grid
    step: float  # common to all arms: leaving turbo, or the cost of switching
    scatter: float  # of each arm alone


TIME_ROUGHNESS = (
    Roughness(0.60, 0.012, 0.001, 0.001),
    Roughness(0.37, 0.05, 0.01, 0.008),
    Roughness(0.03, 0.08, 0.05, 0.07),
)
POWER_ROUGHNESS = (
    Roughness(0.5, 0.02, 0.003, 0.002),
    Roughness(0.4, 0.05, 0.03, 0.02),
    Roughness(0.1, 0.10, 0.12, 0.06),
)


@dataclass(frozen=True)
class Prior:
    surfaces: Floats  # arm × surface
    kernels: Floats  # roughness × arm × arm
    log_odds: Floats


class Belief:
    """The mean and variance of a logarithm on every arm. The reference's are zero."""

    def __init__(self, prior: Prior, effects: Effects) -> None:
        arms = self.tried = effects.arms
        joint = prior.kernels[:, arms[:, None], arms] + effects.covariance
        precisions = np.linalg.inv(joint)
        misses = effects.values[:, None] - prior.surfaces[arms]
        log_fits = -0.5 * ((precisions @ misses) * misses).sum(axis=1)
        log_fits += (prior.log_odds - 0.5 * np.linalg.slogdet(joint)[1])[:, None]
        fits = np.exp(log_fits - log_fits.max())
        roughness = int(fits.sum(axis=1).argmax())
        running = fits[roughness].cumsum()
        kept = running.searchsorted((np.arange(KEPT_SURFACES) + 0.5) * running[-1] / KEPT_SURFACES)

        self._kernel = prior.kernels[roughness]
        self._reach = self._kernel[arms]
        self._gain = precisions[roughness] @ self._reach
        bent = prior.surfaces[:, kept] + self._gain.T @ misses[:, kept]
        self.mean: Floats = bent.mean(axis=1)
        self.highest: Floats = bent.max(axis=1)
        self._scatter = (bent - self.mean[:, None]) / np.sqrt(KEPT_SURFACES)
        self.variance: Floats = np.maximum(
            self._kernel.diagonal() - (self._reach * self._gain).sum(axis=0) + (self._scatter**2).sum(axis=1),
            0,
        )

    def variance_of(self, weights: Floats) -> float:
        """The variance of a weighted sum over the arms."""
        scattered = weights @ self._scatter
        explained = (self._reach @ weights) @ (self._gain @ weights)
        return max(0.0, float(weights @ self._kernel @ weights - explained + scattered @ scattered))

    def variance_against(self, arm: int) -> Floats:
        """The variance of each arm's difference from this one."""
        shared = self._kernel[arm] - self._reach[:, arm] @ self._gain + self._scatter @ self._scatter[arm]
        apart: Floats = self.variance + self.variance[arm] - 2 * shared
        return np.maximum(apart, 0.0)


@lru_cache(maxsize=2)
def priors(grid: Grid, shared: bool) -> tuple[Prior, Prior]:
    """For time and for power. `shared` says that even the top arm differs from the reference."""
    top = grid.default
    settings = [top, *reversed(settings_of(grid))]
    stretch = np.array([[(t or 1) / (mhz or 1) for t, mhz in zip(top, s, strict=True)] for s in settings])
    chance = np.random.default_rng(0)
    return (
        _prior(stretch, _time_surfaces(stretch, chance), TIME_ROUGHNESS, 0.0),
        _prior(stretch, _power_surfaces(stretch, chance), POWER_ROUGHNESS, SHARED_POWER_STEP * shared),
    )


def _time_surfaces(stretch: Floats, chance: np.random.Generator) -> Floats:
    """Blends of two loops, each held up by the slowest of the cores, the uncore and a fixed rate."""
    blend = chance.beta(0.4, 0.4, SURFACE_COUNT)
    total = np.zeros((len(stretch), SURFACE_COUNT))
    for share in (blend, 1 - blend):
        loads = chance.uniform(0, 1, (3, SURFACE_COUNT))
        loads[chance.choice(3, SURFACE_COUNT, p=(0.4, 0.2, 0.4)), np.arange(SURFACE_COUNT)] = 1
        sharpness = np.exp(chance.uniform(0, np.log(16), SURFACE_COUNT))
        limits = (loads[0] * stretch[:, :1], loads[1] * stretch[:, 1:], loads[2])
        time = sum(limit**sharpness for limit in limits) ** (1 / sharpness)
        total += share * time / time[0]
    return np.log(total)


def _power_surfaces(stretch: Floats, chance: np.random.Generator) -> Floats:
    """A fixed part, and a part for each clock that falls as a power of it."""
    core, uncore = chance.uniform(0.05, 0.6, SURFACE_COUNT), chance.uniform(0.02, 0.35, SURFACE_COUNT)
    exponents = chance.uniform(1, 4, (2, SURFACE_COUNT))
    saved = core * (1 - stretch[:, :1] ** -exponents[0]) + uncore * (1 - stretch[:, 1:] ** -exponents[1])
    surfaces: Floats = np.log1p(-saved)
    return surfaces


def _prior(stretch: Floats, surfaces: Floats, kinds: tuple[Roughness, ...], extra_step: float) -> Prior:
    place = np.log(stretch) * np.sqrt(3) / BEND_LENGTH
    distance = np.hypot(place[:, :1] - place[:, 0], place[:, 1:] - place[:, 1])
    matern = (1 + distance) * np.exp(-distance)
    pinned = matern - matern[0] - matern[:, :1] + 1
    alone = np.eye(len(stretch))
    kernels = np.stack([k.bend**2 * pinned + k.step**2 + extra_step**2 + k.scatter**2 * alone for k in kinds])
    kernels[:, 0, :] = kernels[:, :, 0] = 0
    surfaces[0] = 0
    return Prior(surfaces, kernels, np.log([kind.odds for kind in kinds]))
