"""Slurm's prolog and epilog, and the tick between. Root runs them, in an environment that no user can set."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from hpctune import config
from hpctune.config.site import Site, read_site
from hpctune.hardware import allocation
from hpctune.hardware.locks import locked
from hpctune.hardware.restoring import repair
from hpctune.hardware.roots import Roots, is_protected, make_public_dir
from hpctune.model.errors import HpctuneError
from hpctune.privileged import cores, lending, processes, sharing
from hpctune.slurm.gres import gpu_numbers
from hpctune.store.journal import Loan

Log = Callable[[str], None]

DRAIN_STATUS = 75  # epilog.sh passes on this status alone, so that a crash drains nothing
LOCK_WAIT_S = 10.0
RETRY_LIMIT_S = 2.0
GPUS_STILL_LENT = "an earlier job's GPU clocks are not back yet: an administrator can run `hpctune restore`"
SHARED_GPUS_HINT = "An administrator can also let a job tune its own GPUs, with gpus_on_shared_nodes"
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
            _prolog(roots, job_id, os.environ, log)
        elif hook == "epilog":
            is_as_before = _epilog(roots, job_id, log)
        elif _left_by_epilogs(roots):
            with hooks_lock(roots):
                _retry_gpu_loans(roots, _left_by_epilogs(roots), log)
    except Exception as error:  # an uncaught one would drain the node
        log(f"failed: {error}")
    try:
        _account(roots, hook, log, restore_failed=not is_as_before)
    except Exception as error:
        log(f"not accounted for: {error}")
    if is_as_before:
        return 0
    with suppress(HpctuneError):
        if _trusted_site().drain_on_failed_restore:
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


def _trusted_site() -> Site:
    path = config.site_file().resolve()
    if path.exists() and not is_protected(path):
        raise HpctuneError(f"others can alter {path}: give it and its folders to root alone.")
    return read_site(path)


def _account(roots: Roots, hook: str, log: Log, *, restore_failed: bool) -> None:
    site = _trusted_site()
    if site.ledger or site.metrics_file:
        from hpctune.privileged import accounting, posting  # only sites that keep them pay for the import

        make_public_dir(allocation.hooks_dir(roots))
        with hooks_lock(roots):
            if hook == "tick" and not allocation.node_loan(roots):
                cores.settle(roots)
            accounting.record(roots, site, hook, os.environ, log, restore_failed=restore_failed)
        posting.detach(lambda: posting.post(roots, site, os.environ, log))


def _prolog(roots: Roots, job_id: str, environ: Mapping[str, str], log: Log) -> None:
    make_public_dir(allocation.hooks_dir(roots))
    with hooks_lock(roots):
        try:
            neighbours = _other_jobs(roots, job_id, environ)
            _clear_earlier_jobs(roots, neighbours, environ, log)
            loan = _lend(roots, _trusted_site(), environ, neighbours, log)
        except HpctuneError as error:
            verdict = str(error)
            log(f"lent nothing: {verdict}")
        else:
            verdict = ""
            if loan.gpus:
                log(f"lent {len(loan.devices)} clocks to user {loan.uid}: {lending.describe_gpus(loan)}")
            else:
                log(f"saved {len(loan.values)} values and lent {len(loan.files)} files to user {loan.uid}")
        path = allocation.verdict_path(roots, job_id)
        path.write_text(verdict + "\n")
        path.chmod(0o644)


def _lend(roots: Roots, site: Site, environ: Mapping[str, str], neighbours: set[str], log: Log) -> Loan:
    """The whole node if the job has it to itself, or else the job's own GPUs. Raises with the reason."""
    if not site.lend_clocks:
        raise HpctuneError("this site does not let jobs set clocks in this partition: use another")
    if site.constraint and not _requires(environ.get("SLURM_JOB_CONSTRAINTS", ""), site.constraint):
        raise HpctuneError(f"tuning is opt-in here: submit the job with --constraint={site.constraint}")
    job_id, unsettled = environ["SLURM_JOB_ID"], allocation.gpu_loans(roots)
    try:
        _check_holds_node_alone(roots, site, environ, neighbours)
    except HpctuneError as error:
        if not gpu_numbers(environ):
            raise
        if not site.gpus_on_shared_nodes:
            raise HpctuneError(f"{error}. {SHARED_GPUS_HINT}") from error
        if any(_is_in_the_way(loan, environ) for loan in unsettled):
            raise HpctuneError(GPUS_STILL_LENT) from error
        return lending.lend_gpus(roots, site, environ, _job_uid(environ))
    if unsettled:
        raise HpctuneError(GPUS_STILL_LENT)
    return lending.lend(roots, site, job_id, environ.get("SLURM_HET_JOB_ID", job_id), _job_uid(environ), log)


def _is_in_the_way(loan: Loan, environ: Mapping[str, str]) -> bool:
    """Whether it is for a GPU of the arriving job, or for that job's own try before a requeue."""
    return loan.job_id == environ["SLURM_JOB_ID"] or not gpu_numbers(environ).isdisjoint(loan.gpus)


