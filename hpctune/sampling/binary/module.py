"""One program or library file: for an address in it, the function and the unwind rule."""

import zlib
from bisect import bisect_right, insort
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from hpctune.sampling.binary import cfi, implied, symbols
from hpctune.sampling.binary.elf import LOAD, BadElfError, ElfFile
from hpctune.sampling.binary.names import source_name
from hpctune.sampling.binary.rules import FunctionRules, Rule
from hpctune.sampling.machine import AARCH64, Machine

_STUB_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
_CHUNK_BYTES = 1 << 16
_DECODED_FUNCTIONS = 256
_DESCRIBED_ADDRESSES = 4096


class Function(NamedTuple):
    name: str  # empty for a PLT stub, which counts as part of its caller
    entry: int  # in the file's own addresses; 0 where it has none that a call reaches


class FileOrigin(NamedTuple):
    """Where a file came from."""

    name: str
    path: str = ""
    roots: tuple[str, ...] = ()  # the file systems in which to look for its debug file
    memory_bias: int = 0  # for an image that is read from a process's memory


class _DecodedFunction(NamedTuple):
    start: int
    end: int
    rules: FunctionRules
    is_entry: bool
    has_empty_table: bool  # Hand-written code often has one.


class Module:
    """Damaged data never raise an error here. Only the names or rules that they held are lost."""

    def __init__(self, elf: ElfFile, machine: Machine, origin: FileOrigin) -> None:
        if elf.machine != machine.elf_machine:
            raise BadElfError("built for another processor")
        self.elf, self.name, self._machine, self._origin = elf, origin.name, machine, origin
        self._stubs = [elf.named_sections[name] for name in _STUB_SECTIONS if name in elf.named_sections]
        self._functions: dict[int, Function] = {}
        self._decoded: list[_DecodedFunction] = []  # by address
        self._described: dict[int, tuple[Function, Rule | None]] = {}

    def is_stale(self) -> bool:
        return self.elf.file is not None and self.elf.file.was_rewritten()

    @cached_property
    def build_id(self) -> str:
        """The linker's, or else a checksum of what the file loads and cannot change."""
        if self.elf.build_id:
            return self.elf.build_id
        checksum, loaded = 0, [segment for segment in self.elf.segments if segment.type == LOAD]
        with suppress(BadElfError):
            for segment in (segment for segment in loaded[:8] if not segment.flags & 2):
                end = segment.offset + segment.size
                for at in range(max(segment.offset, 64), end, _CHUNK_BYTES):  # strip alters the header.
                    checksum = zlib.crc32(self.elf.read(at, min(_CHUNK_BYTES, end - at)), checksum)
        return f"{checksum:08x}"

    def describe(self, address: int) -> tuple[Function, Rule | None]:
        if address not in self._described:
            if len(self._described) >= _DESCRIBED_ADDRESSES:
                self._described.clear()
            self._described[address] = self._describe(address)
        return self._described[address]

    def _describe(self, address: int) -> tuple[Function, Rule | None]:
        decoded = rule = None
        with suppress(BadElfError):
            if decoded := self._decode(address):
                rule = decoded.rules.at(address)
        function = self._function(address, decoded)
        is_placeholder = decoded and decoded.has_empty_table and rule == implied.entry_rule(self._machine)
        if rule is None or is_placeholder:
            with suppress(BadElfError):
                rule = self._implied_rule(function, address) or rule
        return function, rule

    def _implied_rule(self, function: Function, address: int) -> Rule | None:
        if not function.name or address == function.entry:
            return implied.entry_rule(self._machine)
        if self._machine is AARCH64:
            code = self.elf.read_some(self.elf.offset_of(address + 1 & ~3), len(implied.ARM_SIGNAL_RETURN))
            return implied.arm_signal_rule() if code == implied.ARM_SIGNAL_RETURN else None
        if not function.entry:
            return None
        code = self.elf.read_some(self.elf.offset_of(function.entry), implied.PROLOGUE_BYTES)
        return implied.x86_prologue_rule(code, address - function.entry)

    def addresses_of(self, *names: str) -> dict[str, int]:
        with suppress(BadElfError):
            return self._symbols.addresses_of(*names) if self._symbols else {}
        return {}

    def _function(self, address: int, decoded: _DecodedFunction | None) -> Function:
        if any(0 <= address - section.address < section.size for section in self._stubs):
            return Function("", 0)
        start, is_entry, symbol = None, True, None
        if decoded:
            start, is_entry = decoded.start, decoded.is_entry
        with suppress(BadElfError):
            if table := self._symbols:
                # Assembly code may leave a symbol's size out.
                symbol = table.function_at(address) or (None if start is None else table.function_at(start))
        if symbol:
            start, is_entry = symbol[0], ".cold" not in symbol[1]
        if start is None:
            return Function(f"{self.name}@{self.build_id[:8]}", 0)
        if start not in self._functions:
            name = source_name(symbol[1]) if symbol else f"{self.name}@{self.build_id[:8]}+{start:#x}"
            self._functions[start] = Function(name, start if is_entry else 0)
        return self._functions[start]

    def _decode(self, address: int) -> _DecodedFunction | None:
        index = bisect_right(self._decoded, address, key=itemgetter(0))
        if index and address < self._decoded[index - 1].end:
            return self._decoded[index - 1]
        found = self._eh_frame.find(address) if self._eh_frame else None
        found = found or (self._debug_frame.find(address) if self._debug_frame else None)
        if found is None:
            return None
        has_empty_table = not any(found.instructions.data[found.instructions.at :])
        rules = found.rules()
        # The cold part of a function begins with its frame already built.
        is_entry = rules.at(found.start)[:2] == implied.entry_rule(self._machine)[:2]
        if len(self._decoded) >= _DECODED_FUNCTIONS:
            self._decoded.clear()
        decoded = _DecodedFunction(found.start, found.end, rules, is_entry, has_empty_table)
        insort(self._decoded, decoded, key=itemgetter(0))
        return decoded

    @cached_property
    def _debug_file(self) -> ElfFile | None:
        with suppress(BadElfError):
            return symbols.find_debug_file(self.elf, self._origin.path, self._origin.roots)
        return None

    @cached_property
    def _symbols(self) -> symbols.SymbolTable | None:
        with suppress(BadElfError):
            return (
                symbols.full_symbols(self.elf)
                or symbols.full_symbols(self._debug_file)
                or symbols.dynamic_symbols(self.elf, self._origin.memory_bias)
            )
        return None

    @cached_property
    def _eh_frame(self) -> cfi.SearchTable | cfi.ScannedTable | None:
        with suppress(BadElfError):
            return cfi.eh_frame(self.elf)
        return None

    @cached_property
    def _debug_frame(self) -> cfi.ScannedTable | None:
        with suppress(BadElfError):
            return cfi.debug_frame(self.elf) or cfi.debug_frame(self._debug_file)
        return None
