"""From a table's rows to series of watts on a rising time axis."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats, Indices
from hpctune.power_logs import columns, glitches
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.quantities import Quantity
from hpctune.power_logs.summer_time import SummerTime
from hpctune.power_logs.table import Table, quoted_list
from hpctune.power_logs.times import read_seconds
from hpctune.power_logs.units import read_scaled

PLAUSIBLE_W = (0.1, 5e6)  # from a sleeping board to a machine room
_ENDS_WITH_NO_ZONE = re.compile(r"(?:^|[ T])\d\d?:[\d:.,]+(?: ?[AP]M)?$")


class Rows(NamedTuple):
    """Some rows of one series. A reading is in watts or joules, and NaN where it is missing."""

    time_s: Floats
    readings: Floats
    lines: Indices  # in the file

    def at(self, index: Indices | slice) -> "Rows":
        return Rows(self.time_s[index], self.readings[index], self.lines[index])


def is_simulated(table: Table) -> bool:
    """A run's `simulated` column still counts once its power has been saved in another format."""
    name = table.find("simulated")
    return name is not None and bool(table.coded(name)[1].str.lower().isin(["true", "1"]).any())


def groups(codes: Indices) -> list[Indices]:
    """The positions of code 0, of code 1, and so on."""
    small = codes.astype(np.min_scalar_type(codes.max()))  # NumPy sorts small integers in linear time.
    return np.split(np.argsort(small, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


class SampleReader:
    """Reads times and readings from each piece of a table. `notices` says what was assumed or repaired."""

    def __init__(self, table: Table, options: LogOptions, quantity: Quantity) -> None:
        self._file_name, self._line_word, self._options = table.file_name, table.line_word, options
        says_energy = (
            options.energy_column or options.energy_unit or (options.energy_kind and not options.power_column)
        )
        self.is_energy = quantity == Quantity.ENERGY or (quantity != Quantity.POWER and bool(says_energy))
        self._unit_flag = "--energy-unit" if self.is_energy else "--power-unit"
        self._repairs: Counter[str] = Counter()
        self._assumptions: dict[str, None] = {}
        self._unitless: dict[str, None] = {}
        self._glitches: list[tuple[str, float]] = []
        self._glitch_count = 0
        self._last_timed: tuple[pd.DataFrame, float] | None = None
        self.time_column = columns.time_column(table, options)
        first_time = "".join(table.first(self.time_column)) if self.time_column else ""
        self._summer_time = SummerTime() if _ENDS_WITH_NO_ZONE.search(first_time) else None
        if self.time_column is None and options.period_s is None:
            raise HpctuneError(
                f"{table.file_name} has no column that looks like a time, only {quoted_list(table.names)}: "
                "name one with --time-column, or give --period SECONDS."
            )

    @property
    def notices(self) -> list[str]:
        notices = list(self._assumptions)
        if self._unitless:
            unit = "J" if self.is_energy else "W"
            notices.insert(
                0,
                f"{quoted_list(self._unitless, 3)} names no unit, and is read as {unit}; "
                f"{self._unit_flag} changes that",
            )
        if self._summer_time and self._summer_time.changes:
            notices.append("The clock jumps by an hour on a Sunday night, which is taken for summer time")
        if self._glitches:
            notices.append(glitches.notice(self._glitch_count, self._glitches))
        return notices + [f"{what}: {count}" for what, count in self._repairs.items() if count]

    def times(self, table: Table) -> Floats:
        """Seconds on one axis for all pieces, or zeros if the log has no times."""
        if self.time_column is None:
            return np.zeros(len(table))
        names = list(dict.fromkeys(filter(None, [self.time_column, table.find("date")])))
        frame = table.frame[names].set_axis(table.lines)
        if self._last_timed is None:
            time_s = read_seconds(table, self.time_column, self._options)
        else:
            # The row before the piece is read again with it, since a time of day does not say which day.
            row, row_s = self._last_timed
            time_s = read_seconds(table.with_frame(pd.concat([row, frame])), self.time_column, self._options)
            time_s = time_s[1:] + (row_s - time_s[0])
        if len(timed := np.flatnonzero(~np.isnan(time_s))):
            self._last_timed = frame.iloc[timed[-1:]], time_s[timed[-1]]
        return self._summer_time.without_jumps(time_s) if self._summer_time else time_s

    def readings(self, table: Table, name: str) -> Floats:
        units = (Quantity.ENERGY if self.is_energy else Quantity.POWER).units
        given = self._options.energy_unit if self.is_energy else self._options.power_unit
        values, is_assumed = read_scaled(table, name, units, given)
        if is_assumed:
            self._unitless[name] = None
        return values

    def ordered(self, rows: Rows, rows_before: int = 0) -> Rows:
        """The rows of one series, sorted by time. `rows_before` counts its rows in earlier calls."""
        if self.time_column is None:
            position = np.arange(rows_before, rows_before + len(rows.time_s), dtype=np.float64)
            rows = rows._replace(time_s=position * (self._options.period_s or 0.0))
        if (untimed := np.isnan(rows.time_s)).any():
            self._repairs["Rows with no time, left out"] += int(untimed.sum())
            rows = rows.at(np.flatnonzero(~untimed))
        if falls := int((rows.time_s[1:] < rows.time_s[:-1]).sum()):
            self._repairs["Times out of order, sorted"] += falls
            rows = rows.at(np.argsort(rows.time_s, kind="stable"))
        if (negative := rows.readings < 0).any():
            self._repairs["Negative readings, taken as missing"] += int(negative.sum())
            rows = rows._replace(readings=np.where(negative, np.nan, rows.readings))
        return rows

    def energy_kind(self, rows: Rows, column: str) -> str | None:
        """Whether ordered rows hold a counter or each interval's energy. None for power."""
        if not self.is_energy:
            return None
        if self._options.energy_kind:
            return self._options.energy_kind
        steps = np.diff(rows.readings[~np.isnan(rows.readings)])
        rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
        if rises > len(steps) / 2 and falls <= max(1, len(steps) / 20):
            kind, meaning = "counter", "a running counter"
        elif falls >= rises / 2:
            kind, meaning = "interval", "the energy since the row before"
        else:
            raise HpctuneError(
                f"{self._file_name}: {column!r} may be a running counter or each interval's "
                "energy: give --energy-kind counter or interval."
            )
        self._assumptions[f"{column!r} is read as {meaning}; --energy-kind changes that"] = None
        return kind

    def as_power(self, rows: Rows, energy_kind: str | None) -> Rows:
        """Ordered rows as watts, with one sample for each time."""
        if energy_kind is None:
            rows = self._without_glitches(rows)  # They must go before they are averaged with other rows.
        if (repeats := rows.time_s[1:] == rows.time_s[:-1]).any():
            self._repairs["Rows that repeat a time, merged"] += int(repeats.sum())
            by_time = pd.Series(rows.readings).groupby(rows.time_s)
            if energy_kind == "interval":
                merged = by_time.sum(min_count=1)
            elif energy_kind == "counter":
                merged = by_time.last()
            else:
                merged = by_time.mean()
            first = rows.at(np.flatnonzero(np.append(True, ~repeats)))
            rows = first._replace(readings=np.array(merged, float))
        if energy_kind is None:
            return rows
        # The first row only opens the first interval.
        energy_j = np.diff(rows.readings) if energy_kind == "counter" else rows.readings[1:]
        self._repairs["Counter wraps or resets, taken as missing"] += int((energy_j < 0).sum())
        watts = np.where(energy_j < 0, np.nan, energy_j) / np.diff(rows.time_s)
        return self._without_glitches(Rows(rows.time_s[1:], watts, rows.lines[1:]))

    def _without_glitches(self, rows: Rows) -> Rows:
        impossible = glitches.impossible(rows.readings)
        if not impossible.any():
            return rows
        self._glitch_count += int(impossible.sum())
        if len(self._glitches) < glitches.MAX_NAMED:
            first = rows.at(np.flatnonzero(impossible)[: glitches.MAX_NAMED])
            places = (f"{self._line_word} {line}" for line in first.lines)
            self._glitches += zip(places, first.readings.tolist(), strict=True)
        return rows._replace(readings=np.where(impossible, np.nan, rows.readings))

    def check(self, series: Iterable[Floats], column: str) -> None:
        """Refuse a log with no power at all. Power that no computer draws means a wrong unit."""
        read = [watts[~np.isnan(watts)] for watts in series]
        if self.time_column and self._last_timed is None:
            raise HpctuneError(
                f"{self._file_name} has no times: every value of {self.time_column!r} is missing."
            )
        if not read:
            raise HpctuneError(
                f"{self._file_name} has one row of energy, and power takes two: log for longer."
            )
        if not any(map(len, read)):
            fault = "is missing or impossible" if self._glitches else "is missing"
            raise HpctuneError(f"{self._file_name} has no readings: every value of {column!r} {fault}.")
        usual_w = max((np.median(watts[watts > 0]) for watts in read if (watts > 0).any()), default=1.0)
        is_given = self._options.power_unit or self._options.energy_unit
        if is_given or PLAUSIBLE_W[0] <= usual_w <= PLAUSIBLE_W[1]:
            return
        finding = f"{column!r} comes to {usual_w:.3g} W"
        if self._unitless:
            raise HpctuneError(
                f"{self._file_name} names no unit, and as {'joules' if self.is_energy else 'watts'} "
                f"{finding}: give {self._unit_flag}."
            )
        notice = f"{finding}, which is odd for a computer; {self._unit_flag} corrects its unit"
        self._assumptions[notice] = None
