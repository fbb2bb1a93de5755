"""What a user can say about a power log that the file does not."""

from dataclasses import dataclass

from hpctune.model.errors import HpctuneError

# These give each unit in seconds, watts or joules.
TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
POWER_UNITS = {"W": 1.0, "mW": 1e-3, "uW": 1e-6, "kW": 1e3, "MW": 1e6}
ENERGY_UNITS = {
    "J": 1.0,
    "mJ": 1e-3,
    "uJ": 1e-6,
    "kJ": 1e3,
    "MJ": 1e6,
    "mWh": 3.6,
    "Wh": 3600.0,
    "kWh": 3.6e6,
}
ENERGY_KINDS = ("counter", "interval")
MIN_PERIOD_S, MAX_PERIOD_S = 1e-6, 1e6

_SPELLED_OUT = {
    "sec": "s", "second": "s", "msec": "ms", "milli": "ms", "millisecond": "ms", "usec": "us",
    "microsecond": "us", "nsec": "ns", "nanosecond": "ns", "minute": "min", "hour": "h", "day": "d",
    "watt": "W", "milliwatt": "mW", "microwatt": "uW", "kilowatt": "kW", "megawatt": "MW",
    "joule": "J", "millijoule": "mJ", "microjoule": "uJ", "kilojoule": "kJ",
}  # fmt: skip


def unit_named(word: str, units: dict[str, float]) -> str | None:
    """The unit that a word spells. Letter case counts only where it tells two units apart."""
    word = word.replace("µ", "u").replace("μ", "u")
    word = _SPELLED_OUT.get(word.lower().removesuffix("s"), word)
    return word if word in units else next((unit for unit in units if unit.lower() == word.lower()), None)


@dataclass(frozen=True)
class LogOptions:
    """Each option is needed only where the file is ambiguous."""

    time_column: str | None = None
    power_column: str | None = None
    energy_column: str | None = None
    time_unit: str | None = None
    power_unit: str | None = None
    energy_unit: str | None = None
    energy_kind: str | None = None  # a running counter, or each interval's own energy
    period_s: float | None = None  # for a log with no times
    where: tuple[str, ...] = ()  # COLUMN=VALUE: read only those rows
    decimal: str | None = None
    time_format: str | None = None  # as for strptime
    sum: bool = False  # add up the log's series

    def __post_init__(self) -> None:
        for flag, unit, units in (
            ("--time-unit", self.time_unit, TIME_UNITS),
            ("--power-unit", self.power_unit, POWER_UNITS),
            ("--energy-unit", self.energy_unit, ENERGY_UNITS),
        ):
            if unit and not unit_named(unit, units):
                raise HpctuneError(f"{flag} cannot be {unit!r}: give one of {', '.join(units)}.")
        if self.energy_kind not in (None, *ENERGY_KINDS):
            raise HpctuneError(f"--energy-kind cannot be {self.energy_kind!r}: give counter or interval.")
        if self.decimal not in (None, ".", ","):
            raise HpctuneError(f"--decimal cannot be {self.decimal!r}: give '.' or ','.")
        if self.period_s is not None and not MIN_PERIOD_S <= self.period_s <= MAX_PERIOD_S:
            raise HpctuneError("--period must be from 0.000001 to 1000000 seconds.")
        if self.power_column and self.energy_column:
            raise HpctuneError("give --power-column or --energy-column, not both.")
        for condition in self.where:
            if "=" not in condition:
                raise HpctuneError(f"--where cannot be {condition!r}: write it as COLUMN=VALUE.")


NO_OPTIONS = LogOptions()
