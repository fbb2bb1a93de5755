"""Tells the virtual node which code a rank runs, which real hardware knows by running it."""

import contextlib
import socket
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpctune.model.settings import CallPath

MAX_DEPTH = 64


class Running(NamedTuple):
    rank: int
    pid: int
    tid: int
    path: CallPath


class Tap:
    def __init__(self, address: Path, rank: int) -> None:
        self._address = str(address)
        self._rank = rank
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._told: Running | None = None

    def tell(self, pid: int, tid: int, path: CallPath) -> None:
        running = Running(self._rank, pid, tid, path[-MAX_DEPTH:])
        if running != self._told:
            with contextlib.suppress(OSError):  # The virtual node may not be up yet.
                self._socket.sendto(msgspec.json.encode(running), self._address)
                self._told = running
