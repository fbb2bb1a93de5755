"""Writes the ledger and the metrics from a process of its own, so that no disk can hold up a hook."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

import msgspec

from hpctune.config.site import Site
from hpctune.hardware import allocation
from hpctune.hardware.locks import locked
from hpctune.hardware.roots import Roots, is_protected, user_dirs
from hpctune.privileged import metering, metrics
from hpctune.slurm.queries import job_fields
from hpctune.store import ledger
from hpctune.store.atomic import replacing
from hpctune.store.ledger import Claim, LedgerLine

TURN_WAIT_S = 5.0  # Behind a writer that hangs, later ones give up.
CLOCK_SLACK_S = 5.0
MAX_SAVED_W = 5000.0


def waiting_dir(roots: Roots) -> Path:
    return allocation.hooks_dir(roots) / "waiting"


def detach(work: Callable[[], None]) -> None:
    """Slurm ends a hook's process group, and waits for all who hold its output."""
    sys.stderr.flush()
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            os.closerange(3, 1 << 16)
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.umask(0o022)
            work()
    finally:
        os._exit(0)


def write_all(roots: Roots, site: Site, environ: Mapping[str, str], log: Callable[[str], None]) -> None:
    def attempt(name: str, write: Callable[[], None]) -> None:
        with locked(allocation.hooks_dir(roots) / f"{name}.lock", TURN_WAIT_S) as has_turn:
            try:
                if has_turn:
                    write()
            except OSError as error:
                log(f"cannot write the {name} ({error}); the next hook tries again")

    def write_metrics() -> None:
        metrics.write(roots, Path(site.metrics_file), len(_waiting(roots)))

    if site.metrics_file:
        attempt("metrics", write_metrics)
    if site.ledger and _waiting(roots):
        attempt("ledger", lambda: _empty_queue(roots, site, environ))
        if site.metrics_file:
            attempt("metrics", write_metrics)


def _waiting(roots: Roots) -> list[Path]:
    return sorted(waiting_dir(roots).glob("[0-9]*.json"))


def _empty_queue(roots: Roots, site: Site, environ: Mapping[str, str]) -> None:
    for path in _waiting(roots):
        job = msgspec.json.decode(path.read_bytes(), type=metering.OpenJob)
        line = job.line
        if not job.is_complete:  # The name and the claims do not last, so they are saved with the line.
            _add_name(line, environ, job.is_first_node)
            add_claims(line, take_claims(roots, line.uid, ledger.claim_name(job.leader_job_id, line.node)))
            job.is_complete = True
            with replacing(path) as draft:
                draft.write_bytes(msgspec.json.encode(job))
    if not is_protected(Path(site.ledger).resolve()):
        raise OSError(f"{site.ledger} is missing, or others can alter it")
    for path in _waiting(roots):
        job = msgspec.json.decode(path.read_bytes(), type=metering.OpenJob)
        if job.is_complete:
            ledger.append(Path(site.ledger).resolve(), job.line, is_open=site.ledger_open)
            path.unlink()
            metrics.add_claims(roots, job.line)


def _add_name(line: LedgerLine, environ: Mapping[str, str], is_first_node: bool) -> None:
    """A node's hooks are told neither. One node of each job asks, and the controller is spared the rest."""
    match job_fields({**environ, "SLURM_JOB_ID": str(line.job)}, "FKj") if is_first_node else []:
        case [array, task, name]:
            line.name, line.array_task = name, f"{array}_{task}" if task.isdecimal() else ""


def take_claims(roots: Roots, uid: int, name: str) -> list[Claim]:
    """From a plain file of that user's, in a folder of that user's, with no link on the way to it."""
    claims = []
    for folder in user_dirs(roots, uid):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, home := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            # Opening a device or a pipe could act or wait, so the file is first only pointed at.
            opened.callback(os.close, handle := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=home))
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.fstat(home).st_uid == uid:
                os.unlink(name, dir_fd=home)
                with open(f"/proc/self/fd/{handle}", "rb") as file:
                    for text in file.read(ledger.MAX_CLAIM_BYTES).splitlines():
                        with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                            claims.append(msgspec.json.decode(text, type=Claim))
    return claims


def add_claims(line: LedgerLine, claims: list[Claim]) -> None:
    """Only what could be true of this job is entered."""
    start_unix_s = (line.start_unix_s or line.end_unix_s) - CLOCK_SLACK_S
    seconds = line.end_unix_s + CLOCK_SLACK_S - start_unix_s
    claims = [c for c in claims if 0 <= c.started_unix_s - start_unix_s <= seconds - c.runtime_s]
    if not claims:
        return
    line.claimed_program = max(claims, key=lambda claim: claim.runtime_s).program[: ledger.MAX_TEXT]
    line.claimed_tuned_s = min(seconds, sum(claim.tuned_s for claim in claims))
    if savings := [c.saved_j for c in claims if c.saved_j and c.saved_j[1] <= c.saved_j[0] <= c.saved_j[2]]:
        value, low, high = map(sum, zip(*savings, strict=True))
        limit_j = MAX_SAVED_W * seconds
        if line.energy_j and not line.partial:
            limit_j = min(limit_j, 3 * line.energy_j)
        if max(-low, high) <= limit_j:
            line.claimed_saved_j, line.claimed_saved_low_j, line.claimed_saved_high_j = value, low, high
    if slowed := [claim for claim in claims if claim.slowdown_percent is not None and claim.runtime_s]:
        runtimes_s = [claim.runtime_s for claim in slowed]
        line.claimed_slowdown_percent = fmean([claim.slowdown_percent or 0.0 for claim in slowed], runtimes_s)
        line.claimed_runtime_s = min(seconds, sum(runtimes_s))
    bounds = [claim.bound_percent for claim in claims if claim.bound_percent is not None]
    line.claimed_bound_percent = max(bounds, default=None)
