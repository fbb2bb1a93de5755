"""Finds the file that holds a job's output, and reads what is added to it."""

import os
import re
import stat
import time
from contextlib import suppress

from hpctune.proc_stat import read_status
from hpctune.sampling.threads import program_name
from hpctune.slurm.queries import ask

_LAUNCHERS = re.compile(r"mpirun|mpiexec|orterun|prterun|prte$|hydra_|srun")
_MAX_ANCESTORS = 8
_OVERLAP_BYTES = 128
_ROTATION_CHECK_S = 0.1


def output_file(pid: int) -> str | None:
    """The file behind the standard output of a process, or else of its launcher or its batch job."""
    if path := standard_output(pid):
        return path
    for _ in range(_MAX_ANCESTORS):
        if not (status := read_status(pid)):
            break
        pid = status.parent
        if _LAUNCHERS.match(program_name(pid)) and (path := standard_output(pid)):
            return path
    # A task of srun writes to a pipe. srun, perhaps on another node, passes that on to the batch job's file.
    if "SLURM_STEP_ID" in os.environ and (job := os.environ.get("SLURM_JOB_ID")):
        answer = ask(os.environ, "scontrol", "show", "job", job) or ""
        # An array's last task has the array's own id, and Slurm then describes all of the tasks.
        own = next((part for part in answer.split("\n\n") if part.startswith(f"JobId={job} ")), "")
        if (found := re.search(r"(?m)^\s*StdOut=(.+)$", own)) and os.path.isfile(found[1]):
            return found[1]
    return None


def standard_output(pid: int) -> str | None:
    link = f"/proc/{pid}/fd/1"
    with suppress(OSError):
        if os.path.isfile(link):
            path = os.readlink(link)
            return link if path.endswith(" (deleted)") else path
    return None


class LogFile:
    """Follows a name through rotation, truncation and rewriting."""

    def __init__(self, path: str, old_bytes: int | None = None) -> None:
        """The first `old_bytes` are not the job's. By default that is all that the file holds now."""
        self.path = path
        self._fd: int | None = None
        self._offset = 0
        self._overlap = b""  # the last bytes that were read, which show whether the file is still the same
        self._checked_s = 0.0
        if self._open() and self._fd is not None:
            size = os.fstat(self._fd).st_size
            if old_bytes is None:
                self._offset = size
            elif old_bytes <= size:  # Otherwise the job has begun the file anew.
                self._offset = old_bytes
            length = min(self._offset, _OVERLAP_BYTES)
            self._overlap = os.pread(self._fd, length, self._offset - length)

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def read(self, most_bytes: int) -> tuple[bytes, bool]:
        """The newest bytes, and whether older ones were passed over to keep within `most_bytes`."""
        data, has_skipped = self._read_new(most_bytes)
        if not data and time.monotonic() > self._checked_s + _ROTATION_CHECK_S:
            self._checked_s = time.monotonic()
            if self._open():
                data, has_skipped = self._read_new(most_bytes)
        return data, has_skipped

    def _read_new(self, most_bytes: int) -> tuple[bytes, bool]:
        if self._fd is None:
            return b"", False
        try:
            size = os.fstat(self._fd).st_size
            if os.pread(self._fd, len(self._overlap), self._offset - len(self._overlap)) != self._overlap:
                self._offset, self._overlap = 0, b""
            start = max(self._offset, size - most_bytes)
            data = os.pread(self._fd, size - start, start) if size > start else b""
        except OSError:  # A network file system forgets a file that another node has removed.
            self.close()
            return b"", False
        if not data:
            return b"", False
        has_skipped, is_first = start > self._offset, start == 0
        self._overlap = (data if has_skipped else self._overlap + data)[-_OVERLAP_BYTES:]
        self._offset = start + len(data)
        return (b"\n" + data if is_first else data), has_skipped  # A new beginning ends any unfinished line.

    def _open(self) -> bool:
        """Whether the name has led to a new file."""
        try:
            status = os.stat(self.path)
            # Reading a pipe or a terminal would take the job's data away.
            if not stat.S_ISREG(status.st_mode):
                return False
            # A job may go on writing to a file that was renamed, and then the new one stays empty.
            if self._fd is not None and (os.path.samestat(status, os.fstat(self._fd)) or not status.st_size):
                return False
            fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        self.close()
        self._fd, self._offset, self._overlap = fd, 0, b""
        return True
