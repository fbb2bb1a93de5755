"""A power series on its own time axis, and the regular grid that a model reads it on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpctune.model.errors import HpctuneError

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
_Columns = TypeVar("_Columns", bound=tuple[Any, ...])

# A step this many times longer than those around it is a gap: nothing is assumed about its power.
GAP_STEPS = 20
# Rates within this factor count as equal, since resampling would smooth away the ripple that models read.
SAME_RATE = 1.15
MAX_SAMPLES = 50_000_000  # two months at 10 Hz
MAX_WATTS = 1e12
MAX_SPAN_S = 1e10  # three centuries


class Resampled(NamedTuple):
    """Evenly spaced power. For each value, `sample` is the index of the original sample at that time."""

    watts: Floats
    sample: Indices


@dataclass(frozen=True)
class PowerTrace:
    """Sorted, finite samples. Each stands for the time up to the next one, except across a gap."""

    time_s: Floats  # from the first sample, even if that one had no reading
    watts: Floats
    held_s: Floats  # how long each sample stands for
    period_s: float
    missing: int

    @classmethod
    def clean(cls, time_s: ArrayLike, watts: ArrayLike, interval_s: Floats | None = None) -> "PowerTrace":
        """Sort by time, average samples that share a time, and count those without a reading.

        `interval_s` is for a log that says how long each sample stands for.
        """
        times, values = as_numbers(time_s), as_numbers(watts)
        if times.ndim != 1 or times.shape != values.shape:
            raise HpctuneError("times and watts must be two flat arrays of one length.")
        read = np.isfinite(times) & np.isfinite(values)
        if not read.any():
            if len(values):
                raise HpctuneError(f"none of the {len(values)} samples has a power reading: check the meter.")
            return cls(times, values, times, 1.0, 0)
        if np.abs(values[read]).max() > MAX_WATTS:
            raise HpctuneError("a reading is over a terawatt: check the power column and its unit.")
        origin_s = times[np.isfinite(times)].min()
        if times[read].max() / 2 - origin_s / 2 > MAX_SPAN_S / 2:
            raise HpctuneError("the times span over three centuries: check the time column and its unit.")
        times, group = np.unique(times[read] - origin_s, return_inverse=True)
        values = np.bincount(group, values[read]) / np.bincount(group)
        held_s, period_s = hold_times(np.diff(times))
        if interval_s is not None:
            held_s = np.maximum(np.bincount(group, interval_s[read]) / np.bincount(group), 1e-9)
        return cls(times, values, held_s, period_s, int((~read).sum()))

    def __len__(self) -> int:
        return len(self.watts)

    @property
    def end_s(self) -> float:
        return float(self.time_s[-1] + self.held_s[-1]) if len(self) else 0.0

    @property
    def gap_s(self) -> float:
        """Time that no sample stands for."""
        unheld_s = np.diff(self.time_s) - self.held_s[:-1]
        return float(unheld_s[unheld_s > self.period_s / 2].sum())

    def resample(self, period_s: float) -> Resampled:
        """The series with one value every `period_s`, and its gaps closed up."""
        edges_s = np.concatenate([[0.0], np.cumsum(self.held_s)])
        slots = max(1, round(edges_s[-1] / period_s))
        if slots > MAX_SAMPLES:
            raise HpctuneError(
                f"the trace is over {MAX_SAMPLES:,} steps of {period_s:g} s: check its time unit or split it."
            )
        if 1 / SAME_RATE < self.period_s / period_s < SAME_RATE:
            repeats = np.rint(self.held_s / self.period_s).astype(np.intp)
            if abs(repeats.sum() - slots) <= (SAME_RATE - 1) * slots:
                sample = np.repeat(np.arange(len(self)), repeats)
                return Resampled(self.watts[sample], sample)
        grid_s = np.linspace(0, edges_s[-1], slots + 1)
        energy_j = np.interp(grid_s, edges_s, np.concatenate([[0.0], np.cumsum(self.watts * self.held_s)]))
        nearest = np.searchsorted(edges_s[:-1] + self.held_s / 2, grid_s[:-1])
        return Resampled(np.diff(energy_j) / np.diff(grid_s), np.minimum(nearest, len(self) - 1))


def concatenate_fields(parts: Sequence[_Columns]) -> _Columns:
    """Joins named tuples of arrays, field by field."""
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def as_numbers(values: ArrayLike) -> Floats:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise HpctuneError("times and watts must be numbers: give seconds and watts.") from error


def hold_times(steps_s: Floats) -> tuple[Floats, float]:
    """How long each sample stands for, and the median step."""
    if not len(steps_s):
        return np.ones(1), 1.0
    period_s = float(np.median(steps_s))
    held_s = np.append(steps_s, period_s)
    # A long step is a gap only if few steps near it are as long. Otherwise the meter has changed its rate.
    long = np.flatnonzero(steps_s > GAP_STEPS * period_s)
    nearby = np.pad(steps_s, 5)[long[:, None] + np.arange(11)]
    held_s[long[steps_s[long] > GAP_STEPS * np.sort(nearby, axis=1)[:, -3]]] = period_s
    return held_s, period_s
