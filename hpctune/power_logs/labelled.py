"""Reads labelled sets: power traces whose kernels are known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats
from hpctune.power_logs import columns, long_tables
from hpctune.power_logs.metered_rows import RowChoice
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.samples import Rows, Samples, groups, is_simulated
from hpctune.power_logs.source import stem_of
from hpctune.power_logs.table import listed, read_table

MAX_LABEL_LENGTH = 500
_NO_OPTIONS = LogOptions()


@dataclass(frozen=True)
class LabelledTrace:
    """One run of a kernel, or one recording of several. Times count from its first sample."""

    trace_id: str
    time_s: Floats
    watts: Floats
    labels: NDArray[np.str_]  # one for each sample; empty where a recording's point has none
    machine: str = ""
    simulated: bool = False


def read_labelled(
    path: Path | str, options: LogOptions = _NO_OPTIONS, notify: Callable[[str], None] = lambda _: None
) -> list[LabelledTrace]:
    """The file's traces. With neither `trace_id` nor `session_id`, the whole file is one recording."""
    table = read_table(path, options.decimal)
    label, machine = table.find("label"), table.find("machine")
    if label is None:
        raise HpctuneError(
            f"{path} has no 'label' column, only {listed(table.names) or 'none'}: "
            "a labelled set has trace_id, label, t_s and watts."
        )
    choice = RowChoice(str(path), options)
    table, _ = choice.take(table)
    choice.check()
    id_column = table.find("trace_id", "session_id")
    for name in filter(None, (id_column, label if table.find("trace_id") else None)):
        table.refuse(name, table.strings(name) == "", "is empty", "fill it in on every row")
    table.refuse(label, table.strings(label).str.len() > MAX_LABEL_LENGTH, "is too long", "shorten it")
    samples, reading = Samples(table, options, choice.quantity), choice.columns
    lines = np.asarray(table.lines)
    time_s = samples.times(table)
    every_row = [Rows(time_s, samples.readings(table, name), lines) for name in reading]
    owner, ids = table.coded(id_column) if id_column else (np.zeros(len(table), np.intp), [""])
    ignored = [*reading, samples.time_column, id_column, label]
    keys = long_tables.SeriesColumns(
        table, time_s if samples.time_column else None, every_row[0].readings, owner, ignored
    )
    if (keys.telling or len(reading) > 1) and not options.sum:
        raise HpctuneError(
            f"each trace of {path} holds several series, "
            f"by {listed(map(columns.bare, keys.telling or reading))}: "
            "choose one with --where or --power-column, or add them up with --sum."
        )
    series = np.zeros(len(table), np.intp)
    for number, rows in enumerate(keys.rows(table, time_s, owner).values() if keys.telling else ()):
        series[rows] = number
    label_codes, label_names = table.coded(label)
    names = np.array(list(label_names), str)
    machines = table.strings(machine) if machine else None
    simulated = is_simulated(table)
    traces = []
    for trace_id, rows in zip(ids, groups(owner), strict=True):
        parts = []
        for name, column in zip(reading, every_row, strict=True):
            for part in filter(len, groups(series[rows])):
                ordered = samples.ordered(column.at(rows[part]))
                parts.append(samples.as_power(ordered, samples.energy_kind(ordered, name)))
        trace = _summed(parts, table.file_name)
        if not np.isnan(trace.readings).all():
            rows = np.searchsorted(lines, trace.lines)
            where = "" if machines is None else machines.iloc[rows[0]]
            trace_s, labels = trace.time_s - trace.time_s[0], names[label_codes[rows]]
            traces.append(
                LabelledTrace(trace_id or stem_of(path), trace_s, trace.readings, labels, where, simulated)
            )
    samples.check([trace.watts for trace in traces] or [np.empty(0)], reading[0])
    summed = [f"These columns are added up: {listed(reading)}"] if len(reading) > 1 else []
    for notice in choice.notices + summed + samples.notices:
        notify(f"{table.file_name}: {notice.rstrip('.')}.")
    return traces


def _summed(series: list[Rows], file_name: str) -> Rows:
    series = [each for each in series if not np.isnan(each.readings).all()] or series[:1]
    if len(series) == 1:
        return series[0]
    finest, watts = long_tables.added([each[:2] for each in series], file_name)
    return series[finest]._replace(readings=watts)
