"""Where the kernel's files and hpctune's node-local state are."""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpctune.model.errors import HpctuneError

VARIABLES = {"HPCTUNE_SYSFS_ROOT": "/sys", "HPCTUNE_DEV_ROOT": "/dev", "HPCTUNE_RUN_DIR": "/run/hpctune"}
# For users who cannot write to the run directory. Memory comes first: it is local, and a full disk spares it.
PUBLIC_DIRS = (Path("/dev/shm"), Path("/tmp"))
# For their journals. Slurm's job containers and logind's RemoveIPC wipe the other two when a job ends.
LASTING_DIR = Path("/var/tmp")
# A socket's path holds 107 bytes. This leaves room for a node's folder and a name of 40.
MAX_FOLDER_BYTES = 57


class Roots(NamedTuple):
    sysfs: Path
    dev: Path
    run_dir: Path

    @classmethod
    def from_environ(cls) -> "Roots":
        return cls(
            *(Path(os.path.realpath(os.environ.get(name) or path)) for name, path in VARIABLES.items())
        )

    def to_environ(self) -> dict[str, str]:
        return dict(zip(VARIABLES, map(str, self), strict=True))

    @property
    def is_simulated(self) -> bool:
        """Whether a tree of files stands in for the kernel's."""
        return self.sysfs != Path("/sys")

    @property
    def cpu(self) -> Path:
        return self.sysfs / "devices/system/cpu"


def short_name(*parts: object) -> str:
    return f"{zlib.crc32(os.fsencode(' '.join(map(str, parts)))):08x}"


def is_protected(path: Path, owners: tuple[int, ...] = ()) -> bool:
    """Whether only `owners`, by default root and this user, can alter or replace a path. No link passes."""
    # In a container's user namespace, what root owns shows under the same stand-in as /proc does.
    owners = owners or (0, os.stat("/proc").st_uid, os.geteuid())
    for step in (path, *path.parents[:-1]):
        try:
            status = step.lstat()
        except OSError:
            return False
        sticky_parent = step != path and status.st_mode & stat.S_ISVTX
        if status.st_uid not in owners or (status.st_mode & 0o022 and not sticky_parent):
            return False
    return True


def make_public_dir(folder: Path) -> None:
    """Make a folder and its parents so that all can enter them, whatever the umask."""
    for step in (*reversed(folder.parents), folder):
        if not step.exists():
            step.mkdir(exist_ok=True)
            step.chmod(0o755)


def user_dirs(roots: Roots, uid: int | str, *, lasting: bool = True) -> Iterator[Path]:
    """The places where a user's state may be, best first."""
    yield roots.run_dir / f"user-{uid}"
    if lasting:  # Nodes with no disk may share this folder, so the node's name is part of it.
        yield LASTING_DIR.resolve() / f"hpctune-{uid}-{short_name(roots.run_dir, os.uname().nodename)}"
    for public in PUBLIC_DIRS:
        yield public.resolve() / f"hpctune-{uid}-{short_name(roots.run_dir)}"


def is_private(folder: Path) -> bool:
    if not is_protected(folder):
        return False
    status = folder.lstat()
    return status.st_uid == os.geteuid() and status.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700


def user_dir(roots: Roots, *, for_sockets: bool = False) -> Path:
    """A mode-0700 folder of this user on this machine. One that another user laid out is passed over."""
    with suppress(OSError):
        make_public_dir(roots.run_dir)
    for folder in user_dirs(roots, os.geteuid(), lasting=not for_sockets):
        if not for_sockets or len(os.fsencode(folder)) <= MAX_FOLDER_BYTES:
            with suppress(OSError):
                folder.mkdir(mode=0o700)
            if is_private(folder):
                return folder
    raise HpctuneError(
        f"no private folder can be made in {roots.run_dir}, /dev/shm or /tmp: "
        "set HPCTUNE_RUN_DIR to a node-local folder of your own."
    )


def private_dir(roots: Roots) -> Path:
    """This user's folder for the sockets, locks and caches of this node. One machine may host several."""
    folder = user_dir(roots, for_sockets=True) / short_name(os.environ.get("SLURMD_NODENAME", ""))
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def cpu_model() -> str:
    """The processor's name, or on Arm its maker's and part's numbers."""
    fields = {}
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break  # The other CPUs are slow to list, and say the same.
            key, _, value = line.partition(":")
            fields[key.strip()] = " ".join(value.split())
    numbers = (fields.get("CPU implementer", ""), fields.get("CPU part", ""))
    return fields.get("model name") or " ".join((os.uname().machine, *numbers)).strip()
