"""`per-step`: one setting for each Slurm step, chosen from all earlier steps of the case.

A step's time and power are its case's level, its node's own bias, the setting's effect and noise. The prior
on effects is `guarded`'s. The bound holds for the sum of the steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.model.settings import OWN_SETTING, Axis, Grid, Setting
from hpctune.policies.guarded.arms import REFERENCE, TOP, Arms
from hpctune.policies.guarded.evidence import Evidence, Floats
from hpctune.policies.guarded.phase import MIN_GAIN
from hpctune.policies.guarded.surface import Belief, Prior, priors
from hpctune.store.step_series import StepRecord

USUAL_NOISE = 0.02  # of a step's time or power
USUAL_NOISE_STEPS = 4  # how many repeats it takes to outweigh that
NODE_TIME_SPREAD, NODE_POWER_SPREAD = 0.01, 0.04
BOUND_SIGMAS = 2.0
EXPLORATION_SIGMAS = 1.0  # divided by the root of the steps so far
CREDIT_STEPS = 4  # spare time is spread over this many
REFERENCE_SHARE = 0.9  # this times the root of the steps so far have run at the node's own clocks
SHOWN_WITHOUT_METER = 4  # settings whose time is measured, where there is no energy to choose by


class Effect(NamedTuple):
    """In percent of the node's own setting, with half of the 95% interval."""

    setting: Setting
    steps: int
    time: tuple[float, float]
    energy: tuple[float, float] | None


class StepSeries:
    """Uses the steps that can be compared with the latest: same processor, same unit of work."""

    def __init__(self, history: Sequence[StepRecord], axes: Sequence[str]) -> None:
        latest = history[-1]
        offered = {
            name: mhz for name in axes if len(mhz := tuple(sorted(latest.steps_mhz.get(name, ())))) > 1
        }
        self._arms = arms = Arms(Grid(tuple(Axis(name, mhz) for name, mhz in offered.items())))
        alike = [s for s in history if s.cpu_model == latest.cpu_model and self._arm_of(s) is not None]
        units = [unit for step in alike for unit in step.time_per_work_s]
        unit = max(units, key=units.count, default=None)
        self.steps = [step for step in alike if unit in step.time_per_work_s] if offered else []
        if not self.steps:
            return
        time_prior, power_prior = priors(arms.grid, False)
        log_times = [math.log(step.time_per_work_s[unit or ""]) for step in self.steps]
        self._time = self._belief(time_prior, self.steps, log_times, NODE_TIME_SPREAD)
        meter = next((step.meter for step in reversed(self.steps) if step.watts), None)
        metered = [step for step in self.steps if step.watts and step.meter == meter]
        log_powers = [math.log(step.watts or 1) for step in metered]
        self._power = self._belief(power_prior, metered, log_powers, NODE_POWER_SPREAD) if metered else None
        self._counts = np.bincount([self._arm_of(step) or 0 for step in self.steps], minlength=len(arms))

    def _arm_of(self, step: StepRecord) -> int | None:
        if not step.asked or not step.honoured:
            return REFERENCE if step.honoured or len(step.asked) == 1 else None
        known = step.asked.keys() <= self._arms.grid.top.keys()
        return self._arms.numbers[self._arms.grid.nearest(step.asked)] if known else None

    def _belief(
        self, prior: Prior, steps: list[StepRecord], values: list[float], node_spread: float
    ) -> Belief:
        arms, logs = np.array([self._arm_of(step) for step in steps]), np.array(values) - values[0]
        nodes = np.array([step.node for step in steps])
        squares = sum(float(np.var(logs[arms == arm])) * (arms == arm).sum() for arm in set(arms))
        repeats = len(arms) - len(set(arms))
        variance = (USUAL_NOISE_STEPS * USUAL_NOISE**2 + squares) / (USUAL_NOISE_STEPS + repeats)
        # The last term leaves the case's own level free.
        covariance = (
            variance * np.eye(len(arms)) + np.where(nodes[:, None] == nodes, node_spread**2, 0.0) + 100.0
        )
        tried = np.unique(arms[arms != REFERENCE]).astype(np.intp)
        design: Floats = (arms[:, None] == tried).astype(float)
        weighted = np.linalg.solve(covariance, design).T.astype(float)
        return Belief(prior, Evidence(tried, weighted @ design, weighted @ logs))

    def choose(self, max_slowdown_percent: float, time_exponent: int = 0) -> Setting:
        """For the next step. Axes that stay at the node's own value are left out."""
        count = len(self.steps)
        if not count or self._counts[REFERENCE] < REFERENCE_SHARE * math.sqrt(count):
            return OWN_SETTING
        time, power = self._time, self._power
        if power is None and (self._counts[1:] > 0).sum() >= SHOWN_WITHOUT_METER:
            return OWN_SETTING
        if power is None:
            scores = np.where(self._counts == 0, -time.variance, np.inf)
        else:
            deviation = np.sqrt(time.variance * (1 + time_exponent) ** 2 + power.variance)
            scores = (1 + time_exponent) * time.mean + power.mean + MIN_GAIN
            scores -= EXPLORATION_SIGMAS * deviation / math.sqrt(count)
        scores[~self._affordable(max_slowdown_percent / 100)] = np.inf
        scores[[REFERENCE, TOP]] = 0.0, np.inf
        chosen, top = self._arms.settings[int(scores.argmin())], self._arms.grid.top
        return Setting({axis: mhz for axis, mhz in chosen.items() if mhz < top[axis]})

    def _affordable(self, bound: float) -> NDArray[np.bool_]:
        """In units of the latest step, which the next is taken to be as long as."""
        time, arms = self._time, [self._arm_of(step) or 0 for step in self.steps]
        untuned_s = np.array([step.runtime_s for step in self.steps]) / np.exp(time.mean[arms])
        weights = np.bincount(arms, untuned_s / untuned_s[-1], len(self._arms)).astype(float)
        loss = np.expm1(time.mean + time.variance / 2)
        spare = bound * weights.sum() - weights @ loss
        shared = time.covariance_with(weights)
        deviation = np.sqrt(np.maximum(weights @ shared + 2 * shared + time.variance, 0))
        affordable: NDArray[np.bool_] = loss <= bound + np.minimum(
            spare - BOUND_SIGMAS * deviation, spare / CREDIT_STEPS
        )
        return affordable

    def effects(self) -> list[Effect]:
        """Of the settings that have run, the highest first. Fitted to the steps, so estimates."""

        def percent(mean: float, variance: float) -> tuple[float, float]:
            return 100 * math.expm1(mean), 200 * math.exp(mean) * math.sqrt(variance)

        if not self.steps or not self._counts[REFERENCE]:
            return []
        time, power = self._time, self._power
        return [
            Effect(
                self._arms.settings[arm],
                int(self._counts[arm]),
                percent(time.mean[arm], time.variance[arm]),
                percent(time.mean[arm] + power.mean[arm], time.variance[arm] + power.variance[arm])
                if power
                else None,
            )
            for arm in np.flatnonzero(self._counts[1:]) + 1
        ]
