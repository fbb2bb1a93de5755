"""How numbers and missing values are written in a table's cells."""

import re
from collections.abc import Iterable

import pandas as pd

MISSING = frozenset(
    {
        "",
        "-",
        "na",
        "n/a",
        "#n/a",
        "[n/a]",
        "nan",
        "-nan",
        "null",
        "none",
        "undefined",
        "[not supported]",
        "<not counted>",
    }
)

VALUE = r"[-+]?[.,]?\d"  # how a number or a date begins
_SPACES = "[ \u00a0\u202f']"


def number_pattern(decimal: str) -> str:
    """A number with this decimal mark, and perhaps the other mark or spaces between thousands."""
    grouping = "," if decimal == "." else r"\."
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:(?:{grouping}|{_SPACES})[0-9]{{3}})+|[0-9]+)"
    mark = re.escape(decimal)
    return rf"[-+]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"


def decimal_marks(columns: Iterable["pd.Series[str]"]) -> set[str]:
    """The decimal marks that some cell proves: 1,5 proves the comma, and 1,500 proves nothing."""
    marks = set()
    for cells in columns:
        with_point, with_comma = (cells.str.fullmatch(number_pattern(mark)) for mark in ".,")
        if (with_point & ~with_comma).any():
            marks.add(".")
        if (with_comma & ~with_point).any():
            marks.add(",")
    return marks


def normalised(cells: "pd.Series[str]", decimal: str) -> "pd.Series[str]":
    """Numbers as Python writes them."""
    grouping = "," if decimal == "." else r"\."
    return cells.str.replace(f"{grouping}|{_SPACES}", "", regex=True).str.replace(",", ".")
