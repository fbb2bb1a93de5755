"""Which column holds the time, the power or the energy, and in which unit."""

import re

from hpctune.model.errors import HpctuneError
from hpctune.store.power_logs.options import ENERGY_UNITS, POWER_UNITS, TIME_UNITS, LogOptions, unit_named
from hpctune.store.power_logs.table import Table, listed

# Where several columns could be meant, these names win, in this order.
PLAIN_TIME = ("t_s", "timestamp", "time_s", "time", "datetime", "t", "ts", "elapsed", "seconds")
PLAIN_POWER = ("watts", "power", "power_w", "power_watts", "total_power", "node_power")
PLAIN_ENERGY = ("joules", "energy", "energy_j")
NODE = ("node", "nodename", "host", "hostname", "device_id")

_TIME_WORDS = {"time", "timestamp", "datetime", "date", "t", "ts", "elapsed", "epoch"}
_NOT_A_READING = {"limit", "cap", "max", "min", "factor", "state", "unit", "units", "reactive", "apparent"}


def words(name: str) -> list[str]:
    """`PkgWatt [mW]` is Pkg, Watt, mW."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name))


def unit_in(name: str, units: dict[str, float]) -> str | None:
    """The unit that a column's name gives. The last one counts: `watts [kW]` is in kilowatts."""
    # POWER_MW is milliwatts: a name in capitals has lost the difference, and no node draws megawatts.
    found = (unit_named(word, units) for word in reversed(words(name.lower() if name.isupper() else name)))
    return next(filter(None, found), None)


def is_power(name: str) -> bool:
    return _is_reading(name, {"power", "pwr", "wattage"}, POWER_UNITS) and not unit_in(name, ENERGY_UNITS)


def is_energy(name: str) -> bool:
    return _is_reading(name, {"energy"}, ENERGY_UNITS)


def _is_reading(name: str, nouns: set[str], units: dict[str, float]) -> bool:
    own = {word.lower() for word in words(name)}
    return bool(own & nouns or unit_in(name, units)) and not own & _NOT_A_READING


def time_column(table: Table, options: LogOptions) -> str | None:
    if options.time_column:
        return table.require(options.time_column, "--time-column")
    if plain := table.find(*PLAIN_TIME):
        return plain
    candidates = [name for name in table.names if _TIME_WORDS & {word.lower() for word in words(name)}]
    candidates = candidates or [name for name in table.names if unit_named(name, TIME_UNITS)]
    return _the_one(table, candidates, (), "--time-column")


def reading_column(table: Table, options: LogOptions) -> tuple[str, bool]:
    """The column of readings, and whether it holds energy rather than power."""
    if options.power_column:
        return table.require(options.power_column, "--power-column"), False
    if options.energy_column:
        return table.require(options.energy_column, "--energy-column"), True
    if power := _the_one(table, list(filter(is_power, table.names)), PLAIN_POWER, "--power-column"):
        return power, False
    if energy := _the_one(table, list(filter(is_energy, table.names)), PLAIN_ENERGY, "--energy-column"):
        return energy, True
    if value := table.find("value", "reading"):
        return value, bool(options.energy_unit or options.energy_kind)
    raise HpctuneError(
        f"{table.file_name} has no column that looks like power or energy, only "
        f"{listed(table.names) or 'none'}: name one with --power-column or --energy-column."
    )


def _the_one(table: Table, candidates: list[str], plain: tuple[str, ...], flag: str) -> str | None:
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    if (found := table.find(*plain)) in candidates:
        return found
    raise HpctuneError(
        f"{table.file_name} has several such columns, {listed(candidates)}: choose with {flag}."
    )
