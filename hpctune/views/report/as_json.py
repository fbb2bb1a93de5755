"""The object that `hpctune report --json` prints."""

from typing import Any

from msgspec.structs import asdict

from hpctune.analysis.advice import advise
from hpctune.analysis.job import JobSummary, RegionUse, call_tree, virtual_percentages
from hpctune.analysis.job.nodes import outliers
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views.report import headline
from hpctune.views.tariff import Tariff
from hpctune.views.units import JOULES_PER_KWH


def energy_figures(energy_j: float | None, tariff: Tariff) -> dict[str, Any]:
    return {
        "energy_j": energy_j,
        "energy_kwh": None if energy_j is None else energy_j / JOULES_PER_KWH,
        "cost": tariff.cost(energy_j),
        "currency": plain(tariff.currency) or None,
        "co2_g": tariff.co2_g(energy_j),
    }


def overview(run: Run, job: JobSummary, tariff: Tariff) -> dict[str, Any]:
    """The figures of the first screen."""
    work, cap = job.work, job.power_cap
    return {
        "folder": run.folder,
        "run_id": job.first.run_id,
        "job_id": job.first.job_id,
        "command": job.first.command,
        "policy": job.first.policy,
        "simulated": job.simulated,
        "finished": job.finished,
        "exit_status": job.exit_status,
        "ending": job.ending,
        "ranks_without_status": job.ranks_without_status,
        "node_count": job.node_count,
        "tuned_node_count": job.tuned_nodes,
        "started_unix_s": job.started_unix_s,
        "runtime_s": job.runtime_s,
        **energy_figures(job.energy_j, tariff),
        "energy_covers": None if job.energy_j is None else job.coverage,
        "energy_partial": job.energy_partial,
        "power_offset_w": job.offset_w,
        "power_offset_source": job.offset_source,
        "host_share": job.host_share,
        "saving": job.saved,
        "saving_node_count": job.saving_nodes,
        "saved_j": job.saved_j,
        "slowdown": job.slowdown,
        "bound_kept": job.bound_kept,
        "power_cap": cap and {"watts": cap.watts, "mean_w": cap.mean_w, "share_over": cap.share_over},
        "work": work and {"unit": work.unit, "count": work.total, "joules_per_unit": work.joules_per_unit},
        "work_per_s": work and work.per_s,
        "work_is_estimated": work and work.is_estimated,
        "overhead_percent": job.overhead_percent,
        "own_cpu_percent": job.own_cpu_percent,
        "tuned_share": job.tuned_share,
        "suspended_s": job.suspended_s,
        "verdict": advise(job).verdict,
    }


def whole(run: Run, job: JobSummary, tariff: Tariff) -> dict[str, Any]:
    outlying = outliers(job.nodes.values())
    return overview(run, job, tariff) | {
        "case": job.first.outcome.case or None,
        "started_from": job.first.outcome.started_from or None,
        "earlier_runs": job.first.outcome.earlier_runs,
        "rank_count": job.rank_count + job.missing.ranks,
        "observed_rank_count": job.observed_rank_count,
        "missing_node_count": job.missing.nodes,
        "missing_nodes": job.missing.names,
        "rows_lost": sum(record.rows_lost for record in job.records),
        "next": advise(job).next,
        "virtual": _virtual(job),
        "regions": [region(job, each) | {"cells": _cells(each)} for each in job.regions],
        "functions": [{"name": name, "self_share": share} for name, share in call_tree.self_shares(job)],
        "nodes": [
            {
                "node": node.name,
                "runtime_s": node.runtime_s,
                "energy_j": node.energy_j,
                "mean_w": node.mean_w,
                "outlier": node.name in outlying,
            }
            for node in job.nodes.values()
        ],
        "domains": [
            {
                "domain": domain.name,
                "source": domain.source,
                "in_total": domain.in_total,
                "energy_j": energy_j,
            }
            for domain, energy_j in job.domain_energies_j.items()
        ],
        "notices": headline.shortfalls(job) + list(job.notices),
    }


def region(job: JobSummary, use: RegionUse) -> dict[str, Any]:
    """Each clock that the nodes offered has a key, which is null where that clock was left alone."""
    return {
        "path": use.path,
        "time_s": job.time_in(use),
        **(dict.fromkeys(job.clock_keys) | use.chosen.fields()),
        "energy_j": use.energy_j,
        "work_unit": use.work_unit,
    }


def _cells(use: RegionUse) -> list[dict[str, Any]]:
    return [
        cell.setting.fields()
        | {
            "visits": cell.visits,
            "energy_j": cell.energy_j,
            "time_s": cell.time_s,
            "fit": cell.fit and asdict(cell.fit),
        }
        for cell in (use.map.cells if use.map else [])
    ]


def _virtual(job: JobSummary) -> dict[str, Any] | None:
    if not (account := job.virtual):
        return None
    saving, slowdown = virtual_percentages(account) or (None, None)
    return asdict(account) | {"saving_percent": saving, "slowdown_percent": slowdown}
