"""The code of one process: for a run-time address, the function and how to step to its caller."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from hpctune.sampling.binary.module import Module
from hpctune.sampling.binary.rules import Rule
from hpctune.sampling.memory import Mapping, mapped_path, read_mappings
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Frame

_RELOAD_GAP_S = 0.25  # A garbled stack must not make every sample read /proc.
_MAX_SITES = 8192


class CodeSite(NamedTuple):
    function: Frame  # with no return address, and with no name for a PLT stub
    rule: Rule | None  # None where the code has no unwind table


class AddressSpace:
    def __init__(self, pid: int, modules: Modules) -> None:
        self.pid, self.machine = pid, modules.machine
        self.sites: dict[int, CodeSite] = {}
        self.stacks: dict[tuple[object, ...], tuple[Frame, ...]] = {}  # the unwinder's, void with the sites
        self.is_current = True  # False once /proc describes a later program than this one
        self.has_expired = False  # the mappings are to be read again before the next stack
        self._modules = modules
        self._mappings: list[Mapping] = []
        self._loaded: dict[Mapping, tuple[Module, int] | None] = {}
        self._shared_sites: dict[tuple[Frame, int], CodeSite] = {}
        self._next_reload_s = 0.0

    def add(self, mapping: Mapping) -> None:
        """Note that code was mapped, in place of any that was there. The same file may have new contents."""
        first = bisect_right(self._mappings, mapping.start, key=lambda old: old.end)
        last = bisect_left(self._mappings, (mapping.end,))
        covered, rests = self._mappings[first:last], []
        for old in covered:  # a debugger or a patcher changes the rights of single pages
            if old.start < mapping.start:
                rests.append(old._replace(end=mapping.start))
            if mapping.end < old.end:
                rests.append(old._replace(start=mapping.end, offset=old.offset + mapping.end - old.start))
        self._mappings[first:last] = sorted([*rests, mapping])
        self._unload(covered)

    def reload(self) -> None:
        before, self.has_expired = self._mappings, False
        if self.is_current and (mappings := read_mappings(self.pid, only_code=True)):
            # A file that was renamed or deleted stays loaded. A new file cannot reuse its inode meanwhile.
            loaded = {mapping[:4]: found for mapping, found in self._loaded.items()}
            kept = {mapping: loaded[mapping[:4]] for mapping in mappings if mapping[:4] in loaded}
            if len(kept) < len(self._loaded):
                self._forget_sites()
            self._mappings, self._loaded = mappings, kept
            # A file that could not be opened gets another try: it may have been half written.
            stale = [m for m, found in self._loaded.items() if (found[0].is_stale() if found else m.inode)]
            self._unload(stale)
        if self._mappings == before:
            self._next_reload_s = time.monotonic() + _RELOAD_GAP_S

    def is_outdated_at(self, addresses: Iterable[int]) -> bool:
        """Whether a file that was mapped at one of these addresses may have given way to another."""
        for mapping in {self._mapping_at(address) for address in addresses}:
            if not (mapping and mapping.inode):
                continue
            if mapped_path(self.pid, mapping) != mapping.path:
                return True
            file = loaded[0].elf.file if (loaded := self._loaded.get(mapping)) else None
            if file and file.was_touched() and not mapping.path.endswith(" (deleted)"):
                return True
        return False

    def site(self, address: int) -> CodeSite | None:
        """None where there is no code."""
        mapping = self._mapping_at(address)
        if mapping is None and time.monotonic() >= self._next_reload_s:
            self.reload()
            mapping = self._mapping_at(address)
        if mapping is None:
            return None
        if loaded := self._load(mapping):
            module, bias = loaded
            (name, entry), rule = module.describe(address - bias)
            function = Frame(name, module.name, entry and entry + bias)
        else:
            name = mapping.file_name if mapping.inode else "generated code"
            function, rule = Frame(f"[{name}]", mapping.file_name if mapping.inode else ""), None
        if len(self.sites) >= _MAX_SITES:
            self._forget_sites()
        site = self._shared_sites.setdefault((function, id(rule)), CodeSite(function, rule))
        self.sites[address] = site
        return site

    def _load(self, mapping: Mapping) -> tuple[Module, int] | None:
        if mapping not in self._loaded:
            found = self._modules.load(self.pid, mapping)
            if not found and mapping.end - mapping.start >= 2 << 20:
                found = self._modules.load_moved_code(self.pid, mapping)
            self._loaded[mapping] = found
        return self._loaded[mapping]

    def _mapping_at(self, address: int) -> Mapping | None:
        index = bisect_right(self._mappings, (address + 1,)) - 1
        return self._mappings[index] if index >= 0 and address < self._mappings[index].end else None

    def _unload(self, mappings: list[Mapping]) -> None:
        for mapping in self._loaded.keys() & mappings:
            del self._loaded[mapping]
            self._forget_sites()

    def _forget_sites(self) -> None:
        self.sites.clear()
        self.stacks.clear()
        self._shared_sites.clear()
