"""The sampler that stops a thread for each sample, to copy its registers and its stack.

A stop can cut a large read or write short, so this sampler is used only when it is asked for by name.
A thread is attached for one sample at a time, and the kernel lets it go on if the watcher dies meanwhile.
"""

import ctypes
import errno
import os
import struct
import time
from contextlib import suppress

from hpctune.model.errors import HpctuneError
from hpctune.proc_stat import read_status
from hpctune.sampling.machine import X86_64, Machine
from hpctune.sampling.memory import last_error, libc, read_memory
from hpctune.sampling.modules import Modules
from hpctune.sampling.proc import ProcSampler
from hpctune.sampling.sampler import Event, Frame, Sample
from hpctune.sampling.stacks import StackReader
from hpctune.sampling.threads import JobThread, child_ids, program_name

STACK_BYTES = 32 << 10
_REFRESH_S = 10.0
_TIME_SLICE_NS, _RESET_ON_FORK = 200_000, 1
_SCHED_ATTRIBUTES = struct.Struct("IIQiIQ16x")  # size, policy, flags, nice, priority, runtime
_POKE_USER, _DETACH, _GET_REGISTERS, _SEIZE, _INTERRUPT = 6, 17, 0x4204, 0x4206, 0x4207
_GENERAL_REGISTERS = 1
_ANY_CHANGE = os.WEXITED | os.WSTOPPED | os.WNOHANG | 0x40000000  # __WALL, for threads
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 20e-6, 1e-3

_X86_RESULT, _X86_SYSCALL = 10, 15  # rax and orig_rax
_RESTART_UNLESS_HANDLED = 514  # ERESTARTNOHAND
# These fail with EINTR after a mere stop, having done nothing: socket calls with a timeout, semop,
# semtimedop, rt_sigtimedwait, io_getevents and the epoll waits.
_X86_REPEATABLE_CALLS = frozenset((0, 1, 19, 20, 43, 44, 45, 46, 47, 288, 65, 220, 128, 208, 232, 281, 441))

libc.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64]
libc.ptrace.restype = ctypes.c_long


class PtraceSampler(ProcSampler):
    name = "ptrace"

    def __init__(self, pid: int, rate_hz: float, modules: Modules) -> None:
        super().__init__(pid, rate_hz, modules)
        self._machine, self._reader = modules.machine, StackReader(modules)
        self._ending: set[int] = set()  # threads that ended while attached; their parents wait for us
        try:
            self._copy_stack(pid, pid)
        except OSError as error:
            raise HpctuneError(
                f"ptrace is not available ({error.strerror}): run without a debugger, or leave out --sampler."
            ) from error
        _ask_for_short_slices(self._machine)

    def close(self) -> None:
        self._release_ended()
        self._reader.close()
        super().close()

    def _tick(self, now_s: float) -> list[Event]:
        self._release_ended()
        self._reader.refresh_every(_REFRESH_S)
        return super()._tick(now_s)

    def _sample(self, thread: JobThread, weight_s: float) -> Sample | None:
        pid, tid, time_s = thread.pid, thread.tid, time.monotonic()
        try:
            registers, top = self._copy_stack(pid, tid)
        except PermissionError:
            refused = Frame(f"[{program_name(pid)}: ptrace refused]")
            return Sample(time_s, pid, tid, weight_s, (refused,), complete=False)
        except ProcessLookupError:
            return None
        frames, complete = self._reader.read_checked(pid, registers, top)
        return Sample(time_s, pid, tid, weight_s, frames, complete, self._reader.address(registers))

    def _forget_program(self, pid: int) -> None:
        self._reader.forget(pid)

    def _copy_stack(self, pid: int, tid: int) -> tuple[tuple[int, ...], bytes]:
        """The registers, in DWARF order, and the top of the stack. Both are empty for a 32-bit program."""
        _ptrace(_SEIZE, tid)
        with suppress(ProcessLookupError):  # The wait below sees to a thread that has ended.
            _ptrace(_INTERRUPT, tid)
        tid, status = self._await_stop(pid, tid)
        event, signal_number = divmod(status, 256)
        try:
            raw, order = _raw_registers(tid), self._machine.ptrace_register_order
            if len(raw) <= max(order):
                return (), b""
            if self._machine is X86_64:  # On aarch64 the kernel has forgotten the system call by now.
                _repeat_interrupted_call(tid, raw)
            registers = tuple(raw[index] for index in order)
            return registers, read_memory(pid, registers[self._machine.sp], STACK_BYTES)
        finally:
            try:
                # With no event, the thread stopped for a signal of its own, which it must still get.
                _ptrace(_DETACH, tid, data=0 if event else signal_number)
            except ProcessLookupError:
                self._ending.add(tid)

    def _await_stop(self, pid: int, tid: int) -> tuple[int, int]:
        """The thread's id and wait status. A blocking wait would hang on a main thread that ends alone."""
        pause_s = _SHORTEST_PAUSE_S
        while True:
            try:
                # A signal that is only looked at still reaches the job if this process dies now.
                change = os.waitid(os.P_PID, tid, _ANY_CHANGE | os.WNOWAIT)
            except ChildProcessError:
                if tid == pid:
                    raise ProcessLookupError(errno.ESRCH, "it has ended") from None
                tid = pid  # A thread that makes an exec takes over the id of its process.
                continue
            if change and change.si_code in (os.CLD_TRAPPED, os.CLD_STOPPED):
                return tid, change.si_status
            if change or ((status := read_status(pid, tid)) and status.state == b"Z"):
                self._ending.add(tid)
                raise ProcessLookupError(errno.ESRCH, "it has ended")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _release_ended(self) -> None:
        own_children = child_ids(os.getpid(), os.getpid()) if self._ending else []
        for tid in list(self._ending):
            # The exit status of our own child is the caller's to collect.
            with suppress(ChildProcessError):
                if tid not in own_children and not os.waitid(os.P_PID, tid, _ANY_CHANGE):
                    continue
            self._ending.remove(tid)


def _ask_for_short_slices(machine: Machine) -> None:
    """On a busy CPU, the scheduler would let the job finish its slice first, which tends to end in a call
    that reads its CPU time. Samples would crowd there. Kernels before 6.12 ignore the request."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        fields = os.SCHED_OTHER, _RESET_ON_FORK, os.nice(0), 0, _TIME_SLICE_NS
        libc.syscall(machine.sched_setattr, 0, _SCHED_ATTRIBUTES.pack(_SCHED_ATTRIBUTES.size, *fields), 0)


def _ptrace(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if libc.ptrace(request, tid, address, data) == -1:
        raise last_error()


def _raw_registers(tid: int) -> list[int]:
    words = (ctypes.c_uint64 * 34)()
    span = (ctypes.c_uint64 * 2)(ctypes.addressof(words), ctypes.sizeof(words))  # struct iovec
    _ptrace(_GET_REGISTERS, tid, _GENERAL_REGISTERS, ctypes.addressof(span))
    return words[: span[1] // 8]


def _repeat_interrupted_call(tid: int, raw: list[int]) -> None:
    """Has the kernel repeat a call that our stop made fail. A signal handler still gives its EINTR."""
    if raw[_X86_RESULT] == 2**64 - errno.EINTR and raw[_X86_SYSCALL] in _X86_REPEATABLE_CALLS:
        _ptrace(_POKE_USER, tid, 8 * _X86_RESULT, 2**64 - _RESTART_UNLESS_HANDLED)
