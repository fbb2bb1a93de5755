"""Which column holds the time, the power or the energy, and in which unit."""

import re

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.options import ENERGY_UNITS, POWER_UNITS, TIME_UNITS, LogOptions, unit_named
from hpctune.power_logs.table import Table, listed

# Where several columns could be meant, these names win, in this order.
PLAIN_TIME = ("t_s", "timestamp", "time_s", "time", "datetime", "t", "ts", "elapsed", "seconds")
PLAIN_POWER = ("watts", "power", "power_w", "power_watts", "total_power", "node_power")
PLAIN_ENERGY = ("joules", "energy", "energy_j")
NODE = ("node", "nodename", "host", "hostname", "device_id")
METRIC = ("metric_id", "metric", "metric_name", "sensor", "measurement", "field", "name")
VALUE = ("value", "reading")

# Of many columns, those with these words are the likeliest to be wanted, in this order.
_WIDE_WORDS = ({"total", "node", "system", "psys", "input"}, {"package", "pkg", "socket", "board", "draw"})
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


def bare(name: str) -> str:
    """A column's name without the unit that a row below the header gave it."""
    return name.rpartition(" [")[0] or name


def unit_column(table: Table, name: str) -> str | None:
    return table.find(f"{name} unit", f"{name} units", "unit", "units", "uom")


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
    if elapsed := next((name for name in table.names if "elapsed" in name.lower()), None):
        return elapsed
    candidates = [name for name in table.names if _TIME_WORDS & {word.lower() for word in words(name)}]
    candidates = candidates or [name for name in table.names if unit_named(name, TIME_UNITS)]
    return _the_one(table, candidates, (), "--time-column")


def reading_columns(table: Table, options: LogOptions) -> tuple[list[str], bool]:
    """The column of readings, or those that `--sum` adds up, and whether they hold energy."""
    if options.power_column:
        return [table.require(options.power_column, "--power-column")], False
    if options.energy_column:
        return [table.require(options.energy_column, "--energy-column")], True
    for test, plain, flag in (
        (is_power, PLAIN_POWER, "--power-column"),
        (is_energy, PLAIN_ENERGY, "--energy-column"),
    ):
        named = list(filter(test, table.names))
        # With no numbers anywhere, reading the plainest column says best what is wrong with it.
        candidates = list(filter(table.holds_numbers, named)) or [
            name for name in named if name == table.find(*plain)
        ]
        if options.sum and len(candidates) > 1 and table.find(*plain) not in candidates:
            return candidates, test is is_energy
        if found := _the_one(table, sorted(candidates, key=_unlikeliness), plain, flag):
            return [found], test is is_energy
    if value := table.find(*VALUE):
        described_by = unit_column(table, value) or table.find(*METRIC)
        in_energy_units = described_by and all(map(is_energy, table.strings(described_by).unique()))
        return [value], bool(options.energy_unit or options.energy_kind or in_energy_units)
    raise HpctuneError(
        f"{table.file_name} has no column of numbers that looks like power or energy, only "
        f"{listed(name for name in table.names[:100] if table.holds_numbers(name)) or 'text'}: "
        "name one with --power-column or --energy-column."
    )


def _unlikeliness(name: str) -> tuple[int, bool]:
    """A whole node comes before a package, and that before its numbered parts."""
    own = {word.lower() for word in words(name)}
    reach = next((rank for rank, wide in enumerate(_WIDE_WORDS) if own & wide), len(_WIDE_WORDS))
    return reach, bool(re.search(r"\d", name))


def _the_one(table: Table, candidates: list[str], plain: tuple[str, ...], flag: str) -> str | None:
    if len(candidates) <= 1:
        return next(iter(candidates), None)
    if (found := table.find(*plain)) in candidates:
        return found
    raise HpctuneError(
        f"{table.file_name} has several such columns, {listed(candidates, 12)}: choose with {flag}"
        + ("." if flag == "--time-column" else ", or add them up with --sum.")
    )
