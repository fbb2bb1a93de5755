"""The object that `hpctune report --json` prints. Keys are only ever added."""

from typing import Any

from hpctune.analysis import call_tree
from hpctune.analysis.advice import advise
from hpctune.analysis.job import Job, virtual_percentages
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import headline, listings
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


def overview(run: Run, job: Job, tariff: Tariff) -> dict[str, Any]:
    """The figures of the first screen."""
    return {
        "folder": run.folder,
        "run_id": job.first.run_id,
        "job_id": job.first.job_id,
        "command": job.first.command,
        "policy": job.first.policy,
        "simulated": job.simulated,
        "finished": job.finished,
        "exit_status": job.exit_status,
        "node_count": job.node_count,
        "tuned_node_count": job.tuned_nodes,
        "started_unix_s": job.started_unix_s,
        "runtime_s": job.runtime_s,
        **energy_figures(job.energy_j, tariff),
        "energy_covers": None if job.energy_j is None else job.coverage,
        "energy_partial": job.energy_partial,
        "power_offset_w": job.first.power_offset_w,
        "power_offset_source": job.first.power_offset_source,
        "saving": job.saving and job.saving.estimate,
        "saving_node_count": job.saving.nodes if job.saving else 0,
        "saved_j": job.saved_j,
        "slowdown": job.slowdown and job.slowdown.estimate,
        "overhead_percent": job.overhead_percent,
    }


def whole(run: Run, job: Job, tariff: Tariff) -> dict[str, Any]:
    advice, outliers = advise(job), listings.outliers(job)
    return overview(run, job, tariff) | {
        "why": advice.why,
        "next": advice.next,
        "virtual": _virtual(job),
        "regions": [
            {
                "path": region.path,
                "time_s": job.time_in(region),
                **region.chosen._asdict(),
                "energy_j": region.energy_j,
                "work_unit": region.work_unit,
                "cells": [
                    cell.setting._asdict()
                    | {"visits": cell.visits, "energy_j": cell.energy_j, "time_s": cell.time_s}
                    for cell in (region.map.cells if region.map else [])
                ],
            }
            for region in job.regions
        ],
        "functions": [{"name": name, "self_share": share} for name, share in call_tree.self_shares(job)],
        "nodes": [
            {
                "node": node.name,
                "runtime_s": node.runtime_s,
                "energy_j": node.energy_j,
                "mean_w": node.mean_w,
                "outlier": node.name in outliers,
            }
            for node in job.nodes.values()
        ],
        "domains": [
            {"domain": name, "source": source, "in_total": in_total, "energy_j": energy_j}
            for (name, source, in_total), energy_j in listings.domain_energies(job).items()
        ],
        "notices": headline.shortfalls(job) + list(job.notices),
    }


def _virtual(job: Job) -> dict[str, Any] | None:
    if not (book := job.virtual):
        return None
    saving, slowdown = virtual_percentages(book) or (None, None)
    figures = {name: getattr(book, name) for name in book.__struct_fields__}
    return figures | {"saving_percent": saving, "slowdown_percent": slowdown}
