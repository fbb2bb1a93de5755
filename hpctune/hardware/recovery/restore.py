"""Puts saved values back: after a run, after a dead run, and for the epilog."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpctune.hardware import allocation, files
from hpctune.hardware.knobs import cpufreq
from hpctune.hardware.knobs.knob import STEP_KHZ
from hpctune.hardware.locks import POLL_S, locked
from hpctune.hardware.recovery import public_journal
from hpctune.hardware.recovery.write_log import Written, read_write_log, write_log_path
from hpctune.hardware.roots import Roots, is_private, short_name, user_dirs
from hpctune.model.errors import HpctuneError
from hpctune.proc_stat import read_status
from hpctune.store.journal import Journal, Saved, boot_id, read_record

SETTLE_S = 0.25  # The kernel applies a core's limit from a work queue, usually within a millisecond.
TURN_WAIT_S = 5.0
PF_EXITING = 0x4


def restore_values(values: Iterable[Saved]) -> dict[Saved, str]:
    """Write every value and wait until it reads back. Returns those that failed, each with a line."""
    # A second pass serves old kernels, which refuse a maximum below a minimum that is yet to be restored.
    values = list(values)
    unreset = _reset_devices([saved for saved in values if saved.device])
    values = [saved for saved in values if not saved.device]
    refused = _write_all(_write_all(values))
    # Whoever reads the files next takes them for the node's own values, so they must have settled.
    pending = [saved for saved in values if saved not in refused]
    deadline_s = time.monotonic() + SETTLE_S
    while (pending := [saved for saved in pending if differs(saved)]) and time.monotonic() < deadline_s:
        time.sleep(POLL_S)
    failures = {saved: why for saved, why in refused.items() if differs(saved)}
    # cpufreq has taken a request that it did not refuse. It shows once the heat or firmware's cap has passed.
    failures |= {saved: f"it reads {_current(saved)}" for saved in pending if not is_core_limit(saved)}
    return unreset | {
        saved: f"cannot restore {saved.path} to {saved.value}: {why}" for saved, why in failures.items()
    }


def _reset_devices(values: list[Saved]) -> dict[Saved, str]:
    if not values:
        return {}
    from hpctune.hardware import devices

    failures = devices.reset_all([saved.device for saved in values if saved.device])
    return {saved: failures[saved.device] for saved in values if saved.device in failures}


def is_core_limit(saved: Saved) -> bool:
    return saved.path.endswith((cpufreq.MAX_FILE, cpufreq.MIN_FILE))


def is_offline(saved: Saved) -> bool:
    """Such a CPU keeps its request for when it returns, and takes no other until then."""
    try:
        if is_core_limit(saved):
            files.read_line(Path(saved.path))
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def differs(saved: Saved) -> bool:
    if saved.level:
        return _gpu_state(saved) != saved
    now = _current(saved)
    return now != saved.value and not (saved.unlimited and now and now > saved.value)


def _gpu_state(saved: Saved) -> Saved | None:
    from hpctune.hardware.knobs import amdgpu

    with suppress(OSError, ValueError):
        return amdgpu.read_state(Path(saved.path))
    return None


def _current(saved: Saved) -> int | None:
    if saved.level:
        return state.value if (state := _gpu_state(saved)) else None
    return files.optional_number(Path(saved.path), saved.register)


def _write_all(values: Iterable[Saved]) -> dict[Saved, str]:
    refused = {}
    for saved in values:
        try:
            if is_core_limit(saved):
                cpufreq.write_limit(saved)
            elif saved.level:
                from hpctune.hardware.knobs import amdgpu

                amdgpu.write_state(saved)
            else:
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
    grant = allocation.node_grant(roots)
    return journal.grant_token is not None and (
        not grant or grant.withdrawn or grant.token != journal.grant_token
    )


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
        failures = (
            {} if is_void(roots, journal) else undo(journal.values, read_write_log(path, journal.values))
        )
        if not failures:
            forget(path)
        return list(failures.values())


def forget(journal: Path) -> None:
    public_journal.mark_restored(journal)
    journal.unlink(missing_ok=True)
    write_log_path(journal).unlink(missing_ok=True)


def undo(values: list[Saved], writes: Written | None) -> dict[Saved, str]:
    """A value that someone else has set since the run died stays."""
    if writes is None:
        return restore_values(values)
    ours, lower = [], []
    for saved, written in writes.items():
        now = _current(saved)
        if now is None or now in (*written, saved.value) or _is_rounded(saved, now, written):
            ours.append(saved)
        elif saved.path.endswith(cpufreq.MAX_FILE) and now < written[-1]:
            ours.append(saved)
            lower.append(Saved(saved.path, now))
    failures = restore_values(ours)
    # A limit that has now risen was an administrator's request. One that has not is a cap, which hid ours.
    return failures | restore_values(filter(differs, lower))


def _is_rounded(saved: Saved, now: int, written: tuple[int, ...]) -> bool:
    """A cpufreq driver may show a limit as the nearest frequency that the core has."""
    return is_core_limit(saved) and abs(now - written[-1]) < STEP_KHZ


def _is_dying(pid: int) -> bool:
    status = read_status(pid)
    return status is not None and bool(status.flags & PF_EXITING)
