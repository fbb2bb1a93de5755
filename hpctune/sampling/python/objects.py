"""Reads strings, integers, tuples and namespaces out of a CPython that keeps running meanwhile."""

import struct
from typing import NamedTuple

from hpctune.sampling.memory import PAGE_BYTES, PageReader, read_memory
from hpctune.sampling.python.layout import InterpreterLayout

TAG_BITS = 3  # From 3.14 on, a frame's pointers carry flags in these bits.

_MAX_TEXT_LENGTH = 4096
_MAX_ITEMS = 4096
_MAX_CACHED = 20_000
_MANAGED_DICT, _INLINE_VALUES = 1 << 4, 1 << 2  # among a type's flags
_BASIC_SIZE_AT, _FLAGS_AT, _DICT_OFFSET_AT = 32, 168, 288  # in a type object
_SHARED_KEYS_AT = {11: 872, 12: 880, 13: 880, 14: 880, 15: 888}  # in a class, for its objects' attributes
_WORD = struct.Struct("Q")


class TornError(Exception):
    """The interpreter changed what was being read, or has ended."""


class Namespace(NamedTuple):
    """A module's globals or an object's attributes."""

    keys: int
    values: int  # 0 where the values lie beside their keys


class _KeyTable(NamedTuple):
    first_key: int
    stride: int
    length: int


def word(data: bytes, offset: int) -> int:
    return int(_WORD.unpack_from(data, offset)[0])


