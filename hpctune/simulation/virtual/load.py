"""Makes a lower frequency cost a rank real time, by competing with it for its CPU.

Stopping the rank would be simpler, but interrupts its system calls, and a killed stopper would leave it
frozen. A killed load only leaves it faster.
"""

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path

from hpctune.proc_stat import read_status
from hpctune.sampling.threads import scheduled_s, thread_ids

MIN_DELAY_S = 0.0002  # A shorter delay is not worth a switch of processes.
MAX_DELAY_S = 0.05  # A fair scheduler gives the load half the CPU at most, so it can fall behind for good.
SEARCH_S = 0.02  # between two searches for a working thread, while the leading one sleeps


class _Counters(ctypes.Structure):
    """Shared between two processes. The load writes `taken_s`, and the node writes the rest."""

    _fields_ = (
        ("pid", ctypes.c_long),
        ("tid", ctypes.c_long),
        ("due_s", ctypes.c_double),
        ("taken_s", ctypes.c_double),
    )


class Load:
    """A process that delays one rank. It sleeps at the node's own setting, and ends with its parent.

    It delays the rank's leading thread. While that sleeps, as JAX's does, it delays a thread that works.
    """

    def __init__(self, counters: Path) -> None:
        counters.write_bytes(bytes(ctypes.sizeof(_Counters)))
        with counters.open("r+b") as file:
            self._counters = _Counters.from_buffer(mmap.mmap(file.fileno(), 0))
        self.busy, self.cpu = False, 0
        self._leading = self._working = 0
        self._ran_s: dict[int, float] = {}  # by thread, when it was last charged
        self._search_s = 0.0
        calls, self._call = os.pipe()
        if os.fork() == 0:
            try:
                os.closerange(0, 2)
                os.close(self._call)
                _compete(self._counters, calls)
            finally:
                os._exit(0)
        os.close(calls)
        os.set_blocking(self._call, False)

    @property
    def taken_s(self) -> float:
        return float(self._counters.taken_s)

    def follow(self, pid: int, tid: int) -> None:
        if tid != self._leading:
            self._counters.pid = pid
            self._counters.tid = self._leading = self._working = tid

    def charge(self, slowdown: float) -> None:
        """Adds the delay for what the rank has run since the last call."""
        counters, before_s = self._counters, self._ran_s
        self.busy = any(map(self._aim_at, self._candidates()))
        self._ran_s = {tid: scheduled_s(counters.pid, tid)[0] for tid in {self._leading, self._working}}
        ran_s = max(now_s - before_s.get(tid, now_s) for tid, now_s in self._ran_s.items())
        counters.due_s = min(counters.due_s + max(ran_s, 0) * (slowdown - 1), counters.taken_s + MAX_DELAY_S)

    def delay(self) -> None:
        """Wakes the load to take the time that is due."""
        if self.busy and self._counters.due_s - self._counters.taken_s > MIN_DELAY_S:
            with contextlib.suppress(OSError):  # The load has ended.
                os.write(self._call, b".")

    def _candidates(self) -> Iterator[int]:
        yield self._leading
        yield self._working
        if time.monotonic() > self._search_s:
            self._search_s = time.monotonic() + SEARCH_S
            yield from thread_ids(self._counters.pid)

    def _aim_at(self, tid: int) -> bool:
        """Makes this the thread that is delayed, if it is ready to run."""
        cpu = _cpu_if_ready(self._counters.pid, tid)
        if cpu is not None:
            self.cpu, self._working, self._counters.tid = cpu, tid, tid
        return cpu is not None


def _cpu_if_ready(pid: int, tid: int) -> int | None:
    status = read_status(pid, tid)
    return status.cpu if status and status.state == b"R" else None


def _compete(counters: _Counters, calls: int) -> None:
    """The time that the load spends on the thread's CPU, while that is ready to run, is what it loses."""
    own_s = 0.0
    while os.read(calls, 1 << 16):
        while counters.taken_s < counters.due_s:
            cpu = _cpu_if_ready(counters.pid, counters.tid)
            earlier_s, own_s = own_s, time.thread_time()
            if cpu is None:
                break
            if os.sched_getaffinity(0) == {cpu}:
                counters.taken_s += own_s - earlier_s
            else:
                with contextlib.suppress(OSError):  # That CPU has gone offline.
                    os.sched_setaffinity(0, {cpu})


def read_taken_s(counters: Path) -> float:
    """The time that the load with these counters has taken so far. Any process may ask."""
    try:
        return float(_Counters.from_buffer_copy(counters.read_bytes()).taken_s)
    except (OSError, ValueError):
        return 0.0
