"""The headers of a 64-bit little-endian ELF file, read piece by piece so that little stays in memory."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from hpctune.sampling.binary.compression import decompress_section

LOAD, DYNAMIC, NOTE, EH_FRAME_HEADER = 1, 2, 4, 0x6474E550  # segment types
SYMTAB, NOBITS, DYNSYM = 2, 8, 11  # section types
_EXECUTE, _COMPRESSED = 1, 0x800  # a segment flag, a section flag
_GNU_BUILD_ID = 3
_MAX_TABLE_BYTES = 256 << 20  # ten million symbols

_HEADER = struct.Struct("<6s12xH12xQQ8xH2xHH")
_SEGMENT = struct.Struct("<IIQQ8xQ16x")
_SECTION = struct.Struct("<IIQQQQI20x")


class BadElfError(Exception):
    """The data are damaged, or of a kind that is not read here."""


class ElfSegment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    size: int  # in the file


class ElfSection(NamedTuple):
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class ElfFile:
    """Addresses are the file's own, before the loader moves it."""

    def __init__(self, read_some: Callable[[int, int], bytes], file: "OpenFile | None" = None) -> None:
        self._read_some, self.file = read_some, file
        magic, self.machine, segments_at, sections_at, segment_count, section_count, names_index = (
            _HEADER.unpack(self.read(0, _HEADER.size))
        )
        if magic != b"\x7fELF\x02\x01":
            raise BadElfError("not a 64-bit little-endian ELF file")
        table = self.read(segments_at, segment_count * _SEGMENT.size)
        self.segments = [ElfSegment(*fields) for fields in _SEGMENT.iter_unpack(table)]
        self.sections: list[ElfSection] = []
        self.named_sections: dict[str, ElfSection] = {}
        with suppress(BadElfError):  # A program runs without its section table, which may be missing.
            self._read_sections(sections_at, section_count, names_index)

    def _read_sections(self, offset: int, count: int, names_index: int) -> None:
        rows = list(_SECTION.iter_unpack(self.read(offset, count * _SECTION.size)))
        if names_index < count:
            self.sections = [ElfSection(*row[1:]) for row in rows]
            table = self.sections[names_index]
            names = self.read_some(table.offset, min(table.size, 1 << 20))
            for (name_at, *_), section in zip(rows, self.sections, strict=True):
                name = names[name_at : name_at + 32].partition(b"\0")[0].decode(errors="replace")
                if name.startswith(".zdebug"):
                    name, section = f".{name[2:]}", section._replace(flags=_COMPRESSED)
                self.named_sections[name] = section

    def read_some(self, offset: int, size: int) -> bytes:
        if not (0 <= offset < 1 << 62 and 0 <= size <= _MAX_TABLE_BYTES):
            raise BadElfError("an offset or size is out of range")
        try:
            return self._read_some(offset, size)
        except OSError as error:
            raise BadElfError(str(error)) from error

    def read(self, offset: int, size: int) -> bytes:
        data = self.read_some(offset, size)
        if len(data) != size:
            raise BadElfError("the file is cut short")
        return data

    def text(self, offset: int, longest: int = 4096) -> str:
        return self.read_some(offset, longest).partition(b"\0")[0].decode(errors="replace")

    def contents(self, section: ElfSection) -> bytes:
        if section.type == NOBITS:
            return b""
        data = self.read(section.offset, section.size)
        return decompress_section(data, _MAX_TABLE_BYTES) if section.flags & _COMPRESSED else data

    def segment(self, type: int) -> ElfSegment | None:
        return next((segment for segment in self.segments if segment.type == type), None)

    def offset_of(self, address: int) -> int:
        for segment in self.segments:
            if segment.type == LOAD and 0 <= address - segment.address < segment.size:
                return address - segment.address + segment.offset
        raise BadElfError("an address is outside the file")

    def load_bias(self, start: int, end: int, offset: int) -> int:
        """How far the loader moved the file, given where it mapped the code at this offset."""
        for segment in self.segments:
            overlaps = segment.offset < offset + end - start and offset < segment.offset + segment.size
            if segment.type == LOAD and segment.flags & _EXECUTE and overlaps:
                return start - offset + segment.offset - segment.address
        raise BadElfError("no code is at this offset")

    @cached_property
    def build_id(self) -> str | None:
        with suppress(BadElfError):
            for owner, type, content in self._notes():
                if (owner, type) == (b"GNU\0", _GNU_BUILD_ID) and content:
                    return content[:64].hex()
        return None

    def _notes(self) -> Iterator[tuple[bytes, int, bytes]]:
        for segment in [segment for segment in self.segments if segment.type == NOTE][:16]:
            data, at = self.read(segment.offset, min(segment.size, 4096)), 0
            while at + 12 <= len(data):
                owner_size, content_size, type = struct.unpack_from("<III", data, at)
                content_at = at + 12 + (owner_size + 3 & ~3)
                yield data[at + 12 : at + 12 + owner_size], type, data[content_at : content_at + content_size]
                at = content_at + (content_size + 3 & ~3)


class OpenFile:
    """A descriptor that closes with its last user. It is read and never mapped, because a mapped
    file that someone truncates kills its reader."""

    _fd = -1

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO in its place must not block.
        self.status = os.fstat(self._fd)

    @property
    def identity(self) -> tuple[int, ...]:
        """Tells versions of a file apart. A build id would not, since it does not cover symbols' names."""
        return self.status.st_dev, self.status.st_ino, self.status.st_size, self.status.st_ctime_ns

    def was_rewritten(self) -> bool:
        with suppress(OSError):
            now = os.fstat(self._fd)
            return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)
        return False

    def was_touched(self) -> bool:
        """Whether it was rewritten, renamed or deleted, so that another file may be at its path."""
        with suppress(OSError):
            return os.fstat(self._fd).st_ctime_ns != self.status.st_ctime_ns
        return False

    def read_some(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, max(0, min(size, self.status.st_size - offset)), offset)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._fd >= 0:
            close(self._fd)