class ObjectReader:
    """Each page is read once until `refresh`, so neighbouring objects cost one system call, and agree."""

    def __init__(self, pid: int, layout: InterpreterLayout) -> None:
        self.layout = layout
        self.body = layout.object_type + 8  # An object's own fields begin here.
        self._pid, self._reader = pid, PageReader(pid)
        self._pages: dict[int, bytes] = {}
        self._type_names: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._places: dict[tuple[int, str], int] = {}

    def refresh(self) -> None:
        self._pages.clear()
        for cache in (self._type_names, self._names, self._places):
            if len(cache) > _MAX_CACHED:
                cache.clear()

    def read(self, address: int, size: int) -> bytes:
        page, start = divmod(address, PAGE_BYTES)
        if start + size > PAGE_BYTES:
            data = read_memory(self._pid, address, size)
        else:
            if page not in self._pages:
                self._pages[page] = self._reader.read(address - start)
            data = self._pages[page][start : start + size]
        if len(data) < size:
            raise TornError("no such memory")
        return data

    def pointer(self, address: int) -> int:
        page = self._pages.get(address // PAGE_BYTES)
        if page and not address & 7:  # Most reads are of this kind, so it is worth a short cut.
            return word(page, address % PAGE_BYTES)
        return word(self.read(address, 8), 0)

    def pointers(self, address: int, count: int) -> list[int]:
        if count > 3 * _MAX_ITEMS:
            raise TornError("too many items")
        return memoryview(self.read(address, 8 * count)).cast("Q").tolist()

    def field(self, address: int, index: int) -> int:
        """One of the words that follow an object's header."""
        return self.pointer(address + self.body + 8 * index)

    def type_name(self, address: int) -> str:
        kind = self.pointer(address + self.layout.object_type)
        if kind not in self._type_names:
            name = read_memory(self._pid, self.field(kind, 1), 64)
            self._type_names[kind] = name.partition(b"\0")[0].decode(errors="replace")
        return self._type_names[kind]

    def text(self, address: int) -> str:
        layout = self.layout
        head = self.read(address, layout.text_ascii)
        length, state = word(head, layout.text_length), word(head, layout.text_state) >> layout.text_kind_bit
        width, is_compact, is_ascii = state & 7, state & 8, state & 16
        if length > _MAX_TEXT_LENGTH or width not in (1, 2, 4):
            raise TornError("not a string")
        start = address + (layout.text_ascii if is_ascii else layout.text_wide)
        if not is_compact:  # A subclass of str keeps its characters elsewhere.
            start = self.pointer(address + layout.text_wide)
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self.read(start, length * width).decode(encoding, "replace")

    def name(self, address: int) -> str:
        """The text of a variable's name. Those are interned and live long, so each is read once."""
        if address not in self._names:
            self._names[address] = self.text(address) if self.type_name(address) == "str" else ""
        return self._names[address]

    def natural_number(self, address: int) -> int | None:
        """None for anything but an `int` from 0 to 2**30. A larger one is a time or a hash, not a count."""
        if self.type_name(address) != "int":
            return None
        size = self.field(address, 0)
        zero, one_digit = (1, 8) if self.layout.minor >= 12 else (0, 1)
        if self.layout.minor >= 12:
            size &= ~4  # This bit marks the small integers in 3.14.
        if size == zero:
            return 0
        return self.field(address, 1) & 0xFFFFFFFF if size == one_digit else None

    def tuple_items(self, address: int) -> list[int]:
        first = 2 if self.layout.minor >= 14 else 1  # From 3.14 on, a tuple keeps its hash.
        return self.pointers(address + self.body + 8 * first, self.field(address, 0))

    def dictionary(self, address: int) -> Namespace:
        return Namespace(self.field(address, 2), self._values(self.field(address, 3)))

    def attributes(self, address: int) -> Namespace | None:
        """None for an object that keeps none of its own."""
        minor = self.layout.minor
        shift = self.body - 16  # A free-threaded build has a longer header.
        kind = self.pointer(address + self.layout.object_type)
        flags = self.pointer(kind + shift + _FLAGS_AT)
        if minor < 11 or not flags & _MANAGED_DICT:
            offset = self.pointer(kind + shift + _DICT_OFFSET_AT)
            dictionary = self.pointer(address + offset) if 0 < offset < PAGE_BYTES else 0
            return self.dictionary(dictionary) if dictionary else None
        dictionary = self.pointer(address - 24 + shift)
        if minor == 12 and dictionary & 1:
            values = dictionary + 1
        elif dictionary:
            return self.dictionary(dictionary)
        elif minor == 11:
            values = self.pointer(address - 32)
        else:
            values = address + self.pointer(kind + shift + _BASIC_SIZE_AT) if flags & _INLINE_VALUES else 0
        shared_keys = self.pointer(kind + shift + _SHARED_KEYS_AT[minor])
        return Namespace(shared_keys, self._values(values)) if shared_keys and values else None

    def names_in(self, namespace: Namespace) -> list[str]:
        """By their places. A deleted entry has an empty name."""
        table = self._key_table(namespace.keys)
        words = self.pointers(table.first_key, table.length * table.stride // 8)
        return [self.name(key) if key else "" for key in words[:: table.stride // 8]]

    def look_up(self, namespace: Namespace, name: str) -> int:
        """The address of the value, or 0."""
        table = self._key_table(namespace.keys)
        place = self._places.get((namespace.keys, name), table.length)
        key = self.pointer(table.first_key + place * table.stride) if place < table.length else 0
        if not key or self.name(key) != name:
            names = self.names_in(namespace)
            if name not in names:
                return 0
            place = self._places[namespace.keys, name] = names.index(name)
        if namespace.values:
            return self.pointer(namespace.values + 8 * place)
        return self.pointer(table.first_key + place * table.stride + 8)

    def _values(self, address: int) -> int:
        return address + 8 if address and self.layout.minor >= 13 else address

    def _key_table(self, keys: int) -> _KeyTable:
        """The entries follow a hash index, whose size depends on the table's."""
        head = self.read(keys, 40)
        if self.layout.minor < 11:
            size = word(head, 8)
            index_bytes = size * (1 if size < 1 << 8 else 2 if size < 1 << 16 else 4)
            return _KeyTable(keys + 40 + index_bytes + 8, 24, word(head, 32))
        entries, has_hashes = keys + 32 + (1 << (head[9] & 31)), head[10] == 0
        if has_hashes:
            return _KeyTable(entries + 8, 24, word(head, 24))
        return _KeyTable(entries, 16, word(head, 24))
