"""A thread for as long as it is attached: for one sample, or while it has breakpoints.

Breakpoints outlive their tracer, and then a hit kills the job with SIGTRAP. So a thread is let go
only with its breakpoints cleared, and with no trap of theirs still on its way.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from hpctune.sampling.machine import X86_64, Machine
from hpctune.sampling.ptrace import calls
from hpctune.sampling.threads import read_task_file

_ANY_CHANGE = os.WEXITED | os.WSTOPPED | 0x40000000  # __WALL, for threads
_EXEC_EVENT, _STOP_EVENT = 4, 128
_STEPPED, _BREAKPOINT = 2, 4  # TRAP_TRACE, TRAP_HWBKPT


class TraceeChange(NamedTuple):
    tid: int
    status: int | None  # of a stop; None when the thread has ended


class TraceeStop(NamedTuple):
    registers: tuple[int, ...]
    hit: int = 0  # the address of a breakpoint
    signal: int = 0  # the job's own, to be passed on
    must_let_go: bool = False  # it made an exec, or someone stopped the job
    is_exec: bool = False


def next_change(tid: int | None = None) -> TraceeChange | None:
    """Waits for this thread, or with no `tid` looks whether any has stopped or ended."""
    which, flags = ((os.P_PID, tid), 0) if tid else ((os.P_ALL, 0), os.WNOHANG)
    with suppress(ChildProcessError):
        # A signal that is only looked at still reaches the job if the tracer dies now.
        if found := os.waitid(*which, _ANY_CHANGE | os.WNOWAIT | flags):
            has_ended = found.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED)
            if has_ended:
                os.waitid(os.P_PID, found.si_pid, _ANY_CHANGE)
            elif found.si_status == signal.SIGTRAP:
                os.waitid(os.P_PID, found.si_pid, _ANY_CHANGE & ~os.WEXITED | os.WNOHANG)
            return TraceeChange(found.si_pid, None if has_ended else found.si_status)
    return None


class Tracee:
    def __init__(self, machine: Machine, pid: int, tid: int) -> None:
        self.pid, self.tid, self._machine = pid, tid, machine
        self.breakpoints: Sequence[int] = ()
        self.may_trap = False
        self._stepping_from = 0

    def attach(self) -> None:
        calls.ptrace(calls.SEIZE, self.tid, 0, calls.REPORT_EXEC)

    def is_attached(self) -> bool:
        try:
            os.waitid(os.P_PID, self.tid, _ANY_CHANGE | os.WNOWAIT | os.WNOHANG)
        except ChildProcessError:
            return False
        return True

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):  # its end is reported instead
            calls.ptrace(calls.INTERRUPT, self.tid)

    def examine(self, status: int) -> TraceeStop:
        event, number = divmod(status, 256)
        raw = calls.raw_registers(self.tid)
        registers = calls.dwarf_registers(self._machine, raw)
        if event == _EXEC_EVENT or (event == _STOP_EVENT and number != signal.SIGTRAP):
            return TraceeStop(registers, must_let_go=True, is_exec=event == _EXEC_EVENT)
        code = calls.signal_code(self.tid) if status == signal.SIGTRAP and self.may_trap else 0
        if code == _BREAKPOINT and registers:
            return TraceeStop(registers, hit=self._note_hit(registers[self._machine.pc]))
        if code == _STEPPED and self._machine is not X86_64:
            self._stepping_from = 0
            return TraceeStop(registers)
        calls.undo_interruption(self._machine, self.tid, raw)
        return TraceeStop(registers, signal=0 if event else number)

    def _note_hit(self, address: int) -> int:
        """x86-64 goes on past a breakpoint by itself. aarch64 needs a single step with it lifted,
        and if a signal comes before that step, reaches it a second time."""
        if self._machine is X86_64:
            return address
        is_repeat, self._stepping_from = self._stepping_from == address, address
        return 0 if is_repeat else address

    def resume(self, stop: TraceeStop, breakpoints: Sequence[int]) -> bool:
        """Lets it go on with these breakpoints. True if it is still attached."""
        if stop.must_let_go or (breakpoints and not self.may_trap and self._trap_is_in("SigBlk", "SigIgn")):
            breakpoints = ()  # a hit would reset how the job treats SIGTRAP
        at_hit = stop.registers and stop.registers[self._machine.pc] == self._stepping_from
        must_step = at_hit and self._stepping_from in breakpoints and not stop.signal
        if self._stepping_from not in breakpoints:
            self._stepping_from = 0
        self._set_breakpoints(
            [address for address in breakpoints if not must_step or address != self._stepping_from]
        )
        stays = bool(must_step or self.breakpoints or (self.may_trap and self._has_trap_on_its_way()))
        request = calls.SINGLE_STEP if must_step else calls.CONTINUE if stays else calls.DETACH
        calls.ptrace(request, self.tid, 0, stop.signal)
        return stays

    def _set_breakpoints(self, addresses: Sequence[int]) -> None:
        if set(addresses) == set(self.breakpoints):
            return
        self.may_trap = True
        try:
            calls.set_breakpoints(self._machine, self.tid, addresses)
            self.breakpoints = addresses
        except OSError:  # a bad address, or the job uses the registers itself
            calls.set_breakpoints(self._machine, self.tid, ())
            self.breakpoints = ()

    def _has_trap_on_its_way(self) -> bool:
        return self._trap_is_in("SigPnd") and not self._trap_is_in("SigBlk")

    def _trap_is_in(self, *signal_sets: str) -> bool:
        rows = (line.partition(b":") for line in read_task_file(self.pid, self.tid, "status").split(b"\n"))
        masks = (int(mask, 16) for name, _, mask in rows if name.decode("latin-1") in signal_sets)
        return any(mask >> signal.SIGTRAP - 1 & 1 for mask in masks)


def stop_once(machine: Machine, pid: int, tid: int) -> int:
    """Stops a thread once, and clears any breakpoints that it has. Gives the number of slots for them."""
    tracee, slots = Tracee(machine, pid, tid), 0
    tracee.breakpoints, tracee.may_trap = (0,), True
    tracee.attach()
    tracee.interrupt()
    while (change := next_change(tid)) and change.status is not None:
        with suppress(ProcessLookupError):
            if not (slots := calls.count_breakpoint_slots(machine, tid)):
                tracee.breakpoints = ()
            if not tracee.resume(tracee.examine(change.status), ()):
                break
    return slots
