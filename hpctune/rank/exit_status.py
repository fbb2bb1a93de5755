"""The exit status of a process that is not our child, as a follower is its launcher's."""

import contextlib
import fcntl
import os
import struct

from hpctune.proc_stat import read_status
from hpctune.sampling.memory import libc

_SYS_PIDFD_OPEN = 434  # on x86-64 and aarch64
# From linux/pidfd.h: _IOWR(0xFF, 11, struct pidfd_info), whose first 64 bytes start with `mask` and end with
# `exit_code`. Linux fills that in since 6.15.
PIDFD_GET_INFO = 0xC040FF0B
PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")


def as_shell_shows(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class ExitStatus:
    """Make it while the process runs, and `take` it once that has ended."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        pidfd = libc.syscall(_SYS_PIDFD_OPEN, pid, 0)  # Conda's Python has no os.pidfd_open.
        self._pidfd: int | None = pidfd if pidfd >= 0 else None

    def take(self) -> int | None:
        """Older kernels tell only until the parent has collected it, so they mostly give None."""
        zombie = read_status(self._pid)
        status = zombie.wait_status if zombie and zombie.state == b"Z" else None
        if self._pidfd is not None:
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(self._pidfd, PIDFD_GET_INFO, _PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
                mask, exit_code = _PIDFD_INFO.unpack(reply)
                if mask & PIDFD_INFO_EXIT:
                    status = exit_code
            os.close(self._pidfd)
            self._pidfd = None
        return None if status is None else as_shell_shows(status)
