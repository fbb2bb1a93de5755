"""Makes a lower frequency cost a rank real time, by competing with it for its CPU.

Stopping the rank would be simpler, but interrupts its system calls, and a killed stopper would leave it
frozen. A killed load only leaves it faster.
"""

import contextlib
import ctypes
import mmap
import os
import time
from pathlib import Path

MIN_DEBT_S = 0.0002  # less is not worth a switch of processes
MAX_DEBT_S = 0.05  # a fair scheduler gives the load half the CPU at most, so a debt can outgrow it


class _Counters(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_long),  # these three are the node's to write
        ("tid", ctypes.c_long),
        ("owed_s", ctypes.c_double),
        ("taken_s", ctypes.c_double),  # and this the load's
    )


class _Thread:
    def __init__(self, pid: int, tid: int) -> None:
        self.tid = tid
        self._status = open(f"/proc/{pid}/task/{tid}/stat", "rb", buffering=0)  # noqa: SIM115
        self._schedule = open(f"/proc/{pid}/task/{tid}/schedstat", "rb", buffering=0)  # noqa: SIM115

    def state(self) -> tuple[bool, int]:
        """Whether it is ready to run, and on which CPU."""
        fields = os.pread(self._status.fileno(), 1024, 0).rpartition(b")")[2].split()
        return fields[0] == b"R", int(fields[36])

    def ran_s(self) -> float:
        return int(os.pread(self._schedule.fileno(), 128, 0).split()[0]) / 1e9


class Load:
    """A process that follows one rank's leading thread. It sleeps unless the rank owes time, so that
    the default setting costs nothing, and it ends when its parent does."""

    def __init__(self, counters: Path) -> None:
        counters.write_bytes(bytes(ctypes.sizeof(_Counters)))
        with counters.open("r+b") as file:
            self._counters = _Counters.from_buffer(mmap.mmap(file.fileno(), 0))
        self.busy, self.cpu = False, 0
        self._thread: _Thread | None = None
        self._ran_s = 0.0
        calls, self._call = os.pipe()
        if os.fork() == 0:
            try:
                os.closerange(0, 2)
                os.close(self._call)
                _collect(self._counters, calls)
            finally:
                os._exit(0)
        os.close(calls)
        os.set_blocking(self._call, False)

    @property
    def taken_s(self) -> float:
        return float(self._counters.taken_s)

    def follow(self, pid: int, tid: int) -> None:
        if tid != self._counters.tid:
            self._counters.pid, self._counters.tid, self._thread = pid, tid, None
            with contextlib.suppress(OSError):
                self._thread = _Thread(pid, tid)
                self._ran_s = self._thread.ran_s()

    def charge(self, slowdown: float) -> None:
        """For what the thread has run since the last call."""
        self.busy, counters = False, self._counters
        with contextlib.suppress(OSError):  # the thread has ended
            if self._thread:
                self.busy, self.cpu = self._thread.state()
                before_s, self._ran_s = self._ran_s, self._thread.ran_s()
                owed_s = counters.owed_s + (self._ran_s - before_s) * (slowdown - 1)
                counters.owed_s = min(owed_s, counters.taken_s + MAX_DEBT_S)

    def collect(self) -> None:
        """Has the load take what the thread owes."""
        if self.busy and self._counters.owed_s - self._counters.taken_s > MIN_DEBT_S:
            with contextlib.suppress(OSError):  # the load has ended
                os.write(self._call, b".")


def _collect(counters: _Counters, calls: int) -> None:
    """Time spent on the thread's CPU while it was ready to run is exactly what it lost."""
    thread, own_s = None, 0.0
    while os.read(calls, 1 << 16):
        with contextlib.suppress(OSError):  # the thread has ended; another may follow
            if thread is None or thread.tid != counters.tid:
                thread = _Thread(counters.pid, counters.tid)
            while counters.taken_s < counters.owed_s:
                busy, cpu = thread.state()
                earlier_s, own_s = own_s, time.thread_time()
                if not busy:
                    break
                if os.sched_getaffinity(0) == {cpu}:
                    counters.taken_s += own_s - earlier_s
                else:
                    os.sched_setaffinity(0, {cpu})


def read_taken_s(counters: Path) -> float:
    """What the load with these counters has taken so far; for other processes than the node's."""
    try:
        return float(_Counters.from_buffer_copy(counters.read_bytes()).taken_s)
    except (OSError, ValueError):
        return 0.0
