"""Finds the table in a CSV-like text, below any title, and reads it piece by piece."""

import contextlib
import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.cells import MISSING, VALUE
from hpctune.power_logs.options import ENERGY_UNITS, POWER_UNITS, TIME_UNITS, unit_named

SEPARATORS = ("\t", ";", ",", "|", " ")
HEAD_LINES = 300
MAX_COLUMNS = 20_000
FOOTER_LINES = 200

TEXT = pd.StringDtype("pyarrow")

_VALUE = re.compile(rf"(?!\d+\.\d+\.\d+\.\d){VALUE}")  # An IP address is a name, and no value.
_ANNOTATION = re.compile(r'"?#(?:group|datatype|default)"?[,;\t|].*', re.IGNORECASE)
_COMMENT = re.compile(rf"^(#( .*)?|```.*|{_ANNOTATION.pattern})$", re.MULTILINE | re.IGNORECASE)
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
    # The best separator splits the rows, splits the header too, and finds values in most of the lines.
    fit: tuple[bool, bool, bool]
    separator: str
    header: list[str]
    header_line: int  # Lines count from 0. With no header, this is the body's first line.
    body_line: int
    width: int


class DelimitedReader:
    """Gives every cell as stripped text, indexed by line number. With no header, columns are 1, 2, ..."""

    def __init__(self, file_name: str, section_header: re.Pattern[str] | None = None) -> None:
        self._file_name, self._section_header = file_name, section_header
        self._layout: _Layout | None = None
        self._header_lines: list[str] = []
        self._next_line = 1

    def read(self, text: str, is_last: bool) -> pd.DataFrame:
        """The rows of the next piece of the text."""
        try:
            title = ""
            if self._layout is None:
                title, text = self._find_table(text)
            frames = [self._rows(section, is_last) for section in self._sections(text)]
        except (csv.Error, pd.errors.ParserError) as error:
            reason = re.sub(
                r"(?<=line )\d+", lambda line: str(int(line[0]) + self._next_line - 3), str(error).strip()
            )
            raise HpctuneError(
                f"cannot read {self._file_name} as a table ({reason}): correct that row."
            ) from error
        frame = frames[0] if len(frames) == 1 else pd.concat(frames).fillna("")
        frame.attrs["title"] = title
        return frame

    def _find_table(self, text: str) -> tuple[str, str]:
        """The title, and the text below the header."""
        head = [line.strip(" ") for line in _without_annotations(text.split("\n", HEAD_LINES)[:HEAD_LINES])]
        if self._section_header:  # A later section may have more columns.
            later = [number for number, line in enumerate(head) if self._section_header.match(line)][1:]
            head = head[: min(later, default=len(head))]
        layout = max((_layout(head, separator) for separator in SEPARATORS), key=lambda found: found.fit)
        if layout.width > MAX_COLUMNS:
            raise HpctuneError(f"{self._file_name} has over {MAX_COLUMNS} columns: keep only those needed.")
        self._layout, self._next_line = layout, layout.body_line + 1
        self._header_lines = list(filter(None, head[layout.header_line : layout.body_line]))
        body = "".join(text.split("\n", layout.body_line)[layout.body_line :])
        return "\n".join(head[: layout.header_line]), body

    def _sections(self, text: str) -> Iterator[str]:
        """The text between one header and the next that differs from it, with the layout set for it."""
        start = 0
        headers = self._section_header.finditer(text) if self._section_header else ()
        for found in headers:
            if self._layout and found[0] not in self._header_lines:
                yield text[start : found.start()]
                header = _fields(found[0], self._layout.separator)
                self._layout = self._layout._replace(header=header, width=len(header))
                self._header_lines, start = [found[0]], found.start()
        yield text[start:]

    def _rows(self, text: str, has_footer: bool) -> pd.DataFrame:
        assert self._layout
        separator, header = self._layout.separator, self._layout.header
        lines = text.count("\n")
        if "#" in text or "`" in text:
            text = _COMMENT.sub("", text)
        for line in self._header_lines:
            text = text.replace(f"\n{line}\n", "\n\n")
            text = text.removeprefix(line) if text.startswith(f"{line}\n") else text
        if has_footer:
            rows = text.rsplit("\n", FOOTER_LINES)
            while len(rows) > 1 and not any(map(_VALUE.match, _fields(rows[-1], separator))):
                rows.pop()
            text = "\n".join(rows)
        columns = [pc.utf8_trim_whitespace(cells) for cells in _split(text, separator, self._layout.width)]
        frame = _as_frame(columns, header, self._layout.width, self._next_line, self._file_name)
        self._next_line += lines
        return frame


