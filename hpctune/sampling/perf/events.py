"""perf_event_open(2): the few kinds of event that are used, and their ring buffer."""

import ctypes
import fcntl
import mmap
import os
import struct
import time

from hpctune.sampling.machine import Machine
from hpctune.sampling.memory import last_error, libc
from hpctune.sampling.sampler import CounterReading

_HARDWARE, _SOFTWARE, _BREAKPOINT = 0, 1, 5
_INSTRUCTIONS, _TASK_CLOCK, _DUMMY = 1, 1, 9
_ON_EXECUTE = 4
_CLOSE_ON_EXEC = 8

_DISABLED, _USER_ONLY, _ENABLE_ON_EXEC, _BYTE_WATERMARK = 1 << 0, 1 << 5 | 1 << 6, 1 << 12, 1 << 14
_MAPPINGS, _TASKS = 1 << 8 | 1 << 23, 1 << 9 | 1 << 13 | 1 << 24  # mmap, mmap2; comm, task, comm_exec
_TIMED_RECORDS = 1 << 18 | 1 << 25  # sample_id_all, use_clockid

_TIME_AND_ID, _COUNT, _REGISTERS_AND_STACK = 1 << 2 | 1 << 16, 1 << 4, 1 << 12 | 1 << 13
_ENABLED_AND_RUNNING_TIMES = 3
_REFRESH, _SET_OUTPUT, _GET_ID = 0x2402, 0x2405, 0x80082407

_ATTRIBUTES = struct.Struct("<IIQQQQQIIQQ8xQIi")  # perf_event_attr, as of Linux 4.1
_HEAD, _TAIL = 128, 129  # words of the ring's first page


class PerfEvent:
    """An event on one thread, in user space only: all that perf_event_paranoid 2 allows."""

    def __init__(
        self,
        machine: Machine,
        tid: int,
        type: int,
        config: int = 0,
        *,
        flags: int = 0,
        period: int = 0,
        stack_bytes: int = 0,
        wake_after: int = 0,
        read_format: int = 0,
        address: int = 0,
    ) -> None:
        is_breakpoint, sample_fields = type == _BREAKPOINT, _TIME_AND_ID
        if stack_bytes:
            sample_fields |= _REGISTERS_AND_STACK
        elif is_breakpoint:
            sample_fields |= _COUNT
        attributes = _ATTRIBUTES.pack(
            type,
            _ATTRIBUTES.size,
            config,
            period,
            sample_fields,
            read_format,
            flags | _USER_ONLY | _TIMED_RECORDS,
            wake_after,
            _ON_EXECUTE if is_breakpoint else 0,
            address,
            machine.breakpoint_length if is_breakpoint else 0,
            machine.perf_register_mask if stack_bytes else 0,
            stack_bytes,
            time.CLOCK_MONOTONIC,
        )
        number, *arguments = map(ctypes.c_long, (machine.perf_event_open, tid, -1, -1, _CLOSE_ON_EXEC))
        self.fd: int = libc.syscall(number, ctypes.create_string_buffer(attributes), *arguments)
        if self.fd < 0:
            raise last_error()
        self.id = int.from_bytes(fcntl.ioctl(self.fd, _GET_ID, bytes(8)), "little")

    def allow(self, samples: int) -> None:
        """Enable it, and add to the number of samples after which it disables itself."""
        fcntl.ioctl(self.fd, _REFRESH, samples)

    def write_to(self, other: "PerfEvent") -> None:
        fcntl.ioctl(self.fd, _SET_OUTPUT, other.fd)

    def read(self) -> CounterReading:
        count, enabled_ns, running_ns = struct.unpack("<QQQ", os.read(self.fd, 24))
        return CounterReading(count, enabled_ns / 1e9, running_ns / 1e9)

    def close(self) -> None:
        os.close(self.fd)


def mapping_event(machine: Machine, tid: int) -> PerfEvent:
    """Records the code that the thread maps."""
    return PerfEvent(machine, tid, _SOFTWARE, _DUMMY, flags=_MAPPINGS)


def clock_event(
    machine: Machine,
    tid: int,
    period_s: float,
    stack_bytes: int,
    wakes: bool,
    from_exec: bool,
    is_limited: bool,
) -> PerfEvent:
    """Samples the stack by CPU time. A limited one is disabled until it is given an allowance."""
    flags = _DISABLED if is_limited else 0
    if from_exec:
        flags = _DISABLED | _ENABLE_ON_EXEC
    return PerfEvent(
        machine,
        tid,
        _SOFTWARE,
        _TASK_CLOCK,
        flags=flags,
        period=round(period_s * 1e9),
        stack_bytes=stack_bytes,
        wake_after=1 if wakes else 0,
    )


def task_event(machine: Machine, tid: int) -> PerfEvent:
    """Wakes its reader at each fork and exec."""
    return PerfEvent(machine, tid, _SOFTWARE, _DUMMY, flags=_TASKS | _BYTE_WATERMARK, wake_after=1)


def breakpoint_event(
    machine: Machine, tid: int, address: int, stack_bytes: int = 0, batch: int = 0
) -> PerfEvent:
    """Disabled until it is given an allowance. A hit that copies the stack wakes the ring's reader."""
    return PerfEvent(
        machine,
        tid,
        _BREAKPOINT,
        flags=_DISABLED,
        period=batch or 1,
        stack_bytes=stack_bytes,
        wake_after=1 if stack_bytes else 0,
        address=address,
    )


def instruction_event(machine: Machine, tid: int) -> PerfEvent:
    return PerfEvent(machine, tid, _HARDWARE, _INSTRUCTIONS, read_format=_ENABLED_AND_RUNNING_TIMES)


class Ring:
    """An event with its buffer. The kernel wakes the reader when the buffer is half full."""

    def __init__(self, event: PerfEvent, size: int) -> None:
        self.event, self._size = event, max(size, mmap.PAGESIZE)
        try:
            self._memory = mmap.mmap(event.fd, mmap.PAGESIZE + self._size)
        except OSError:
            event.close()
            raise
        self._control = memoryview(self._memory).cast("Q")
        self._tail = 0

    def take(self) -> bytes:
        """All new records, which frees their room."""
        head = self._control[_HEAD]
        if head == self._tail:
            return b""
        _memory_barrier()
        start = mmap.PAGESIZE + self._tail % self._size
        data = self._memory[start : start + head - self._tail]
        if wrapped := head - self._tail - len(data):
            data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + wrapped]
        _memory_barrier()
        self._control[_TAIL] = self._tail = head
        return data

    def close(self) -> None:
        self._control.release()
        self._memory.close()
        self.event.close()


def _memory_barrier() -> None:
    """aarch64 may reorder loads. Python has no fence, but this call drops the interpreter lock and
    takes it again, and a release followed by an acquire orders everything around it."""
    libc.getpid()
