"""Picks the rows to read: those that `--where` asks for, and of many metrics only power, or else energy."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns
from hpctune.power_logs.columns import ReadingColumns
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.quantities import Quantity, is_no_reading, quantity_of
from hpctune.power_logs.table import Table, folded, quoted_list

METRIC = (
    "field", "__name__", "metric_id", "metric", "metric_name", "measure_name", "quantity", "variable",
    "parameter", "sensor", "name", "series",
)  # fmt: skip
MAX_METRICS = 10_000
MAX_COLUMNS_TRIED = 50
MAX_LISTED = 100
# These name the column of values, and so say nothing of what it holds.
_EMPTY_NAMES = {"", "value", "gauge", "counter", "mean", "last"}
# FreeIPMI names the present power and its statistics thus. Its "current" is not in amperes.
_FREEIPMI_SENSORS = {"", "current", "minimum", "maximum", "average"}


class RowFilter:
    """Takes the pieces of a table in turn. In a table that `is_tagged`, each metric has to say what it is."""

    def __init__(self, file_name: str, options: LogOptions, is_tagged: bool = False) -> None:
        self._file_name, self._options, self._is_tagged = file_name, options, is_tagged
        self._reading: ReadingColumns | None = None
        self._offered: dict[str, dict[str, None]] = {}  # for each condition, some values of its column
        self._read: dict[str, None] = {}
        self._left_out: dict[str, None] = {}
        self.quantity = Quantity.OTHER

    @property
    def columns(self) -> list[str]:
        """Those that hold the readings."""
        return self._reading.names if self._reading else []

    @property
    def notices(self) -> list[str]:
        if not self._left_out:
            return []
        read, left_out = quoted_list(self._read) or "power", quoted_list(self._left_out, 4)
        return [f"Only the rows of {read} are read, and not {left_out}"]

    def take(self, table: Table) -> tuple[Table, bool]:
        """The rows to read, and whether they replace all earlier rows, as power replaces energy."""
        table = self._selected(table)
        if not len(table):
            return table, False
        is_first = self._reading is None
        self._reading = self._reading or columns.reading_columns(table, self._options)
        if lacking := [name for name in self.columns if name not in table.frame]:
            table = table.with_frame(
                table.frame.assign(**dict.fromkeys(lacking, np.nan)).set_axis(table.lines)
            )
        rows = _metered_rows(table, self._reading)
        self._left_out |= dict.fromkeys(rows.left_out[:MAX_LISTED])
        if rows.quantity < self.quantity:
            self._left_out |= dict.fromkeys(rows.read[:MAX_LISTED])
            return table.only(np.zeros(len(table))), False
        replaces = is_first or rows.quantity > self.quantity
        if replaces:
            self._left_out, self._read = self._left_out | self._read, {}
        self._read |= dict.fromkeys(rows.read)
        self.quantity = rows.quantity
        return rows.table, replaces

    def check(self) -> None:
        """After the last piece, refuse a table that had nothing to read."""
        if self._reading is None and self._offered:
            condition, values = list(self._offered.items())[-1]
            raise HpctuneError(
                f"{self._file_name} has no row with {condition!r}: give --where one of {quoted_list(values)}."
            )
        if self._reading is None:
            raise HpctuneError(f"{self._file_name} has no samples: give a table with rows below its header.")
        names_quantities = self._left_out or (self._is_tagged and self._read)
        is_no_power = self.quantity == Quantity.OTHER or (
            self.quantity == Quantity.UNKNOWN and names_quantities
        )
        if is_no_power and not (self._options.power_unit or self._options.energy_unit):
            raise HpctuneError(
                f"{self._file_name} holds nothing that is named as power or energy, only "
                f"{quoted_list(self._read | self._left_out)}: "
                "if one is power, give --power-unit, and choose it with --where."
            )

    def _selected(self, table: Table) -> Table:
        for condition in self._options.where:
            column, _, value = condition.partition("=")
            codes, distinct = table.coded(table.require(column.strip(), "--where"))
            if len(table):
                self._offered.setdefault(condition, {}).update(dict.fromkeys(distinct[:MAX_LISTED]))
            table = table.only((distinct == value.strip()).to_numpy(bool)[codes])
        return table


class _MeteredRows(NamedTuple):
    table: Table
    quantity: Quantity
    read: list[str]  # the names of the metrics that were kept
    left_out: list[str]  # and of the others


class _Description(NamedTuple):
    """A column that says what each row holds, such as its unit or its metric."""

    codes: NDArray[np.intp]
    names: list[str]

    def quantities(self) -> NDArray[np.int8]:
        return np.array(list(map(quantity_of, self.names)), np.int8)[self.codes]

    def among(self, rows: NDArray[np.bool_]) -> list[str]:
        present = np.flatnonzero(np.bincount(self.codes[rows]))
        return [self.names[code] for code in present if self.names[code].lower() not in _EMPTY_NAMES]


def describing_columns(table: Table, value: str) -> tuple[list[str], list[str]]:
    """Columns that are meant to name each row's metric, and any others that name power or energy."""
    metrics = [name for name in dict.fromkeys(map(table.find, METRIC)) if name and name != value]
    sensor = table.find("sensor")
    if sensor in metrics and set(map(folded, table.coded(sensor)[1][:MAX_LISTED])) <= _FREEIPMI_SENSORS:
        metrics.remove(sensor)
    known = {
        value,
        table.find(*columns.NODE),
        table.find("label"),
        table.find(*columns.TRACE),
        *metrics,
    }
    if quantity_of(value) != Quantity.UNKNOWN:
        return metrics, []

    def names_quantities(name: str) -> bool:
        if table.frame[name].dtype.kind != "O" or table.holds_numbers(name):
            return False
        found = set(map(quantity_of, table.coded(name)[1][:MAX_METRICS]))
        if name == table.find("measurement"):
            return True
        # Beside a column that is not called `value`, one word such as a partition's name proves too little.
        is_proved = value == table.find(*columns.VALUE) or found != {Quantity.POWER, Quantity.UNKNOWN}
        return max(found) > Quantity.UNKNOWN and is_proved

    return metrics, [
        name for name in table.names[:MAX_COLUMNS_TRIED] if name not in known and names_quantities(name)
    ]


