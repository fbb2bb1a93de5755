"""Symbol tables, in a program file or in its separate debug file."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpctune.sampling.binary.elf import (
    DYNAMIC,
    DYNSYM,
    MAX_TABLE_BYTES,
    SYMTAB,
    BadElfError,
    ElfFile,
    OpenFile,
)
from hpctune.sampling.binary.ranges import Ranges

_SYMBOL = struct.Struct("<IBxHQQ")
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 5, 6, 10
_CHUNK_BYTES = 4096 * _SYMBOL.size
DEBUG_FOLDER = "/usr/lib/debug"


class Extent(NamedTuple):
    offset: int
    size: int


class SymbolTable:
    def __init__(self, elf: ElfFile, symbols: Extent, names: Extent, cache: Path | None) -> None:
        if max(symbols.size, names.size) > MAX_TABLE_BYTES:
            raise BadElfError("a symbol table is too large")
        self._elf, self._symbols, self._names, self._cache = elf, symbols, names, cache

    def function_at(self, address: int) -> tuple[int, str] | None:
        """The start and the symbol of the function at the address. Of several aliases, the plainest wins."""
        found = [
            (start, self._elf.text(self._names.offset + at)) for start, at in self._index.covering(address)
        ]
        return min((pair for pair in found if pair[1]), key=lambda pair: _plainness(pair[1]), default=None)

    def addresses_of(self, *wanted: str) -> dict[str, int]:
        """The addresses of those of the wanted functions and variables that this file defines."""
        names, table = self._elf.read(*self._names), self._elf.read(*self._symbols)
        found: dict[str, int] = {}
        for name in wanted:
            # Searching the bytes is far quicker than unpacking every row.
            for name_at in _occurrences(names, name.encode() + b"\0"):
                for at in _occurrences(table, name_at.to_bytes(4, "little")):
                    if at % _SYMBOL.size == 0 and at + _SYMBOL.size <= len(table):
                        _, _, section, address, _ = _SYMBOL.unpack_from(table, at)
                        if section:
                            found.setdefault(name, address)
        return found

    @cached_property
    def _index(self) -> Ranges:
        return Ranges(self._functions, self._cache)

    def _functions(self) -> Iterator[tuple[int, int, int]]:
        with suppress(BadElfError):
            for name_at, info, section, address, size in self._rows():
                if section and info & 15 in _FUNCTION_TYPES:
                    yield address, address + (size or 1), name_at

    def _rows(self) -> Iterator[tuple[int, int, int, int, int]]:
        offset, size = self._symbols
        end = offset + size - size % _SYMBOL.size
        for at in range(offset, end, _CHUNK_BYTES):
            yield from _SYMBOL.iter_unpack(self._elf.read(at, min(_CHUNK_BYTES, end - at)))


def _occurrences(data: bytes, part: bytes, most: int = 1024) -> Iterator[int]:
    at = -1
    for _ in range(most):
        if (at := data.find(part, at + 1)) < 0:
            return
        yield at


def _plainness(symbol: str) -> tuple[int, int, str]:
    return len(symbol) - len(symbol.lstrip("_")), len(symbol.partition("@")[0]), symbol


def section_symbols(elf: ElfFile, type: int, cache_dir: Path | None) -> SymbolTable | None:
    for section in elf.sections:
        if section.type == type and section.link < len(elf.sections):
            names = elf.sections[section.link]
            cache = elf.index_path(cache_dir, f".symbols{type}")
            return SymbolTable(
                elf, Extent(section.offset, section.size), Extent(names.offset, names.size), cache
            )
    return None


def full_symbols(elf: ElfFile | None, cache_dir: Path | None) -> SymbolTable | None:
    return section_symbols(elf, SYMTAB, cache_dir) if elf else None


def dynamic_symbols(elf: ElfFile, cache_dir: Path | None, bias: int = 0) -> SymbolTable | None:
    """`bias` is for an image in a process's memory, where the loader has moved the pointers."""
    segment = elf.segment(DYNAMIC)
    if elf.sections or segment is None:
        return section_symbols(elf, DYNSYM, cache_dir)
    tags = dict(struct.iter_unpack("<QQ", elf.read(segment.offset, min(segment.size, 16384) & ~15)))
    symbols, names = (tags.get(tag, 0) for tag in (_DT_SYMTAB, _DT_STRTAB))
    if not 0 < symbols < names:  # The table's size is not recorded, but GNU linkers put the names next.
        return None
    moved = bias if symbols >= bias else 0
    return SymbolTable(
        elf,
        Extent(elf.offset_of(symbols - moved), names - symbols),
        Extent(elf.offset_of(names - moved), tags.get(_DT_STRSZ, 0)),
        None,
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
