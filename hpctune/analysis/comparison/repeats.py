"""What one of several repeated runs took, from its run folder or from the outside."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpctune.analysis.job import JobSummary
from hpctune.analysis.run_lookup import find_runs
from hpctune.model.account import Estimate
from hpctune.store import trial
from hpctune.store.run_folder.reader import Run, is_run_folder, open_run
from hpctune.store.run_folder.series import read_power

# Whole-node meters, best first. Tuning goes by the processors' own counters wherever it has no Cray's.
INDEPENDENT = {"node": "Cray pm_counters", "ipmi": "IPMI", "acpi": "the ACPI power meter"}
SLURM = "Slurm's ConsumedEnergyRaw"
MIN_COVERED = 0.9  # of a span, by a meter's readings
_FAULTS = {"failed": "failed", "interrupted": "was stopped by a signal", "unknown": "has an unknown end"}


class Repeat(NamedTuple):
    start_unix_s: float
    time_s: float
    independent_j: dict[str, float]  # by meter
    own_j: float | None  # by the meters that hpctune tunes by, without the offset
    work: dict[str, float]  # by what it is counted in
    claim: Estimate | None
    fault: str | None  # why its figures say nothing, such as "failed"
    job: JobSummary  # of the run that held the meters


def find_repeats(targets: list[str]) -> list[Repeat]:
    trials = dict.fromkeys(Path(t).resolve() for t in targets if Path(t, trial.FILE_NAME).is_file())
    others = [target for target in targets if Path(target).resolve() not in trials]
    repeats = [*map(_of_trial, trials), *map(repeat_of_run, find_runs(others) if others else [])]
    return sorted(repeats, key=lambda repeat: repeat.start_unix_s)


def repeat_of_run(run: Run, estimate_work: bool = True) -> Repeat:
    records = list(run.records())
    job, first = JobSummary(records), min(records, key=lambda record: min(record.ranks, default=0))
    independent_j = {
        name: float(sum(node.domain_energy_j[domain] for node in job.nodes.values()))
        for domain, name in INDEPENDENT.items()
        if not job.missing.nodes and all(node.domain_energy_j[domain] for node in job.nodes.values())
    }
    work = {unit: total for unit, total in first.work_totals.items() if total > 0}
    if estimate_work:
        work |= first.work_done()
    fault = _FAULTS.get(job.ending, "was suspended" if job.suspended_s else None)
    own_j = None if job.lacks_energy else job.energy_j
    return Repeat(job.started_unix_s, job.runtime_s, independent_j, own_j, work, job.saved, fault, job)


def _of_trial(folder: Path) -> Repeat:
    record = trial.read_trial(folder)
    meters = open_run(folder / record.meters)
    job, time_s = JobSummary(meters.records()), record.end_unix_s - record.start_unix_s
    by_node: list[dict[str | None, float]] = []
    for files in meters.nodes.values():
        power = read_power(files, record.start_unix_s)
        spans = {
            name: s.integrate(np.array([0, time_s]))
            for name, s in ((None, power.total), *power.domains.items())
        }
        by_node.append(
            {name: j[0] * time_s / s[0] for name, (j, s) in spans.items() if s[0] > MIN_COVERED * time_s}
        )

    def total_j(domain: str | None) -> float | None:
        is_whole = not job.missing.nodes and all(domain in node for node in by_node)
        return float(sum(node[domain] for node in by_node)) if is_whole else None

    found = {name: total_j(domain) for domain, name in INDEPENDENT.items()} | {SLURM: record.slurm_energy_j}
    tuned = JobSummary(open_run(folder / "run").records()) if is_run_folder(folder / "run") else None
    return Repeat(
        record.start_unix_s,
        time_s,
        {name: joules for name, joules in found.items() if joules},
        None if job.lacks_energy else total_j(None),
        {"unit of the job's own": record.work} if record.work else {},
        tuned.saved if tuned else None,
        "failed" if record.exit_status or time_s <= 0 else None,
        job,
    )
