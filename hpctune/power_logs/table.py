"""A user's table (CSV, TSV, JSON or Parquet), whose columns come out as plain arrays."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import cells
from hpctune.power_logs.delimited import TEXT
from hpctune.power_logs.options import unit_named
from hpctune.power_logs.source import Source

_EVIDENCE_ROWS = 1000
_ENDING = r"^.*[\d\s.,]"  # what stands before the unit in a cell
_MISSING_SPELLINGS = pa.array(sorted({spell(word) for word in cells.MISSING for spell in (str, str.upper)}))


def read_table(path: Path | str, decimal: str | None = None) -> "Table":
    with Source(path) as source:
        return Table(source.whole(), source.name, decimal, source.title)


def quoted_list(values: Iterable[object], limit: int = 8) -> str:
    """Values from a file, for a message: quoted, with control characters escaped, and not too many."""
    shown = [repr(str(value)[:40]) for value in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if len(shown) > limit else "")


@lru_cache(maxsize=1 << 16)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def folded(name: str) -> str:
    """Gives one spelling to names that differ only in case, Unicode form or a final full stop."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _strings(column: "pd.Series[Any]") -> "pd.Series[str]":
    return column.astype(TEXT).fillna("").str.strip()


def _present(column: "pd.Series[Any]") -> "pd.Series[str]":
    strings = _strings(column)
    return strings[~strings.str.lower().isin(cells.MISSING)]


