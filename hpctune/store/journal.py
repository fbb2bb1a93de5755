"""The records from which a node is put back: a run's journal, and the prolog's grant."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from hpctune.model.errors import HpctuneError
from hpctune.store.atomic import replacing

VERSION = 1


class DeviceClock(Struct, frozen=True, omit_defaults=True):
    """A clock that only root can move, by a driver's call."""

    axis: str
    name: str  # a GPU's UUID, or a socket's number
    steps_mhz: tuple[int, ...]  # ascending; the last stands for the node's own state
    own: tuple[int, ...]  # what its kind needs to put that state back
    path: str = ""
    socket: int = 0
    cpus: tuple[int, ...] = ()


class Saved(Struct, frozen=True, omit_defaults=True):
    """The earlier value of a file, or of one register of an MSR device."""

    path: str
    value: int
    register: int | None = None
    unlimited: bool = False  # no limit was asked for, and `value` is only the highest that turbo then allowed
    lowest: int = 0  # these two go with an AMD GPU's highest clock
    level: str = ""
    device: DeviceClock | None = None  # then `path` only names it


class TrialCore(Struct, frozen=True):
    """A core whose request was overwritten while a cap hid it, and the cores that probably share it."""

    path: str
    peers: list[str]


class Ownership(Struct, frozen=True):
    """The earlier owner and mode of a granted file."""

    path: str
    uid: int
    gid: int
    mode: int


class _Record(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    boot_id: str = ""  # a reboot resets the hardware, and so voids the record


class Journal(_Record, frozen=True, kw_only=True):
    """Written by the process that takes the knobs, before its first write."""

    pid: int
    job_id: str | None
    # Once that grant has ended, root has already put the node back.
    grant_token: str | None = field(name="loan_token")
    values: list[Saved]  # in the order of restoring


class Grant(_Record, frozen=True, kw_only=True):
    """Root's own copy of what the prolog granted. The job reads it as its permission."""

    token: str
    job_id: str
    leader_job_id: str  # what the tasks of a heterogeneous job know it by
    uid: int
    partition: str = ""  # as Slurm told the prolog
    values: list[Saved]
    files: list[Ownership]
    withdrawn: bool = False  # it permits nothing any more, but is not yet settled
    withheld: dict[str, str] = {}  # by axis, why some of its knobs were not granted
    devices: list[DeviceClock] = []  # what the root setter may move
    # On a shared node the job is granted only these GPUs: their UUIDs, by Slurm's numbers.
    gpus: dict[int, str] = {}
    node_share: float = 1.0  # their share of the node's GPUs


class CoreMemory(_Record, frozen=True, kw_only=True):
    """What the hooks know of the cores from one job to the next."""

    requests: dict[str, int] = {}  # by file, as last seen with no cap in the way
    trial_cores: list[TrialCore] = field(name="scouts", default_factory=list)
    # These are still to be restored, as to a CPU that was offline at the time.
    pending: list[Saved] = field(name="owed", default_factory=list)


Record = TypeVar("Record", bound=_Record)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def write_record(path: Path, record: _Record, mode: int) -> None:
    """All or nothing. There is no fsync: what loses the page cache also resets the hardware."""
    with replacing(path, path.with_suffix(".new")) as draft:
        draft.write_bytes(msgspec.json.encode(record))
        draft.chmod(mode)


def read_record(path: Path, kind: type[Record]) -> Record | None:
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Record).version > VERSION:
            raise HpctuneError(f"{path} is from a newer hpctune: run `hpctune restore` with that version.")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise HpctuneError(
            f"cannot read {path} ({error}): check the node's frequency limits by hand, then remove that file."
        ) from error
