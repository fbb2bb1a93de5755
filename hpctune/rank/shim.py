"""Which launches the site's shims put under hpctune. Where in doubt, a launch is left alone."""

import os
import re

from hpctune.slurm.launchers import line
from hpctune.slurm.launchers.grammar import UnsafeLineError, names
from hpctune.slurm.launchers.program import find_executable
from hpctune.slurm.placement import ancestors, read_process

# Set for a launch that a shim has wrapped. mpirun starts its daemons through srun, and so meets a shim again.
WRAPPED_VARIABLE = "_HPCTUNE_SHIM"
DEFAULTS = {"HPCTUNE_QUIET": "1", "HPCTUNE_MIN_RUNTIME": "30"}
SCRIPT_BYTES_READ = 1 << 20  # A longer script is an installer with an archive at its end.

_NOT_WORTH_IT = names(
    "hostname true false echo printf printenv date id whoami pwd uname nproc lscpu free ls cat cp mv rm "
    "mkdir touch df ps sleep tar rsync nvidia-smi rocm-smi hpctune orted prted"
)
_IDLE_WITHOUT_ARGUMENTS = names("env sh bash")
_LAUNCHES = re.compile(rb"^[^#\n]*\b(hpctune run|srun|mpirun|mpiexec)\b", re.MULTILINE)


def is_worth_wrapping(command: list[str]) -> bool:
    if os.environ.get(WRAPPED_VARIABLE) or _is_under_wrapper() or "hpctune run " in " ".join(command):
        return False
    try:
        positions = line.find_programs(command, os.environ.get("PATH"))
    except UnsafeLineError:
        return False
    if not positions or any(word.startswith("--pty") for word in command[: positions[0]]):
        return False
    program, *arguments = command[positions[0] :]
    name = os.path.basename(program)
    if name in _NOT_WORTH_IT or name.endswith("_proxy"):
        return False
    if name in _IDLE_WITHOUT_ARGUMENTS and not arguments:
        return False
    path = find_executable(program, f"{os.environ.get('PATH', os.defpath)}:.")
    return path is not None and not _launches_by_itself(path)


def _is_under_wrapper() -> bool:
    return any("/hpctune-main\0" in read_process(pid, "cmdline") for pid in ancestors())


def _launches_by_itself(path: str) -> bool:
    """Such a script meets a shim again, or needs none."""
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!" and bool(_LAUNCHES.search(file.read(SCRIPT_BYTES_READ)))
    except OSError:  # A program may be executable and yet not readable.
        return False
