"""Reads a power log of any known format into arrays."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from hpctune.model.errors import HpctuneError
from hpctune.store.power_logs import columns
from hpctune.store.power_logs.formats import FORMATS
from hpctune.store.power_logs.formats.reading import ParsedLog
from hpctune.store.power_logs.options import LogOptions
from hpctune.store.power_logs.samples import Floats, Indices, Samples, groups, is_simulated, selected
from hpctune.store.power_logs.source import Source, stem_of
from hpctune.store.power_logs.table import Table, listed

# Columns that tell one series from another, where a table holds several.
SERIES = (
    "metric_id", "metric", "sensor", "domain", "meter", "channel", "outlet", "socket", "package", "gpu",
    "gpu_id", "index", "uuid", "pci.bus_id", "trace_id", "session_id",
)  # fmt: skip
_NO_OPTIONS = LogOptions()


@dataclass(frozen=True)
class LoggedPower:
    """One node's samples. Times rise strictly and count from the file's first sample; NaN is a gap."""

    time_s: Floats
    watts: Floats
    node: str  # the file's name, where it names no node
    source: str  # the format and the column that was read
    notices: list[str]  # what had to be assumed or mended
    simulated: bool = False  # only the power of a run on the virtual node is


def read_power_logs(path: Path | str, options: LogOptions = _NO_OPTIONS) -> list[LoggedPower]:
    """One log for each node in the file."""
    source = Source(path)
    format_name, reading = _recognised(source)
    options = _merged(options, reading.defaults)
    table = selected(Table(reading.frame, source.name, options.decimal), options.where)
    table, chosen = _power_rows(table)
    samples = Samples(table, options)
    series = {}
    for node, rows in groups(table, table.find(*columns.NODE)).items():
        _refuse_interleaved(table, rows, samples)
        series[node] = samples.series(rows)[:2]
    series = {node: found for node, found in series.items() if len(found[0])} or {
        "": (np.empty(0), np.empty(0))
    }
    origin_s = min((time_s[0] for time_s, _ in series.values() if len(time_s)), default=0.0)
    notices = chosen + samples.notices
    if samples.time_column is None and options.period_s == reading.defaults.period_s:
        notices.append(
            f"The log has no times: {options.period_s:g} s a sample is assumed; --period changes that"
        )
    described = ", ".join([format_name, samples.column, *options.where])
    simulated = is_simulated(table)
    return [
        # Unix times lose their last digits in a float, so round to what a log can hold.
        LoggedPower(_rounded(time_s - origin_s), watts, node or stem_of(path), described, notices, simulated)
        for node, (time_s, watts) in series.items()
    ]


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


def _power_rows(table: Table) -> tuple[Table, list[str]]:
    """In a table with a row for each of many metrics, the rows of the one that is a power."""
    if name := table.find("metric_id", "metric", "sensor"):
        metrics = table.strings(name)
        powers = list(filter(columns.is_power, metrics.unique()))
        if len(powers) == 1 and metrics.nunique() > 1:
            return table.only(metrics == powers[0]), [f"Only the rows of {powers[0]!r} are read"]
    return table, []


def _refuse_interleaved(table: Table, rows: Indices, samples: Samples) -> None:
    """Several meters read as one would give a trace that none of them saw."""
    named = set(filter(None, map(table.find, SERIES)))
    moments = len(np.unique(samples.time_s[rows]))
    repeats = samples.time_column is not None and 1 < moments <= 0.6 * len(rows)
    part = Table(table.frame.iloc[rows], table.file_name)
    for name in table.names:
        if name in (samples.column, samples.time_column) or not (name in named or repeats):
            continue
        counts = part.present(name).value_counts(sort=False)
        if name in named:
            spellings = counts.index.str.normalize("NFKC").str.casefold()
            several = 1 < spellings.nunique() <= len(rows) / 2
        else:  # some other column that has each of its values once at nearly every time
            several = len(counts) > 1 and bool(counts.between(0.9 * moments, moments).all())
        if several:
            raise HpctuneError(
                f"{table.file_name} holds several series, with {name!r} being {listed(counts.index)}: "
                f"choose one with --where {f'{name}={counts.index[0]}'[:100]!r}."
            )
