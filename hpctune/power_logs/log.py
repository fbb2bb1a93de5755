"""Reads a power log of any known format into arrays, a piece at a time."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from hpctune.phases.series import Floats
from hpctune.power_logs import columns, series_keys, sums
from hpctune.power_logs.averaging import Averaged, AveragedSeries
from hpctune.power_logs.collector import Parts, SeriesCollector
from hpctune.power_logs.formats import FORMATS
from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import NO_OPTIONS, LogOptions
from hpctune.power_logs.row_filter import RowFilter
from hpctune.power_logs.source import Source, stem_of
from hpctune.power_logs.table import Table, quoted_list


@dataclass(frozen=True)
class LoggedPower:
    """One series' samples. Times rise strictly and count from the file's first sample; NaN is a gap."""

    time_s: Floats
    watts: Floats
    node: str  # This names the node and the series, or else the file.
    source: str  # the format and the column that was read
    notices: list[str]  # These say what had to be assumed or repaired.
    simulated: bool = False  # Only the power of a run on the virtual node is simulated.
    is_series: bool = False  # one of several series of a node, such as a GPU
    averaged: Averaged | None = None  # A long log has this, and its `watts` are then means.
    parts: dict[str, Floats] = field(default_factory=dict)  # the watts of its GPUs, DRAM or packages


def read_power_logs(
    path: Path | str, options: LogOptions = NO_OPTIONS, longest_step_s: float = math.inf
) -> list[LoggedPower]:
    """One log for each series of each node in the file, or their sum.

    A long log is averaged down, but never to steps of more than `longest_step_s`.
    """
    with Source(path) as source:
        format_name, parsed = _parse(source)
        options = _with_defaults(options, parsed.defaults)
        title = source.title if format_name == "table" else ""
        row_filter = RowFilter(source.name, options, parsed.is_tagged)
        collector = None
        for frame in parsed.pieces:
            table, starts_over = row_filter.take(Table(frame, source.name, options.decimal, title))
            if starts_over:
                collector = SeriesCollector(table, options, row_filter, parsed.is_tagged, longest_step_s)
            if collector and len(table):
                collector.add(table)
    row_filter.check()
    assert collector
    series, parts, key_columns = collector.finish()
    collector.reader.check((each.watts for each in series.values()), row_filter.columns[0])

    notices = row_filter.notices
    if options.sum and len(series) > 1:
        series, parts = _summed(series, source.name, notices)
    elif key_columns:
        notices.append(_series_notice(len(series), key_columns, len(row_filter.columns)))
    notices += collector.reader.notices
    if collector.reader.time_column is None and options.period_s == parsed.defaults.period_s:
        notices.append(
            f"The log has no times: {options.period_s:g} s a sample is assumed; --period changes that"
        )
    origin_s = min(each.time_s[0] for each in series.values())
    return [
        LoggedPower(
            time_s=_rounded(time_s - origin_s),
            watts=watts,
            node=name or stem_of(path),
            source=", ".join([format_name, row_filter.columns[0], *options.where]),
            notices=notices,
            simulated=collector.simulated,
            is_series=bool(key_columns) and not options.sum,
            averaged=averaged and averaged._replace(last_s=round(float(averaged.last_s - origin_s), 6)),
            parts=parts.get(name, {}),
        )
        for name, (time_s, watts, averaged) in series.items()
    ]


def _series_notice(count: int, key_columns: list[str], reading_columns: int) -> str:
    if series_keys.POSITION in key_columns:
        return f"Each time has several rows, which are read as {count} series; --sum adds them up"
    return (
        f"The log holds {count} series, by {quoted_list(map(columns.without_unit, key_columns))}; "
        f"--sum adds them up, and {'--power-column' if reading_columns > 1 else '--where'} picks one"
    )


def _summed(
    series: dict[str, AveragedSeries], file_name: str, notices: list[str]
) -> tuple[dict[str, AveragedSeries], Parts]:
    """Gives the sum as the only series, and its parts. Adds to `notices`."""
    read = {name: each for name, each in series.items() if not np.isnan(each.watts).all()}
    finest, watts = sums.add_up([(each.time_s, each.watts) for each in read.values()], file_name)
    time_s, _, averaged = list(read.values())[finest]
    if averaged:
        known = ~np.isnan(watts)
        averaged = averaged._replace(mean_w=float(np.average(watts[known], weights=averaged.held_s[known])))
    parts: dict[str, Floats] = {}
    for name, each in read.items():
        if part := columns.part_named(name):
            parts[part] = parts.get(part, 0.0) + sums.at_times(each.time_s, each.watts, time_s)
    notices.append(f"{len(read)} series are added up: {quoted_list(read)}")
    if unread := [name for name in series if name not in read]:
        notices.append(f"The sum lacks {quoted_list(unread)}, with no reading")
    return {"": AveragedSeries(time_s, watts, averaged)}, {"": parts if len(parts) > 1 else {}}


def _rounded(time_s: Floats) -> Floats:
    """Unix times lose their last digits in a float, so round to what a log can hold."""
    rounded = np.round(time_s, 6)
    return rounded if (np.diff(rounded) > 0).all() else time_s


def _parse(source: Source) -> tuple[str, ParsedLog]:
    for name, read in FORMATS.items():
        if parsed := read(source):
            return name, parsed
    return "table", ParsedLog(source.frames())


def _with_defaults(given: LogOptions, defaults: LogOptions) -> LogOptions:
    if given.power_column or given.energy_column:
        defaults = replace(defaults, power_column=None, energy_column=None)
    if given.where:
        defaults = replace(defaults, where=())
    return replace(defaults, **{name: value for name, value in asdict(given).items() if value})