def _metered_rows(table: Table, reading: ReadingColumns) -> _MeteredRows:
    """A row is of the quantity that its unit says, or else its metric, or else any other of its names."""
    value = reading.names[0]

    def described(names: list[str]) -> list[_Description]:
        return [_Description(codes, list(distinct)) for codes, distinct in map(table.coded, names)]

    units = described(list(filter(None, [columns.unit_column(table, value)])))
    metrics: list[_Description] = []
    others: list[_Description] = []
    if reading.quantity == Quantity.UNKNOWN:
        units.insert(0, _Description(*table.endings(value)))
        metrics, others = map(described, describing_columns(table, value))
    if not units and not metrics and not others:
        return _MeteredRows(table, reading.quantity, [], [])

    by_unit, by_metric, by_others = (_first_known(each, len(table)) for each in (units, metrics, others))
    found = np.where(by_unit == Quantity.UNKNOWN, by_metric, by_unit)
    if reading.quantity != Quantity.UNKNOWN:
        found[found == Quantity.UNKNOWN] = reading.quantity
    elif found.max() <= Quantity.UNKNOWN:
        found = np.where(found == Quantity.UNKNOWN, by_others, found)
    for description in metrics + others:
        stated = description.quantities()
        if stated.max() > Quantity.UNKNOWN:  # A sensor called "PSU power" may have rows of volts.
            found[(stated == Quantity.OTHER) & (by_unit == Quantity.UNKNOWN)] = Quantity.OTHER
    for description in metrics:  # A limit is in watts too, but is no reading.
        found[np.array(list(map(is_no_reading, description.names)))[description.codes]] = Quantity.OTHER

    best = Quantity(found.max())
    keep = found == best
    read: list[str] = []
    left_out: list[str] = []
    for description in metrics + others + units:
        kept = description.among(keep)
        read = read or [name for name in kept if quantity_of(name) == best]
        left_out = left_out or sorted(set(description.among(~keep)).difference(kept))
    return _MeteredRows(table.only(keep), best, read, left_out)


def _first_known(descriptions: list[_Description], rows: int) -> NDArray[np.int8]:
    """For each row, the quantity by the first description that states one."""
    found = np.full(rows, Quantity.UNKNOWN, np.int8)
    for description in descriptions:
        found = np.where(found == Quantity.UNKNOWN, description.quantities(), found)
    return found
