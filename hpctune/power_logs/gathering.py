"""Sorts the rows of a table's pieces into series, in bounded memory."""

import contextlib

import numpy as np
import pyarrow as pa

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats
from hpctune.power_logs import columns, long_tables
from hpctune.power_logs.averaging import AveragedSeries, SeriesBuffer, make_room
from hpctune.power_logs.long_tables import Key
from hpctune.power_logs.metered_rows import RowChoice
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.samples import Rows, Samples, is_simulated
from hpctune.power_logs.table import Table

MAX_SAMPLES = 1_000_000  # of all series together: a day at 10 Hz fits. A longer log is averaged down
MIN_SAMPLES_A_SERIES = 1000

Parts = dict[str, dict[str, Floats]]  # the watts of GPUs, DRAM or packages, by series and part


class GatheredSeries:
    """The series of a table so far. Its first piece settles what the columns mean."""

    def __init__(
        self, table: Table, options: LogOptions, choice: RowChoice, is_tagged: bool, longest_step_s: float
    ) -> None:
        self.samples = Samples(table, options, choice.quantity)
        self.simulated = self._is_long = False
        self._columns, self._is_tagged, self._longest_step_s = choice.columns, is_tagged, longest_step_s
        self._node = table.find(*columns.NODE)
        self._part_columns = columns.part_columns(table, choice.columns)
        # What is assumed or mended in those is not worth a notice: they only help to tell phases apart.
        self._part_samples = Samples(table, options, choice.quantity)
        self._keys: long_tables.SeriesColumns | None = None
        self._buffers: dict[tuple[Key, str], SeriesBuffer] = {}
        self._waiting_rows, self._max_samples = 0, MAX_SAMPLES

    def add(self, table: Table) -> None:
        self.simulated |= is_simulated(table)
        readings = {name: self.samples.readings(table, name) for name in self._columns}
        time_s = self.samples.times(table)
        for part, name in list(self._part_columns.items()):
            try:
                readings[name] = self._part_samples.readings(table, name)
            except (HpctuneError, KeyError):
                del self._part_columns[part]
        if self._keys is None:
            self._keys = long_tables.SeriesColumns(
                table,
                time_s if self.samples.time_column else None,
                readings[self._columns[0]],
                table.identities(self._node)[0] if self._node else np.zeros(len(table), np.intp),
                [*self._columns, self.samples.time_column, self._node],
                self._is_tagged,
            )
        lines = np.asarray(table.lines)
        for key, rows in self._keys.rows(table, time_s, self._node).items():
            own_s, own_lines = time_s[rows], lines[rows]
            for name, values in readings.items():
                if (key, name) not in self._buffers:
                    samples = self.samples if name in self._columns else self._part_samples
                    self._buffers[key, name] = SeriesBuffer(samples, name)
                self._buffers[key, name].add(Rows(own_s, values[rows], own_lines))
        series_count = len(self._buffers) * len(self._columns) // len(readings)
        if series_count > max(long_tables.MAX_SERIES, len(self._columns)):
            raise long_tables.too_many_series(table.file_name)
        self._waiting_rows += len(table) * len(self._columns)
        least = MIN_SAMPLES_A_SERIES * series_count
        self._max_samples = max(MAX_SAMPLES, least)
        # Once a log has proved long, its rows need not wait for the others.
        if self._waiting_rows > (max(MAX_SAMPLES // 4, least) if self._is_long else self._max_samples):
            self._make_room()

    def _make_room(self) -> None:
        pa.default_memory_pool().release_unused()  # Arrow keeps tens of megabytes from the pieces before
        buffers = list(self._buffers.values())
        with_parts = self._max_samples * (len(self._columns) + len(self._part_columns)) // len(self._columns)
        make_room(buffers, with_parts, self._longest_step_s)
        self._waiting_rows, self._is_long = 0, True

    def finish(self) -> tuple[dict[str, AveragedSeries], Parts, list[str]]:
        """Each series by its name, its parts, and the columns that tell the series of one node apart."""
        assert self._keys
        if self._is_long:
            self._make_room()
        keys = list(dict.fromkeys(key for key, _ in self._buffers))
        names, by = self._keys.names(keys, self._node)
        series: dict[str, AveragedSeries] = {}
        parts: Parts = {}
        for key, name in zip(keys, names, strict=True):
            for column in self._columns:
                if len((found := self._buffers.pop((key, column)).finish()).time_s):
                    series[f"{name} {column}".lstrip() if len(self._columns) > 1 else name] = found
            for part, column in self._part_columns.items() if name in series else ():
                with contextlib.suppress(HpctuneError):
                    time_s, watts, _ = self._buffers.pop((key, column)).finish()
                    parts.setdefault(name, {})[part] = long_tables.at_times(
                        time_s, watts, series[name].time_s
                    )
        return series, parts, [*by, "column"] if len(self._columns) > 1 else by