def _without_annotations(lines: list[str]) -> list[str]:
    """InfluxDB's rows of types and flags would pass for a header."""
    return ["" if _ANNOTATION.match(line) else line for line in lines]


def _split(text: str, separator: str, width: int) -> list[Any]:
    """Arrow arrays of cells, with a row for each line, blank ones too."""
    if separator != " " and f'{separator} "' not in text:
        names = list(map(str, range(width)))
        # Arrow is eight times as fast as pandas, but takes only rows that all have the same length.
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text.encode()),
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=1 << 28),
                pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
            if len(table) == text.removesuffix("\n").count("\n") + 1:  # If not, a quote was left open.
                return list(table.columns)
    # A made-up header with a spare column, and a blank row, keep pandas from taking a long row for an index.
    top = separator.join(map(str, range(width + 1))) + "\n\n"
    frame = pd.read_csv(
        io.BytesIO((top + text).encode()),
        sep=r"\s+" if separator == " " else separator,
        dtype=TEXT,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return [pa.array(frame[name]).fill_null("")[1:] for name in frame.columns]


def _layout(head: list[str], separator: str) -> _Layout:
    """Finds the header and the body, supposing this separator. Values are cells that begin with a digit."""
    rows = [_fields(line.lstrip("# ") if separator == " " else line, separator) for line in head]
    values = [sum(bool(_VALUE.match(cell)) for cell in row) for row in rows]
    words = [
        sum(cell.lower() not in MISSING for cell in row) - n for row, n in zip(rows, values, strict=True)
    ]
    data = [line for line, count in enumerate(values) if count and not head[line].startswith("#")]
    usual_values = statistics.median_high([values[line] for line in data] or [0])
    first_data = next((line for line in data if values[line] >= usual_values), len(rows))
    width = statistics.median_high([len(rows[line]) for line in data] or [max(map(len, rows))])

    is_mostly_data = 2 * len(data) >= sum(map(bool, head[first_data:] if data else head))

    above = [line for line in range(first_data) if words[line] >= min(2, max(width, 1))]
    headers = [line for line in above if not values[line]] or [n for n in above[:1] if words[n] > values[n]]
    if not headers:
        first = data[0] if data else len(rows)
        return _Layout((width > 1, False, is_mostly_data), separator, [], first, first, width)
    line = headers[-1]
    if line - 1 in headers and _is_units(rows[line]) and not _is_units(rows[line - 1]):
        line -= 1
    header, body_line = [name.lstrip("# ") for name in rows[line]], line + 1
    if body_line < first_data and _is_units(rows[body_line]):
        header = _with_units(header, rows[body_line], separator)
        body_line += 1
    if separator == " " and len(header) == width - 1 and first_data < len(rows):
        header = _with_split_field(header, rows[first_data])
    agrees = len(header) > 1 and (len(header) == width or separator != " ")
    return _Layout(
        (width > 1, agrees, is_mostly_data), separator, header, line, body_line, max(width, len(header))
    )


def _with_units(header: list[str], row: list[str], separator: str) -> list[str]:
    if separator == " " and len(row) != len(header):  # Some columns have no unit, and spaces hide which.
        return header
    units = [unit.strip("#[]() ") for unit in row] + [""] * len(header)
    return [f"{name} [{unit}]" if unit else name for name, unit in zip(header, units, strict=False)]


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


def _as_frame(
    columns: list[Any], header: list[str], width: int, first_line: int, file_name: str
) -> pd.DataFrame:
    def differs(cells: list[Any], texts: list[str]) -> NDArray[np.bool_]:
        """For each row, whether any of these cells is not its text."""
        found = np.zeros(len(columns[0]), bool)
        for column, text in zip(cells, texts, strict=False):
            found |= np.asarray(pc.not_equal(column, text))
            if found.all():
                break
        return found

    keep = differs(columns, [""] * len(columns))
    if header:  # A log that was appended to repeats its header.
        keep &= differs(columns, header)
    width = len(header) or width
    overlong = keep & differs(columns[width:], [""] * len(columns))
    if overlong.any():
        raise HpctuneError(
            f"{file_name}, line {first_line + overlong.argmax()}: more fields than there are columns. "
            "Quote any value that holds the separator."
        )
    names = [name or str(number) for number, name in enumerate(header or [""] * width, 1)]
    uses = Counter(names)
    names = [f"{name} (column {n})" if uses[name] > 1 else name for n, name in enumerate(names, 1)]
    table = pa.table(columns[:width], names)
    frame: pd.DataFrame = (table if keep.all() else table.filter(keep)).to_pandas(
        types_mapper=lambda _: TEXT, use_threads=False
    )
    return frame.set_axis(pd.Index(first_line + np.flatnonzero(keep), name="line"))
