"""A user's file, read once from start to end: as text, as JSON, or as a table in pieces."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.delimited import TEXT, DelimitedReader

MAX_WHOLE_CHARS = 1 << 30  # This limits the formats that cannot be read in pieces.
MAX_LINE_CHARS = 1 << 24
MAX_PARQUET_CELLS = 400_000_000
HEAD_CHARS = 1 << 18
PIECE_CHARS = 1 << 22
PIECE_ROWS = 200_000
MAX_CELL_LINES = 100
# A wide table gets larger pieces, since each column of each piece has a fixed cost.
COLUMNS_PER_PIECE, MAX_WIDENING = 250, 8


class Source(AbstractContextManager["Source"]):
    def __init__(self, path: Path | str) -> None:
        self.name = str(path)
        self._is_folder = os.path.isdir(path)
        self._characters = 0
        try:
            self._bytes = open(os.devnull if self._is_folder else path, "rb")  # noqa: SIM115
            self._is_parquet = self._is_folder or self._bytes.peek(4).startswith(b"PAR1")
        except OSError as error:
            raise self._unreadable(error) from error
        self._file = io.TextIOWrapper(self._bytes, encoding="utf-8-sig", errors="replace")

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @cached_property
    def head(self) -> str:
        """Enough of the text to tell its format."""
        if self._is_parquet:
            return ""
        head = self._read(HEAD_CHARS)
        if not head or (head.isspace() and len(head) < HEAD_CHARS):
            raise HpctuneError(f"{self.name} is empty: check what wrote it.")
        return head

    @cached_property
    def text(self) -> str:
        parts = [self.head]
        self._check_whole_size()
        while part := self._read(PIECE_CHARS):
            parts.append(part)
            self._check_whole_size()
        return "".join(parts)

    def texts(self, size: int = 0) -> Iterator[tuple[str, bool]]:
        """The text in pieces of whole rows, and whether each is the last. Any footer is in the last."""
        text = self.head
        while True:
            text += self._read(size or PIECE_CHARS) + self._read_line()
            quotes = text.count('"')  # An odd number means that a quoted cell goes on in the next line.
            for _ in range(MAX_CELL_LINES):
                if quotes % 2 == 0:
                    break
                line = self._read_line()
                text, quotes = text + line, quotes + line.count('"')
            ahead = self._read(HEAD_CHARS)
            if len(ahead) < HEAD_CHARS:
                yield text + ahead, True
                return
            yield text, False
            text = ahead

    @cached_property
    def json(self) -> Any:
        """The file's one JSON value. None for any other file, also for one with a value on each line."""
        if not self._is_json or self._is_json_lines:
            return None
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise self._no_json_table(error) from error

    @cached_property
    def first(self) -> pd.DataFrame:
        """The table's first piece, which is all of a short one."""
        return next(self._frames)

    def frames(self) -> Iterator[pd.DataFrame]:
        """The file as a Parquet, JSON or delimited table, indexed by row or line number."""
        return chain([self.first], self._frames)

    def sections(self, header: re.Pattern[str]) -> Iterator[pd.DataFrame]:
        """Like `frames`, for a text in which each line that matches begins a table with other columns."""
        return self._delimited(header)

    def whole(self) -> pd.DataFrame:
        frames = []
        for frame in self.frames():
            frames.append(frame)
            self._check_whole_size()
        return pd.concat(frames)

    @property
    def title(self) -> str:
        """The lines above a text table's header, which may state a unit."""
        return str(self.first.attrs.get("title", ""))

    @cached_property
    def _frames(self) -> Iterator[pd.DataFrame]:
        if self._is_parquet:
            return _numbered(self._parquet())
        if "\0" in self.head[:1024]:
            raise HpctuneError(f"{self.name} is not UTF-8 text: unpack it, or save it as CSV in UTF-8.")
        return _numbered(self._json_tables()) if self._is_json else self._delimited()

    @cached_property
    def _is_json(self) -> bool:
        has_suffix = self.name.lower().endswith((".json", ".jsonl", ".ndjson"))
        return has_suffix or self.head.lstrip().startswith(("{", "[{", "[\n"))

    @property
    def _is_json_lines(self) -> bool:
        return bool(re.match(r"\s*[{\[].*[}\]][ \t]*\n\s*[{\[]", self.head))

    def _delimited(self, section_header: re.Pattern[str] | None = None) -> Iterator[pd.DataFrame]:
        widest = max(len(re.findall("[,;\t]", line)) for line in self.head.split("\n", 50)[:50])
        reader = DelimitedReader(self.name, section_header)
        size = PIECE_CHARS * min(1 + widest // COLUMNS_PER_PIECE, MAX_WIDENING)
        for text, is_last in self.texts(size):
            yield reader.read(text, is_last)

    def _parquet(self) -> Iterator[pd.DataFrame]:
        import pyarrow.dataset as ds
        import pyarrow.parquet as pq

        def as_frame(tables: list[Any]) -> pd.DataFrame:
            table = pa.concat_tables(tables, promote_options="permissive")
            text = {pa.string(): TEXT, pa.large_string(): TEXT}
            frame: pd.DataFrame = table.to_pandas(
                ignore_metadata=True, types_mapper=text.get, use_threads=False
            )
            return frame

        try:
            is_stream = not self._is_folder and not self._bytes.seekable()
            data = pq.ParquetDataset(
                pa.BufferReader(self._bytes.read(MAX_WHOLE_CHARS)) if is_stream else self.name
            )
            cells = sum(part.metadata.num_rows * part.metadata.num_columns for part in data.fragments)
            if cells > MAX_PARQUET_CELLS:
                raise HpctuneError(f"{self.name} holds over 400 million values: split it.")
            tables: list[Any] = []
            for part in data.fragments:
                for batch in pq.ParquetFile(part.open()).iter_batches(PIECE_ROWS, use_threads=False):
                    if sum(map(len, tables)) >= PIECE_ROWS:
                        yield as_frame(tables)
                        tables = []
                    table = pa.Table.from_batches([batch])
                    for name, value in ds.get_partition_keys(part.partition_expression).items():
                        table = table.append_column(name, pa.repeat(value, len(table)))
                    tables.append(table)
            yield as_frame(tables or [data.schema.empty_table()])
        except (OSError, ValueError, IndexError, pa.ArrowException) as error:
            raise HpctuneError(
                f"{self.name} is not readable Parquet: give a table or a run folder."
            ) from error

    def _json_tables(self) -> Iterator[pd.DataFrame]:
        try:
            if not self._is_json_lines:
                yield _frame_of(self.json)
                return
            for text, _ in self.texts():
                yield _frame_of([json.loads(line) for line in text.split("\n") if line.strip()])
        except (ValueError, TypeError, RecursionError) as error:
            raise self._no_json_table(error) from error

    def _read(self, characters: int) -> str:
        try:
            text = self._file.read(characters)
        except OSError as error:
            raise self._unreadable(error) from error
        self._characters += len(text)
        return text

    def _read_line(self) -> str:
        line = self._file.readline(MAX_LINE_CHARS)
        if len(line) == MAX_LINE_CHARS:
            raise HpctuneError(
                f"{self.name} has a line of over 16 MiB: give a table with a row on each line."
            )
        return line

    def _check_whole_size(self) -> None:
        if self._characters > MAX_WHOLE_CHARS or os.fstat(self._bytes.fileno()).st_size > MAX_WHOLE_CHARS:
            raise HpctuneError(f"{self.name} is over 1 GiB: split it, or keep only the columns needed.")

    def _unreadable(self, error: OSError) -> HpctuneError:
        return HpctuneError(f"cannot read {self.name} ({error.strerror}): check the path.")

    def _no_json_table(self, error: Exception) -> HpctuneError:
        return HpctuneError(
            f"cannot read {self.name} as a JSON table ({error}): it should be a list of objects."
        )


def stem_of(path: Path | str) -> str:
    """A file's name as that of a node or a trace, which must be UTF-8 for JSON and Parquet."""
    return os.fsencode(Path(path).stem).decode(errors="replace")


def _frame_of(value: Any) -> pd.DataFrame:
    if isinstance(value, dict):
        if {"columns", "data"} <= value.keys():
            return pd.DataFrame(value["data"], columns=value["columns"])
        lists = [item for item in value.values() if isinstance(item, list)]
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):  # The rows are inside an envelope.
            return _frame_of(lists[0])
        return pd.DataFrame(value)
    if value and isinstance(value[0], list):
        return pd.DataFrame(value).rename(columns=lambda number: number + 1)
    if not all(isinstance(row, dict) for row in value):
        raise TypeError("a row is no object")
    is_nested = any(isinstance(cell, dict) for row in value for cell in row.values())
    return pd.json_normalize(value) if is_nested else pd.DataFrame(value)


def _numbered(frames: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    first = 1
    for frame in frames:
        frame = frame.rename(columns=str).set_axis(pd.RangeIndex(first, first + len(frame), name="row"))
        first += len(frame)
        yield frame.loc[:, ~frame.columns.duplicated()]
