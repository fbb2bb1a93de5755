"""Finds the table in a CSV-like text, below any title, and has pandas read it."""

import csv
import io
import re
import statistics
from collections import Counter
from typing import NamedTuple

import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.store.power_logs.cells import MISSING
from hpctune.store.power_logs.options import ENERGY_UNITS, POWER_UNITS, TIME_UNITS, unit_named

SEPARATORS = ("\t", ";", ",", "|", " ")
HEAD_LINES = 300
MAX_COLUMNS = 20_000

_VALUE = re.compile(r"[-+]?[.,]?\d")  # how a number or a date begins
_COMMENT = re.compile(r"^(#( .*)?|```.*)$", re.MULTILINE)
_UNITS = TIME_UNITS | POWER_UNITS | ENERGY_UNITS | {"MHz": 1.0, "GHz": 1.0, "kHz": 1.0}


class _Layout(NamedTuple):
    fit: tuple[bool, bool]  # the best separator splits the rows, and the header into as many fields
    separator: str
    header: list[str]
    body_line: int  # counted from 0
    width: int


def read_delimited(text: str, file_name: str) -> pd.DataFrame:
    """Every cell as stripped text, indexed by line number. With no header, columns are 1, 2, ..."""
    head = [line.strip(" ") for line in text.split("\n", HEAD_LINES)[:HEAD_LINES]]
    try:
        layout = max((_layout(head, separator) for separator in SEPARATORS), key=lambda found: found.fit)
        if layout.width > MAX_COLUMNS:
            raise HpctuneError(f"{file_name} has over {MAX_COLUMNS} columns: keep only those needed.")
        body = _COMMENT.sub("", "".join(text.split("\n", layout.body_line)[layout.body_line :]))
        separator = layout.separator
        # A made-up header with one spare column, then blank lines, so that the index is the line number.
        top = separator.join(map(str, range(layout.width + 1))) + "\n" * (layout.body_line + 2)
        frame = pd.read_csv(
            io.BytesIO((top + body).encode()),
            sep=r"\s+" if separator == " " else separator,
            dtype="string[pyarrow]",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        reason = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) - 2), str(error).strip())
        raise HpctuneError(f"cannot read {file_name} as a table ({reason}): correct that row.") from error
    return _tidied(frame, layout.header, file_name)


def _layout(head: list[str], separator: str) -> _Layout:
    rows = [_fields(line, separator) for line in head]
    values = [sum(bool(_VALUE.match(cell)) for cell in row) for row in rows]
    words = [
        sum(cell.lower() not in MISSING for cell in row) - n for row, n in zip(rows, values, strict=True)
    ]
    data = [line for line, count in enumerate(values) if count and not head[line].startswith("#")]
    usual_values = statistics.median_high([values[line] for line in data] or [0])
    first_data = next((line for line in data if values[line] >= usual_values), len(rows))
    width = statistics.median_high([len(rows[line]) for line in data] or [max(map(len, rows))])

    above = [line for line in range(first_data) if words[line] >= min(2, max(width, 1))]
    headers = [line for line in above if not values[line]] or [n for n in above[:1] if words[n] > values[n]]
    if not headers:
        return _Layout((width > 1, False), separator, [], data[0] if data else len(rows), width)
    line = headers[-1]
    if line - 1 in headers and _is_units(rows[line]) and not _is_units(rows[line - 1]):
        line -= 1
    header, body_line = [name.lstrip("# ") for name in rows[line]], line + 1
    if separator == " " and rows[line][0] == "#":
        header = header[1:]
    if body_line < first_data and _is_units(units := rows[body_line]):
        units = [unit.strip("[]()") for unit in units] + [""] * len(header)
        header = [f"{name} [{unit}]" if unit else name for name, unit in zip(header, units, strict=False)]
        body_line += 1
    agrees = len(header) > 1 and (len(header) == width or separator != " ")
    return _Layout((width > 1, agrees), separator, header, body_line, max(width, len(header)))


def _fields(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _is_units(row: list[str]) -> bool:
    filled = [cell for cell in row if cell not in ("", "-")]
    known = [cell for cell in filled if cell[0] in "[(" or unit_named(cell, _UNITS)]
    return bool(filled) and 2 * len(known) > len(filled)


def _tidied(frame: pd.DataFrame, header: list[str], file_name: str) -> pd.DataFrame:
    frame = frame.fillna("").apply(lambda cells: cells.str.strip())
    keep = (frame != "").any(axis=1)
    if header:  # logs that were appended to repeat it
        keep &= (frame.iloc[:, : len(header)] != header).any(axis=1)
    frame = frame[keep]
    width = len(header) or frame.shape[1] - 1
    overlong = (frame.iloc[:, width:] != "").any(axis=1)
    if overlong.any():
        raise HpctuneError(
            f"{file_name}, line {overlong.idxmax()}: more fields than there are columns. "
            "Quote any value that holds the separator."
        )
    names = [name or str(number) for number, name in enumerate(header or [""] * width, 1)]
    uses = Counter(names)
    named: pd.DataFrame = frame.iloc[:, :width]
    return named.set_axis(
        [f"{name} (column {n})" if uses[name] > 1 else name for n, name in enumerate(names, 1)], axis=1
    )
