"""From a table's rows to series of watts on a rising time axis."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns
from hpctune.power_logs.options import ENERGY_UNITS, POWER_UNITS, LogOptions
from hpctune.power_logs.table import Table, listed
from hpctune.power_logs.times import read_seconds
from hpctune.power_logs.units import read_scaled

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

PLAUSIBLE_W = (0.1, 5e6)  # from a sleeping board to a machine room


def selected(table: Table, conditions: tuple[str, ...]) -> Table:
    """The rows that meet every COLUMN=VALUE."""
    for condition in conditions:
        column, _, value = condition.partition("=")
        name = table.require(column.strip(), "--where")
        strings = table.strings(name)
        table = table.only(strings == value.strip())
        if not len(table):
            raise HpctuneError(
                f"{table.file_name} has no row with {condition!r}: "
                f"give --where one of {listed(strings.unique())}."
            )
    return table


def metered_rows(table: Table) -> tuple[Table, list[str]]:
    """In a table with a row for each of many metrics, the rows of power, or else those of energy."""
    value = table.find(*columns.VALUE)
    for name in filter(None, (value and columns.unit_column(table, value), table.find(*columns.METRIC))):
        cells = table.strings(name)
        distinct = cells.unique()
        for test in columns.is_power, columns.is_energy:
            if wanted := list(filter(test, distinct)):
                if len(wanted) < len(distinct):
                    return table.only(cells.isin(wanted)), [f"Only the rows of {listed(wanted)} are read"]
                return table, []
    return table, []


def is_simulated(table: Table) -> bool:
    """A run's `simulated` column still counts once its power has been saved in another format."""
    name = table.find("simulated")
    return name is not None and bool(table.strings(name).str.lower().isin(["true", "1"]).any())


def groups(values: "pd.Series[str]") -> dict[str, Indices]:
    """Row positions for each value, in order of first appearance."""
    codes, distinct = pd.factorize(values)
    ends = np.cumsum(np.bincount(codes))
    return dict(zip(distinct, np.split(np.argsort(codes, kind="stable"), ends[:-1]), strict=True))


class Samples:
    """A table's times and readings. `notices` tells what had to be assumed or mended."""

    def __init__(self, table: Table, options: LogOptions) -> None:
        if not len(table):
            raise HpctuneError(f"{table.file_name} has no samples: give a table with rows below its header.")
        self._table, self._options = table, options
        self._mended: Counter[str] = Counter()
        self._assumed: dict[str, None] = {}
        self._unit_is_assumed = False
        names, self._is_energy = columns.reading_columns(table, options)
        self._unit_flag = "--energy-unit" if self._is_energy else "--power-unit"
        self.column = names[0]
        self.time_column = columns.time_column(table, options)
        self.readings: Floats = sum(map(self._read_readings, names[1:]), self._read_readings(names[0]))
        if len(names) > 1:
            self._assumed[f"These columns are added up: {listed(names)}"] = None
        self.time_s = self._read_times()
        if np.isnan(self.readings).all():
            raise HpctuneError(
                f"{table.file_name} has no readings: every value of {self.column!r} is missing."
            )

    @property
    def notices(self) -> list[str]:
        return [*self._assumed, *(f"{what}: {count}" for what, count in self._mended.items() if count)]

    def series(self, rows: Indices) -> tuple[Floats, Floats, Indices]:
        """Times, watts, and the row behind each sample, for the rows of one series."""
        timed: Floats = np.arange(len(rows), dtype=np.float64) * (self._options.period_s or 0.0)
        time_s = timed if self.time_column is None else self.time_s[rows]
        known = np.flatnonzero(~np.isnan(time_s))
        self._mended["Rows with no time, left out"] += len(rows) - len(known)
        self._mended["Times out of order, sorted"] += int((np.diff(time_s[known]) < 0).sum())
        order = known[np.argsort(time_s[known], kind="stable")]
        rows, time_s = rows[order], time_s[order]
        readings = self.readings[rows]
        self._mended["Negative readings, taken as missing"] += int((readings < 0).sum())
        readings[readings < 0] = np.nan
        kind = self._energy_kind(readings) if self._is_energy else None

        if (time_s[1:] == time_s[:-1]).any():
            distinct_s, first = np.unique(time_s, return_index=True)
            self._mended["Rows that repeat a time, merged"] += len(time_s) - len(distinct_s)
            by_time = pd.Series(readings).groupby(time_s)
            merged = (
                by_time.sum(min_count=1) if kind == "interval" else by_time.last() if kind else by_time.mean()
            )
            time_s, readings, rows = distinct_s, np.array(merged, np.float64), rows[first]
        if kind is None:
            return time_s, readings, rows
        # The first row only opens the first interval.
        energy_j = np.diff(readings) if kind == "counter" else readings[1:]
        self._mended["Counter wraps or resets, taken as missing"] += int((energy_j < 0).sum())
        return time_s[1:], np.where(energy_j < 0, np.nan, energy_j) / np.diff(time_s), rows[1:]

    def question_unit(self, series: Iterable[Floats]) -> None:
        """Power that no computer draws means a wrong unit. A guessed one is refused; a stated one, told."""
        usual_w = max((np.median(watts[watts > 0]) for watts in series if (watts > 0).any()), default=1.0)
        if (
            PLAUSIBLE_W[0] <= usual_w <= PLAUSIBLE_W[1]
            or self._options.power_unit
            or self._options.energy_unit
        ):
            return
        doubt = f"{self.column!r} comes to {usual_w:.3g} W"
        if self._unit_is_assumed:
            raise HpctuneError(
                f"{self._table.file_name} names no unit, and as {'joules' if self._is_energy else 'watts'} "
                f"{doubt}: give {self._unit_flag}."
            )
        self._assumed[f"{doubt}, which is odd for a computer; {self._unit_flag} corrects its unit"] = None

    def _read_times(self) -> Floats:
        table = self._table
        if self.time_column is None:
            if self._options.period_s is None:
                raise HpctuneError(
                    f"{table.file_name} has no column that looks like a time, only {listed(table.names)}: "
                    "name one with --time-column, or give --period SECONDS."
                )
            return np.zeros(len(table))
        time_s = read_seconds(table, self.time_column, self._options)
        if np.isnan(time_s).all():
            raise HpctuneError(
                f"{table.file_name} has no times: every value of {self.time_column!r} is missing."
            )
        return time_s

    def _read_readings(self, name: str) -> Floats:
        options = self._options
        units, given = (
            (ENERGY_UNITS, options.energy_unit) if self._is_energy else (POWER_UNITS, options.power_unit)
        )
        values, assumed = read_scaled(self._table, name, units, given)
        if assumed:
            self._unit_is_assumed = True
            self._assumed[
                f"{name!r} names no unit, and is read as {next(iter(units))}; {self._unit_flag} changes that"
            ] = None
        return values

    def _energy_kind(self, energy_j: Floats) -> str:
        if self._options.energy_kind:
            return self._options.energy_kind
        steps = np.diff(energy_j[~np.isnan(energy_j)])
        rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
        if rises > len(steps) / 2 and falls <= max(1, len(steps) / 20):
            kind, meaning = "counter", "a running counter"
        elif falls >= rises / 2:
            kind, meaning = "interval", "the energy since the row before"
        else:
            raise HpctuneError(
                f"{self._table.file_name}: {self.column!r} may be a running counter or each interval's "
                "energy: give --energy-kind counter or interval."
            )
        self._assumed[f"{self.column!r} is read as {meaning}; --energy-kind changes that"] = None
        return kind
