"""What a name says of its numbers: whether they are power, energy or something else, and their unit."""

import re
from enum import IntEnum
from functools import lru_cache

from hpctune.power_logs.options import ENERGY_UNITS, POWER_UNITS, unit_named

_POWER_WORDS = {"power", "pwr", "wattage"}
# These make a name no reading, wherever they stand in it.
_NOT_A_READING = {
    "limit", "cap", "max", "min", "factor", "state", "unit", "units", "reactive", "apparent", "capacity",
    "threshold", "maximum", "minimum", "status", "violation", "budget", "price", "cost",
}  # fmt: skip
_OTHER_WORDS = {
    "voltage", "volt", "volts", "vrms", "mv", "kv", "current", "amp", "amps", "ampere", "amperes", "irms",
    "ma", "va", "kva", "var", "kvar", "pf", "temp", "temperature", "celsius", "degrees", "fahrenheit", "fan",
    "speed", "rpm", "frequency", "freq", "clock", "hz", "hertz", "khz", "mhz", "ghz", "percent", "pct",
    "ratio", "efficiency", "util", "utilization", "utilisation", "humidity", "bytes", "mib", "seconds",
    "hours", "count", "errors", "redundancy", "mode", "policy", "good",
}  # fmt: skip
# These count only as a whole name, since `power_a` is the power of one phase.
_OTHER_SYMBOLS = {"V", "A", "U", "I", "C", "°C", "°F", "%"}
# NVIDIA's exporter states these units only in its help text.
_KNOWN_UNITS = {"DCGM_FI_DEV_POWER_USAGE": "W", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": "mJ"}


class Quantity(IntEnum):
    """Where a table holds several quantities, only the last in this order is read."""

    OTHER = 0
    UNKNOWN = 1
    ENERGY = 2
    POWER = 3

    @property
    def units(self) -> dict[str, float]:
        return ENERGY_UNITS if self == Quantity.ENERGY else POWER_UNITS


def words(name: str) -> list[str]:
    """`PkgWatt [mW]` is Pkg, Watt, mW."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=Watt)", " ", name))


def _metric_words(name: str) -> list[str]:
    """The words of a name, without the labels of `watts{node="w1"}`."""
    if "{" in name:
        inside = re.search(r'__name__="([^"]*)"', name)
        name = inside[1] if inside else re.sub(r"\{.*\}", "", name)
    name = re.sub(r"(?i)(kilo|milli|)watt[-_ ]?hours?", lambda found: found[1][:1].lower() + "Wh", name)
    if unit := _KNOWN_UNITS.get(name.strip()):
        return [unit]
    # POWER_MW is milliwatts: a name in capitals has lost the difference, and no node draws megawatts.
    return words(name.lower() if name.isupper() else name)


def unit_in(name: str, units: dict[str, float]) -> str | None:
    """The unit that a name gives. The last one counts: `watts [kW]` is in kilowatts."""
    return next(filter(None, (unit_named(word, units) for word in reversed(_metric_words(name)))), None)


def is_no_reading(name: str) -> bool:
    return any(word.lower() in _NOT_A_READING for word in _metric_words(name))


@lru_cache(maxsize=1 << 16)
def quantity_of(name: str) -> Quantity:
    """A unit decides. Failing that the last noun does, as in `current power` and `power supply current`."""
    own = [word.lower() for word in _metric_words(name)]
    if name.strip() in _OTHER_SYMBOLS or is_no_reading(name):
        return Quantity.OTHER
    if unit_in(name, ENERGY_UNITS):
        return Quantity.ENERGY
    if unit_in(name, POWER_UNITS) or name.strip() == "P":
        return Quantity.POWER
    for word in reversed(own):
        if word in _POWER_WORDS:
            return Quantity.POWER
        if word == "energy":
            return Quantity.ENERGY
        if word in _OTHER_WORDS:
            return Quantity.OTHER
    return Quantity.UNKNOWN
