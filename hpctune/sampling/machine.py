"""What differs between processor families. Registers go by their DWARF numbers."""

import os
from typing import NamedTuple

from hpctune.model.errors import HpctuneError


class Machine(NamedTuple):
    name: str
    elf_machine: int
    sp: int
    fp: int
    pc: int
    link: int  # holds the return address after a call; the pc where that is pushed instead
    entry_cfa_offset: int  # what a call instruction pushes
    address_mask: int  # clears the pointer authentication code from a return address
    perf_event_open: int  # system call number
    sched_setattr: int  # likewise
    futex: int
    timed_waits: tuple[int, ...]  # the system calls of the sleep, select, poll and epoll families
    perf_register_mask: int
    perf_register_order: tuple[int, ...]  # where a perf sample holds each register
    ptrace_register_order: tuple[int, ...]  # where NT_PRSTATUS holds each register
    breakpoint_length: int


X86_64 = Machine(
    name="x86_64",
    elf_machine=62,
    sp=7,
    fp=6,
    pc=16,
    link=16,
    entry_cfa_offset=8,
    address_mask=2**64 - 1,
    perf_event_open=298,
    sched_setattr=314,
    futex=202,
    timed_waits=(7, 23, 35, 230, 232, 270, 271, 281, 441),
    perf_register_mask=0xFF01FF,
    perf_register_order=(0, 3, 2, 1, 4, 5, 6, 7, *range(9, 17), 8),
    ptrace_register_order=(10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16),
    breakpoint_length=8,
)
AARCH64 = Machine(
    name="aarch64",
    elf_machine=183,
    sp=31,
    fp=29,
    pc=32,
    link=30,
    entry_cfa_offset=0,
    address_mask=2**48 - 1,  # The kernel maps nothing higher unless a program asks for it.
    perf_event_open=241,
    sched_setattr=274,
    futex=98,
    timed_waits=(22, 72, 73, 101, 115, 441),
    perf_register_mask=2**33 - 1,
    perf_register_order=tuple(range(33)),
    ptrace_register_order=tuple(range(33)),
    breakpoint_length=4,
)
MACHINES = {machine.name: machine for machine in (X86_64, AARCH64)}


def this_machine() -> Machine:
    name = os.uname().machine
    if name not in MACHINES:
        raise HpctuneError(f"Call stacks cannot be read on {name}: use an x86-64 or aarch64 node.")
    return MACHINES[name]