def _jobs_met(roots: Roots, job_id: str) -> set[str]:
    """The other jobs whose prolog has run here, and whose epilog has not."""
    return {path.name.removeprefix("job-") for path in allocation.hooks_dir(roots).glob("job-*")} - {job_id}


def _other_jobs(roots: Roots, job_id: str, environ: Mapping[str, str]) -> set[str]:
    """Those that have a step here, and those that hold a loan even if they are between steps."""
    met = _jobs_met(roots, job_id)
    running = met & processes.running_jobs() if met else set()
    for loan in allocation.all_loans(roots):
        if loan.job_id in met - running and sharing.is_allocated_here(environ, loan.job_id):
            running.add(loan.job_id)
    return running


def _clear_earlier_jobs(roots: Roots, neighbours: set[str], environ: Mapping[str, str], log: Log) -> None:
    failures = repair(roots)
    if loan := allocation.node_loan(roots):
        log(f"taking back what job {loan.job_id} still holds")
        job_ended, is_shared = loan.job_id not in neighbours, environ.get("SLURM_JOB_UID") != str(loan.uid)
        failures += lending.take_back(roots, loan, log, job_ended=job_ended, is_shared=is_shared)
    for loan in allocation.gpu_loans(roots):
        if _is_in_the_way(loan, environ):
            _take_back_gpus(roots, loan, log, job_ended=loan.job_id not in neighbours)
    left = [loan for loan in allocation.gpu_loans(roots) if not _is_in_the_way(loan, environ)]
    _retry_gpu_loans(roots, [loan for loan in left if loan.job_id not in neighbours], log)
    cores.settle(roots)
    for failure in failures:
        log(failure)
    if failures:  # Saving now would take the changed values for the node's own.
        raise HpctuneError(
            "an earlier job left this node changed: an administrator must run `hpctune restore`"
        )


def _take_back_gpus(roots: Roots, loan: Loan, log: Log, *, job_ended: bool) -> None:
    """A failure keeps the loan on record, which holds up only those GPUs."""
    log(f"taking back what job {loan.job_id} still holds")
    for failure in lending.take_back(roots, loan, log, job_ended=job_ended):
        log(failure)


def _retry_gpu_loans(roots: Roots, loans: list[Loan], log: Log) -> None:
    """Of jobs that have ended. A driver that hangs must not use up the time of this hook."""
    deadline_s = time.monotonic() + RETRY_LIMIT_S
    for loan in loans:
        if time.monotonic() < deadline_s:
            _take_back_gpus(roots, loan, log, job_ended=True)


def _left_by_epilogs(roots: Roots) -> list[Loan]:
    loans = allocation.gpu_loans(roots)
    return [loan for loan in loans if not allocation.verdict_path(roots, loan.job_id).exists()]


def _check_holds_node_alone(
    roots: Roots, site: Site, environ: Mapping[str, str], neighbours: set[str]
) -> None:
    whole = allocation.holds_whole_node(environ, roots, site)
    if whole is None:
        raise HpctuneError(
            "this Slurm does not say whether the job holds the whole node: "
            "an administrator can set exclusive_partitions in the [site] table"
        )
    if not whole:
        raise HpctuneError(allocation.SHARED)
    for other in sorted(_jobs_met(roots, environ["SLURM_JOB_ID"]), key=lambda job: job not in neighbours):
        if other in neighbours or sharing.is_allocated_here(environ, other):
            raise HpctuneError(f"job {other} is on this node too: use a partition with no time-sharing")
        allocation.verdict_path(roots, other).unlink(missing_ok=True)  # It ended with no epilog.
    sharing.check_stays_alone(environ, site)


def _requires(constraints: str, feature: str) -> bool:
    """Whether a constraint such as `[a*2&b]|c` names the feature."""
    return feature in constraints.translate(str.maketrans("&|,*[]()", " " * 8)).split()


def _job_uid(environ: Mapping[str, str]) -> int:
    uid = environ.get("SLURM_JOB_UID", "")
    if not uid.isdecimal():
        raise HpctuneError("Slurm gave the prolog no SLURM_JOB_UID: name it in `Prolog=` in slurm.conf")
    return int(uid)


def _epilog(roots: Roots, job_id: str, log: Log) -> bool:
    """Whether the node is as it was."""
    failures = repair(roots)  # only root's own journal, from a job that root ran
    if allocation.hooks_dir(roots).exists():  # The epilog also runs where no prolog did.
        # This comes before the lock, so that a later hook finishes the work if this one never gets its turn.
        allocation.verdict_path(roots, job_id).unlink(missing_ok=True)
        with hooks_lock(roots):
            loan = allocation.job_loan(roots)
            if loan and loan.job_id == job_id:
                failures += lending.take_back(roots, loan, log, job_ended=True)
            _retry_gpu_loans(roots, [left for left in _left_by_epilogs(roots) if left.job_id != job_id], log)
            if not allocation.node_loan(roots):
                cores.settle(roots)
    for failure in failures:
        log(f"{failure}; `hpctune restore` or the next prolog tries again")
    return not failures
