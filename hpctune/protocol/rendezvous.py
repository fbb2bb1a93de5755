"""The node-local folder where the ranks of one run meet their agent."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from hpctune.hardware.roots import Roots, private_dir, short_name
from hpctune.slurm.placement import Placement

ABANDONED_S = 60


class Rendezvous:
    def __init__(self, placement: Placement) -> None:
        self._home = private_dir(Roots.from_environ())
        self.folder = self._home / f"run-{short_name(placement.run_id, placement.node, placement.out)}"
        self.agent_socket = self.folder / "agent"
        self.tap_socket = self.folder / "tap"

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Held to start an agent or to end one, so that a run has one at a time."""
        descriptor = os.open(self._home, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def occupy(self) -> None:
        """Mark the folder as in use for the life of this process, and clear what killed runs left."""
        _lock(self.folder)
        for other in self._home.glob("run-*"):
            with contextlib.suppress(OSError):
                if other != self.folder and time.time() - other.stat().st_mtime > ABANDONED_S:
                    os.close(_lock(other))
                    shutil.rmtree(other)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
