"""Finds a function's frame description entry (FDE) in .eh_frame or .debug_frame."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpctune.sampling.binary.cursor import Cursor
from hpctune.sampling.binary.elf import EH_FRAME_HEADER, BadElfError, ElfFile
from hpctune.sampling.binary.ranges import Ranges
from hpctune.sampling.binary.rules import CommonEntry, FunctionRules

_MAX_ENTRY_BYTES = 1 << 20
_SEARCH_TABLE = struct.Struct("<4s4xI")
_USUAL_ENCODINGS = b"\x01\x1b\x03\x3b"  # Linkers write only this layout of .eh_frame_hdr.
_DEBUG_COMMON_ID = 0xFFFFFFFF


class FrameDescription(NamedTuple):
    start: int
    end: int
    common: CommonEntry
    instructions: Cursor

    def rules(self) -> FunctionRules:
        return FunctionRules(self.common, self.start, self.instructions)


class _Entries:
    """The entries of one section, by address."""

    def __init__(self, read: Callable[[int, int], bytes], is_debug_frame: bool = False) -> None:
        self._read, self._is_debug_frame = read, is_debug_frame
        self._commons: dict[int, CommonEntry] = {}

    def description(self, address: int) -> FrameDescription | None:
        """None for an entry of the other kind, a CIE."""
        entry = self._entry(address)
        link = entry.fixed(4)
        if link == (_DEBUG_COMMON_ID if self._is_debug_frame else 0):
            return None
        common_at = link if self._is_debug_frame else entry.address - link
        if common_at not in self._commons:
            self._commons[common_at] = _parse_common(self._entry(common_at))
        common = self._commons[common_at]
        start = entry.pointer(common.pointer_encoding)
        end = start + entry.pointer(common.pointer_encoding & 0x0F)
        if common.has_augmentation:
            entry.block()
        return FrameDescription(start, end, common, entry)

    def scan(self, address: int, end: int) -> Iterator[tuple[int, int, int]]:
        with suppress(BadElfError):
            while address < end:
                size = int.from_bytes(self._read(address, 4), "little")
                if size and (found := self.description(address)) and found.start:
                    yield found.start, found.end, address
                address += 4 + size

    def _entry(self, address: int) -> Cursor:
        size = int.from_bytes(self._read(address, 4), "little")
        if size > _MAX_ENTRY_BYTES:
            raise BadElfError("an unwind entry is too large")
        return Cursor(self._read(address + 4, size), address + 4)


def _parse_common(entry: Cursor) -> CommonEntry:
    entry.take(4)
    version = entry.fixed(1)
    augmentation = entry.data[entry.at : entry.at + 16].partition(b"\0")[0]
    entry.take(len(augmentation) + 1 + (2 if version >= 4 else 0))
    code_factor, data_factor = entry.leb128(), entry.leb128(signed=True)
    return_register = entry.fixed(1) if version == 1 else entry.leb128()
    encoding = 0
    if has_augmentation := augmentation.startswith(b"z"):
        operands = Cursor(entry.block())
        for letter in augmentation.decode("latin-1"):
            if letter == "R":
                encoding = operands.fixed(1)
            elif letter == "P":
                operands.pointer(operands.fixed(1))
            elif letter == "L":
                operands.take(1)
    is_signal_frame, instructions = b"S" in augmentation, entry.data[entry.at :]
    return CommonEntry(
        code_factor, data_factor, return_register, encoding, has_augmentation, is_signal_frame, instructions
    )


class SearchTable:
    """The sorted table that the linker left in .eh_frame_hdr, searched in place."""

    def __init__(self, elf: ElfFile, offset: int, address: int, count: int) -> None:
        self._elf, self._rows_at, self._base, self._count = elf, offset + _SEARCH_TABLE.size, address, count
        self._entries = _Entries(lambda address, size: elf.read(elf.offset_of(address), size))

    def find(self, address: int) -> FrameDescription | None:
        row = bisect_right(range(self._count), address, key=lambda row: self._field(row, 0)) - 1
        found = self._entries.description(self._field(row, 1)) if row >= 0 else None
        return found if found and found.start <= address < found.end else None

    def _field(self, row: int, column: int) -> int:
        data = self._elf.read(self._rows_at + 8 * row + 4 * column, 4)
        return self._base + int.from_bytes(data, "little", signed=True)


class ScannedTable:
    """A section with no search table, as in static programs: it is indexed on first use."""

    def __init__(self, elf: ElfFile, name: str, cache_dir: Path | None) -> None:
        section = elf.named_sections[name]
        if name == ".debug_frame":
            data = elf.contents(section)  # It may be compressed, so it is read whole.
            self._entries = _Entries(lambda at, size: data[at : at + size], is_debug_frame=True)
            self._span = 0, len(data)
        else:
            self._entries = _Entries(lambda at, size: elf.read(at - section.address + section.offset, size))
            self._span = section.address, min(section.address + section.size, 1 << 63)
        self._cache = elf.index_path(cache_dir, name)

    @cached_property
    def _index(self) -> Ranges:
        return Ranges(lambda: self._entries.scan(*self._span), self._cache)

    def find(self, address: int) -> FrameDescription | None:
        rows = self._index.covering(address)
        return self._entries.description(rows[0][1]) if rows else None


def eh_frame(elf: ElfFile, cache_dir: Path | None) -> SearchTable | ScannedTable | None:
    if (header := elf.segment(EH_FRAME_HEADER)) and header.size >= _SEARCH_TABLE.size:
        encodings, count = _SEARCH_TABLE.unpack(elf.read(header.offset, _SEARCH_TABLE.size))
        if encodings == _USUAL_ENCODINGS:
            return SearchTable(elf, header.offset, header.address, count)
    return ScannedTable(elf, ".eh_frame", cache_dir) if ".eh_frame" in elf.named_sections else None


def debug_frame(elf: ElfFile | None, cache_dir: Path | None) -> ScannedTable | None:
    if elf and ".debug_frame" in elf.named_sections:
        return ScannedTable(elf, ".debug_frame", cache_dir)
    return None