class Table:
    """The frame's index gives each row's line in the file. Columns come out indexed by position."""

    def __init__(
        self, frame: pd.DataFrame, file_name: str, decimal: str | None = None, title: str = ""
    ) -> None:
        self.frame = frame.reset_index(drop=True)
        self.lines = frame.index
        self.title = title  # the text above the header
        self.file_name = file_name
        self._decimal = decimal
        self._coded: dict[str, tuple[NDArray[np.intp], pd.Series[str]]] = {}
        self._plain: dict[str, NDArray[np.float64] | None] = {}

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    @property
    def line_word(self) -> str:
        return str(self.lines.name or "line")

    def find(self, *wanted: str) -> str | None:
        """The first of these columns that exists, whatever its case, punctuation or bracketed unit."""
        for name in wanted:
            if name in self.frame.columns:
                return name
            if found := self._by_key.get(_key(name)):
                return found
        return None

    @cached_property
    def _by_key(self) -> dict[str, str]:
        last_first = self.names[::-1]  # Of columns with the same key, the first wins.
        bare = {key: name for name in last_first if (key := _key(name.rpartition(" [")[0]))}
        return bare | {_key(name): name for name in last_first}

    def require(self, name: str, flag: str) -> str:
        """The column that an option names, by name or by number from 1."""
        if found := self.find(name):
            return found
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return self.names[int(name) - 1]
        raise HpctuneError(
            f"{self.file_name} has no column {name!r}: give {flag} one of {quoted_list(self.names)}."
        )

    def only(self, keep: Any) -> "Table":
        """The rows where a boolean array is true."""
        keep = np.asarray(keep, bool)
        return self if keep.all() else self.with_frame(self.frame[keep].set_axis(self.lines[keep]))

    def with_frame(self, frame: pd.DataFrame) -> "Table":
        return Table(frame, self.file_name, self._decimal, self.title)

    def strings(self, name: str) -> "pd.Series[str]":
        return _strings(self.frame[name])

    def coded(self, name: str) -> tuple[NDArray[np.intp], "pd.Series[str]"]:
        """Each row's index into the column's distinct texts. Work on those is done once for all rows."""
        if name not in self._coded:
            codes, distinct = pd.factorize(self.strings(name))
            self._coded[name] = codes, pd.Series(distinct, dtype=TEXT)
        return self._coded[name]

    def identities(self, name: str) -> tuple[NDArray[np.intp], list[str]]:
        """Like `coded`, for names of things: those that are equal once `folded` get the first spelling."""
        codes, distinct = self.coded(name)
        spellings = distinct.tolist()
        same = pd.factorize(np.array(list(map(folded, spellings)), object))[0]
        return same[codes], [spellings[first] for first in np.unique(same, return_index=True)[1]]

    def texts(self, name: str) -> NDArray[np.str_]:
        codes, distinct = self.coded(name)
        return np.array(list(distinct), str)[codes]

    def present(self, name: str) -> "pd.Series[str]":
        """The cells that hold something, as text."""
        return _present(self.frame[name])

    def first(self, name: str) -> "pd.Series[str]":
        """The first cell that holds something, or none."""
        early = _present(self.frame[name].head(_EVIDENCE_ROWS))
        return (early if len(early) else self.present(name)).head(1)

    def is_numeric(self, name: str) -> bool:
        """Whether the file itself stores the column as numbers."""
        return self.frame[name].dtype.kind in "iuf"

    def holds_numbers(self, name: str) -> bool:
        """Whether the column has values, and most of them begin as numbers do."""
        if self.is_numeric(name):
            return bool(self.frame[name].notna().any())
        step = (len(self) // _EVIDENCE_ROWS + 1) | 1  # An odd step sees both of two series that alternate.
        written = _present(self.frame[name].iloc[::step])
        return bool(2 * written.str.match(cells.VALUE).sum() > len(written))

    def endings(self, name: str) -> tuple[NDArray[np.intp], list[str]]:
        """Like `coded`, for what follows the number in each cell, such as the W of "43.5 W"."""
        if self._as_plain_numbers(name) is not None:
            return np.zeros(len(self), np.intp), [""]
        codes, distinct = self.coded(name)
        same, endings = pd.factorize(distinct.str.replace(_ENDING, "", regex=True))
        return same[codes], list(endings)

    def suffixes(self, name: str, units: dict[str, float]) -> list[str]:
        """The units that end the column's values."""
        return [ending for ending in self.endings(name)[1][:_EVIDENCE_ROWS] if unit_named(ending, units)]

    def numbers(self, name: str, suffixes: Sequence[str] = ()) -> NDArray[np.float64]:
        """A column as floats, NaN where a value is missing. Cells may end in one of the `suffixes`."""
        if (plain := self._as_plain_numbers(name)) is not None:
            return plain.copy()
        codes, distinct = self.coded(name)
        written = _present(distinct)
        if suffixes:
            written = written.str.replace(rf"\s*(?:{'|'.join(suffixes)})$", "", regex=True)

        def refuse(bad: "pd.Series[bool]", *why: str) -> None:
            self.refuse(
                name, pd.Series(bad.reindex(distinct.index, fill_value=False).to_numpy(bool)[codes]), *why
            )

        own_marks = cells.decimal_marks([written])
        marks = {self._decimal} if self._decimal else own_marks or self._marks_elsewhere
        if len(marks) != 1 and "." not in own_marks:
            has_comma = written.str.contains(",", regex=False)
            refuse(
                has_comma & written.str.fullmatch(cells.number_pattern(".")),
                "has a comma for decimals or for thousands",
                "give --decimal ',' or '.'",
            )
        decimal = "," if marks == {","} else "."
        refuse(~written.str.fullmatch(cells.number_pattern(decimal) + "|[-+]?(?i:inf)"), "is not a number")
        values = cells.normalised(written, decimal).astype(float).reindex(distinct.index)
        return np.array(values, np.float64)[codes]

    def refuse(
        self, name: str, bad: "pd.Series[bool]", fault: str, fix: str = "correct or remove it"
    ) -> None:
        """Raise an error that names the first bad cell, if there is one."""
        if bad.any():
            row = int(bad.index[int(bad.argmax())])
            place = f"{self.file_name}, {self.line_word} {self.lines[row]}"
            raise HpctuneError(f"{place}: {quoted_list([self.frame[name][row]])} in {name!r} {fault}: {fix}.")

    def _as_plain_numbers(self, name: str) -> NDArray[np.float64] | None:
        """The column, if it is stored as numbers or as Python writes them: no pattern then needs to run."""
        if name not in self._plain:
            self._plain[name] = self._cast(name)
        return self._plain[name]

    def _cast(self, name: str) -> NDArray[np.float64] | None:
        column = self.frame[name]
        if self.is_numeric(name):
            return column.to_numpy(np.float64, na_value=np.nan)
        if not isinstance(column.dtype, pd.StringDtype) or self._decimal == ",":
            return None
        texts = pa.array(column)
        try:
            for part in texts[:10], texts:  # A cast that fails is slow, so a few cells are tried first.
                values = pc.if_else(pc.is_in(part, _MISSING_SPELLINGS), None, part).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        # 1.200 may have a point for thousands, unless some cell proves otherwise.
        early = texts[:_EVIDENCE_ROWS]
        has_point, may_group = (
            pc.sum(pc.match_substring_regex(early, pattern), min_count=0).as_py()
            for pattern in (r"\.", r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
        )
        if has_point > may_group or "," not in self._marks_elsewhere:
            return np.asarray(values.to_numpy(zero_copy_only=False))
        return None

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        head = self.frame.head(_EVIDENCE_ROWS)
        return cells.decimal_marks(_strings(head[name]) for name in self.names[:100])
