"""Which column holds the time, the power or the energy, and in which unit."""

import re
from typing import NamedTuple

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.options import TIME_UNITS, LogOptions, unit_named
from hpctune.power_logs.quantities import Quantity, is_no_reading, quantity_of, words
from hpctune.power_logs.table import Table, quoted_list

# Where several columns could be meant, these names win, in this order.
PLAIN_TIME = ("t_s", "timestamp", "time_s", "time", "datetime", "t", "ts", "elapsed", "seconds")
PLAIN_POWER = ("watts", "power", "power_w", "power_watts", "total_power", "node_power")
PLAIN_ENERGY = ("joules", "energy", "energy_j")
NODE = ("node", "nodename", "host", "hostname", "device_id", "instance")
UNIT = ("unit", "units", "uom")
TRACE = ("trace_id", "session_id")
VALUE = ("value", "reading", "val", "metric_value", "measure_value", "sensor_value")

# Of many columns, those with these words are the likeliest to be wanted, in this order.
_SCOPE_WORDS = ({"total", "node", "system", "psys", "input"}, {"package", "pkg", "socket", "board", "draw"})
_TIME_WORDS = {"time", "timestamp", "datetime", "date", "t", "ts", "elapsed", "epoch"}
_PART_WORDS = {
    "gpu": {"gpu", "gpus"},
    "dram": {"dram", "ram", "mem", "memory"},
    "package": {"package", "pkg", "pck", "cpu", "proc"},
}


class ReadingColumns(NamedTuple):
    names: list[str]  # Each column is a series of its own.
    quantity: Quantity  # This is UNKNOWN where each row names its own quantity.


def without_unit(name: str) -> str:
    """A column's name without the unit that a row below the header gave it."""
    return name.rpartition(" [")[0] or name


def unit_column(table: Table, name: str) -> str | None:
    return table.find(f"{name} unit", f"{name} units", *UNIT)


def part_named(name: str) -> str | None:
    """The part of a node that a column or a series covers: gpu, dram or package."""
    return next((part for part, names in _PART_WORDS.items() if _word_set(name) & names), None)


def part_columns(table: Table, readings: list[str]) -> dict[str, str]:
    """Beside one column of readings, a column of the same quantity for each other part of the node."""
    quantity = quantity_of(readings[0])
    found: dict[str, str] = {}
    if len(readings) == 1 and quantity > Quantity.UNKNOWN:
        for name in table.names:
            part = part_named(name)
            is_new = part not in found and part != part_named(readings[0])
            if part and is_new and quantity_of(name) == quantity and table.holds_numbers(name):
                found[part] = name
    return found


def time_column(table: Table, options: LogOptions) -> str | None:
    if options.time_column:
        return table.require(options.time_column, "--time-column")
    if plain := table.find(*PLAIN_TIME):
        return plain
    if elapsed := next((name for name in table.names if "elapsed" in name.lower()), None):
        return elapsed
    candidates = [name for name in table.names if _TIME_WORDS & _word_set(name)]
    candidates = candidates or [name for name in table.names if unit_named(name, TIME_UNITS)]
    return _choose_one(table, candidates, (), "--time-column")


def reading_columns(table: Table, options: LogOptions) -> ReadingColumns:
    for given, quantity, flag in (
        (options.power_column, Quantity.POWER, "--power-column"),
        (options.energy_column, Quantity.ENERGY, "--energy-column"),
    ):
        if given:
            name = table.require(given, flag)
            return ReadingColumns(
                [name], Quantity.UNKNOWN if quantity_of(name) == Quantity.UNKNOWN else quantity
            )
    for quantity, plain, flag in (
        (Quantity.POWER, PLAIN_POWER, "--power-column"),
        (Quantity.ENERGY, PLAIN_ENERGY, "--energy-column"),
    ):
        named = [name for name in table.names if quantity_of(name) == quantity]
        # If no column holds numbers, the plainest is read anyway, so that the error names its first bad cell.
        candidates = list(filter(table.holds_numbers, named)) or [
            name for name in named if name == table.find(*plain)
        ]
        if table.find(*plain) not in candidates:
            # Grafana names a column after its node or its labels, and may put the unit in each cell.
            by_cells = [name for name in table.names if _has_unit_in_cells(table, name, quantity)]
            has_labels = all("{" in name for name in candidates)
            if by_cells or (candidates and (has_labels or options.sum)):
                wanted = {*candidates, *by_cells}
                return ReadingColumns([name for name in table.names if name in wanted], quantity)
        if found := _choose_one(table, sorted(candidates, key=_preference), plain, flag):
            return ReadingColumns([found], quantity)
    if value := table.find(*VALUE):
        return ReadingColumns([value], Quantity.UNKNOWN)
    numeric = [name for name in table.names if table.holds_numbers(name)]
    if options.power_unit or options.energy_unit:
        time = time_column(table, options)
        if unnamed := [name for name in numeric if name != time and quantity_of(name) == Quantity.UNKNOWN]:
            return ReadingColumns(unnamed, Quantity.UNKNOWN)
    raise HpctuneError(
        f"{table.file_name} has no column of numbers that looks like power or energy, only "
        f"{quoted_list(numeric) or 'text'}: name one with --power-column or --energy-column, "
        "or give --power-unit if all but the time hold power."
    )


def _has_unit_in_cells(table: Table, name: str, quantity: Quantity) -> bool:
    if quantity_of(name) > Quantity.UNKNOWN or is_no_reading(name) or name == table.find(*VALUE):
        return False
    return (
        not table.is_numeric(name)
        and bool(table.suffixes(name, quantity.units))
        and table.holds_numbers(name)
    )


def _word_set(name: str) -> set[str]:
    return {word.lower() for word in words(name)}


def _preference(name: str) -> tuple[int, bool]:
    """A whole node comes before a package, and that before its numbered parts."""
    ranks = (rank for rank, scope in enumerate(_SCOPE_WORDS) if _word_set(name) & scope)
    return next(ranks, len(_SCOPE_WORDS)), bool(re.search(r"\d", name))


def _choose_one(table: Table, candidates: list[str], plain: tuple[str, ...], flag: str) -> str | None:
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    if (found := table.find(*plain)) in candidates:
        return found
    raise HpctuneError(
        f"{table.file_name} has several such columns, {quoted_list(candidates, 12)}: choose with {flag}"
        + ("." if flag == "--time-column" else ", or add them up with --sum.")
    )
