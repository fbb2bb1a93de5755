"""A column of times as seconds: numbers in any unit, dates, or times of day."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.options import TIME_UNITS, LogOptions, unit_named
from hpctune.power_logs.quantities import unit_in
from hpctune.power_logs.table import Table

DAY_S = 86_400
_LARGEST = 1e30  # Below this, no unit can overflow.
_UNIX_YEARS_S = (6e8, 4.2e9)  # 1989 to 2103
_SPREADSHEET_YEARS_D = (32_000, 73_000)  # the same, as a spreadsheet counts days

_TIME_OF_DAY = r"\d{1,3}:\d\d:\d\d(?:[.,]\d+)?"
_CLOCK = rf"(?:(\d+)(?:-| days?,? ))?({_TIME_OF_DAY}) ?([AaPp])?(?:[Mm])?"  # days, time, half of the day
# What tools write, and how it reads once respelled. The first value decides which of these apply.
_RESPELLINGS = (
    (r"^\[(.*)\]$", r"\1"),
    (r"^(\d{4})[-_.]?(\d\d)[-_.]?(\d\d)[-_.T ](\d\d)[-_:.h]?(\d\d)[-_:.m]?(\d\d)s?", r"\1-\2-\3 \4:\5:\6"),
    (r"^(20\d\d)([01]\d)([0-3]\d)([0-2]\d)([0-5]\d)([0-5]\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(?:[_,]?(\d+)|-(\d{3}|\d{6}))(Z?)$", r"\1.\2\3\4"),  # a fraction
    (r"^(\d\d)/([A-Za-z]{3})/(\d{4}):", r"\1 \2 \3 "),  # web servers
    (r"^([A-Za-z]{3} +\d\d?) (\d\d:\d\d:[\d.]+)$", r"\1 2000 \2"),  # syslog, with a leap year added
    (r"([-+]\d{4}) [A-Z]{3,4}$", r"\1"),  # Go, which names the zone twice
    (r"^(\d\d:\d\d[.,]\d+)$", r"0:\1"),  # spreadsheets, which drop the hour
)
# HWiNFO and AMD uProf leave out leading zeros, and some tools put a colon before the milliseconds.
_UNPADDED = (
    (r":(\d)\b", r":0\1"),
    (r"(\d:\d\d:\d\d):(\d\d)$", r"\1:0\2"),
    (r"(\d:\d\d:\d\d):(\d)", r"\1.\2"),
)
_DAY_AND_MONTH = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d\d)\b,?"
_ZONE_NAME = r"(:\d\d(?:\.\d+)?(?: [AP]M)?) (?:[A-Z]{2,3}T|UTC|MSK)\b"  # as `date` writes it
_GIVE_FORMAT = "correct it, or give --time-format"


def read_seconds(table: Table, name: str, options: LogOptions) -> NDArray[np.float64]:
    """Seconds from an arbitrary origin; NaN where a row has no time."""
    kind = table.frame[name].dtype.kind
    if kind == "M":
        seconds = _unix_s(pd.to_datetime(table.frame[name], utc=True))
    elif kind == "m":
        seconds = pd.to_timedelta(table.frame[name]).dt.total_seconds()
    elif not options.time_format and (iso_s := _from_iso_dates(table, name)) is not None:
        return iso_s
    elif options.time_format:
        seconds = _from_dates(table, name, table.present(name), options.time_format)
    elif (compact := _compact_date_and_time(table, name)) is not None:
        seconds = _from_any_dates(table, name, _respelled(compact))
    else:
        first = _respelled(table.first(name))
        if first.empty or not re.search(r":|\d[-/]\d", first.iloc[0]):
            return _from_numbers(table, name, options.time_unit)
        written = _respelled(table.present(name))
        if re.fullmatch(_CLOCK, written.iloc[0]) and not table.find("date"):
            seconds = _from_times_of_day(table, name, written)
        else:
            seconds = _from_any_dates(table, name, written)
    return np.array(seconds.reindex(table.frame.index), np.float64)


def _from_iso_dates(table: Table, name: str) -> NDArray[np.float64] | None:
    """Arrow reads the commonest kind of date fastest. Gives None if the column holds anything else."""
    first = str(table.frame[name].iloc[0])
    if not re.match(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:", first):
        return None
    dates = pc.replace_substring(pa.array(table.strings(name)), "/", "-")
    try:
        moments = dates.cast(pa.timestamp("ns", "UTC" if re.search("[-+Z]", first[10:]) else None))
    except pa.ArrowInvalid:
        return None
    whole_s, rest_ns = np.divmod(np.asarray(moments.cast(pa.int64())), 10**9)
    return np.asarray(whole_s + rest_ns / 1e9)


def _compact_date_and_time(table: Table, name: str) -> "pd.Series[str] | None":
    """For a date such as 20240304 in one column, and a time such as 095959.5 in another."""
    date = table.find("date")
    if not date or date == name or not re.fullmatch(r"20\d\d[01]\d[0-3]\d", "".join(table.first(date))):
        return None
    clock = table.present(name)
    if not len(clock) or not clock.str.fullmatch(r"[0-2]\d[0-5]\d[0-5]\d(?:[.,]\d+)?").all():
        return None
    return table.strings(date)[clock.index] + " " + clock


def _respelled(written: "pd.Series[str]") -> "pd.Series[str]":
    for pattern, spelling in _RESPELLINGS:
        if len(written) and re.search(pattern, written.iloc[0]):
            written = written.str.replace(pattern, spelling, regex=True)
    for pattern, spelling in _UNPADDED:
        written = written.str.replace(pattern, spelling, regex=True)
    return written


def _from_numbers(table: Table, name: str, unit: str | None) -> NDArray[np.float64]:
    suffix = table.suffixes(name, TIME_UNITS)[:1]
    values = table.numbers(name, suffix)
    table.refuse(name, pd.Series(np.abs(values) > _LARGEST), "is too large a number")
    unit = unit_named(unit or "".join(suffix), TIME_UNITS) or unit_in(name, TIME_UNITS)
    if unit:
        return values * TIME_UNITS[unit]
    known = np.sort(values[~np.isnan(values)])
    known = known[np.diff(known, prepend=-np.inf) > 0]
    if len(known) < 2:
        return values
    for scale in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_YEARS_S[0] < known[len(known) // 2] * scale < _UNIX_YEARS_S[1]:
            return np.where(values == 0, np.nan, values * scale)  # A logger with no time to give writes 0.
    could_be_days = _SPREADSHEET_YEARS_D[0] < known[0] < _SPREADSHEET_YEARS_D[1]
    if could_be_days and np.median(np.diff(known)) < 0.05:
        advice = "give --time-unit (d for a spreadsheet's serial dates)"
    elif known[0] > _UNIX_YEARS_S[1]:
        advice = "give --time-format if they are dates, such as '%y%m%d%H%M%S.%f', or else --time-unit"
    else:
        return values
    raise HpctuneError(
        f"{table.file_name}: the unit of {name!r} is unclear, with times like {known[0]}: {advice}."
    )


def _from_times_of_day(table: Table, name: str, written: "pd.Series[str]") -> "pd.Series[float]":
    table.refuse(name, ~written.str.fullmatch(_CLOCK), "is not a time of day", _GIVE_FORMAT)
    days, clock, half = (written.str.replace(f"^{_CLOCK}$", rf"\{part}", regex=True) for part in (1, 2, 3))
    seconds = pd.to_timedelta(clock.str.replace(",", ".")).dt.total_seconds()
    seconds = seconds.where(half == "", seconds % (DAY_S / 2))
    seconds[half.str.lower() == "p"] += DAY_S / 2
    if (days != "").any():
        return seconds + DAY_S * ("0" + days).astype(float)
    period_s = 3600 if table.first(name).iloc[0].count(":") == 1 else DAY_S
    # The clock wraps at midnight, or on the hour if the log has only minutes and seconds.
    return pd.Series(np.unwrap(seconds, period=period_s), written.index)


def _from_any_dates(table: Table, name: str, written: "pd.Series[str]") -> "pd.Series[float]":
    if (date := table.find("date")) and re.match(_TIME_OF_DAY, written.iloc[0]):
        written = _respelled(table.strings(date)[written.index] + " " + written)
    if re.search(_ZONE_NAME, written.iloc[0]):  # Only differences matter, and summer time is an hour ahead.
        summer = written.str.contains(r" (?:[A-Z]{1,2}DT|[CEMW]EST|BST)\b")
        written = written.str.replace(_ZONE_NAME, r"\1", regex=True) + np.where(summer, " +0100", " +0000")
    written = written.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if not re.match(_DAY_AND_MONTH, written.iloc[0]):
        return _from_dates(table, name, written, None)
    written = written.str.replace(r"^(\d\d?)[./-](\d\d?)[./-](\d\d)\b", r"\1/\2/20\3", regex=True)
    day_first, month_first = (
        _parsed(written.str.replace(_DAY_AND_MONTH, order, regex=True), _year_first(written))
        for order in (r"\3-\2-\1", r"\3-\1-\2")
    )
    if day_first.notna().all() and month_first.notna().all():
        # Within one day, both orders give the same steps.
        unclear = (day_first.diff() - month_first.diff()).abs() > 1
        for seconds in day_first, month_first:
            if (seconds.diff()[unclear].abs() < 3600).all():  # Only this order runs on through midnight.
                return seconds
        fix = "give --time-format, such as '%d/%m/%Y %H:%M:%S'"
        table.refuse(name, unclear, "may have the day or the month first", fix)
    seconds = min(day_first, month_first, key=lambda found: found.isna().sum())
    table.refuse(name, seconds.isna(), "is not a date and time", _GIVE_FORMAT)
    return seconds


def _year_first(written: "pd.Series[str]") -> str:
    """The format of dates that begin with the year. "mixed" is the slow way, for what ISO 8601 lacks."""
    return "mixed" if re.search("[A-Za-z]{2}", written.iloc[0]) else "ISO8601"


def _from_dates(table: Table, name: str, written: "pd.Series[str]", form: str | None) -> "pd.Series[float]":
    if not form:
        table.refuse(name, ~written.str.contains(r"\d{4}"), "is not a date and time", _GIVE_FORMAT)
        form = _year_first(written) if re.match(r"\d{4}\D?\d\d", written.iloc[0]) else "mixed"
    seconds = _parsed(written, form)
    table.refuse(name, seconds.isna(), "is not a date and time", _GIVE_FORMAT)
    return seconds


def _parsed(written: "pd.Series[str]", form: str) -> "pd.Series[float]":
    try:
        with warnings.catch_warnings(action="ignore"):  # Unknown zone names cancel out in differences.
            return _unix_s(pd.to_datetime(written, format=form, utc=True, errors="coerce"))
    except (ValueError, re.error) as error:
        raise HpctuneError(f"cannot read times as {form!r} ({error}): correct --time-format.") from error


def _unix_s(moments: "pd.Series[pd.Timestamp]") -> "pd.Series[float]":
    return (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
