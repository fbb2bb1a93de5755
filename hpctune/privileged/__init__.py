"""Slurm's prolog and epilog, and the tick between. Root runs them, in an environment that no user can set."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hpctune.hardware import allocation
from hpctune.hardware.locks import locked
from hpctune.hardware.recovery.restore import repair
from hpctune.hardware.roots import Roots, is_protected, make_public_dir
from hpctune.model.errors import HpctuneError
from hpctune.privileged import core_memory, grants
from hpctune.privileged.grants import Log
from hpctune.privileged.prolog import admit_job, trusted_site

DRAIN_STATUS = 75  # The script passes on this status alone, so that a crash drains nothing.
LOCK_WAIT_S = 10.0
SYSLOG_DAEMON_NOTICE = 3 * 8 + 5


def run_hook(hook: str) -> int:
    """The exit status: 0 whatever happens, unless the site wants a failed restore to drain the node."""
    roots, job_id = Roots.from_environ(), os.environ.get("SLURM_JOB_ID", "")

    def log(line: str) -> None:
        _log(roots, f"hpctune: {hook} of job {job_id}: {line}" if job_id else f"hpctune: {hook}: {line}")

    if hook != "tick" and not job_id.isdecimal():
        print(
            f"hpctune: Slurm runs `hpctune {hook}` for a job; by hand, use `hpctune restore`.",
            file=sys.stderr,
        )
        return 0
    is_as_before = hook != "epilog"
    try:
        if hook == "prolog":
            make_public_dir(allocation.hooks_dir(roots))
            with hooks_lock(roots):
                admit_job(roots, job_id, os.environ, log)
        elif hook == "epilog":
            is_as_before = _epilog(roots, job_id, log)
        elif grants.left_by_epilogs(roots):
            with hooks_lock(roots):
                grants.retry_gpu_grants(roots, grants.left_by_epilogs(roots), log)
    except Exception as error:  # An uncaught error would drain the node.
        log(f"failed: {error}")
    try:
        _account(roots, hook, log, restore_failed=not is_as_before)
    except Exception as error:
        log(f"not accounted for: {error}")
    if is_as_before:
        return 0
    with suppress(HpctuneError):
        if trusted_site().drain_on_failed_restore:
            log("draining the node, as the site asks after a failed restore")
            return DRAIN_STATUS
    return 0


def _log(roots: Roots, line: str) -> None:
    """To stderr, which slurmd keeps at debug level, and to syslog, without ever waiting for it."""
    with suppress(OSError):
        print(line, file=sys.stderr)
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        message = f"<{SYSLOG_DAEMON_NOTICE}>{line}".encode(errors="replace")
        syslog.sendto(message, socket.MSG_DONTWAIT, str(roots.dev / "log"))


@contextmanager
def hooks_lock(roots: Roots) -> Iterator[None]:
    """Hooks of different jobs overlap. No user can open this lock, so none can hold them up."""
    folder = allocation.hooks_dir(roots)
    if not is_protected(folder):
        raise HpctuneError(f"others can alter {folder}: give it and its parents to root, with mode 755.")
    with locked(folder / "lock", LOCK_WAIT_S) as held:
        if not held:
            raise HpctuneError(f"another hook has held {folder / 'lock'} for {LOCK_WAIT_S:.0f} s: end it.")
        yield


def _account(roots: Roots, hook: str, log: Log, *, restore_failed: bool) -> None:
    site = trusted_site(partition="")  # A mistake in a partition's table must not cost its jobs their lines.
    if site.ledger or site.metrics_file:
        # Only sites that keep them pay for the import.
        from hpctune.privileged import accounting, ledger_writer

        make_public_dir(allocation.hooks_dir(roots))
        with hooks_lock(roots):
            if hook == "tick" and not allocation.node_grant(roots):
                core_memory.settle(roots)
            accounting.record(roots, site, hook, os.environ, log, restore_failed=restore_failed)
        ledger_writer.detach(lambda: ledger_writer.write_all(roots, site, os.environ, log))


def _epilog(roots: Roots, job_id: str, log: Log) -> bool:
    """Whether the node is as it was."""
    failures = repair(roots)  # This is only root's own journal, from a job that root ran.
    if allocation.hooks_dir(roots).exists():  # The epilog also runs where no prolog did.
        # This comes before the lock, so that a later hook finishes the work if this one never gets its turn.
        allocation.verdict_path(roots, job_id).unlink(missing_ok=True)
        with hooks_lock(roots):
            grant = allocation.job_grant(roots)
            if grant and grant.job_id == job_id:
                failures += grants.revoke(roots, grant, log, job_ended=True)
            others = [left for left in grants.left_by_epilogs(roots) if left.job_id != job_id]
            grants.retry_gpu_grants(roots, others, log)
            if not allocation.node_grant(roots):
                core_memory.settle(roots)
    for failure in failures:
        log(f"{failure}; `hpctune restore` or the next prolog tries again")
    return not failures
