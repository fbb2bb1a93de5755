"""Starts and stops a virtual node."""

import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.simulation.virtual.files import counters_of, lay_out
from hpctune.simulation.virtual.load import read_taken_s
from hpctune.store.learned.records import VIRTUAL_CPU_MODEL
from hpctune.store.records import VirtualAccount

STOP_LIMIT_S = 5.0


class VirtualNode:
    """It also stops when its owner dies. The owner removes `folder`."""

    cpu_model = VIRTUAL_CPU_MODEL  # This keeps what is learned here from real processors.

    def __init__(self, folder: Path, tap_address: Path, profile: str, has_gpus: bool = False) -> None:
        home = Path(tempfile.mkdtemp(dir=folder))
        self.roots = Roots(home / "sys", home / "dev", home / "run")
        lay_out(self.roots.sysfs, has_gpus)
        if has_gpus:
            self.cpu_model += " with GPUs"
        arguments = [str(self.roots.sysfs), str(tap_address), profile]
        command = [sys.executable, "-E", "-P", "-m", __package__, *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        if not (self._process.stdout and self._process.stdout.read(1)):
            raise HpctuneError("the virtual node did not start: set HPCTUNE_DEBUG=1 to see why.")

    def taken_s(self, rank: int) -> float:
        """How long the rank has been kept from its CPU, to stand for lower frequencies."""
        return read_taken_s(counters_of(self.roots.sysfs, rank))

    def stop(self) -> VirtualAccount | None:
        try:
            return msgspec.json.decode(
                self._process.communicate(timeout=STOP_LIMIT_S)[0], type=VirtualAccount
            )
        except (subprocess.TimeoutExpired, msgspec.DecodeError):
            self._process.kill()
            return None
