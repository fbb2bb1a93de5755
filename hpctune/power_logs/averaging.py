"""Collects one series from the pieces of a log, and averages it into bins if the log is long."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats, Indices, concatenate_fields, hold_times
from hpctune.power_logs.samples import Rows, SampleReader

MIN_ROWS = 100  # Fewer rows are not binned yet: they say too little about the period and the glitches.


class Averaged(NamedTuple):
    """What the means of a long series no longer show."""

    held_s: Floats  # how long each mean stands for
    samples: int
    missing: int
    mean_w: float  # the plain mean of the samples
    last_s: float


class AveragedSeries(NamedTuple):
    time_s: Floats
    watts: Floats
    averaged: Averaged | None = None


class _Bins(NamedTuple):
    """Equal stretches of time, of which only those with a reading are kept. Rows may come in any order."""

    number: Indices
    first_s: Floats
    held_s: Floats
    energy_j: Floats

    def merged(self) -> "_Bins":
        """Sorted, with each number once."""
        bins = self
        if (self.number[1:] < self.number[:-1]).any():
            order = np.argsort(self.number, kind="stable")
            bins = _Bins(self.number[order], self.first_s[order], self.held_s[order], self.energy_j[order])
        is_new = np.append(True, bins.number[1:] != bins.number[:-1])
        if is_new.all():
            return bins
        first = np.flatnonzero(is_new)
        return _Bins(
            bins.number[first],
            np.minimum.reduceat(bins.first_s, first),
            np.add.reduceat(bins.held_s, first),
            np.add.reduceat(bins.energy_j, first),
        )


@dataclass
class _Totals:
    rows: int = 0
    samples: int = 0
    missing: int = 0
    sum_w: float = 0.0
    last_s: float = -np.inf


class SeriesBuffer:
    def __init__(self, reader: SampleReader, column: str) -> None:
        self._reader, self._column = reader, column
        self._waiting: list[Rows] = []
        self._bins: _Bins | None = None
        self._origin_s = self._period_s = 0.0
        self._halvings = self._waiting_rows = 0
        self._totals = _Totals()
        self._energy_kind: str | None = None
        self._ends: Rows | None = None  # the earliest and the latest row of energy so far

    def add(self, rows: Rows) -> None:
        self._waiting.append(rows)
        self._waiting_rows += len(rows.time_s)

    @property
    def bin_count(self) -> int:
        """The number of bins once the waiting rows are in them, or 0 if binning has not begun."""
        return len(self._bins.number) + (self._waiting_rows >> self._halvings) if self._bins else 0

    @property
    def bin_s(self) -> float:
        return self._period_s * 2.0**self._halvings

    def fill_bins(self) -> None:
        """Move the waiting rows into the bins."""
        if self._bins is None and self._waiting_rows < MIN_ROWS:
            return
        for time_s, watts, _ in self._take_power():
            read = ~np.isnan(watts)
            self._totals.missing += len(read) - int(read.sum())
            if len(read) and read.all():  # This usual case needs no copy.
                self._add_to_bins(time_s, watts)
            elif read.any():
                self._add_to_bins(time_s[read], watts[read])

    def halve(self) -> None:
        if self._bins:
            self._bins = self._bins._replace(number=self._bins.number >> 1).merged()
            self._halvings += 1

    def finish(self) -> AveragedSeries:
        if self._bins is None:
            if not (parts := self._take_power()):
                return AveragedSeries(np.empty(0), np.empty(0))
            rows = concatenate_fields(parts)
            return AveragedSeries(rows.time_s, rows.readings)
        self.fill_bins()
        (_, first_s, held_s, energy_j), totals = self._bins, self._totals
        # Rows that came out of order were each held until the next one of their own piece.
        until_next_s = np.minimum(held_s, np.diff(first_s, append=np.inf))
        averaged = Averaged(
            until_next_s, totals.samples, totals.missing, totals.sum_w / totals.samples, totals.last_s
        )
        return AveragedSeries(first_s, energy_j / held_s, averaged)

    def _take_power(self) -> list[Rows]:
        if not self._waiting:
            return []
        rows, self._waiting, self._waiting_rows = concatenate_fields(self._waiting), [], 0
        self._totals.rows += len(rows.time_s)
        rows = self._reader.ordered(rows, self._totals.rows - len(rows.time_s))
        if not len(rows.time_s):
            return []
        self._energy_kind = self._energy_kind or self._reader.energy_kind(rows, self._column)
        parts = self._with_neighbours(rows) if self._energy_kind else [rows]
        return [self._reader.as_power(part, self._energy_kind) for part in parts]

    def _with_neighbours(self, rows: Rows) -> list[Rows]:
        """Power comes from a row of energy and the one before it, which may have been in another piece."""
        parts = [rows]
        if ends := self._ends:
            before, after = np.searchsorted(rows.time_s, ends.time_s)
            if after - before > max(MIN_ROWS, len(rows.time_s) / 100):
                raise HpctuneError(
                    f"the rows of {self._column!r} in this long log are out of order: sort them by time."
                )
            parts = [
                concatenate_fields([rows.at(slice(before)), ends.at(slice(1))]),
                concatenate_fields([ends.at(slice(1, 2)), rows.at(slice(after, None))]),
            ]
        self._ends = concatenate_fields([parts[0].at(slice(1)), parts[-1].at(slice(-1, None))])
        return parts

    def _add_to_bins(self, time_s: Floats, watts: Floats) -> None:
        held_s, period_s = hold_times(np.diff(time_s))
        if self._bins is None:
            self._period_s, self._origin_s = period_s, time_s[0]
        elif len(time_s) == 1:
            held_s = np.array([self._period_s])
        # Each bin gets a whole number of samples. Otherwise the power's ripple would beat against the bins.
        steps = np.clip(np.rint((time_s - self._origin_s) / self._period_s), -(2.0**62), 2.0**62)
        bins = _Bins(steps.astype(np.intp) >> self._halvings, time_s, held_s, watts * held_s).merged()
        if self._bins:
            bins = concatenate_fields([self._bins, bins]).merged()
        self._bins = bins
        self._totals.samples += len(watts)
        self._totals.sum_w += float(watts.sum())
        self._totals.last_s = max(self._totals.last_s, float(time_s[-1]))


def compact(buffers: list[SeriesBuffer], max_samples: int, longest_step_s: float) -> None:
    """Move the waiting rows into no more than so many bins, unless their steps would get too long."""
    _halve_the_longest(buffers, max_samples, longest_step_s)  # Halving first keeps the peak of memory low.
    for buffer in buffers:
        buffer.fill_bins()
    _halve_the_longest(buffers, max_samples, longest_step_s)


def _halve_the_longest(buffers: list[SeriesBuffer], max_samples: int, longest_step_s: float) -> None:
    while sum(buffer.bin_count for buffer in buffers) > max_samples:
        fine = [buffer for buffer in buffers if buffer.bin_count > 2 and 2 * buffer.bin_s <= longest_step_s]
        if not fine:
            return
        longest = max(buffer.bin_count for buffer in fine)
        for buffer in fine:
            if buffer.bin_count > longest / 2:
                buffer.halve()
