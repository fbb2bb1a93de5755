"""Figures as people read them. A figure that is missing is never shown as zero."""

import math

from hpctune.analysis.verdict import interval_in_words
from hpctune.model.account import Estimate
from hpctune.model.settings import Setting
from hpctune.model.text import plain

NOT_MEASURED = "not measured"
JOULES_PER_KWH = 3.6e6
_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1.0, "m": 1e-3, "µ": 1e-6, "n": 1e-9, "p": 1e-12}


def significant(value: float, digits: int = 3) -> str:
    """At least this many digits, with no exponent."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(0, decimals)}f}"


def _prefixed(value: float | None, unit: str) -> str:
    if value is None:
        return NOT_MEASURED
    for prefix, scale in _PREFIXES.items():
        if abs(value) >= 0.9995 * scale:
            return f"{significant(value / scale)} {prefix}{unit}"
    return f"{value:.3g} {unit}"


def joules(energy_j: float | None) -> str:
    return _prefixed(energy_j, "J")


def watts(power_w: float | None) -> str:
    return _prefixed(power_w, "W")


def watt_hours(energy_j: float | None) -> str:
    return _prefixed(None if energy_j is None else energy_j / 3600, "Wh")


def duration(seconds: float) -> str:
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    if round(seconds) < 3600:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))


def about(seconds: float) -> str:
    """A rough duration."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def share(part: float | None, whole: float | None) -> str:
    return "" if part is None or not whole else f"{min(1.0, part / whole):.1%}"


def interval(estimate: Estimate) -> str:
    return f"{estimate.percent:z.1f}% {interval_in_words(estimate)}"


def gigahertz(mhz: int | None) -> str:
    return "own" if not mhz else f"{mhz / 1000:.{1 if mhz % 100 == 0 else 2}f}"


def clocks(setting: Setting) -> str:
    """Such as "core 2.4, uncore 1.8 GHz"."""
    named = ", ".join(f"{plain(axis)} {gigahertz(mhz)}" for axis, mhz in setting.items())
    return f"{named} GHz" if named else "the node's own clocks"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def marked(text: str, simulated: bool) -> str:
    return f"{text} (simulated)" if simulated else text
