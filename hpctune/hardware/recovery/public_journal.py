"""A copy of the journal that other users can read, for nodes with no hooks.

Without it, the limits that one user's killed run has left would pass for the node's own in the next user's
run. The copy lies beside the user's private folder, with a link to the write log for as long as the node is
changed. The copy itself stays, to show that the runs before it have been dealt with.
"""

import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from hpctune.hardware import files
from hpctune.hardware.knobs import AXES, find_file_knobs
from hpctune.hardware.recovery.write_log import Written, parse_write_log, write_log_path
from hpctune.hardware.roots import Roots, user_dirs
from hpctune.store.journal import VERSION, Journal, Saved, boot_id

MAX_BYTES = 1 << 20  # A node of 1,024 CPUs needs a fifth of this.


def _public_path(journal: Path) -> Path:
    return journal.parent.with_name(f"{journal.parent.name}.{journal.name}")


def publish(journal: Path) -> None:
    """Links the journal and its write log. A name that another user has taken does not stop the run."""
    public = _public_path(journal)
    for private, link in ((write_log_path(journal), write_log_path(public)), (journal, public)):
        with suppress(OSError):
            private.chmod(0o644)
            link.unlink(missing_ok=True)
            link.hardlink_to(private)


def mark_restored(journal: Path) -> None:
    with suppress(OSError):
        write_log_path(_public_path(journal)).unlink()


def left_by_last_run(roots: Roots, journal_name: str) -> Written:
    """What the node's last run wrote and never restored. The caller holds the node's lock, so it is dead.

    Another user's word counts only for limits that this user and that one can both write anyway.
    """
    for path in _newest_first(roots, journal_name):
        with suppress(OSError, KeyError, msgspec.DecodeError, RecursionError):
            data, uid = _read(path)
            journal = msgspec.json.decode(data, type=Journal)
            if journal.boot_id != boot_id() or journal.version > VERSION:
                continue
            if not (believed := _believed(roots, journal.values, uid)):
                continue
            with suppress(OSError):
                data, log_uid = _read(write_log_path(path))
                writes = parse_write_log(data, journal.values) if log_uid == uid else None
                return {saved: written for saved, written in (writes or {}).items() if saved in believed}
            break
    return {}


def _newest_first(roots: Roots, journal_name: str) -> list[Path]:
    changed_ns = {}
    for folder in user_dirs(roots, "*"):
        for path in folder.parent.glob(f"*.{journal_name}"):
            with suppress(OSError):
                changed_ns[path] = path.lstat().st_mtime_ns
    return sorted(changed_ns, key=changed_ns.__getitem__, reverse=True)


def _read(path: Path) -> tuple[bytes, int]:
    """The contents and the owner. Anyone may have laid a link or a pipe there."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_mode & 0o022:
            raise PermissionError(path)
        return file.read(MAX_BYTES), status.st_uid


def _believed(roots: Roots, values: list[Saved], uid: int) -> set[Saved]:
    user = pwd.getpwuid(uid)
    groups = os.getgrouplist(user.pw_name, user.pw_gid)

    def both_may_write(path: Path) -> bool:
        status = path.stat()
        bit = stat.S_IWGRP if status.st_gid in groups else stat.S_IWOTH
        return (uid in (0, status.st_uid) or bool(status.st_mode & bit)) and files.opens(path, os.O_WRONLY)

    # A raw MSR device needs a capability, of which its mode says nothing.
    limits = {
        (saved.path, saved.register)
        for axis in AXES
        for knob in find_file_knobs(roots, axis)
        for saved in knob.saved()
        if not saved.level and Path(saved.path).name != "msr" and both_may_write(Path(saved.path))
    }
    return {s for s in values if (s.path, s.register) in limits and not (s.level or s.device)}
