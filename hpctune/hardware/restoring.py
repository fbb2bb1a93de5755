"""Puts saved values back: after a run, after a dead run, and for the epilog."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpctune.hardware import allocation, files
from hpctune.hardware.knobs import cpufreq
from hpctune.hardware.locks import POLL_S, locked
from hpctune.hardware.roots import Roots, is_private, short_name, user_dirs
from hpctune.model.errors import HpctuneError
from hpctune.store.journal import Journal, Saved, boot_id, read_record

SETTLE_S = 0.25  # cpufreq applies a limit from a work queue, usually within a millisecond
TURN_WAIT_S = 5.0
PF_EXITING = 0x4


def restore_values(roots: Roots, values: Iterable[Saved]) -> dict[Saved, str]:
    """Write every value and wait until it reads back. Returns those that did not, each with a line."""
    # A second pass serves old kernels, which refuse a maximum below a minimum that is yet to be restored.
    values = list(values)
    refused = _write_all(_write_all(values))
    # Whoever reads the files next takes them for the node's own values, so they must have settled.
    pending = [saved for saved in values if saved not in refused]
    deadline_s = time.monotonic() + SETTLE_S
    while (pending := [saved for saved in pending if differs(saved)]) and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
    failures = {saved: why for saved, why in refused.items() if _current(saved) != saved.value}
    throttled = bool(pending) and cpufreq.is_cooling(roots)
    for saved in pending:
        now = _current(saved)
        if not _hidden_by_throttle(saved, now, throttled):
            failures[saved] = f"it reads {now}"
    return {saved: f"cannot restore {saved.path} to {saved.value}: {why}" for saved, why in failures.items()}


def differs(saved: Saved) -> bool:
    return _current(saved) != saved.value


def _current(saved: Saved) -> int | None:
    return files.optional_number(Path(saved.path), saved.register)


def _hidden_by_throttle(saved: Saved, now: int | None, throttled: bool) -> bool:
    """The request was taken, and shows again when the heat or the firmware's limit has passed."""
    path = Path(saved.path)
    if not path.name.startswith("scaling_") or now is None or now > saved.value:
        return False
    return throttled or now == files.optional_number(path.with_name("bios_limit"))


def _write_all(values: Iterable[Saved]) -> dict[Saved, str]:
    refused = {}
    for saved in values:
        try:
            files.write_number(Path(saved.path), saved.value, saved.register)
        except OSError as error:
            refused[saved] = files.reason(error)
    return refused


def journal_path(roots: Roots, folder: Path) -> Path:
    """Named after the tree it describes, so that a stand-in's journal never meets the real one."""
    return folder / f"journal-{short_name(roots.sysfs, roots.dev)}.json"


def owner_lock(journal: Path) -> Path:
    """Held for as long as the journal's writer lives."""
    return journal.with_suffix(".owner")


def turn_lock(journal: Path) -> Path:
    """Held briefly to repair or take over, so that nobody mistakes a repairer for a live owner."""
    return journal.with_suffix(".turn")


def own_journals(roots: Roots) -> list[Path]:
    folders = filter(is_private, user_dirs(roots, os.geteuid()))
    return [path for folder in folders if (path := journal_path(roots, folder)).exists()]


def is_void(roots: Roots, journal: Journal) -> bool:
    """Whether a reboot or the epilog has put the node back since."""
    if journal.boot_id != boot_id():
        return True
    loan = allocation.current_loan(roots)
    return journal.loan_token is not None and (not loan or loan.withdrawn or loan.token != journal.loan_token)


def repair(roots: Roots) -> list[str]:
    """Restore from this user's journal if its owner is dead. Returns the failures; it can be tried again."""
    failures = []
    for path in own_journals(roots):
        try:
            with locked(turn_lock(path), TURN_WAIT_S) as has_turn:
                failures += _repair(roots, path) if has_turn else [f"another process keeps {path} locked"]
        except (OSError, HpctuneError) as error:
            failures.append(str(error))
    return failures


def _repair(roots: Roots, path: Path) -> list[str]:
    if (journal := read_record(path, Journal)) is None:
        return []
    # A dying process may close its sockets, which sends the others here, before it drops its lock.
    with locked(owner_lock(path), TURN_WAIT_S if _is_dying(journal.pid) else 0) as owner_is_dead:
        if not owner_is_dead or not path.exists():
            return []
        failures = {} if is_void(roots, journal) else restore_values(roots, journal.values)
        if not failures:
            path.unlink()
        return list(failures.values())


def _is_dying(pid: int) -> bool:
    with suppress(OSError):
        return bool(int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6]) & PF_EXITING)
    return False
