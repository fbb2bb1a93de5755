"""Which processes and threads a job has, and how much of a CPU each uses, from /proc."""

import os
import time
from collections.abc import Callable
from itertools import islice

from hpctune.proc_stat import TICK_S, ProcessStatus, read_status

_THREADS_PER_SCAN = 16  # so that a scan costs the same however many threads there are
_IDLE_SCANS = 2
_IDLE_SHARE = 0.001  # of a CPU; the helper threads of MPI stay below it
_WAITING_JOB_SHARE = 0.1  # of a CPU, for all of a job's threads together


def read_proc_file(path: str) -> bytes:
    """A short one. Empty once its thread has ended."""
    try:
        fd = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(fd, 16384)
        finally:
            os.close(fd)
    except OSError:
        return b""


def read_task_file(pid: int, tid: int, name: str) -> bytes:
    return read_proc_file(f"{pid}/task/{tid}/{name}")


def scheduled_s(pid: int, tid: int) -> tuple[float, float]:
    """How long a thread has run, and how long it has waited for a CPU. Zeros once it has ended."""
    ran_ns, queued_ns, _ = read_task_file(pid, tid, "schedstat").split() or (0, 0, 0)
    return int(ran_ns) / 1e9, int(queued_ns) / 1e9


def program_name(pid: int) -> str:
    try:
        name = os.path.basename(os.readlink(b"/proc/%d/exe" % pid)).removesuffix(b" (deleted)")
    except OSError:  # A program that its user may not read shows only this, of at most 15 bytes.
        name = read_proc_file(f"{pid}/comm").rstrip(b"\n")
    return name.decode(errors="replace")


def is_private(pid: int) -> bool:
    """Whether the kernel hides a process from its own user, as after the exec of an unreadable program."""
    try:
        os.readlink(f"/proc/{pid}/exe")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def child_ids(pid: int, tid: int) -> list[int]:
    return [int(word) for word in read_task_file(pid, tid, "children").split()]


def process_tree(pid: int, most: int = 16) -> dict[int, ProcessStatus]:
    """A process and what its main thread has started, and so on, nearest first."""
    found, pending = {}, [pid]
    for each in islice(pending, most):
        if status := read_status(each):
            found[each] = status
            pending += child_ids(each, each)
    return found


class JobThread:
    def __init__(self, pid: int, tid: int) -> None:
        self.pid, self.tid, self.is_main = pid, tid, pid == tid
        self.started: int | None = None
        self.cpu_share = 1.0  # between its last two scans
        self.scans = self.idle_scans = 0
        self._cpu_s = self._scanned_s = 0.0
        self._image: tuple[bytes, ...] = ()

    def has_made_exec(self, status: ProcessStatus) -> bool:
        """Since this was last asked."""
        before, self._image = self._image, status.image or self._image
        return self.is_main and bool(before) and before != self._image

    @property
    def is_busy(self) -> bool:
        """A thread counts as busy until it is seen not to be."""
        return self.idle_scans < _IDLE_SCANS

    def measure(self, status: ProcessStatus) -> None:
        # Ticks are too coarse for a thread that works in short bursts.
        cpu_s = max(scheduled_s(self.pid, self.tid)[0], status.cpu_ticks * TICK_S)
        now_s, is_new = time.clock_gettime(time.CLOCK_BOOTTIME), self.started is None
        elapsed_s = now_s - (status.started * TICK_S if is_new else self._scanned_s)
        self.cpu_share = min(1.0, (cpu_s - self._cpu_s) / max(elapsed_s, TICK_S))
        self.started, self._cpu_s, self._scanned_s = status.started, cpu_s, now_s
        self.scans += 1
        if status.state == b"R" or self.cpu_share > _IDLE_SHARE:
            self.idle_scans = 0
        elif is_new and not self.is_main:  # This look has covered its whole life.
            self.idle_scans = _IDLE_SCANS
        else:
            self.idle_scans += 1


class ThreadList:
    def __init__(self, pid: int, find_orphans: Callable[[], list[int]] = list) -> None:
        self.threads: dict[int, JobThread] = {}  # by id; the one examined longest ago comes first
        self.left_out: set[int] = set()  # Each scan drops the threads of these processes.
        self._find_orphans = find_orphans
        self.add(pid, pid)

    def add(self, pid: int, tid: int) -> JobThread:
        if tid not in self.threads:
            self.threads[tid] = JobThread(pid, tid)
        return self.threads[tid]

    def scan(self) -> list[int]:
        """Examines the next few threads. Gives the processes that were seen to have made an exec."""
        if self.left_out:
            self.threads = {tid: each for tid, each in self.threads.items() if each.pid not in self.left_out}
        due = list(islice(self.threads.values(), _THREADS_PER_SCAN))
        execs = [thread.pid for thread in due if self._examine(thread)]
        # A job that only waits may have left its work to a process that has lost its parent.
        measured = [thread.cpu_share for thread in self.threads.values() if thread.scans > 1]
        if measured and sum(measured) < _WAITING_JOB_SHARE:
            for pid in self._find_orphans():
                self.add(pid, pid)
        return execs

    def scan_new(self) -> None:
        """Examines threads that never were, and those that they lead to, up to the same number."""
        for _ in range(_THREADS_PER_SCAN):
            if thread := next((each for each in self.threads.values() if each.started is None), None):
                self._examine(thread)

    def _examine(self, thread: JobThread) -> bool:
        """Also finds its new threads and children. True if it has made an exec since the last look."""
        status = read_status(thread.pid, thread.tid)
        self.threads.pop(thread.tid, None)
        if status is None or thread.started not in (None, status.started):
            return False
        self.threads[thread.tid] = thread
        thread.measure(status)
        for child in child_ids(thread.pid, thread.tid):
            if child not in self.left_out:
                self.add(child, child)
        if not thread.is_main:
            return False
        for tid in thread_ids(thread.pid):
            self.add(thread.pid, tid)
        return thread.has_made_exec(status)
