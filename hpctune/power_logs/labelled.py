"""Reads labelled sets: power traces whose kernels are known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns, long_tables
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.samples import (
    Floats,
    Indices,
    Samples,
    groups,
    is_simulated,
    metered_rows,
    selected,
)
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
    table, chosen = metered_rows(selected(read_table(path, options.decimal), options.where))
    label, machine = table.find("label"), table.find("machine")
    if label is None:
        raise HpctuneError(
            f"{path} has no 'label' column, only {listed(table.names) or 'none'}: "
            "a labelled set has trace_id, label, t_s and watts."
        )
    id_column = table.find("trace_id", "session_id")
    for name in filter(None, (id_column, label if table.find("trace_id") else None)):
        table.refuse(name, table.strings(name) == "", "is empty", "fill it in on every row")
    table.refuse(label, table.strings(label).str.len() > MAX_LABEL_LENGTH, "is too long", "shorten it")
    samples = Samples(table, options)
    label_codes, label_names = pd.factorize(table.strings(label))
    names = np.array(list(label_names), str)
    machines = table.strings(machine) if machine else None
    simulated = is_simulated(table)
    ids = table.strings(id_column) if id_column else pd.Series("", table.frame.index)
    keys = long_tables.split(table, samples, pd.factorize(ids)[0], [id_column, label])
    if keys and not options.sum:
        raise HpctuneError(
            f"each trace of {path} holds several series, by {listed(map(columns.bare, keys))}: "
            "choose one with --where, or add them up with --sum."
        )
    series = long_tables.series_names(table, keys) if keys else None
    traces = []
    for trace_id, rows in groups(ids).items():
        parts = [rows] if series is None else [rows[part] for part in groups(series.iloc[rows]).values()]
        time_s, watts, rows = _summed([samples.series(part) for part in parts], table.file_name)
        if not np.isnan(watts).all():
            where = "" if machines is None else machines.iloc[rows[0]]
            trace_id = trace_id or stem_of(path)
            labels = names[label_codes[rows]]
            traces.append(LabelledTrace(trace_id, time_s - time_s[0], watts, labels, where, simulated))
    if not traces:
        raise HpctuneError(f"{path} has no samples: give a table with rows below its header.")
    samples.question_unit(trace.watts for trace in traces)
    for notice in chosen + samples.notices:
        notify(f"{table.file_name}: {notice.rstrip('.')}.")
    return traces


def _summed(series: list[tuple[Floats, Floats, Indices]], file_name: str) -> tuple[Floats, Floats, Indices]:
    series = [each for each in series if not np.isnan(each[1]).all()] or series[:1]
    if len(series) == 1:
        return series[0]
    finest, watts = long_tables.added([each[:2] for each in series], file_name)
    return series[finest][0], watts, series[finest][2]
