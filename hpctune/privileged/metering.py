"""Counts a node's energy from hook to hook, and deals it out among the jobs that are on the node."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from hpctune.config import partition_of
from hpctune.hardware import allocation
from hpctune.hardware.roots import Roots
from hpctune.privileged import processes
from hpctune.privileged.counters import CountedSpan, Counter, measure_span
from hpctune.slurm.lists import expand_hosts
from hpctune.store.atomic import replacing
from hpctune.store.journal import boot_id
from hpctune.store.ledger import LedgerLine


class OpenJob(Struct):
    line: LedgerLine
    leader_job_id: str
    cpus: int
    is_first_node: bool
    cpu_s: dict[int, float] = {}  # by the process of each step
    gpus: list[str] = []  # on a shared node, the UUIDs of its own
    is_complete: bool = False  # with its name and its claims
    cause: str = ""  # of the first energy that its line lacks


class NodeTally(Struct, kw_only=True):
    version: int = 1
    boot_id: str
    read_s: float = 0.0  # since boot
    busy_s: float = 0.0
    counters: dict[str, Counter] = {}
    watts: float | None = None  # over the latest span
    partial: bool = False  # of the latest span
    energy_j: float = 0.0  # of all spans that could be told
    idle_j: float | None = None
    jobs: dict[str, OpenJob] = {}
    failed_restores: int = 0


def _path(roots: Roots) -> Path:
    return allocation.hooks_dir(roots) / "tally.json"


def read_tally(roots: Roots) -> NodeTally:
    try:
        tally = msgspec.json.decode(_path(roots).read_bytes(), type=NodeTally)
    except (OSError, msgspec.DecodeError):
        return NodeTally(boot_id=boot_id())
    return tally if tally.boot_id == boot_id() else NodeTally(boot_id=boot_id())


def write_tally(roots: Roots, tally: NodeTally) -> None:
    with replacing(_path(roots)) as draft:
        draft.touch(0o600)  # The kernel keeps these readings from users, and so must we.
        draft.write_bytes(msgspec.json.encode(tally))


def advance(roots: Roots, tally: NodeTally, *, arriving: bool = False, ending: str | None = None) -> None:
    """Books the span since the last call."""
    span, busy_s = measure_span(roots, tally.counters, tally.read_s), processes.busy_s()
    partial = span.energy_j is None or bool(span.causes)
    is_shared = len(tally.jobs) > 1 or (arriving and bool(tally.jobs))
    steps = processes.cpu_s_by_step() if is_shared else {}
    shares = shares_of(tally.jobs, steps, busy_s - tally.busy_s, ending)
    jobs_j = split_energy(tally.jobs, shares, span)
    for job_id, job in tally.jobs.items():
        _book(job, span, jobs_j[job_id])
        job.cpu_s = steps.get(job_id, {})
        job.line.partial |= partial
        job.line.shared |= len(tally.jobs) > 1
    if not tally.jobs:
        # No column could say that this figure is partial.
        tally.idle_j = None if partial or tally.idle_j is None else tally.idle_j + (span.energy_j or 0.0)
    tally.watts = span.energy_j / (span.end_s - tally.read_s) if span.energy_j else None
    tally.energy_j += span.energy_j or 0.0
    tally.read_s, tally.counters, tally.busy_s, tally.partial = span.end_s, span.counters, busy_s, partial


def split_energy(
    jobs: Mapping[str, OpenJob], shares: Mapping[str, float], span: CountedSpan
) -> dict[str, float]:
    """Each job gets what its own GPUs drew, and its share of the rest. The parts add up to the node's."""
    total_j = span.energy_j or 0.0
    own_j = {job_id: sum(span.gpus_j.get(uuid, 0.0) for uuid in job.gpus) for job_id, job in jobs.items()}
    owned_j = sum(own_j.values())
    if owned_j > total_j:  # A whole-node meter can tick later than the GPUs' counters.
        return {job_id: total_j * joules / owned_j for job_id, joules in own_j.items()}
    return {job_id: joules + shares[job_id] * (total_j - owned_j) for job_id, joules in own_j.items()}


def _book(job: OpenJob, span: CountedSpan, joules: float) -> None:
    line = job.line
    if span.energy_j is not None and line.energy_j is not None:
        line.energy_j += joules
        line.covers = " ".join(sorted({*line.covers.split(), *span.covers}))
    if span.causes and not job.cause:
        job.cause = span.causes[0]


def shares_of(
    jobs: Mapping[str, OpenJob], steps: Mapping[str, Mapping[int, float]], busy_s: float, ending: str | None
) -> dict[str, float]:
    """By CPU time. An ended step took its own along, so its job gets what the others do not explain."""
    used_s = {
        job_id: sum(max(0.0, cpu_s - job.cpu_s.get(pid, 0.0)) for pid, cpu_s in steps.get(job_id, {}).items())
        for job_id, job in jobs.items()
    }
    rest_s = max(0.0, busy_s - sum(used_s.values()))
    lost = [
        job_id
        for job_id, job in jobs.items()
        if job_id == ending or job_id not in steps or job.cpu_s.keys() - steps[job_id].keys()
    ]
    for job_id in lost:
        used_s[job_id] += rest_s * jobs[job_id].cpus / sum(jobs[other].cpus for other in lost)
    weights = used_s if any(used_s.values()) else {job_id: float(job.cpus) for job_id, job in jobs.items()}
    return {job_id: weight / sum(weights.values()) for job_id, weight in weights.items()}


def open_job(environ: Mapping[str, str], start_unix_s: float | None) -> OpenJob:
    def number(name: str) -> int:
        return int(environ[name]) if environ.get(name, "").isdecimal() else 0

    def text(name: str) -> str:
        """Slurm takes any bytes, but the ledger holds only UTF-8."""
        return os.fsencode(environ.get(name, "")).decode(errors="backslashreplace")

    line = LedgerLine(
        cluster=text("SLURM_CLUSTER_NAME"),
        job=number("SLURM_JOB_ID"),
        node=text("SLURMD_NODENAME") or os.uname().nodename,
        start_unix_s=start_unix_s,
        end_unix_s=time.time(),
        restarts=number("SLURM_JOB_RESTART_COUNT"),
        uid=number("SLURM_JOB_UID"),
        user=text("SLURM_JOB_USER") or text("SLURM_JOB_UID"),
        account=text("SLURM_JOB_ACCOUNT"),
        partition=partition_of({"SLURM_JOB_PARTITION": text("SLURM_JOB_PARTITION")}),
        energy_j=None if start_unix_s is None else 0.0,
    )
    leader = text("SLURM_HET_JOB_ID") or str(line.job)
    first = next(
        expand_hosts(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")), line.node
    )
    return OpenJob(line, leader, max(1, allocation.cpus_on_this_node(environ)), first == line.node)
