"""Rows that grow into a series of Parquet files, of which only the last is ever replaced.

Arrow arrays are built from buffers throughout: `pyarrow.array` imports pandas, which would double
the agent's memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

# The last part is encoded again at every flush, so this trades the count of files against CPU time
# and traffic. It is about a quarter of an hour of five domains at 10 Hz.
PART_ROWS = 50_000
MAX_BACKLOG_ROWS = 4 * PART_ROWS

# Only columns whose names end like this can be null. The others encode faster as required columns.
NULLABLE = ("watts", "region", "_mhz")

Rows = dict[str, NDArray[Any]]  # by column


def column(values: NDArray[Any], present: NDArray[np.bool_] | None = None, kind: Any = None) -> Any:
    """An Arrow array of numbers or booleans, null wherever `present` is false."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    kind = kind or pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(data)])


def text_column(codes: NDArray[np.int32], names: Iterable[str]) -> Any:
    """An Arrow array of `names[code]`, null where the code is negative."""
    encoded = [name.encode(errors="replace") for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    words = pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
    return pa.DictionaryArray.from_arrays(column(codes, codes >= 0), words, safe=False)


def _encode(columns: dict[str, Any]) -> Any:
    schema = pa.schema(
        pa.field(name, values.type, name.endswith(NULLABLE)) for name, values in columns.items()
    )
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(list(columns.values()), schema=schema),
        sink,
        compression="zstd",
        use_dictionary=[name for name, values in columns.items() if pa.types.is_dictionary(values.type)],
        column_encoding={"time": "DELTA_BINARY_PACKED"},
        write_statistics=["time"],
        write_batch_size=PART_ROWS,
        store_schema=False,  # so that readers see plain strings, whatever each part's dictionary holds
    )
    return sink.getvalue()


class Parts:
    """The rows of the last part, and those that could not be stored yet."""

    def __init__(self, types: dict[str, str], to_columns: Callable[[Rows], dict[str, Any]]) -> None:
        self._to_columns = to_columns
        self._rows: Rows = {name: np.empty(0, kind) for name, kind in types.items()}
        self._count = 0
        self._number = 0
        self._changed = True  # an empty first part gives readers the columns
        self.lost_rows = 0

    def add(self, rows: list[tuple[Any, ...]]) -> None:
        kept = rows[: MAX_BACKLOG_ROWS - self._count]
        self.lost_rows += len(rows) - len(kept)
        if kept:
            self._rows = {
                name: np.append(old, np.array(new, old.dtype))
                for (name, old), new in zip(self._rows.items(), zip(*kept, strict=True), strict=True)
            }
            self._count += len(kept)
            self._changed = True

    def store(self, replace: Callable[[int, Any], None]) -> None:
        """Hand each changed part, by number, to `replace`. If that raises, the rows are kept."""
        while self._changed:
            part = {name: values[:PART_ROWS] for name, values in self._rows.items()}
            replace(self._number, _encode(self._to_columns(part)))
            self._changed = self._count > PART_ROWS
            if self._count >= PART_ROWS:
                self._rows = {name: values[PART_ROWS:] for name, values in self._rows.items()}
                self._count -= PART_ROWS
                self._number += 1
