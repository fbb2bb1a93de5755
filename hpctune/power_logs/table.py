"""A user's table (CSV, TSV, JSON or Parquet), whose columns come out as plain arrays."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import cells
from hpctune.power_logs.options import unit_named
from hpctune.power_logs.source import Source

_EVIDENCE_ROWS = 1000
_LARGEST = 1e30  # no unit then overflows


def read_table(path: Path | str, decimal: str | None = None) -> "Table":
    source = Source(path)
    return Table(source.frame, source.name, decimal, source.title)


def listed(values: Iterable[object], limit: int = 8) -> str:
    """Values from a file, for a message: quoted, with control characters escaped, and not too many."""
    shown = [repr(str(value)[:40]) for value in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


class Table:
    def __init__(
        self, frame: pd.DataFrame, file_name: str, decimal: str | None = None, title: str = ""
    ) -> None:
        self.frame = frame
        self.title = title  # the text above the header
        self.file_name = file_name
        self._decimal = decimal

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def find(self, *wanted: str) -> str | None:
        """The first of these columns that exists, whatever its case, punctuation or bracketed unit."""
        for name in wanted:
            found = [own for own in self.names if own == name]
            found += [own for own in self.names if _key(own) == _key(name)]
            found += [own for own in self.names if _key(own.rpartition(" [")[0]) == _key(name) != ""]
            if found:
                return found[0]
        return None

    def require(self, name: str, flag: str) -> str:
        """The column that an option names, by name or by number from 1."""
        if found := self.find(name):
            return found
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return self.names[int(name) - 1]
        raise HpctuneError(
            f"{self.file_name} has no column {name!r}: give {flag} one of {listed(self.names)}."
        )

    def only(self, keep: Any) -> "Table":
        """The rows where a boolean array is true."""
        return Table(self.frame[np.asarray(keep, bool)], self.file_name, self._decimal, self.title)

    def strings(self, name: str) -> "pd.Series[str]":
        return self.frame[name].astype("string[pyarrow]").fillna("").str.strip()

    def identities(self, name: str) -> "pd.Series[str]":
        """Names of things. Those that differ only as typing does, as in case, get the first spelling."""
        codes, distinct = pd.factorize(self.strings(name))
        spellings = pd.Series(distinct, dtype="string[pyarrow]")
        folded = spellings.str.normalize("NFKC").str.casefold().str.rstrip(".")
        return spellings.groupby(folded).transform("first").take(codes).reset_index(drop=True)

    def texts(self, name: str) -> NDArray[np.str_]:
        codes, distinct = pd.factorize(self.strings(name))
        return np.array(list(distinct), str)[codes]

    def present(self, name: str) -> "pd.Series[str]":
        """The cells that hold something, as text."""
        strings = self.strings(name)
        return strings[~strings.str.lower().isin(cells.MISSING)]

    def first(self, name: str) -> "pd.Series[str]":
        """The first cell that holds something, or none."""
        early = Table(self.frame[[name]].head(_EVIDENCE_ROWS), self.file_name).present(name)
        return (early if len(early) else self.present(name)).head(1)

    def is_numeric(self, name: str) -> bool:
        """Whether the file itself stores the column as numbers."""
        return self.frame[name].dtype.kind in "iuf"

    def holds_numbers(self, name: str) -> bool:
        """Whether the column has values, and most of them begin as numbers do."""
        if self.is_numeric(name):
            return bool(self.frame[name].notna().any())
        step = len(self) // _EVIDENCE_ROWS + 1 | 1
        written = Table(self.frame[[name]].iloc[::step], self.file_name).present(name)
        return bool(2 * written.str.match(cells.VALUE).sum() > len(written))

    def suffixes(self, name: str, units: dict[str, float]) -> list[str]:
        """The units that end the column's values, such as the W of "43.5 W"."""
        if self._as_plain_numbers(name) is not None:
            return []
        endings = self.strings(name).str.replace(r"^.*[\d\s.,]", "", regex=True).unique()
        return [ending for ending in endings[:_EVIDENCE_ROWS] if unit_named(ending, units)]

    def numbers(self, name: str, suffixes: Sequence[str] = ()) -> NDArray[np.float64]:
        """A column as floats, NaN where a value is missing. Cells may end in one of the `suffixes`."""
        if (values := self._as_plain_numbers(name)) is None:
            written = self.present(name)
            if suffixes:
                written = written.str.replace(rf"\s*(?:{'|'.join(suffixes)})$", "", regex=True)
            decimal = self._decimal_mark(name, written)
            self.refuse(name, ~written.str.fullmatch(cells.number_pattern(decimal)), "is not a number")
            values = cells.normalised(written, decimal).astype(float).reindex(self.frame.index)
        self.refuse(name, values.abs() > _LARGEST, "is too large a number")
        return np.array(values, np.float64)

    def refuse(
        self, name: str, bad: "pd.Series[bool]", fault: str, fix: str = "correct or remove it"
    ) -> None:
        """Raise an error that names the first bad cell, if there is one."""
        if bad.any():
            row = int(bad.index[int(bad.argmax())])
            place = f"{self.file_name}, {self.frame.index.name or 'line'} {row}"
            raise HpctuneError(f"{place}: {listed([self.frame[name][row]])} in {name!r} {fault}: {fix}.")

    def _as_plain_numbers(self, name: str) -> "pd.Series[float] | None":
        """The column, if it is stored as numbers or as Python writes them: no pattern then needs to run."""
        column = self.frame[name]
        if self.is_numeric(name):
            return column.astype(float)
        if not isinstance(column.dtype, pd.StringDtype) or self._decimal == ",":
            return None
        try:
            values = pd.Series(
                pa.array(column).cast(pa.float64()).to_numpy(zero_copy_only=False), column.index
            )
        except pa.ArrowInvalid:
            return None
        # 1.200 may have a point for thousands, unless some cell proves otherwise.
        proved = "." in cells.decimal_marks([column.head(_EVIDENCE_ROWS).fillna("")])
        return values if proved or "," not in self._marks_elsewhere else None

    def _decimal_mark(self, name: str, written: "pd.Series[str]") -> str:
        if self._decimal:
            return self._decimal
        marks = cells.decimal_marks([written]) or self._marks_elsewhere
        if len(marks) != 1 and "." not in cells.decimal_marks([written]):
            doubtful = written.str.contains(",", regex=False) & written.str.fullmatch(
                cells.number_pattern(".")
            )
            self.refuse(
                name, doubtful, "has a comma for decimals or for thousands", "give --decimal ',' or '.'"
            )
        return "," if marks == {","} else "."

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        head = Table(self.frame.head(_EVIDENCE_ROWS), self.file_name)
        return cells.decimal_marks(head.strings(name) for name in self.names[:100])
