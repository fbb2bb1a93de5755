"""Reads the call stacks of a job's processes. The perf and ptrace samplers feed it."""

import os
import time
from collections.abc import Sequence

from hpctune.sampling.address_space import AddressSpace
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Frame
from hpctune.sampling.unwind import unwind

_MAX_SPACES = 16


class StackReader:
    def __init__(self, modules: Modules) -> None:
        self._pc = modules.machine.pc
        self._modules = modules
        self._spaces: dict[int, AddressSpace] = {}  # the one used last comes last
        self._refreshed_s = time.monotonic()

    def space(self, pid: int) -> AddressSpace:
        space = self._spaces.pop(pid) if pid in self._spaces else AddressSpace(pid, self._modules)
        self._spaces[pid] = space
        if len(self._spaces) > _MAX_SPACES:
            del self._spaces[next(iter(self._spaces))]
        return space

    def read(
        self, pid: int, registers: Sequence[int], top: bytes | memoryview
    ) -> tuple[tuple[Frame, ...], bool]:
        space = self.space(pid)
        if space.has_expired:
            space.reload()
        return unwind(space, registers, top) if registers else ((), False)

    def read_checked(self, pid: int, registers: Sequence[int], top: bytes) -> tuple[tuple[Frame, ...], bool]:
        """For a sampler that gets no record of new mappings: a library may have taken another's place."""
        frames, complete = self.read(pid, registers, top)
        addresses = [self.address(registers), *(frame.return_address for frame in frames)]
        if self.space(pid).is_outdated_at(addresses):
            self.space(pid).reload()
            return self.read(pid, registers, top)
        return frames, complete

    def address(self, registers: Sequence[int]) -> int:
        return registers[self._pc] if registers else 0

    def forget(self, pid: int) -> None:
        self._spaces.pop(pid, None)

    def refresh_every(self, period_s: float) -> None:
        """Drops ended processes, and notices a library that was swapped for another at the same address."""
        if time.monotonic() < self._refreshed_s + period_s:
            return
        self._refreshed_s = time.monotonic()
        for pid, space in list(self._spaces.items()):
            if os.path.exists(f"/proc/{pid}"):
                space.has_expired = True
            else:
                self.forget(pid)

    def close(self) -> None:
        self._spaces.clear()
