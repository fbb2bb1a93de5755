"""A user's file, read once, as text or as a frame."""

import io
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.delimited import read_delimited

MAX_FILE_BYTES = 1 << 30
MAX_PARQUET_CELLS = 400_000_000
HEAD_BYTES = 1 << 18


class Source:
    def __init__(self, path: Path | str) -> None:
        self.name = str(path)
        self._is_folder = os.path.isdir(path)
        self._data = b"" if self._is_folder else self._read(path)

    def _read(self, path: Path | str) -> bytes:
        try:
            with open(path, "rb") as file:
                too_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
                data = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise HpctuneError(f"cannot read {self.name} ({error.strerror}): check the path.") from error
        if too_large or len(data) > MAX_FILE_BYTES:
            raise HpctuneError(f"{self.name} is over 1 GiB: split it, or keep only the columns needed.")
        if not data or data.isspace():
            raise HpctuneError(f"{self.name} is empty: check what wrote it.")
        return data

    @cached_property
    def head(self) -> str:
        """Enough of the text to tell its format."""
        return _decoded(self._data[:HEAD_BYTES])

    @cached_property
    def text(self) -> str:
        return _decoded(self._data)

    @cached_property
    def title(self) -> str:
        """The lines above a text table's header, which may state a unit."""
        return str(self.frame.attrs.get("title", ""))

    @cached_property
    def frame(self) -> pd.DataFrame:
        """The file as a Parquet, JSON or delimited table, indexed by row or line number."""
        if self._is_folder or self._data.startswith(b"PAR1"):
            return _numbered(self._parquet())
        if "\0" in self.head[:1024]:
            raise HpctuneError(f"{self.name} is not UTF-8 text: unpack it, or save it as CSV in UTF-8.")
        if self.name.lower().endswith((".json", ".jsonl", ".ndjson")) or self.head.lstrip().startswith(
            ("{", "[{", "[\n")
        ):
            return _numbered(self._json())
        return read_delimited(self.text, self.name)

    def _parquet(self) -> pd.DataFrame:
        try:
            data = pq.ParquetDataset(self.name if self._is_folder else pa.BufferReader(self._data))
            cells = sum(part.metadata.num_rows * part.metadata.num_columns for part in data.fragments)
            if cells > MAX_PARQUET_CELLS:
                raise HpctuneError(f"{self.name} holds over 400 million values: split it.")
            text = {pa.string(): pd.StringDtype("pyarrow"), pa.large_string(): pd.StringDtype("pyarrow")}
            frame: pd.DataFrame = data.read().to_pandas(ignore_metadata=True, types_mapper=text.get)
        except (OSError, ValueError, IndexError, pa.ArrowException) as error:
            raise HpctuneError(
                f"{self.name} is not readable Parquet: give a table or a run folder."
            ) from error
        return frame

    def _json(self) -> pd.DataFrame:
        try:
            try:
                value = json.loads(self.text)
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":
                    raise
                value = [json.loads(line) for line in self.text.split("\n") if line.strip()]
            return _frame_of(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise HpctuneError(
                f"cannot read {self.name} as a JSON table ({error}): it should be a list of objects."
            ) from error


def stem_of(path: Path | str) -> str:
    """A file's name as that of a node or a trace, which must be UTF-8 for JSON and Parquet."""
    return _decoded(os.fsencode(Path(path).stem))


def _decoded(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def _frame_of(value: Any) -> pd.DataFrame:
    if isinstance(value, dict):
        if {"columns", "data"} <= value.keys():
            return pd.DataFrame(value["data"], columns=value["columns"])
        lists = [item for item in value.values() if isinstance(item, list)]
        if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):  # rows inside an envelope
            return _frame_of(lists[0])
        return pd.DataFrame(value)
    if value and isinstance(value[0], list):
        return pd.DataFrame(value).rename(columns=lambda number: number + 1)
    return pd.json_normalize(value)


def _numbered(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.rename(columns=str).set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
    return frame.loc[:, ~frame.columns.duplicated()]
