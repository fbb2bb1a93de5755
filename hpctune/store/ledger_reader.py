"""Reads a ledger's lines as Arrow tables, in batches, and keeps each user's own for that user."""

import os
import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpctune.model.errors import HpctuneError
from hpctune.store import ledger
from hpctune.store.atomic import cannot_write, replacing

BATCH_BYTES = 4 << 20
_FILE = re.compile(r".+\.v(\d+)\.tsv")
_KINDS = {
    field.name: (get_args(field.type) or (field.type,))[0]
    for field in msgspec.structs.fields(ledger.LedgerLine)
}
_ARROW = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_NUMBER = r"-?\d{1,18}(?:\.\d+)?"
_SPELLED = {str: r"[^\t\r]*", int: r"\d{1,18}", float: f"(?:{_NUMBER})?", bool: "[01]"}
_PATTERNS = {name: _SPELLED[kind] for name, kind in _KINDS.items()} | {"end_unix_s": _NUMBER}
_WHOLE_LINE = {
    version: re.compile("\t".join([*(_PATTERNS[name] for name in names), re.escape(ledger.END)]))
    for version, names in ledger.COLUMNS.items()
}


def ledger_files(folder: Path, first_month: str = "", last_month: str = "9") -> list[Path]:
    """Of a ledger, or of one month's folder in it."""
    months = [path for path in folder.glob("[0-9]*-[0-9]*") if first_month <= path.name <= last_month]
    return [path for home in (folder, *sorted(months)) for path in sorted(home.glob("*.v[0-9]*.tsv"))]


def own_file(folder: Path, uid: int, version: int = ledger.VERSION) -> Path:
    return folder / ledger.OWN_JOBS / f"{uid}.v{version}.tsv"


def _batches(paths: Iterable[Path]) -> Iterator[tuple[int, bytes]]:
    """Whole lines, with the version of their format."""
    by_version = defaultdict[int, list[Path]](list)
    for path in paths:
        version = int(found[1]) if (found := _FILE.fullmatch(path.name)) else 1
        if version not in ledger.COLUMNS:
            raise HpctuneError(f"{path} is from a newer hpctune: upgrade to read it.")
        by_version[version].append(path)
    for version, some in by_version.items():
        yield from ((version, data) for data in _joined(some))


def _joined(paths: list[Path]) -> Iterator[bytes]:
    """A batch may hold many small files."""
    pieces: list[bytes] = []
    size = 0
    for path in paths:
        try:
            with path.open("rb") as file:
                if file.read(len(BOM_UTF8)) != BOM_UTF8:  # An editor may have put one there.
                    file.seek(0)
                while piece := file.read(BATCH_BYTES) + file.readline(BATCH_BYTES):
                    pieces.append(piece if piece.endswith(b"\n") else piece + b"\n")
                    if (size := size + len(piece)) >= BATCH_BYTES:
                        yield b"".join(pieces)
                        pieces, size = [], 0
        except OSError as error:
            raise HpctuneError(f"cannot read {path} ({error.strerror}): check its permissions.") from error
    yield b"".join(pieces)


def _parse(data: bytes, version: int, columns: list[str]) -> Any:
    """A column that the version lacks is null."""
    types = {name: _ARROW[kind] for name, kind in _KINDS.items()} | {"end": _ARROW[str]}
    if not data.strip():
        return pa.schema([(name, types[name]) for name in columns]).empty_table()
    names = [*ledger.COLUMNS[version], "end"]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=[*columns, "end"],
            include_missing_columns=True,
            null_values=[""],
        ),
    )
    whole = all(table[name].null_count == 0 for name in ("job", "uid", "end_unix_s") if name in columns)
    if not whole or pc.unique(table["end"]).to_pylist() != [ledger.END]:
        raise pa.ArrowInvalid("a line is torn")
    figures = (table[name] for name in columns if _KINDS[name] is float)
    if any(pc.all(pc.is_finite(figure)).as_py() is False for figure in figures):
        raise pa.ArrowInvalid("a figure is not a number")
    return table.select(columns)


def read_batches(paths: Iterable[Path], columns: list[str]) -> Iterator[tuple[Any, int]]:
    """Tables of a few megabytes each, with how many of their lines were torn or damaged."""
    for version, data in _batches(paths):
        try:
            table, skipped = _parse(data, version, columns), 0
        except pa.ArrowInvalid:
            lines = [line.rstrip() for line in data.decode(errors="replace").split("\n") if line.strip()]
            whole = [line for line in lines if _WHOLE_LINE[version].fullmatch(line)]
            table, skipped = _parse("\n".join(whole).encode(), version, columns), len(lines) - len(whole)
        yield table, skipped


def read_lines(paths: Iterable[Path], columns: list[str], where: Any = None) -> tuple[Any, int]:
    """The lines for which an Arrow expression holds, as one table, and how many others were unreadable."""
    tables, skipped = [_parse(b"", ledger.VERSION, columns)], 0
    for table, count in read_batches(paths, columns):
        tables.append(table if where is None else table.filter(where))
        skipped += count
    return pa.concat_tables(tables), skipped


def publish(folder: Path) -> None:
    """Copies each user's lines into a file that only that user can read."""
    place, home = list(_KINDS).index("uid"), folder / ledger.OWN_JOBS
    drafts: dict[tuple[int, int], Path] = {}
    try:
        home.mkdir(exist_ok=True)
        home.chmod(0o755)
        for version, data in _batches(ledger_files(folder)):
            by_user: dict[int, list[bytes]] = {}
            for line in data.split(b"\n"):
                cells = line.split(b"\t")
                if len(cells) == len(ledger.COLUMNS[version]) + 1 and cells[place].isdigit():
                    by_user.setdefault(int(cells[place]), []).append(line + b"\n")
            for uid, lines in by_user.items():
                draft = drafts.setdefault((uid, version), home / f".{uid}.{version}.{os.getpid()}")
                draft.touch(0o400)
                with draft.open("ab") as file:
                    file.writelines(lines)
        for (uid, version), draft in drafts.items():
            with replacing(own_file(folder, uid, version), draft):
                os.chown(draft, uid, -1)
    except OSError as error:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
        raise HpctuneError(cannot_write(home, error)) from error
