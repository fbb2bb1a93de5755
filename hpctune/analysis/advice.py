"""Why a job saved nothing, and what its owner should do next."""

from typing import NamedTuple

from hpctune.analysis.job import Job

_DOCTOR = "Run `hpctune doctor` in a job on these nodes: it says how to fix this."
_RUN_LONGER = "Run for longer, or run again: the next run starts from what this one learned."


class Advice(NamedTuple):
    why: str | None  # None when there is a sure saving
    next: str


def advise(job: Job) -> Advice:
    advice = _obstacle(job) or _verdict(job)
    if job.simulated and advice.why is None:
        return Advice(None, "Run on real nodes, without --virtual-node: only they can confirm a saving.")
    return advice


def _obstacle(job: Job) -> Advice | None:
    """What kept the job from being tuned at all."""
    if job.saving and job.saving.estimate.low > 0:
        return None
    if job.energy_j is None and not job.tuned_nodes:
        return Advice("no energy meter could be read, so nothing was tuned", _DOCTOR)
    if job.first.policy == "monitor":
        return Advice(
            "the monitor policy changes no frequency", "Leave out --policy monitor to tune the job."
        )
    if not job.tuned_nodes:
        return Advice("hpctune had no rights to set frequencies, or did not have the node to itself", _DOCTOR)
    if job.first.policy == "static":
        return None
    if not job.stacks and not any(record.sampler for record in job.records):
        return Advice("the program's stacks could not be sampled, so no region was found", _DOCTOR)
    if not job.regions:
        return Advice(
            "no region was found: the job was too short, or no function runs for 100 ms at a time",
            "Run for longer, or mark the main loop as a region.",
        )
    if not any(region.work_unit for region in job.regions):
        return Advice(
            "no region has a measure of work, so settings could not be compared",
            "Run for longer, or mark one step of the main loop as a region.",
        )
    return None


def _verdict(job: Job) -> Advice:
    remark = job.first.outcome.remark
    if job.saving is None:
        if job.first.policy in ("paper", "static"):
            return Advice(
                f"the {job.first.policy} policy runs no reference windows",
                "Run it again with --policy monitor, then `hpctune compare` the two runs.",
            )
        return Advice(
            remark or "the job was too short", f"{_RUN_LONGER} A larger --max-slowdown learns faster."
        )
    saving, bound = job.saving.estimate, job.first.max_slowdown_percent
    if saving.low <= 0:
        own = job.first.grid.default
        if all(region.chosen in (own, (None, None)) for region in job.regions):
            return Advice(
                remark or f"no lower frequency paid within {bound:g}% slowdown, as with compute-bound code",
                "Try a longer run or a larger --max-slowdown. If neither helps, the job needs full speed.",
            )
        if saving.high < 0:
            return Advice(
                remark or "with its trials, the job took more energy than it would have untuned", _RUN_LONGER
            )
        return Advice(remark or "the interval includes zero, so the saving is not certain", _RUN_LONGER)
    if job.slowdown and job.slowdown.estimate.low > bound:
        return Advice(
            None, f"The slowdown is over the {bound:g}% bound: lower --max-slowdown to stay inside it."
        )
    if job.tuned_nodes < job.node_count:
        return Advice(None, f"Only {job.tuned_nodes} of {job.node_count} nodes were tuned. {_DOCTOR}")
    if job.slowdown and job.slowdown.estimate.percent > bound / 2:
        return Advice(None, "Keep hpctune in the job script. A larger --max-slowdown may save more.")
    return Advice(None, "Keep hpctune in the job script: the next run starts from what this one learned.")
