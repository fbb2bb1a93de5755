"""A policy against each of a list of workloads, beside the best that fixed settings can do."""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct

from hpctune.model.account import Estimate
from hpctune.model.errors import HpctuneError
from hpctune.policies.options import OBJECTIVES, PolicyOptions
from hpctune.simulation.job import run_jobs
from hpctune.simulation.oracle import best_fixed, best_per_region
from hpctune.simulation.scenario import Conditions, ModelledRegion
from hpctune.simulation.surfaces import dense_surface, gpu_surface, rugged_surface
from hpctune.simulation.tables import Workload

MEMORY_SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)
RUGGED_COUNT = 8
MAX_REGIONS = 64
LONGEST_VISIT_S = 1.0
SHORTEST_VISIT_S = 0.001

MODELS = {
    "dense": lambda: [
        Workload("dense model", f"memory share {m:g}", dense_surface(m)) for m in MEMORY_SHARES
    ],
    "gpu": lambda: [Workload("GPU model", f"memory share {m:g}", gpu_surface(m)) for m in MEMORY_SHARES[::2]],
    "rugged": lambda: [
        Workload("rugged model", f"rugged {n}", rugged_surface(n)) for n in range(RUGGED_COUNT)
    ],
}


class Finding(Struct, frozen=True):
    """True figures for the whole run, learning included, against the highest clocks."""

    machine: str
    workload: str
    saving_percent: float
    slowdown_percent: float
    best_saving_percent: float  # of one fixed setting within the bound
    best_per_region_saving_percent: float
    reported_saving: Estimate | None  # what the policy itself measured


StudyJob = tuple[str, str, list[ModelledRegion]]  # machine, name and regions


def one_job_each(workloads: Sequence[Workload]) -> list[StudyJob]:
    return [(each.machine, each.name, [ModelledRegion(each.name, (each.surface,))]) for each in workloads]


def one_job_per_machine(workloads: Sequence[Workload]) -> list[StudyJob]:
    """The workloads become the regions of one job, and keep their shares of the time."""
    jobs = []
    for machine, group in groupby(
        sorted(workloads, key=lambda each: each.machine), lambda each: each.machine
    ):
        parts = list(group)
        if len(parts) > MAX_REGIONS or any(
            p.surface.points.keys() != parts[0].surface.points.keys() for p in parts
        ):
            raise HpctuneError(
                f"--together takes up to {MAX_REGIONS} workloads of a machine, measured at the same "
                "clocks: pick some with --workload."
            )
        scale = LONGEST_VISIT_S / max(part.default_s for part in parts)
        regions = [
            ModelledRegion(p.name, (p.surface,), max(SHORTEST_VISIT_S, p.default_s * scale)) for p in parts
        ]
        jobs.append((machine, f"{len(parts)} regions", regions))
    return jobs


def study(job: StudyJob, options: PolicyOptions, conditions: Conditions, runs: int = 1) -> Finding:
    """The last of `runs` runs, each of which starts from what the one before learned."""
    machine, name, regions = job
    result = run_jobs(regions, options, conditions, runs)
    limits = options.max_slowdown_percent, OBJECTIVES[options.objective]
    figures = (
        result.saving_percent,
        result.slowdown_percent,
        best_fixed(regions, *limits).saving_percent,
        best_per_region(regions, *limits).saving_percent,
    )
    saving, slowdown, fixed, per_region = (round(figure, 3) + 0.0 for figure in figures)
    return Finding(
        machine,
        name,
        saving,
        slowdown,
        fixed,
        per_region,
        result.reported.energy if result.reported else None,
    )
