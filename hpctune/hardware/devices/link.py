"""A job's end of the root setter's socket, and what is said there.

A request is two bytes: a device and a step, both places in root's own record. An answer is two bytes: what it
is about, and an errno or 0.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from hpctune.hardware import allocation
from hpctune.hardware.devices import CALL_LIMIT_S
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Grant

SETTLE = bytes((255, 0))  # This asks for an answer once all earlier requests are carried out.
WELCOME, FAILED, SETTLED, RESET = range(4)


def socket_path(roots: Roots, grant: Grant) -> Path:
    return allocation.grant_dir(roots, grant) / "setter"


@contextlib.contextmanager
def short(path: Path) -> Iterator[str]:
    """A socket's address holds only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class SetterLink:
    """Works as a `Mover` does. It connects at the first request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._failure = 0
        self._is_open = False

    def open(self) -> None:
        if not self._is_open:
            self._socket.settimeout(2 * CALL_LIMIT_S)
            with short(self.path) as address:
                if failure := self._socket.connect_ex(address):
                    raise OSError(failure, "the root setter has ended")
            if self._await(WELCOME):
                raise OSError(errno.EBUSY, "the root setter does not answer, or serves another run")
            self._is_open = True

    def request(self, device: int, step: int) -> None:
        self._socket.setblocking(False)
        self._socket.send(bytes((device, step)), socket.MSG_NOSIGNAL)

    def failure(self) -> int:
        return self._failure or (self._await(FAILED, 0) if self._is_open else 0)

    def settle(self) -> int:
        self.request(*SETTLE)
        return self._await(SETTLED)

    def reset(self) -> int:
        if not self._is_open:
            return 0
        self._is_open = False
        with self._socket, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            return self._await(RESET)
        return errno.EPIPE

    def _await(self, kind: int, limit_s: float = 2 * CALL_LIMIT_S) -> int:
        self._socket.settimeout(limit_s)
        try:
            while len(answer := self._socket.recv(2)) == 2:
                if answer[0] == FAILED:
                    self._failure = self._failure or answer[1]
                if answer[0] == kind:
                    return answer[1]
        except BlockingIOError:
            return 0
        except OSError as error:
            return error.errno or errno.ETIMEDOUT
        return errno.EPIPE
