"""Finds the table in a CSV-like text, below any title, and has pandas read it."""

import csv
import io
import re
import statistics
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.cells import MISSING, VALUE
from hpctune.power_logs.options import ENERGY_UNITS, POWER_UNITS, TIME_UNITS, unit_named

SEPARATORS = ("\t", ";", ",", "|", " ")
HEAD_LINES = 300
MAX_COLUMNS = 20_000
FOOTER_LINES = 200

_VALUE = re.compile(VALUE)
_COMMENT = re.compile(r"^(#( .*)?|```.*)$", re.MULTILINE)
_OTHER_UNITS = (
    "MHz",
    "GHz",
    "kHz",
    "C",
    "°C",
    "%",
    "V",
    "A",
    "MB",
    "MiB",
    "MB/s",
    "Idx",
    "ID",
    "HH:MM:SS",
    "YYYYMMDD",
)
_UNITS = TIME_UNITS | POWER_UNITS | ENERGY_UNITS | dict.fromkeys(_OTHER_UNITS, 1.0)


class _Layout(NamedTuple):
    fit: tuple[bool, bool]  # the best separator splits the rows, and the header into as many fields
    separator: str
    header: list[str]
    header_line: int  # counted from 0; it is the body's first where there is no header
    body_line: int
    width: int


def read_delimited(text: str, file_name: str) -> pd.DataFrame:
    """Every cell as stripped text, indexed by line number. With no header, columns are 1, 2, ..."""
    head = [line.strip(" ") for line in text.split("\n", HEAD_LINES)[:HEAD_LINES]]
    try:
        layout = max((_layout(head, separator) for separator in SEPARATORS), key=lambda found: found.fit)
        if layout.width > MAX_COLUMNS:
            raise HpctuneError(f"{file_name} has over {MAX_COLUMNS} columns: keep only those needed.")
        body = _body(text, head, layout)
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
    frame = _tidied(frame, layout.header, file_name)
    frame.attrs["title"] = "\n".join(head[: layout.header_line])
    return frame


def _body(text: str, head: list[str], layout: _Layout) -> str:
    """The rows, with comments, repeats of the header and a footer of words blanked or cut off."""
    body = "".join(text.split("\n", layout.body_line)[layout.body_line :])
    body = _COMMENT.sub("", body)
    for line in filter(None, head[layout.header_line : layout.body_line]):
        body = body.replace(f"\n{line}\n", "\n\n")
    lines = body.rsplit("\n", FOOTER_LINES)
    while len(lines) > 1 and not any(map(_VALUE.match, _fields(lines[-1], layout.separator))):
        lines.pop()
    return "\n".join(lines)


def _layout(head: list[str], separator: str) -> _Layout:
    rows = [_fields(line.lstrip("# ") if separator == " " else line, separator) for line in head]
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
        first = data[0] if data else len(rows)
        return _Layout((width > 1, False), separator, [], first, first, width)
    line = headers[-1]
    if line - 1 in headers and _is_units(rows[line]) and not _is_units(rows[line - 1]):
        line -= 1
    header, body_line = [name.lstrip("# ") for name in rows[line]], line + 1
    if body_line < first_data and _is_units(units := rows[body_line]):
        units = [unit.strip("#[]() ") for unit in units]
        if separator == " " and len(units) != len(header):  # some have none, so which is whose is lost
            units = []
        units += [""] * len(header)
        header = [f"{name} [{unit}]" if unit else name for name, unit in zip(header, units, strict=False)]
        body_line += 1
    if separator == " " and len(header) == width - 1 and first_data < len(rows):
        header = _with_split_field(header, rows[first_data])
    agrees = len(header) > 1 and (len(header) == width or separator != " ")
    return _Layout((width > 1, agrees), separator, header, line, body_line, max(width, len(header)))


def _with_split_field(header: list[str], row: list[str]) -> list[str]:
    """A name for the extra field of rows that hold a space in `GPU 0`, or between a date and its time."""
    for at, pair in enumerate(map(" ".join, pairwise(row))):
        for name, pattern in ("kind", r"[A-Za-z][A-Za-z-]* \d+"), ("date", r"\d[\d./-]{7,9} \d+:[\d:.,]+"):
            if re.fullmatch(pattern, pair):
                return [*header[:at], name, *header[at:]]
    return header


def _fields(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _is_units(row: list[str]) -> bool:
    filled = [cell.lstrip("# ") for cell in row if cell.strip("#- ")]
    known = [cell for cell in filled if cell[0] in "[(" or unit_named(cell, _UNITS)]
    return bool(filled) and 2 * len(known) > len(filled)


def _tidied(frame: pd.DataFrame, header: list[str], file_name: str) -> pd.DataFrame:
    for name in frame.columns:  # one at a time, so that the table is never held twice
        frame[name] = frame[name].fillna("").str.strip()
    keep = (frame != "").any(axis=1)
    if header:  # logs that were appended to repeat it
        keep &= (frame.iloc[:, : len(header)] != header).any(axis=1)
    kept = np.flatnonzero(keep)
    frame = frame.iloc[kept[0] : kept[-1] + 1] if len(kept) and np.ptp(kept) < len(kept) else frame[keep]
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
