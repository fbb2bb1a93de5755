"""A stretch of one region's readings during which it behaved the same."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE
from hpctune.policies.guarded.measure import Floats, Ints, Measured, Noise, measure
from hpctune.policies.guarded.messages import Tally

MAX_STEPS = 600  # then a new chapter starts, which keeps time and memory flat in a long job
MAX_ROWS = 2 * MAX_STEPS
UNMEASURED_SIGMA = 0.1  # time on an arm with no clean window is credited with nothing, give or take this
GROSS_OUTLIER_TRUST = 0.4  # five standard deviations
ODD_SIGMAS = 2.5
MIN_WEIGHT = 0.01

_STEP, _ARM, _TIMES, _LOG_TIME, _POWERS, _LOG_POWER = range(6)


class Reading(NamedTuple):
    """The mean of one step's clean windows on one arm."""

    arm: int
    log_time: float
    log_power: float


@dataclass(frozen=True, slots=True)
class Sum:
    """A total and its variance."""

    value: float = 0.0
    variance: float = 0.0

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value, self.variance + other.variance)

    def __mul__(self, factor: float) -> "Sum":
        return Sum(self.value * factor, self.variance * factor**2)


class Chapter:
    def __init__(self, arm_count: int, first_step: int, spent_before_s: float) -> None:
        self.first_step = first_step
        self.spent_before_s = spent_before_s
        self.reference_spells = 0  # runs of steps that gave clean reference readings
        self.last_reference_step = first_step - 2
        self._rows: dict[int, dict[int, int]] = {}  # by step, then by arm
        self._row_count = 0
        self._table = np.zeros((MAX_ROWS, 6))
        self._surprise = np.zeros(MAX_ROWS)
        self._trust = np.ones((2, MAX_ROWS))
        self._duration_s, self._energy_j = np.zeros((2, arm_count))

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= MAX_STEPS or self._row_count == MAX_ROWS

    def add(self, tally: Tally) -> None:
        self._duration_s[tally.arm] += tally.duration_s
        self._energy_j[tally.arm] += tally.energy_j
        if tally.step < self.first_step or not tally.powers or self._row_count == MAX_ROWS:
            return
        rows = self._rows.setdefault(tally.step, {})
        if tally.arm not in rows:
            rows[tally.arm] = self._row_count
            self._table[self._row_count, :_TIMES] = tally.step, tally.arm
            self._row_count += 1
        self._table[rows[tally.arm], _TIMES:] += tally.times, tally.log_time, tally.powers, tally.log_power

    def note_reference(self, step: int) -> None:
        self.reference_spells += step > self.last_reference_step + 1
        self.last_reference_step = step

    def note_surprise(self, step: int, arm: int, sigmas: float) -> None:
        """By how much the step's time exceeded what was expected of its arm."""
        self._surprise[self._rows[step][arm]] = sigmas

    def _benefit_of_doubt(self, rows: Ints, arms: Ints) -> Floats:
        """Weights for time. Where outliers occur, an arm's only reading may be one if it is oddly slow."""
        weights = np.ones(len(rows))
        if (self._trust[0, rows] < GROSS_OUTLIER_TRUST).any():
            odd = (np.bincount(arms)[arms] == 1) & (self._surprise[rows] > ODD_SIGMAS)
            weights[odd] = np.maximum(self._surprise[rows][odd] ** -3, MIN_WEIGHT)
        return weights

    def readings(self, step: int) -> list[Reading]:
        """The step's readings, the best attested first."""
        rows = [self._table[row].tolist() for row in self._rows.get(step, {}).values()]
        return [
            Reading(int(row[_ARM]), row[_LOG_TIME] / row[_TIMES], row[_LOG_POWER] / row[_POWERS])
            for row in sorted(rows, key=lambda row: -row[_TIMES])
            if row[_TIMES]
        ]

    def measure(self, last_step: int, guesses: tuple[Noise, Noise]) -> tuple[Measured, Measured] | None:
        """The effects on time and power, from the steps up to `last_step`; None without a reference."""
        table = self._table[: self._row_count]
        rows = np.flatnonzero((table[:, _STEP] <= last_step) & (table[:, _TIMES] > 0))
        table = table[rows]
        arms = table[:, _ARM].astype(np.intp)
        if not (arms == REFERENCE).any():
            return None
        results = []
        for quantity, counts in enumerate((_TIMES, _POWERS)):
            values = table[:, counts + 1] / table[:, counts]
            weights = np.minimum(table[:, counts] / table[:, counts].mean(), 1.5)
            if counts == _TIMES:
                weights *= self._benefit_of_doubt(rows, arms)
            for _ in range(2):
                trust = self._trust[quantity, rows]
                found = measure(table[:, _STEP], arms, values, weights, trust, guesses[quantity])
                self._trust[quantity, rows] = found.trust
                if (found.trust > 0.6 * trust).all():  # else a new outlier has bent the fit
                    break
            results.append(found)
        return results[0], results[1]

    def seconds_by_arm(self, spent_s: float) -> Floats:
        """The critical rank's time in this chapter, shared out as all ranks' windows were."""
        return self._duration_s * (max(0.0, spent_s - self.spent_before_s) / (self._duration_s.sum() or 1.0))

    @property
    def power_w(self) -> float:
        return float(self._energy_j.sum() / (self._duration_s.sum() or 1.0))

    def account(self, measured: tuple[Measured, Measured] | None, spent_s: float) -> tuple[Sum, Sum]:
        """Seconds lost and joules saved per node against the reference, from measurements alone."""
        seconds = self.seconds_by_arm(spent_s)
        joules = seconds * self._energy_j / np.maximum(self._duration_s, 1e-12)
        seconds[REFERENCE] = joules[REFERENCE] = 0
        lost, saved = Sum(), Sum()
        if measured and self.reference_spells > 1:  # with one, a jump in the level would pass for an effect
            time, power = (found.effects for found in measured)
            untuned_s = seconds[time.arms] * np.exp(-time.values)
            untuned_j = joules[time.arms] * np.exp(-time.values - power.values)
            lost = Sum(
                float(seconds[time.arms].sum() - untuned_s.sum()),
                float(untuned_s @ time.covariance @ untuned_s),
            )
            variance = untuned_j @ (time.covariance + power.covariance) @ untuned_j
            saved = Sum(float(untuned_j.sum() - joules[time.arms].sum()), float(variance))
            seconds[time.arms] = joules[time.arms] = 0
        unknown = Sum(0.0, UNMEASURED_SIGMA**2)
        return lost + unknown * float(seconds.sum()), saved + unknown * float(joules.sum())
