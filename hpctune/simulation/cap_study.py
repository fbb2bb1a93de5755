"""A policy under a power cap against one workload, beside the best that any clocks can do."""

from statistics import fmean

from msgspec import Struct

from hpctune.model.account import Estimate
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_jobs
from hpctune.simulation.oracle import least_slowdown_percent
from hpctune.simulation.scenario import Conditions
from hpctune.simulation.study import StudyJob


class CapFinding(Struct, frozen=True):
    """True figures for the whole run, learning included, against the highest clocks with no cap."""

    machine: str
    workload: str
    saving_percent: float
    slowdown_percent: float
    mean_w: float  # of a node
    share_over: float  # of the 10 s spans after the first, in which that mean is over 2% above the cap
    # Both are of the best clocks, known from the start, and None where no clocks meet the cap.
    best_slowdown_percent: float | None  # with watts shared perfectly between the nodes
    equal_caps_slowdown_percent: float | None  # with each node under its own cap
    reported_slowdown: Estimate | None  # what the policy itself measured


def cap_study(job: StudyJob, options: PolicyOptions, conditions: Conditions, runs: int = 1) -> CapFinding:
    machine, name, regions = job
    cap_w = options.power_cap_w
    assert cap_w
    result = run_jobs(regions, options, conditions, runs)
    return CapFinding(
        machine,
        name,
        round(result.saving_percent, 3),
        round(result.slowdown_percent, 3),
        round(result.power.mean_w, 3),
        round(result.power.share_over(cap_w), 4),
        least_slowdown_percent(regions, cap_w / fmean(result.power_factors)),
        least_slowdown_percent(regions, cap_w / max(result.power_factors)),
        result.reported.slowdown if result.reported else None,
    )
