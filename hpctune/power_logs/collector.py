"""Sorts the rows of a table's pieces into series, in bounded memory."""

import contextlib

import numpy as np
import pyarrow as pa

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats
from hpctune.power_logs import columns, series_keys, sums
from hpctune.power_logs.averaging import AveragedSeries, SeriesBuffer, compact
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.row_filter import RowFilter
from hpctune.power_logs.samples import Rows, SampleReader, is_simulated
from hpctune.power_logs.series_keys import Key
from hpctune.power_logs.table import Table

# A log with more samples than this, in all its series together, is averaged down. A day at 10 Hz fits.
MAX_SAMPLES = 1_000_000
MIN_SAMPLES_PER_SERIES = 1000

Parts = dict[str, dict[str, Floats]]  # the watts of GPUs, DRAM or packages, by series and part


class SeriesCollector:
    """The series of a table so far. Its first piece settles what the columns mean."""

    def __init__(
        self, table: Table, options: LogOptions, row_filter: RowFilter, is_tagged: bool, longest_step_s: float
    ) -> None:
        self.reader = SampleReader(table, options, row_filter.quantity)
        self.simulated = self._is_long = False
        self._columns, self._is_tagged, self._longest_step_s = row_filter.columns, is_tagged, longest_step_s
        self._node = table.find(*columns.NODE)
        self._part_columns = columns.part_columns(table, row_filter.columns)
        # The parts only help to tell phases apart, so they get a reader whose notices are not shown.
        self._part_reader = SampleReader(table, options, row_filter.quantity)
        self._keys: series_keys.SeriesColumns | None = None
        self._buffers: dict[tuple[Key, str], SeriesBuffer] = {}
        self._waiting_rows, self._max_samples = 0, MAX_SAMPLES

    def add(self, table: Table) -> None:
        self.simulated |= is_simulated(table)
        readings = {name: self.reader.readings(table, name) for name in self._columns}
        time_s = self.reader.times(table)
        for part, name in list(self._part_columns.items()):
            try:
                readings[name] = self._part_reader.readings(table, name)
            except (HpctuneError, KeyError):
                del self._part_columns[part]
        if self._keys is None:
            self._keys = series_keys.SeriesColumns(
                table,
                time_s if self.reader.time_column else None,
                readings[self._columns[0]],
                table.identities(self._node)[0] if self._node else np.zeros(len(table), np.intp),
                [*self._columns, self.reader.time_column, self._node],
                self._is_tagged,
            )
        lines = np.asarray(table.lines)
        for key, rows in self._keys.rows(table, time_s, self._node).items():
            own_s, own_lines = time_s[rows], lines[rows]
            for name, values in readings.items():
                if (key, name) not in self._buffers:
                    reader = self.reader if name in self._columns else self._part_reader
                    self._buffers[key, name] = SeriesBuffer(reader, name)
                self._buffers[key, name].add(Rows(own_s, values[rows], own_lines))
        series_count = len(self._buffers) * len(self._columns) // len(readings)  # Parts do not count.
        if series_count > max(series_keys.MAX_SERIES, len(self._columns)):
            raise series_keys.too_many_series(table.file_name)
        self._waiting_rows += len(table) * len(self._columns)
        least = MIN_SAMPLES_PER_SERIES * series_count
        self._max_samples = max(MAX_SAMPLES, least)
        # Once a log has proved long, its rows need not wait for the others.
        if self._waiting_rows > (max(MAX_SAMPLES // 4, least) if self._is_long else self._max_samples):
            self._compact()

    def _compact(self) -> None:
        pa.default_memory_pool().release_unused()  # Arrow would keep tens of megabytes from earlier pieces.
        buffers = list(self._buffers.values())
        with_parts = self._max_samples * (len(self._columns) + len(self._part_columns)) // len(self._columns)
        compact(buffers, with_parts, self._longest_step_s)
        self._waiting_rows, self._is_long = 0, True

    def finish(self) -> tuple[dict[str, AveragedSeries], Parts, list[str]]:
        """Each series by its name, its parts, and the columns that tell the series of one node apart."""
        assert self._keys
        if self._is_long:
            self._compact()
        keys = list(dict.fromkeys(key for key, _ in self._buffers))
        names, key_columns = self._keys.names(keys, self._node)
        series: dict[str, AveragedSeries] = {}
        parts: Parts = {}
        for key, name in zip(keys, names, strict=True):
            for column in self._columns:
                if len((found := self._buffers.pop((key, column)).finish()).time_s):
                    series[f"{name} {column}".lstrip() if len(self._columns) > 1 else name] = found
            if name not in series:
                continue
            for part, column in self._part_columns.items():
                with contextlib.suppress(HpctuneError):
                    time_s, watts, _ = self._buffers.pop((key, column)).finish()
                    parts.setdefault(name, {})[part] = sums.at_times(time_s, watts, series[name].time_s)
        if len(self._columns) > 1:
            key_columns.append("column")
        return series, parts, key_columns
