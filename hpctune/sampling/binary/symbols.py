"""Symbol tables, in a program file or in its separate debug file."""

import os
import struct
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress, count
from typing import NamedTuple

from hpctune.sampling.binary.elf import DYNAMIC, DYNSYM, SYMTAB, BadElfError, ElfFile, OpenFile

_SYMBOL = struct.Struct("<IBxHQQ")  # name, type and binding, section, address, size
_IS_FUNCTION = bytes(info & 15 in (2, 10) for info in range(256))  # STT_FUNC or STT_GNU_IFUNC
_MAX_ALIASES = 16
_DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 5, 6, 10
_CHUNK_BYTES = 1 << 16
DEBUG_FOLDER = "/usr/lib/debug"


class Extent(NamedTuple):
    offset: int
    size: int


class SymbolTable:
    def __init__(self, elf: ElfFile, symbols: Extent, names: Extent) -> None:
        self._elf, self._names = elf, names
        table = elf.read_some(*symbols)
        self._table = table[: len(table) - len(table) % _SYMBOL.size]
        self._address_of_row = memoryview(self._table).cast("Q")[1::3].__getitem__

    def function_at(self, address: int) -> tuple[int, str] | None:
        """The start and the symbol of the function at the address. Of several aliases, the plainest wins."""
        rows, key = self._function_rows, self._address_of_row
        last = bisect_right(rows, address, key=key)
        if last == 0:
            return None
        start = key(rows[last - 1])
        first = bisect_left(rows, start, max(0, last - _MAX_ALIASES), last, key=key)
        aliases = []
        for row in rows[first:last]:
            name_at, _, section, _, size = _SYMBOL.unpack_from(self._table, row * _SYMBOL.size)
            if section and address < start + (size or 1):
                aliases.append(self._elf.text(self._names.offset + name_at))
        symbol = min(filter(None, aliases), key=_plainness, default=None)
        return (start, symbol) if symbol else None

    def addresses_of(self, *wanted: str) -> dict[str, int]:
        """The addresses of those of the wanted functions and variables that this file defines."""
        names = self._elf.read(*self._names)
        found: dict[str, int] = {}
        for name in wanted:
            # Searching the bytes is far quicker than unpacking every row.
            for name_at in _occurrences(names, name.encode() + b"\0"):
                for at in _occurrences(self._table, name_at.to_bytes(4, "little")):
                    if at % _SYMBOL.size == 0:
                        _, _, section, address, _ = _SYMBOL.unpack_from(self._table, at)
                        if section:
                            found.setdefault(name, address)
        return found

    @cached_property
    def _function_rows(self) -> "array[int]":
        """Their numbers, sorted by address. PyTorch has 380,000, so no Python code may run for each."""
        are_functions = self._table[4 :: _SYMBOL.size].translate(_IS_FUNCTION)
        return array("I", sorted(compress(count(), are_functions), key=self._address_of_row))


def _occurrences(data: bytes, part: bytes, most: int = 1024) -> Iterator[int]:
    at = -1
    for _ in range(most):
        if (at := data.find(part, at + 1)) < 0:
            return
        yield at


def _plainness(symbol: str) -> tuple[int, int, str]:
    return len(symbol) - len(symbol.lstrip("_")), len(symbol.partition("@")[0]), symbol


def _section_symbols(elf: ElfFile, type: int) -> SymbolTable | None:
    for section in elf.sections:
        if section.type == type and section.link < len(elf.sections):
            names = elf.sections[section.link]
            return SymbolTable(elf, Extent(section.offset, section.size), Extent(names.offset, names.size))
    return None


def full_symbols(elf: ElfFile | None) -> SymbolTable | None:
    return _section_symbols(elf, SYMTAB) if elf else None


def dynamic_symbols(elf: ElfFile, bias: int) -> SymbolTable | None:
    """`bias` is for an image in a process's memory, where the loader has moved the pointers."""
    segment = elf.segment(DYNAMIC)
    if elf.sections or segment is None:
        return _section_symbols(elf, DYNSYM)
    tags = dict(struct.iter_unpack("<QQ", elf.read(segment.offset, min(segment.size, 16384) & ~15)))
    symbols, names = (tags.get(tag, 0) for tag in (_DT_SYMTAB, _DT_STRTAB))
    if not 0 < symbols < names:  # The table's size is not recorded, but GNU linkers put the names next.
        return None
    moved = bias if symbols >= bias else 0
    return SymbolTable(
        elf,
        Extent(elf.offset_of(symbols - moved), names - symbols),
        Extent(elf.offset_of(names - moved), tags.get(_DT_STRSZ, 0)),
    )


def find_debug_file(elf: ElfFile, path: str, roots: tuple[str, ...]) -> ElfFile | None:
    """Looks where GDB does, under each root, and takes only a file made from this very build."""
    places, checksum = [], b""
    if elf.build_id:
        places.append(f"{DEBUG_FOLDER}/.build-id/{elf.build_id[:2]}/{elf.build_id[2:]}.debug")
    if section := elf.named_sections.get(".gnu_debuglink"):
        link, folder = elf.contents(section), os.path.dirname(path)
        name, checksum = os.path.basename(os.fsdecode(link.partition(b"\0")[0])), link[-4:]
        places += [f"{folder}/{name}", f"{folder}/.debug/{name}", f"{DEBUG_FOLDER}{folder}/{name}"]
    for place in (root + place for root in roots for place in places):
        with suppress(OSError, BadElfError):
            file = OpenFile(place)
            debug = ElfFile(file.read_some, file)
            same_build = debug.build_id == elf.build_id if elf.build_id else _checksum(debug) == checksum
            if same_build and any(section.type == SYMTAB for section in debug.sections):
                return debug
    return None


def _checksum(elf: ElfFile) -> bytes:
    checksum = offset = 0
    while chunk := elf.read_some(offset, _CHUNK_BYTES):
        checksum, offset = zlib.crc32(chunk, checksum), offset + len(chunk)
    return checksum.to_bytes(4, "little")
