"""Finds a function's frame description entry (FDE) in .eh_frame or .debug_frame."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

from hpctune.sampling.binary.cursor import Cursor
from hpctune.sampling.binary.elf import EH_FRAME_HEADER, BadElfError, ElfFile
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
        """For each function: its start, its end, and the address of its entry."""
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
        # A row holds the start of a function and the address of its entry, both counted from the table's.
        fields = memoryview(elf.read(offset + _SEARCH_TABLE.size, 8 * count)).cast("i")
        self._base, self._starts, self._places = address, fields[0::2], fields[1::2]
        self._entries = _Entries(lambda address, size: elf.read(elf.offset_of(address), size))

    def find(self, address: int) -> FrameDescription | None:
        row = bisect_right(self._starts, address - self._base) - 1
        found = self._entries.description(self._base + self._places[row]) if row >= 0 else None
        return found if found and found.start <= address < found.end else None


class ScannedTable:
    """A section with no search table, as in static programs. All its entries are read once, to sort them."""

    def __init__(self, elf: ElfFile, name: str) -> None:
        section, is_debug_frame = elf.named_sections[name], name == ".debug_frame"
        data, base = elf.contents(section), 0 if is_debug_frame else section.address
        self._entries = _Entries(lambda at, size: data[at - base : at - base + size], is_debug_frame)
        self._rows = sorted(self._entries.scan(base, base + len(data)))

    def find(self, address: int) -> FrameDescription | None:
        row = bisect_right(self._rows, address, key=itemgetter(0))
        if row == 0:
            return None
        _, end, place = self._rows[row - 1]
        return self._entries.description(place) if address < end else None


def eh_frame(elf: ElfFile) -> SearchTable | ScannedTable | None:
    if (header := elf.segment(EH_FRAME_HEADER)) and header.size >= _SEARCH_TABLE.size:
        encodings, count = _SEARCH_TABLE.unpack(elf.read(header.offset, _SEARCH_TABLE.size))
        if encodings == _USUAL_ENCODINGS:
            return SearchTable(elf, header.offset, header.address, count)
    return ScannedTable(elf, ".eh_frame") if ".eh_frame" in elf.named_sections else None


def debug_frame(elf: ElfFile | None) -> ScannedTable | None:
    return ScannedTable(elf, ".debug_frame") if elf and ".debug_frame" in elf.named_sections else None
