"""Reads labelled sets: power traces whose kernels are known."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats, Indices
from hpctune.power_logs import columns, series_keys, sums
from hpctune.power_logs.options import NO_OPTIONS, LogOptions
from hpctune.power_logs.row_filter import RowFilter
from hpctune.power_logs.samples import Rows, SampleReader, groups, is_simulated
from hpctune.power_logs.source import stem_of
from hpctune.power_logs.table import Table, quoted_list, read_table

MAX_LABEL_LENGTH = 500


@dataclass(frozen=True)
class LabelledTrace:
    """One run of a kernel, or one recording of several. Times count from its first sample."""

    trace_id: str
    time_s: Floats
    watts: Floats
    labels: NDArray[np.str_]  # Each sample has one, which may be empty in a recording.
    machine: str = ""
    simulated: bool = False


def read_labelled(
    path: Path | str, options: LogOptions = NO_OPTIONS, notify: Callable[[str], None] = lambda _: None
) -> list[LabelledTrace]:
    """The file's traces. With neither `trace_id` nor `session_id`, the whole file is one recording."""
    table = read_table(path, options.decimal)
    label, machine = table.find("label"), table.find("machine")
    if label is None:
        raise HpctuneError(
            f"{path} has no 'label' column, only {quoted_list(table.names) or 'none'}: "
            "a labelled set has trace_id, label, t_s and watts."
        )
    row_filter = RowFilter(str(path), options)
    table, _ = row_filter.take(table)
    row_filter.check()
    _check_cells(table, label)
    reader, id_column = SampleReader(table, options, row_filter.quantity), table.find(*columns.TRACE)
    lines, time_s = np.asarray(table.lines), reader.times(table)
    by_column = {name: Rows(time_s, reader.readings(table, name), lines) for name in row_filter.columns}
    trace_of_row, ids = table.coded(id_column) if id_column else (np.zeros(len(table), np.intp), [""])
    series_of_row = _series_of_rows(table, by_column, reader.time_column, trace_of_row, options.sum)
    label_of_row, names = table.coded(label)
    labels = np.array(list(names), str)
    machines = table.strings(machine) if machine else None
    simulated = is_simulated(table)
    traces = []
    for trace_id, rows in zip(ids, groups(trace_of_row), strict=True):
        series = []
        for name, column in by_column.items():
            for own in filter(len, groups(series_of_row[rows])):
                ordered = reader.ordered(column.at(rows[own]))
                series.append(reader.as_power(ordered, reader.energy_kind(ordered, name)))
        trace = _summed(series, table.file_name)
        if np.isnan(trace.readings).all():
            continue
        kept = np.searchsorted(lines, trace.lines)
        traces.append(
            LabelledTrace(
                trace_id=trace_id or stem_of(path),
                time_s=trace.time_s - trace.time_s[0],
                watts=trace.readings,
                labels=labels[label_of_row[kept]],
                machine="" if machines is None else machines.iloc[kept[0]],
                simulated=simulated,
            )
        )
    reader.check([trace.watts for trace in traces] or [np.empty(0)], row_filter.columns[0])
    summed = [f"These columns are added up: {quoted_list(by_column)}"] if len(by_column) > 1 else []
    for notice in row_filter.notices + summed + reader.notices:
        notify(f"{table.file_name}: {notice.rstrip('.')}.")
    return traces


def _check_cells(table: Table, label: str) -> None:
    """A single trace needs a label, but a recording may have samples without one."""
    for name in filter(None, (table.find(*columns.TRACE), label if table.find("trace_id") else None)):
        table.refuse(name, table.strings(name) == "", "is empty", "fill it in on every row")
    table.refuse(label, table.strings(label).str.len() > MAX_LABEL_LENGTH, "is too long", "shorten it")


def _series_of_rows(
    table: Table, by_column: dict[str, Rows], time_column: str | None, trace_of_row: Indices, may_sum: bool
) -> Indices:
    """Numbers the series that each trace holds, and refuses several unless they are to be added up."""
    time_s, readings, _ = next(iter(by_column.values()))
    ignored = [*by_column, time_column, table.find(*columns.TRACE), table.find("label")]
    keys = series_keys.SeriesColumns(table, time_s if time_column else None, readings, trace_of_row, ignored)
    if (keys.key_columns or len(by_column) > 1) and not may_sum:
        raise HpctuneError(
            f"each trace of {table.file_name} holds several series, "
            f"by {quoted_list(map(columns.without_unit, keys.key_columns or by_column))}: "
            "choose one with --where or --power-column, or add them up with --sum."
        )
    series = np.zeros(len(table), np.intp)
    if keys.key_columns:
        for number, rows in enumerate(keys.rows(table, time_s, trace_of_row).values()):
            series[rows] = number
    return series


def _summed(series: list[Rows], file_name: str) -> Rows:
    series = [each for each in series if not np.isnan(each.readings).all()] or series[:1]
    if len(series) == 1:
        return series[0]
    finest, watts = sums.add_up([(each.time_s, each.readings) for each in series], file_name)
    return series[finest]._replace(readings=watts)
