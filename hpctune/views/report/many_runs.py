"""Many runs as one table. The totals are those of `hpctune usage`, with simulated runs summed apart."""

from typing import Any

from hpctune.analysis.job import JobSummary
from hpctune.analysis.usage.runs import RunRows
from hpctune.analysis.usage.totals import Usage, sum_usage
from hpctune.model.account import Estimate
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import drawing, units
from hpctune.views.console import make_console, print_json
from hpctune.views.layout import Listing
from hpctune.views.report.as_json import energy_figures, overview
from hpctune.views.tariff import Tariff
from hpctune.views.usage import total_in_words

Figures = dict[str, Any]


def report_many(runs: list[Run], tariff: Tariff, as_json: bool) -> None:
    jobs, rows = [], {False: RunRows(), True: RunRows()}
    for run in sorted(runs, key=lambda run: run.started_unix_s):
        job = JobSummary(run.records())
        jobs.append(overview(run, job, tariff))
        rows[job.simulated].add(run, job)
    printed: Figures = {"jobs": jobs, "total": None, "simulated_total": None}
    for key, simulated in ("total", False), ("simulated_total", True):
        if alike := [job for job in jobs if job["simulated"] == simulated]:
            usage = sum_usage(rows[simulated].parts(), ("user",))
            printed[key] = _total(alike, usage, tariff)
            if not as_json:
                drawing.draw_listing(make_console(), _listing(alike, printed[key], usage, tariff))
    if as_json:
        print_json(printed)


def _total(jobs: list[Figures], usage: Usage, tariff: Tariff) -> Figures:
    metered_j = [job["energy_j"] for job in jobs if job["energy_j"] is not None]
    return {
        "job_count": len(jobs),
        "metered_job_count": len(metered_j),
        "runtime_s": sum(job["runtime_s"] for job in jobs),
        **energy_figures(usage.total.energy_j, tariff),
        "shared_j": round(sum(metered_j) - (usage.total.energy_j or 0.0), 3),
        "energy_covers": usage.energy_covers,
        "saved_j": usage.total.saved_j and usage.total.saved_j.value,
    }


def _listing(jobs: list[Figures], total: Figures, usage: Usage, tariff: Tariff) -> Listing:
    rows = [
        [
            plain(job["folder"]) + (" *" if job["energy_partial"] or job["ending"] != "completed" else ""),
            f"{job['node_count']:,}",
            units.duration(job["runtime_s"]),
            _energy(job["energy_j"]),
            _percent(job["saving"]),
            _percent(job["slowdown"]),
            job["verdict"].action,
        ]
        for job in jobs
    ]
    sentences = [*total_in_words(usage, tariff), "A dash means not measured."]
    if any(row[0].endswith(" *") for row in rows):
        sentences.append("* failed, was stopped, is unfinished, or was not metered throughout.")
    rows.append(
        [f"Total of {len(jobs):,}", "", units.duration(total["runtime_s"]), _energy(total["energy_j"])]
    )
    header = ["Run", "Nodes", "Time", "Energy", "Saved %", "Slower %", "Verdict"]
    return Listing(units.marked("Jobs", usage.simulated), header, rows, " ".join(sentences))


def _energy(energy_j: float | None) -> str:
    return "-" if energy_j is None else units.watt_hours(energy_j)


def _percent(estimate: Estimate | None) -> str:
    return f"{estimate.percent:z.1f} ±{(estimate.high - estimate.low) / 2:.1f}" if estimate else "-"
