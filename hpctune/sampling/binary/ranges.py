"""A sorted table of address ranges, built once on a node and kept there for the user's later runs."""

import os
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from hpctune.store.whole import replacing

MAX_CACHE_BYTES = 64 << 20  # The cache's folder is usually in memory.
_FORMAT = "ranges2"  # This is in the file's name, so that two releases never read each other's files.
_WORD = 2**64 - 1


class Ranges:
    """Rows of (start, end, value)."""

    def __init__(self, rows: Callable[[], Iterable[tuple[int, int, int]]], cache: Path | None) -> None:
        path = cache and cache.with_name(f"{cache.name}.{_FORMAT}")
        table = _load(path)
        if table is None:
            table = _build(rows())
            _save(path, table)
        words = table.cast("Q")
        self._starts, self._ends, self._values = words[0::3], words[1::3], words[2::3]

    def covering(self, address: int) -> list[tuple[int, int]]:
        """(start, value) of the rows that hold the address, among those that start nearest below it."""
        last = bisect_right(self._starts, address)
        if last == 0:
            return []
        start = self._starts[last - 1]
        first = bisect_left(self._starts, start, max(0, last - 16), last)
        return [(start, self._values[row]) for row in range(first, last) if address < self._ends[row]]


def _build(rows: Iterable[tuple[int, int, int]]) -> memoryview:
    words = array("Q")
    # One integer for each row sorts in a third of the memory that a tuple takes.
    for row in sorted((start & _WORD) << 128 | (end & _WORD) << 64 | value for start, end, value in rows):
        words.extend((row >> 128, row >> 64 & _WORD, row & _WORD))
    return memoryview(words).cast("B")


def _load(path: Path | None) -> memoryview | None:
    """None unless the file is this user's own, and whole."""
    if path is not None:
        with suppress(OSError):
            status = path.lstat()
            if S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and status.st_size < MAX_CACHE_BYTES:
                data = memoryview(path.read_bytes())
                if data[:8] == _checksum(path, data[8:]):
                    os.utime(path)
                    return data[8:]
    return None


def _checksum(path: Path, table: memoryview) -> bytes:
    return zlib.crc32(table, zlib.crc32(os.fsencode(path.name))).to_bytes(8, "little")


def _save(path: Path | None, table: memoryview) -> None:
    if path is not None and 0 < len(table) <= MAX_CACHE_BYTES // 2:
        with suppress(OSError):  # On a full disk, the next process builds the table again.
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _make_room(path.parent, len(table))
            with replacing(path) as draft:
                draft.write_bytes(_checksum(path, table) + table)


def _make_room(folder: Path, needed_bytes: int) -> None:
    """Removes the files that were used longest ago."""
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if f".{_FORMAT[:-1]}" in entry.name]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        needed_bytes += max(status.st_size, 4096)
        if needed_bytes > MAX_CACHE_BYTES:
            os.unlink(path)
