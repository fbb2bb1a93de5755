"""The hooks' part of the ledger. It touches only memory and /run, and leaves every disk to the writer."""

import os
import time
from collections.abc import Callable, Mapping

import msgspec

from hpctune.config.site import Site
from hpctune.hardware import allocation
from hpctune.hardware.roots import Roots
from hpctune.privileged import ledger_writer, metering, processes
from hpctune.privileged.metering import NodeTally, OpenJob
from hpctune.store.atomic import replacing
from hpctune.store.journal import Grant

# While the ledger cannot be written. Later jobs are then lost, rather than the node's memory.
MAX_WAITING_LINES = 10_000


def record(
    roots: Roots,
    site: Site,
    hook: str,
    environ: Mapping[str, str],
    log: Callable[[str], None],
    *,
    restore_failed: bool,
) -> None:
    """Call this with the hooks' lock held."""
    tally, job_id = metering.read_tally(roots), environ.get("SLURM_JOB_ID", "")
    if restore_failed:
        tally.failed_restores += 1
    grant = None
    if hook == "prolog":
        grant = allocation.job_grant(roots)
        grant = grant if grant and grant.job_id == job_id and not grant.withdrawn else None
        _close_unseen(roots, site, tally, job_id, grant)
    metering.advance(roots, tally, arriving=hook == "prolog", ending=job_id if hook == "epilog" else None)
    if hook == "prolog":
        job = tally.jobs[job_id] = metering.open_job(environ, time.time())
        job.gpus = list(grant.gpus.values()) if grant else []
        job.line.idle_before_j, tally.idle_j = tally.idle_j, None
    elif hook == "epilog":
        job = tally.jobs.pop(job_id, metering.open_job(environ, None))
        _close(roots, site, job)
        if job.cause:
            log(f"its energy is {'partial' if job.line.partial else 'not measured'}: {job.cause}")
    if hook == "epilog" and not tally.jobs and tally.idle_j is None:
        tally.idle_j = 0.0
    metering.write_tally(roots, tally)


def _close_unseen(roots: Roots, site: Site, tally: NodeTally, job_id: str, grant: Grant | None) -> None:
    """Jobs whose epilog was skipped. Only a requeue, or a new grant of their node or GPUs, proves that."""
    gone = tally.jobs.keys() & {job_id}
    if grant and grant.gpus:
        gone |= {other for other, job in tally.jobs.items() if set(job.gpus) & set(grant.gpus.values())}
    elif grant and tally.jobs:
        gone |= tally.jobs.keys() - processes.running_jobs()
    for ended in gone:
        job = tally.jobs.pop(ended)
        job.line.energy_j = None
        _close(roots, site, job)


def _close(roots: Roots, site: Site, job: OpenJob) -> None:
    if job.line.partial and not job.line.energy_j:  # Nothing at all was counted.
        job.line.energy_j, job.line.partial = None, False
    job.line.end_unix_s, folder = time.time(), ledger_writer.waiting_dir(roots)
    folder.mkdir(0o700, exist_ok=True)
    if site.ledger and len(os.listdir(folder)) < MAX_WAITING_LINES:
        with replacing(folder / f"{time.time_ns()}.json") as draft:
            draft.write_bytes(msgspec.json.encode(job))
