"""Reads a power log of any known format into arrays."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns, long_tables
from hpctune.power_logs.formats import FORMATS
from hpctune.power_logs.formats.reading import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.samples import Floats, Samples, groups, is_simulated, metered_rows, selected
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


def read_power_logs(path: Path | str, options: LogOptions = _NO_OPTIONS) -> list[LoggedPower]:
    """One log for each series of each node in the file, or their sum."""
    source = Source(path)
    format_name, reading = _recognised(source)
    options = _merged(options, reading.defaults)
    title = source.title if format_name == "table" else ""
    table, chosen = metered_rows(
        selected(Table(reading.frame, source.name, options.decimal, title), options.where)
    )
    del source  # its bytes and text are as large as the table
    samples = Samples(table, options)
    series, told = _series(table, samples, options)
    is_series = bool(told) and not options.sum
    origin_s = min((time_s[0] for time_s, _ in series.values() if len(time_s)), default=0.0)
    notices = chosen + told + samples.notices
    if samples.time_column is None and options.period_s == reading.defaults.period_s:
        notices.append(
            f"The log has no times: {options.period_s:g} s a sample is assumed; --period changes that"
        )
    described = ", ".join([format_name, samples.column, *options.where])
    simulated = is_simulated(table)
    return [
        # Unix times lose their last digits in a float, so round to what a log can hold.
        LoggedPower(
            _rounded(time_s - origin_s),
            watts,
            node or stem_of(path),
            described,
            notices,
            simulated,
            is_series,
        )
        for node, (time_s, watts) in series.items()
    ]


def _series(
    table: Table, samples: Samples, options: LogOptions
) -> tuple[dict[str, tuple[Floats, Floats]], list[str]]:
    """Times and watts by name, and what to tell of them."""
    node = table.find(*columns.NODE)
    names = table.identities(node) if node else None
    owner = np.zeros(len(table), np.intp) if names is None else pd.factorize(names)[0]
    if keys := long_tables.split(table, samples, owner, [node]):
        own = long_tables.series_names(table, keys)
        names = own if names is None else names + " " + own
    rows = {"": np.arange(len(table))} if names is None else groups(names)
    series = {name: found[:2] for name in rows if len((found := samples.series(rows[name]))[0])}
    if not series:
        raise HpctuneError(f"{table.file_name} has one row of energy, and power takes two: log for longer.")
    samples.question_unit(watts for _, watts in series.values())
    if options.sum and len(series) > 1:
        read = {name: found for name, found in series.items() if not np.isnan(found[1]).all()} or series
        finest, watts = long_tables.added(list(read.values()), table.file_name)
        told = [f"{len(read)} series are added up: {listed(read)}"]
        if len(read) < len(series):
            told.append(
                f"The sum lacks {listed(name for name in series if name not in read)}, with no reading"
            )
        return {"": (list(read.values())[finest][0], watts)}, told
    if long_tables.PLACE in keys:
        return series, [
            f"Each time has several rows, which are read as {len(series)} series; --sum adds them up"
        ]
    if keys:
        by = listed(map(columns.bare, keys))
        return series, [
            f"The log holds {len(series)} series, by {by}; --sum adds them up, and --where picks one"
        ]
    return series, []


def _rounded(time_s: Floats) -> Floats:
    rounded = np.round(time_s, 6)
    return rounded if (np.diff(rounded) > 0).all() else time_s


def _recognised(source: Source) -> tuple[str, ParsedLog]:
    for name, read in FORMATS.items():
        if reading := read(source):
            return name, reading
    return "table", ParsedLog(source.frame)


def _merged(given: LogOptions, defaults: LogOptions) -> LogOptions:
    if given.power_column or given.energy_column:
        defaults = replace(defaults, power_column=None, energy_column=None)
    if given.where:
        defaults = replace(defaults, where=())
    return replace(defaults, **{name: value for name, value in asdict(given).items() if value})
