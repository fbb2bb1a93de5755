"""Many runs as one table of jobs, with totals. Simulated energy is never added to measured energy."""

from collections.abc import Iterable
from typing import Any

from hpctune.analysis.job import JobSummary
from hpctune.analysis.usage.shared_nodes import counted_twice, metered_spans
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import units
from hpctune.views.layout import Listing
from hpctune.views.report import as_json
from hpctune.views.tariff import Tariff

Figures = dict[str, Any]


def job_list(runs: Iterable[Run], tariff: Tariff) -> Figures:
    """The JSON object, with the oldest job first."""
    jobs, spans = [], []
    for run in sorted(runs, key=lambda run: run.started_unix_s):
        job = JobSummary(run.records())
        jobs.append(as_json.overview(run, job, tariff))
        spans += metered_spans(run, job)
    shared_j = sum((joules for _, joules in counted_twice(spans)), 0.0)
    return {
        "jobs": jobs,
        "total": _total([job for job in jobs if not job["simulated"]], shared_j, tariff),
        "simulated_total": _total([job for job in jobs if job["simulated"]], 0.0, tariff),
    }


def _total(jobs: list[Figures], shared_j: float, tariff: Tariff) -> Figures | None:
    def added(key: str) -> float | None:
        known = [job[key] for job in jobs if job[key] is not None]
        return sum(known) if known else None

    if not jobs:
        return None
    energy_j = added("energy_j")
    return {
        "job_count": len(jobs),
        "metered_job_count": sum(job["energy_j"] is not None for job in jobs),
        "runtime_s": added("runtime_s"),
        **as_json.energy_figures(energy_j and energy_j - shared_j, tariff),
        "shared_j": shared_j,
        "energy_covers": sorted({job["energy_covers"] for job in jobs} - {None}),
        "saved_j": added("saved_j"),
    }


def job_listings(figures: Figures, tariff: Tariff) -> list[Listing]:
    return [
        _listing([job for job in figures["jobs"] if job["simulated"] == simulated], total, simulated, tariff)
        for total, simulated in ((figures["total"], False), (figures["simulated_total"], True))
        if total
    ]


def _listing(jobs: list[Figures], total: Figures, simulated: bool, tariff: Tariff) -> Listing:
    rows = [
        [
            plain(job["folder"]) + _mark(job),
            f"{job['node_count']:,}",
            units.duration(job["runtime_s"]),
            _energy(job["energy_j"]),
            _percent(job["saving"]),
            _percent(job["slowdown"]),
            job["verdict"].action,
        ]
        for job in jobs
    ]
    rows.append(
        [f"Total of {len(jobs):,}", "", units.duration(total["runtime_s"]), _energy(total["energy_j"])]
    )
    sentences = []
    if total["energy_j"] is not None:
        metered = f"{total['metered_job_count']} of {units.counted(len(jobs), 'job')}"
        sentences.append(f"The total, from {metered}, covers {plain('; or '.join(total['energy_covers']))}.")
    if total["shared_j"]:
        sentences.append(f"The {_energy(total['shared_j'])} that runs on one node both metered counts once.")
    if cost := tariff.describe(total["energy_j"]):
        sentences.append(f"That is {cost}.")
    if total["saved_j"] is not None:
        saved = units.watt_hours(total["saved_j"])
        sentences.append(f"Where measured, the savings come to {saved}, unmetered power included.")
    if any(map(_mark, jobs)):
        sentences.append("* failed, was stopped, is unfinished, or was not metered throughout.")
    sentences.append("± is the 95% interval, and - is not measured.")
    header = ["Run", "Nodes", "Time", "Energy", "Saved %", "Slower %", "Verdict"]
    return Listing(units.marked("Jobs", simulated), header, rows, " ".join(sentences))


def _mark(job: Figures) -> str:
    return " *" if job["energy_partial"] or job["ending"] != "completed" else ""


def _energy(energy_j: float | None) -> str:
    return "-" if energy_j is None else units.watt_hours(energy_j)


def _percent(estimate: Any) -> str:
    return f"{estimate.percent:z.1f} ±{(estimate.high - estimate.low) / 2:.1f}" if estimate else "-"
