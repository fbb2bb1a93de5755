"""The code of one process: for a run-time address, the function and how to step to its caller."""

import os
import time
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from hpctune.sampling.binary.module import Module
from hpctune.sampling.binary.rules import Rule
from hpctune.sampling.memory import Mapping, read_mappings
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Frame

_RELOAD_GAP_S = 0.25  # a garbled stack must not make every sample read /proc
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
        """Note that code was mapped, in place of any that was there."""
        kept = [old for old in self._mappings if old.end <= mapping.start or mapping.end <= old.start]
        self._replace_mappings(sorted([*kept, mapping]))

    def reload(self) -> None:
        before, self.has_expired = self._mappings, False
        if self.is_current and (mappings := read_mappings(self.pid, only_code=True)):
            known = {mapping[:4]: mapping for mapping in before}  # a rename changes nothing
            self._replace_mappings([known.get(mapping[:4], mapping) for mapping in mappings])
        if self._mappings == before:
            self._next_reload_s = time.monotonic() + _RELOAD_GAP_S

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
            function = Frame(name, mapping.file_name, entry and entry + bias)
        else:
            name = mapping.file_name if mapping.inode else "generated code"
            function, rule = Frame(f"[{name}]", mapping.file_name if mapping.inode else ""), None
        if len(self.sites) >= _MAX_SITES:
            self._forget_sites()
        site = self.sites[address] = self._shared_sites.setdefault(
            (function, id(rule)), CodeSite(function, rule)
        )
        return site

    def build_id(self) -> str | None:
        with suppress(OSError):
            program = os.readlink(f"/proc/{self.pid}/exe")
            for mapping in read_mappings(self.pid, only_code=True):
                if mapping.path == program and (loaded := self._load(mapping)):
                    return loaded[0].build_id
        return None

    def _load(self, mapping: Mapping) -> tuple[Module, int] | None:
        if mapping not in self._loaded:
            self._loaded[mapping] = self._modules.load(self.pid, mapping)
        return self._loaded[mapping]

    def _mapping_at(self, address: int) -> Mapping | None:
        index = bisect_right(self._mappings, (address + 1,)) - 1
        return self._mappings[index] if index >= 0 and address < self._mappings[index].end else None

    def _replace_mappings(self, mappings: list[Mapping]) -> None:
        self._mappings = mappings
        if unmapped := self._loaded.keys() - mappings:
            self._forget_sites()
            for mapping in unmapped:
                del self._loaded[mapping]

    def _forget_sites(self) -> None:
        self.sites.clear()
        self.stacks.clear()
        self._shared_sites.clear()
