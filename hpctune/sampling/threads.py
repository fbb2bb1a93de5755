"""Which processes and threads a job has, and which of them use the CPU, from /proc."""

import os
from itertools import islice
from typing import NamedTuple

_THREADS_PER_SCAN = 16  # so that a round costs the same however many threads there are
_IDLE_SCANS = 2


class ThreadStatus(NamedTuple):
    state: bytes  # b"R" while it runs or waits for a CPU
    cpu_ticks: int
    started: int  # tells a thread from a later one with the same id
    image: tuple[bytes, ...]  # addresses that an exec changes; empty when hidden or in flux


def read_task_file(pid: int, tid: int, name: str) -> bytes:
    """Empty once the thread has ended."""
    try:
        fd = os.open(f"/proc/{pid}/task/{tid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 16384)
        finally:
            os.close(fd)
    except OSError:
        return b""


def read_status(pid: int, tid: int) -> ThreadStatus | None:
    fields = read_task_file(pid, tid, "stat").rpartition(b")")[2].split()
    if len(fields) < 26:
        return None
    image = () if b"0" in fields[23:26] else tuple(fields[23:26])
    return ThreadStatus(fields[0], int(fields[11]) + int(fields[12]), int(fields[19]), image)


class JobThread:
    def __init__(self, pid: int, tid: int) -> None:
        self.pid, self.tid, self.is_main = pid, tid, pid == tid
        self.status: ThreadStatus | None = None  # at the census's last look
        self.idle_scans = 0
        self._image: tuple[bytes, ...] = ()

    def has_made_exec(self, status: ThreadStatus) -> bool:
        """Since this was last asked."""
        before, self._image = self._image, status.image or self._image
        return self.is_main and bool(before) and before != self._image

    @property
    def is_busy(self) -> bool:
        """A thread counts as busy until it is seen not to be."""
        return self.idle_scans < _IDLE_SCANS


class ThreadList:
    def __init__(self, pid: int) -> None:
        self.threads: dict[int, JobThread] = {}  # by id; the one examined longest ago comes first
        self.add(pid, pid)

    def add(self, pid: int, tid: int) -> JobThread:
        if tid not in self.threads:
            self.threads[tid] = JobThread(pid, tid)
        return self.threads[tid]

    def scan(self) -> list[int]:
        """Examines the next few threads. Gives the processes that were seen to have made an exec."""
        due = list(islice(self.threads.values(), _THREADS_PER_SCAN))
        return [thread.pid for thread in due if self._examine(thread)]

    def _examine(self, thread: JobThread) -> bool:
        """Also finds its new threads and children. True if it has made an exec since the last look."""
        before, now = thread.status, read_status(thread.pid, thread.tid)
        self.threads.pop(thread.tid, None)
        if now is None or (before and before.started != now.started):
            return False
        self.threads[thread.tid] = thread
        if before:
            thread.idle_scans = 0 if now.cpu_ticks > before.cpu_ticks else thread.idle_scans + 1
        elif now.state != b"R" and not now.cpu_ticks and not thread.is_main:
            thread.idle_scans = _IDLE_SCANS
        thread.status = now
        for child in map(int, read_task_file(thread.pid, thread.tid, "children").split()):
            self.add(child, child)
        if not thread.is_main:
            return False
        for tid in _thread_ids(thread.pid):
            self.add(thread.pid, tid)
        return thread.has_made_exec(now)


def _thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []
