"""Finds a job's processes whose parent has ended, such as the workers that a start script leaves behind.

The kernel hands them to init, or to a subreaper such as Slurm's step daemon, and keeps no note of where they
came from. The wrapper could be their subreaper, but the job would see that: some workers end themselves only
once their parent is process 1.
"""

import os
import re
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from hpctune.proc_stat import read_status
from hpctune.sampling.threads import child_ids, read_proc_file, thread_ids

_TASK_VARIABLE = re.compile(rb"\w*(RANK|PROCID|JOB_?ID|STEP_?ID)")
_CHANGED_BY_SHELLS = re.compile(rb"_|SHLVL|(OLD)?PWD|\w*PATH|.*\W.*")
_MAX_CHANGED_SHARE = 0.05  # of the job's variables, which its start script may have set anew


class Orphans:
    def __init__(self, job: int) -> None:
        self._job = job
        self._seen: set[int] = set()

    def find(self) -> list[int]:
        """Those that are new since the last call."""
        children = {child for tid in thread_ids(self._reaper) for child in child_ids(self._reaper, tid)}
        new, self._seen = children - self._seen, children
        return [pid for pid in new if self._is_the_jobs(pid)]

    @cached_property
    def _reaper(self) -> int:
        """/proc does not show which ancestor takes in orphans, so this makes one and asks it."""
        answers, answer = os.pipe()
        with open(answers, "rb") as pipe:
            try:
                with suppress(OSError):  # The user may have no process to spare.
                    if (parent := os.fork()) == 0:
                        _tell_adoptive_parent(answer)
                    os.waitpid(parent, 0)
            finally:
                os.close(answer)
            return int(pipe.read() or 1)

    def _is_the_jobs(self, pid: int) -> bool:
        job, orphan = read_status(self._job), read_status(pid)
        is_own_helper = read_proc_file(f"{pid}/comm").startswith(b"hpctune")
        if not (job and orphan) or (orphan.started, pid) < (job.started, self._job) or is_own_helper:
            return False
        with suppress(OSError):
            given, held = _environment(self._job), _environment(pid)
            changed = [name for name, value in given.items() if held.get(name) != value]
            if any(map(_TASK_VARIABLE.fullmatch, changed)):  # Ranks may share a process group.
                return False
            if os.getpgid(pid) == os.getpgid(self._job):
                return True
            # A daemon has left the group too, and only what it inherited shows where it came from.
            odd = [name for name in changed if not _CHANGED_BY_SHELLS.fullmatch(name)]
            is_alike = len(odd) < _MAX_CHANGED_SHARE * len(given)
            return is_alike and read_proc_file(f"{pid}/cgroup") == read_proc_file(f"{self._job}/cgroup")
        return False


def _tell_adoptive_parent(answer: int) -> None:
    """Runs in a forked child, and never returns."""
    try:
        parent = os.getpid()
        if os.fork() == 0:
            while os.getppid() == parent:
                time.sleep(0.001)
            os.write(answer, b"%d" % os.getppid())
    finally:
        os._exit(0)


def _environment(pid: int) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}
