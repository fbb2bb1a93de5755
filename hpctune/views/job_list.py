"""Many runs as one table of jobs, with totals. Simulated energy is never added to measured energy."""

from collections.abc import Iterable
from typing import Any

from hpctune.analysis.job import Job
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import job_json, units
from hpctune.views.listings import Listing
from hpctune.views.tariff import Tariff

Figures = dict[str, Any]


def job_list(runs: Iterable[Run], tariff: Tariff) -> Figures:
    """The JSON object, with the oldest job first."""
    in_order = sorted(runs, key=lambda run: run.started_unix_s)
    jobs = [job_json.overview(run, Job(run.records()), tariff) for run in in_order]
    return {
        "jobs": jobs,
        "total": _total([job for job in jobs if not job["simulated"]], tariff),
        "simulated_total": _total([job for job in jobs if job["simulated"]], tariff),
    }


def _total(jobs: list[Figures], tariff: Tariff) -> Figures | None:
    def added(key: str) -> float | None:
        known = [job[key] for job in jobs if job[key] is not None]
        return sum(known) if known else None

    if not jobs:
        return None
    return {
        "job_count": len(jobs),
        "metered_job_count": sum(job["energy_j"] is not None for job in jobs),
        "runtime_s": added("runtime_s"),
        **job_json.energy_figures(added("energy_j"), tariff),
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
            _kwh(job["energy_kwh"]),
            _percent(job["saving"]),
            _percent(job["slowdown"]),
        ]
        for job in jobs
    ]
    rows.append(
        [f"Total of {len(jobs):,}", "", units.duration(total["runtime_s"]), _kwh(total["energy_kwh"])]
    )
    sentences = []
    if total["energy_j"] is not None:
        metered = f"{total['metered_job_count']} of {units.counted(len(jobs), 'job')}"
        sentences.append(f"The total, from {metered}, covers {plain('; or '.join(total['energy_covers']))}.")
    if cost := tariff.describe(total["energy_j"]):
        sentences.append(f"That is {cost}.")
    if total["saved_j"] is not None:
        sentences.append(
            f"Where measured, the savings come to {units.kwh(total['saved_j'])}, unmetered power included."
        )
    if any(map(_mark, jobs)):
        sentences.append("* is unfinished, or not metered throughout.")
    sentences.append("± is the 95% interval, and - is not measured.")
    header = ["Run", "Nodes", "Time", "kWh", "Saved %", "Slowdown %"]
    return Listing(units.marked("Jobs", simulated), header, rows, " ".join(sentences))


def _mark(job: Figures) -> str:
    return " *" if job["energy_partial"] or not job["finished"] else ""


def _kwh(energy_kwh: float | None) -> str:
    return "-" if energy_kwh is None else units.significant(energy_kwh)


def _percent(estimate: Any) -> str:
    return f"{estimate.percent:z.1f} ±{(estimate.high - estimate.low) / 2:.1f}" if estimate else "-"
