"""Counts a node's energy from hook to hook, and deals it out among the jobs that are on the node."""

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from hpctune.hardware import allocation, files
from hpctune.hardware.meters.choice import COUNTERS, choose_meters
from hpctune.hardware.meters.meter import Scope
from hpctune.hardware.roots import Roots
from hpctune.privileged import processes
from hpctune.slurm.lists import expand_hosts
from hpctune.store.journal import boot_id
from hpctune.store.ledger import LedgerLine
from hpctune.store.whole import replacing

METERS_LIMIT_S = 2.0  # NVML can hang
# Above what such a part draws for long. A counter that may have gone all the way round tells nothing.
SUSTAINED_W = {Scope.PACKAGE: 700.0, Scope.DRAM: 300.0}


class Counter(Struct, frozen=True):
    joules: float
    range_j: float | None
    safe_s: float | None  # it cannot pass its range within this time


class OpenJob(Struct):
    line: LedgerLine
    leader_job_id: str
    cpus: int
    is_first_node: bool
    cpu_s: dict[int, float] = {}  # by the process of each step
    is_complete: bool = False  # with its name and its claims


class NodeTally(Struct, kw_only=True):
    version: int = 1
    boot_id: str
    read_s: float = 0.0  # since boot
    busy_s: float = 0.0
    counters: dict[str, Counter] = {}
    watts: float | None = None  # over the latest span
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
        draft.touch(0o600)  # readings at any rate are what the kernel keeps from users
        draft.write_bytes(msgspec.json.encode(tally))


def _read_counters(roots: Roots) -> dict[str, Counter]:
    """All that make up the node's total, or none."""
    found: list[dict[str, Counter]] = []

    def read() -> None:
        choice, counters = choose_meters(roots, COUNTERS, in_background=False), {}
        for meter in choice.total if not choice.partial else ():
            try:
                joules = meter.read().joules
            except (OSError, ValueError):
                return
            if joules is None:
                return
            safe_s = meter.range_j and meter.range_j / _sustained_w(meter.scope, meter.path)
            counters[meter.name] = Counter(joules, meter.range_j, safe_s)
        found.append(counters)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(METERS_LIMIT_S)
    return found[0] if found else {}


def _sustained_w(scope: Scope, path: Path | None) -> float:
    rated_uw = path and files.optional_number(path.with_name("constraint_0_max_power_uw"))
    return max(SUSTAINED_W.get(scope, 1000.0), 2 * (rated_uw or 0) / 1e6)


def _spent_j(before: Mapping[str, Counter], after: Mapping[str, Counter], seconds: float) -> float | None:
    if not after or before.keys() != after.keys():
        return None
    total_j = 0.0
    for name, counter in after.items():
        step_j = counter.joules - before[name].joules
        step_j += (counter.range_j or 0) * (step_j < 0)
        is_stuck = step_j == 0 and seconds > 2
        if step_j < 0 or is_stuck or seconds > (counter.safe_s or seconds):
            return None
        total_j += step_j
    return total_j


def advance(roots: Roots, tally: NodeTally, *, arriving: bool = False, ending: str | None = None) -> None:
    """Books the span since the last call."""
    now_s, counters, busy_s = (
        time.clock_gettime(time.CLOCK_BOOTTIME),
        _read_counters(roots),
        processes.busy_s(),
    )
    spent_j = _spent_j(tally.counters, counters, now_s - tally.read_s)
    steps = processes.cpu_s_by_step() if len(tally.jobs) + arriving > 1 else {}
    shares = shares_of(tally.jobs, steps, busy_s - tally.busy_s, ending)
    for job_id, job in tally.jobs.items():
        line, job.cpu_s = job.line, steps.get(job_id, {})
        line.energy_j = (
            None if spent_j is None or line.energy_j is None else line.energy_j + shares[job_id] * spent_j
        )
        line.shared |= len(tally.jobs) > 1
        line.covers = " ".join(sorted({name.partition("-")[0] for name in counters})) or line.covers
    if not tally.jobs:
        tally.idle_j = None if spent_j is None or tally.idle_j is None else tally.idle_j + spent_j
    tally.watts = spent_j / (now_s - tally.read_s) if spent_j else None
    tally.energy_j += spent_j or 0.0
    tally.read_s, tally.counters, tally.busy_s = now_s, counters, busy_s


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

    line = LedgerLine(
        cluster=environ.get("SLURM_CLUSTER_NAME", ""),
        job=number("SLURM_JOB_ID"),
        node=environ.get("SLURMD_NODENAME") or os.uname().nodename,
        start_unix_s=start_unix_s,
        end_unix_s=time.time(),
        restarts=number("SLURM_JOB_RESTART_COUNT"),
        uid=number("SLURM_JOB_UID"),
        user=environ.get("SLURM_JOB_USER") or environ.get("SLURM_JOB_UID", ""),
        account=environ.get("SLURM_JOB_ACCOUNT", ""),
        partition=environ.get("SLURM_JOB_PARTITION", ""),
        energy_j=None if start_unix_s is None else 0.0,
    )
    leader = environ.get("SLURM_HET_JOB_ID") or str(line.job)
    first = next(
        expand_hosts(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")), line.node
    )
    return OpenJob(line, leader, max(1, allocation.cpus_on_this_node(environ)), first == line.node)
