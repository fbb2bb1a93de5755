"""Whole-node power from the management controller, by `ipmitool dcmi power reading`."""

import errno
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

TIMEOUT_S = 10.0


def find(roots: Roots) -> list[Meter]:
    device = roots.dev / "ipmi0"
    if not device.exists() or not (program := shutil.which("ipmitool")):
        return []
    read = partial(_read, program, device, set())
    return [Meter("ipmi", "IPMI DCMI", Scope.PLATFORM, read, period_s=1.0, blocks=True, path=device)]


def _read(program: str, device: Path, seen: set[int]) -> Reading:
    if not files.opens(device, os.O_RDWR):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    try:
        output = subprocess.run(
            [program, "dcmi", "power", "reading"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
        ).stdout
    except subprocess.TimeoutExpired as error:
        raise TimeoutError("no answer") from error
    found = re.search(rb"Instantaneous power reading:\s*(\d+)", output)
    if not found or not int(found[1]):
        raise OSError(errno.ENODATA, "the controller gives no power reading")
    # OpenBMC says so beside a live reading, and others beside a frozen one.
    if b"deactivated" in output and len(seen) < 2:
        seen.add(int(found[1]))
        if len(seen) < 2:
            raise ValueError("the reading has yet to move")
    return Reading(watts=int(found[1]))
