"""From evidence on a few arms to a belief about all of them.

The prior is a few hundred physically plausible surfaces, each with a Gaussian process on top for what
physics leaves out. Evidence weighs the surfaces, bends them, and picks how rough the process is.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpctune.model.settings import Grid
from hpctune.policies.guarded.evidence import Evidence, Floats

SURFACE_COUNT = 400
KEPT_SURFACES = 48
BEND_LENGTH = 0.4  # in log frequency
# Memory is saturated well below the top uncore clock, so that clock mostly holds a loop up only below a knee.
# These are the share of the surfaces that have one, and its highest place as a share of the top clock.
UNCORE_KNEE_SHARE, HIGHEST_UNCORE_KNEE = 0.7, 0.75
SHARED_STEP = 0.05  # what waiting ranks or other regions at lower clocks may add to every arm's effect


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
    """The mean and variance of the effect of every arm. The reference's are zero."""

    def __init__(self, prior: Prior, evidence: Evidence) -> None:
        arms, precision = evidence.arms, evidence.precision
        kernels, surfaces = prior.kernels[:, arms[:, None], arms], prior.surfaces[arms]
        mixing = np.eye(len(arms)) + precision @ kernels
        unmixing = np.linalg.inv(mixing)
        pulls = evidence.pull[:, None] - precision @ surfaces
        log_fits = ((kernels @ unmixing @ pulls) * pulls).sum(axis=1) / 2
        log_fits += (surfaces * (evidence.pull[:, None] + pulls)).sum(axis=0) / 2
        log_fits += (prior.log_odds - np.linalg.slogdet(mixing)[1] / 2)[:, None]
        fits = np.exp(log_fits - log_fits.max())

        roughness = int(fits.sum(axis=1).argmax())
        running = fits[roughness].cumsum()
        kept = running.searchsorted((np.arange(KEPT_SURFACES) + 0.5) * running[-1] / KEPT_SURFACES)
        self._kernel = prior.kernels[roughness]
        self._reach = self._kernel[arms]
        self._gain = unmixing[roughness] @ precision @ self._reach
        bent = prior.surfaces[:, kept] + self._reach.T @ (unmixing[roughness] @ pulls[:, kept])
        self.mean: Floats = bent.mean(axis=1)
        self._scatter = (bent - self.mean[:, None]) / np.sqrt(KEPT_SURFACES)
        self.variance: Floats = np.maximum(
            self._kernel.diagonal() - (self._reach * self._gain).sum(axis=0) + (self._scatter**2).sum(axis=1),
            0,
        )

    def covariance_with(self, weights: Floats) -> Floats:
        """Of each arm's effect with a weighted sum of them all."""
        used = weights.nonzero()[0]
        explained = (self._gain @ weights) @ self._reach
        scattered = self._scatter @ (weights @ self._scatter)
        covariance: Floats = weights[used] @ self._kernel[used] - explained + scattered
        return covariance

    def covariance_against(self, base: int, arm: int) -> Floats:
        """Of each arm's difference from the base, with this arm's."""
        weights = np.zeros(len(self.mean))
        weights[[arm, base]] = 1, -1
        covariance = self.covariance_with(weights)
        against: Floats = covariance - covariance[base]
        return against

    def variance_against(self, arm: int) -> Floats:
        """The variance of each arm's difference from this one."""
        shared = self._kernel[arm] - self._reach[:, arm] @ self._gain + self._scatter @ self._scatter[arm]
        apart: Floats = self.variance + self.variance[arm] - 2 * shared
        return np.maximum(apart, 0.0)


@lru_cache(maxsize=2)
def priors(grid: Grid, top_differs: bool) -> tuple[Prior, Prior]:
    """For time and for power. `top_differs` says that even the top arm is not the reference."""
    settings = [grid.top, *reversed(grid.settings())]
    stretch = np.array(
        [[grid.top[axis.name] / setting[axis.name] for axis in grid.axes] for setting in settings]
    )
    chance = np.random.default_rng(0)
    step = SHARED_STEP if top_differs else 0.0
    bends = _bend_kernel(stretch)
    return (
        _prior(bends, _time_surfaces(stretch, grid, chance), TIME_ROUGHNESS, step / 4),
        _prior(bends, _power_surfaces(stretch, chance), POWER_ROUGHNESS, step),
    )


def _time_surfaces(stretch: Floats, grid: Grid, chance: np.random.Generator) -> Floats:
    """Blends of two loops, each held up by the slowest of the clocks and a fixed rate."""
    limits = np.column_stack([stretch, np.ones(len(stretch))])
    names = [axis.name for axis in grid.axes]
    blend = chance.beta(0.4, 0.4, SURFACE_COUNT)
    total = np.zeros((len(stretch), SURFACE_COUNT))
    for share in (blend, 1 - blend):
        loads = chance.uniform(0, 1, (limits.shape[1], SURFACE_COUNT))
        loads[chance.integers(limits.shape[1], size=SURFACE_COUNT), np.arange(SURFACE_COUNT)] = 1
        if "uncore" in names:
            uncore, with_knee = names.index("uncore"), slice(round(UNCORE_KNEE_SHARE * SURFACE_COUNT))
            others = np.delete(loads, uncore, axis=0).max(axis=0)
            knees = chance.uniform(0, HIGHEST_UNCORE_KNEE, SURFACE_COUNT)
            loads[uncore, with_knee] = (knees * others)[with_knee]
        sharpness = np.exp(chance.uniform(0, np.log(16), SURFACE_COUNT))
        terms = (
            _raised(limit, sharpness) * load**sharpness for limit, load in zip(limits.T, loads, strict=True)
        )
        time = np.exp(np.log(sum(terms)) / sharpness)
        total += share * time / time[0]
    return np.log(total)


def _power_surfaces(stretch: Floats, chance: np.random.Generator) -> Floats:
    """A fixed part, and a part for each clock that falls as a power of it."""
    parts = chance.dirichlet([1.5] * stretch.shape[1] + [2.5], SURFACE_COUNT).T[:-1]
    exponents = chance.uniform(1, 4, parts.shape)
    clocks = zip(parts, stretch.T, exponents, strict=True)
    surfaces: Floats = np.log1p(
        -sum(part * (1 - _raised(each, -exponent)) for part, each, exponent in clocks)
    )
    return surfaces


def _raised(values: Floats, exponents: Floats) -> Floats:
    """Each value to each exponent. This runs on the job's time, so each distinct value is raised once."""
    steps, places = np.unique(values, return_inverse=True)
    raised: Floats = (steps[:, None] ** exponents)[places]
    return raised


def _bend_kernel(stretch: Floats) -> Floats:
    """Matérn's, pinned to zero at the reference."""
    places = np.log(stretch) * np.sqrt(3) / BEND_LENGTH
    distance = np.sqrt(sum((place[:, None] - place) ** 2 for place in places.T))
    matern = (1 + distance) * np.exp(-distance)
    pinned: Floats = matern - matern[0] - matern[:, :1] + 1
    return pinned


def _prior(bends: Floats, surfaces: Floats, kinds: tuple[Roughness, ...], extra_step: float) -> Prior:
    alone = np.eye(len(bends))
    kernels = np.stack([k.bend**2 * bends + k.step**2 + extra_step**2 + k.scatter**2 * alone for k in kinds])
    kernels[:, 0, :] = kernels[:, :, 0] = 0
    surfaces[0] = 0
    return Prior(surfaces, kernels, np.log([kind.odds for kind in kinds]))
