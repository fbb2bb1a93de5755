"""Reads a ledger's lines into one Arrow table, in batches, and keeps each user's own for that user."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hpctune.model.errors import HpctuneError
from hpctune.store import ledger
from hpctune.store.whole import cannot_write, replacing

BATCH_BYTES = 8 << 20
_FILE = re.compile(r".+\.v(\d+)\.tsv")
_KINDS = {
    field.name: (get_args(field.type) or (field.type,))[0]
    for field in msgspec.structs.fields(ledger.LedgerLine)
}
_ARROW = {str: pa.dictionary(pa.int32(), pa.string()), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SPELLED = {str: r"[^\t\r]*", int: r"\d{1,18}", float: r"(?:-?\d{1,18}\.\d+)?", bool: "[01]"}
_WHOLE_LINE = re.compile("\t".join([*map(_SPELLED.__getitem__, _KINDS.values()), re.escape(ledger.END)]))


def ledger_files(folder: Path, first_month: str = "", last_month: str = "9") -> list[Path]:
    """Of a ledger, or of one month's folder in it."""
    months = [path for path in folder.glob("[0-9]*-[0-9]*") if first_month <= path.name <= last_month]
    return [path for home in (folder, *sorted(months)) for path in sorted(home.glob("*.v[0-9]*.tsv"))]


def own_file(folder: Path, uid: int) -> Path:
    return folder / ledger.OWN_JOBS / f"{uid}.v{ledger.VERSION}.tsv"


def _batches(paths: Iterable[Path]) -> Iterator[bytes]:
    """Whole lines. A batch may hold many small files."""
    pieces: list[bytes] = []
    size = 0
    for path in paths:
        if (found := _FILE.fullmatch(path.name)) and int(found[1]) > ledger.VERSION:
            raise HpctuneError(f"{path} is from a newer hpctune: upgrade to read it.")
        try:
            with path.open("rb") as file:
                while piece := file.read(BATCH_BYTES) + file.readline(BATCH_BYTES):
                    pieces.append(piece if piece.endswith(b"\n") else piece + b"\n")
                    if (size := size + len(piece)) >= BATCH_BYTES:
                        yield b"".join(pieces)
                        pieces, size = [], 0
        except OSError as error:
            raise HpctuneError(f"cannot read {path} ({error.strerror}): check its permissions.") from error
    yield b"".join(pieces)


def _parse(data: bytes, columns: list[str]) -> Any:
    types = {name: _ARROW[kind] for name, kind in _KINDS.items()} | {"end": _ARROW[str]}
    if not data.strip():
        return pa.schema([(name, types[name]) for name in columns]).empty_table()
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=[*columns, "end"], null_values=[""]),
    )
    whole = all(table[name].null_count == 0 for name in ("job", "uid", "end_unix_s") if name in columns)
    if not whole or pc.unique(table["end"].cast(pa.string())).to_pylist() != [ledger.END]:
        raise pa.ArrowInvalid("a line is torn")
    return table.select(columns)


def read_lines(paths: Iterable[Path], columns: list[str]) -> tuple[Any, int]:
    """The table, and how many lines were torn or damaged."""
    tables, skipped = [], 0
    for data in _batches(paths):
        try:
            tables.append(_parse(data, columns))
        except pa.ArrowInvalid:
            lines = list(filter(None, data.decode(errors="replace").replace("\r\n", "\n").split("\n")))
            whole = [line for line in lines if _WHOLE_LINE.fullmatch(line) and line.split("\t", 5)[4]]
            skipped += len(lines) - len(whole)
            tables.append(_parse("\n".join(whole).encode(), columns))
    return pa.concat_tables(tables), skipped


def publish(folder: Path) -> int:
    """Copies each user's lines into a file that only that user can read. Returns the number of users."""
    place, home = list(_KINDS).index("uid"), folder / ledger.OWN_JOBS
    drafts: dict[int, Path] = {}
    try:
        home.mkdir(exist_ok=True)
        home.chmod(0o755)
        for data in _batches(ledger_files(folder)):
            by_user: dict[int, list[bytes]] = {}
            for line in data.split(b"\n"):
                cells = line.split(b"\t")
                if len(cells) == len(_KINDS) + 1 and cells[place].isdigit():
                    by_user.setdefault(int(cells[place]), []).append(line + b"\n")
            for uid, lines in by_user.items():
                draft = drafts.setdefault(uid, home / f".{uid}.{os.getpid()}")
                draft.touch(0o400)
                with draft.open("ab") as file:
                    file.writelines(lines)
        for uid, draft in drafts.items():
            with replacing(own_file(folder, uid), draft):
                os.chown(draft, uid, -1)
    except OSError as error:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
        raise HpctuneError(cannot_write(home, error)) from error
    return len(drafts)
