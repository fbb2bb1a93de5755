"""Finds and undoes what dead runs and jobs left on a node: the work of `hpctune restore`."""

import os
import pwd
import subprocess
import sys

import msgspec

from hpctune.hardware import allocation
from hpctune.hardware.recovery import restore
from hpctune.hardware.roots import Roots, user_dirs
from hpctune.model.errors import HpctuneError
from hpctune.privileged import core_memory, grants, hooks_lock, processes, sharing
from hpctune.store.journal import Grant

USER_WAIT_S = 30.0


class Restoration(msgspec.Struct):
    restored: list[str] = []
    in_use: list[str] = []
    failures: list[str] = []


def restore_node(roots: Roots, *, force: bool = False) -> Restoration:
    """`force` also revokes the grant of a job that still runs."""
    result = Restoration()
    journals = restore.own_journals(roots)
    result.failures += restore.repair(roots)
    for journal in journals:
        if not journal.exists():
            result.restored.append(f"undid what a dead run of user {os.geteuid()} left")
        elif not result.failures:
            result.in_use.append(f"a run of user {os.geteuid()} is still tuning, and restores when it ends")
    if os.geteuid() == 0:
        for uid in other_users_with_journals(roots):
            _restore_as(uid, roots, result)
    try:
        for grant in allocation.all_grants(roots):
            _settle_grant(roots, grant, force, result)
        if os.access(allocation.hooks_dir(roots), os.W_OK):
            with hooks_lock(roots):
                if not allocation.node_grant(roots):
                    core_memory.settle(roots)
    except HpctuneError as error:
        result.failures.append(str(error))
    return result


def _settle_grant(roots: Roots, grant: Grant, force: bool, result: Restoration) -> None:
    running = grant.job_id in processes.running_jobs() or sharing.is_allocated_here(os.environ, grant.job_id)
    if running and not force:
        result.in_use.append(f"job {grant.job_id} still runs, and its epilog restores (root may use --force)")
    elif not os.access(allocation.hooks_dir(roots), os.W_OK):
        result.in_use.append(f"only root can restore the node after job {grant.job_id}")
    else:
        with hooks_lock(roots):
            if grant not in allocation.all_grants(roots):
                return
            if running:
                result.failures += grants.recall(roots, grant, result.restored.append)
            else:
                result.failures += grants.revoke(roots, grant, result.restored.append, job_ended=True)


def other_users_with_journals(roots: Roots) -> list[int]:
    """Root looks whether a journal is there, and never opens it."""
    uids = set()
    for pattern in user_dirs(roots, "*"):
        for folder in pattern.parent.glob(pattern.name):
            if not folder.is_symlink() and os.path.lexists(restore.journal_path(roots, folder)):
                uids.add(folder.lstat().st_uid)
    return sorted(uids - {os.geteuid()})


def _restore_as(uid: int, roots: Roots, result: Restoration) -> None:
    """A user's journal can name any file, so it is replayed with that user's rights alone."""
    try:
        user = pwd.getpwuid(uid)
        output = subprocess.run(
            [sys.executable, "-I", "-m", "hpctune", "restore", "--json"],
            env=roots.to_environ(),
            cwd="/",
            user=uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            start_new_session=True,  # This keeps it off root's terminal.
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=USER_WAIT_S,
        ).stdout
        theirs = msgspec.json.decode(output, type=Restoration)
    except (KeyError, OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
        result.failures.append(f"cannot replay the journal of user {uid}: run `hpctune restore` as that user")
    else:
        result.restored += theirs.restored
        result.in_use += [line for line in theirs.in_use if f"user {uid}" in line]
        result.failures += theirs.failures
