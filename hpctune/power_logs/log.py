"""Reads a power log of any known format into arrays, a piece at a time."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from hpctune.phases.series import Floats
from hpctune.power_logs import columns, long_tables
from hpctune.power_logs.averaging import Averaged, AveragedSeries
from hpctune.power_logs.formats import FORMATS
from hpctune.power_logs.formats.reading import ParsedLog
from hpctune.power_logs.gathering import GatheredSeries, Parts
from hpctune.power_logs.metered_rows import RowChoice
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source, stem_of
from hpctune.power_logs.table import Table, listed

_NO_OPTIONS = LogOptions()


@dataclass(frozen=True)
class LoggedPower:
    """One series' samples. Times rise strictly and count from the file's first sample; NaN is a gap."""

    time_s: Floats
    watts: Floats
    node: str  # with its series, where there are several; the file's name, where it names neither
    source: str  # the format and the column that was read
    notices: list[str]  # what had to be assumed or mended
    simulated: bool = False  # only the power of a run on the virtual node is
    is_series: bool = False  # one of several series of a node, such as a GPU
    averaged: Averaged | None = None  # of a long log, whose `watts` are means
    parts: dict[str, Floats] = field(default_factory=dict)  # the watts of its GPUs, DRAM or packages


def read_power_logs(
    path: Path | str, options: LogOptions = _NO_OPTIONS, longest_step_s: float = math.inf
) -> list[LoggedPower]:
    """One log for each series of each node in the file, or their sum.

    A long log is averaged down, but never to steps of more than `longest_step_s`.
    """
    with Source(path) as source:
        format_name, parsed = _recognised(source)
        options = _merged(options, parsed.defaults)
        title = source.title if format_name == "table" else ""
        choice = RowChoice(source.name, options, parsed.is_tagged)
        gathered = None
        for frame in parsed.pieces:
            table, replaces = choice.take(Table(frame, source.name, options.decimal, title))
            if replaces:
                gathered = GatheredSeries(table, options, choice, parsed.is_tagged, longest_step_s)
            if gathered and len(table):
                gathered.add(table)
    choice.check()
    assert gathered
    series, parts, by = gathered.finish()
    gathered.samples.check((each.watts for each in series.values()), choice.columns[0])

    notices = choice.notices
    is_series = bool(by) and not options.sum
    if options.sum and len(series) > 1:
        series, parts, told = _summed(series, source.name)
        notices += told
    elif long_tables.PLACE in by:
        notices.append(
            f"Each time has several rows, which are read as {len(series)} series; --sum adds them up"
        )
    elif by:
        picks = "--power-column" if len(choice.columns) > 1 else "--where"
        notices.append(
            f"The log holds {len(series)} series, by {listed(map(columns.bare, by))}; "
            f"--sum adds them up, and {picks} picks one"
        )
    notices += gathered.samples.notices
    if gathered.samples.time_column is None and options.period_s == parsed.defaults.period_s:
        notices.append(
            f"The log has no times: {options.period_s:g} s a sample is assumed; --period changes that"
        )
    described = ", ".join([format_name, choice.columns[0], *options.where])
    origin_s = min(each.time_s[0] for each in series.values())
    return [
        LoggedPower(
            _rounded(time_s - origin_s),
            watts,
            name or stem_of(path),
            described,
            notices,
            gathered.simulated,
            is_series,
            averaged and averaged._replace(last_s=round(float(averaged.last_s - origin_s), 6)),
            parts.get(name, {}),
        )
        for name, (time_s, watts, averaged) in series.items()
    ]


def _summed(
    series: dict[str, AveragedSeries], file_name: str
) -> tuple[dict[str, AveragedSeries], Parts, list[str]]:
    """The sum as the only series, its parts, and what to tell of it."""
    read = {name: each for name, each in series.items() if not np.isnan(each.watts).all()}
    finest, watts = long_tables.added([each[:2] for each in read.values()], file_name)
    time_s, _, averaged = list(read.values())[finest]
    if averaged:
        averaged = averaged._replace(
            mean_w=float(np.average(watts[~np.isnan(watts)], weights=averaged.held_s[~np.isnan(watts)]))
        )
    parts: dict[str, Floats] = {}
    for name, each in read.items():
        if part := columns.part_named(name):
            parts[part] = parts.get(part, 0.0) + long_tables.at_times(each.time_s, each.watts, time_s)
    told = [f"{len(read)} series are added up: {listed(read)}"]
    if len(read) < len(series):
        told.append(f"The sum lacks {listed(name for name in series if name not in read)}, with no reading")
    return {"": AveragedSeries(time_s, watts, averaged)}, {"": parts if len(parts) > 1 else {}}, told


def _rounded(time_s: Floats) -> Floats:
    """Unix times lose their last digits in a float, so round to what a log can hold."""
    rounded = np.round(time_s, 6)
    return rounded if (np.diff(rounded) > 0).all() else time_s


def _recognised(source: Source) -> tuple[str, ParsedLog]:
    for name, read in FORMATS.items():
        if reading := read(source):
            return name, reading
    return "table", ParsedLog(source.frames())


def _merged(given: LogOptions, defaults: LogOptions) -> LogOptions:
    if given.power_column or given.energy_column:
        defaults = replace(defaults, power_column=None, energy_column=None)
    if given.where:
        defaults = replace(defaults, where=())
    return replace(defaults, **{name: value for name, value in asdict(given).items() if value})
