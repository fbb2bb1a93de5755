"""Grouping and sorting of Arrow tables in bounded memory. What does not fit goes to temporary files."""

import heapq
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctune.model.errors import HpctuneError

MAX_ROWS = 100_000  # that one grouping holds in memory
BUCKET_BITS = 7
MAX_DEPTH = 3  # Rows that have shared a bucket so often share their key too, and cannot be split.
MERGE_ROWS = 128  # that a merge holds of each sorted table

Row = dict[str, Any]


class _TemporaryTable:
    """Rows in a file that has no name, so that nothing is left behind."""

    def __init__(self) -> None:
        self._writer: Any = None

    def append(self, table: Any, batch_rows: int | None = None) -> None:
        try:
            if self._writer is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
                self._writer = pa.ipc.new_stream(self._file, table.schema, options=options)
            self._writer.write_table(table.combine_chunks(), batch_rows)
        except OSError as error:
            raise HpctuneError(
                f"cannot write a temporary file ({error.strerror}): set TMPDIR to a folder with free space."
            ) from error

    def take(self) -> Iterator[Any]:
        """Gives the rows back once, in the order of writing."""
        if self._writer is None:
            return
        with self._file as file:
            file.seek(0)
            for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
                yield pa.Table.from_batches([batch])


def reduce_rows(table: Any, keys: Sequence[str], functions: Mapping[str, str]) -> Any:
    """One row for each key. `functions` gives each column's "sum" or "max"; its name stays."""
    reduced = table.group_by(list(keys), use_threads=False).aggregate(list(functions.items()))
    columns = {name: reduced[f"{name}_{function}"] for name, function in functions.items()}
    return pa.table({name: reduced[name] for name in keys} | columns)


class Grouping:
    """`reduce_rows` over any number of tables: a hash aggregation that spills into buckets.

    Rows that agree in the text columns `together`, by default the keys, come out in the same table.
    """

    def __init__(
        self, keys: Sequence[str], functions: Mapping[str, str], together: Sequence[str] = (), depth: int = 0
    ) -> None:
        self._keys, self._functions, self._together, self._depth = keys, functions, together or keys, depth
        self._held: list[Any] = []
        self._held_rows = 0
        self._buckets: list[_TemporaryTable] = []

    def add(self, table: Any) -> None:
        self._held.append(table.select([*self._keys, *self._functions]))
        self._held_rows += len(table)
        if self._held_rows < MAX_ROWS:
            return
        reduced = self._take_held()
        if len(reduced) > MAX_ROWS / 2 and self._depth < MAX_DEPTH:
            self._spill(reduced)
        else:
            self._held = [reduced]

    def results(self) -> Iterator[Any]:
        """Tables that hold each key once between them."""
        if not self._buckets:
            if self._held:
                yield self._take_held()
            return
        if self._held:
            self._spill(self._take_held())
        ready: list[Any] = []  # Small tables are joined, since each costs its reader time or an open file.
        for table in self._reduced_buckets():
            ready.append(table)
            if sum(map(len, ready)) >= MAX_ROWS / 2:
                yield pa.concat_tables(ready)
                ready = []
        if ready:
            yield pa.concat_tables(ready)

    def _reduced_buckets(self) -> Iterator[Any]:
        for bucket in self._buckets:
            part = Grouping(self._keys, self._functions, self._together, self._depth + 1)
            for table in bucket.take():
                part.add(table)
            yield from part.results()

    def _take_held(self) -> Any:
        held, self._held, self._held_rows = self._held, [], 0
        return reduce_rows(pa.concat_tables(held), self._keys, self._functions)

    def _spill(self, table: Any) -> None:
        self._buckets = self._buckets or [_TemporaryTable() for _ in range(1 << BUCKET_BITS)]
        hashes = np.zeros(len(table), np.int64)
        for name in self._together:
            texts = pc.dictionary_encode(table[name].combine_chunks())
            of_text = np.fromiter(map(hash, texts.dictionary.to_numpy(zero_copy_only=False)), np.int64)
            hashes = 31 * hashes + of_text[texts.indices.to_numpy()]
        numbers = (hashes >> (BUCKET_BITS * self._depth)) % len(self._buckets)
        counts = np.bincount(numbers, minlength=len(self._buckets))
        table = table.take(np.argsort(numbers, kind="stable"))
        for bucket, count, end in zip(self._buckets, counts, np.cumsum(counts), strict=True):
            if count:
                bucket.append(table.slice(end - count, count))


def merge_sorted(tables: Iterable[Any], order: Callable[[Row], Any]) -> Iterator[Row]:
    """The rows of tables that are each in that order, in one order. All tables are taken at once."""
    runs, latest = [], None
    for table in tables:
        if latest is not None:
            runs.append(run := _TemporaryTable())
            run.append(latest, MERGE_ROWS)
        latest = table
    sources = [run.take() for run in runs] + ([] if latest is None else [latest.to_batches(MERGE_ROWS)])
    return heapq.merge(
        *((row for part in source for row in part.to_pylist()) for source in sources), key=order
    )
