"""A job's verdict, with what kept it from being tuned or measured, and what its owner should do next."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from hpctune.analysis.job import JobSummary
from hpctune.analysis.verdict import LEARNING_S, Verdict, decide
from hpctune.model.account import MAX_STUCK_SHARE, MAX_UNMETERED_SHARE
from hpctune.model.notices import NoticeKind

_DOCTOR = "Run `hpctune doctor` in a job on these nodes: it says how to fix this."
_MARK = "Add a progress mark: call hpctune_progress once in each step of the main loop."
_ALLOW_PERF = (
    "Ask the administrator to allow perf events (`hpctune doctor` says how), "
    "or add a progress mark to the main loop."
)
_RUN_AGAIN = "Run for longer, or run again: the next run starts from what this one learned."
_REMOVE_CAUSE = "Remove the cause that the note names, and run the job again."
_DROP = "Take `hpctune run --` out of the job script, or export HPCTUNE_DISABLE=1"
_REFUSALS: dict[NoticeKind, str] = {
    "no-meter": "the node has no energy meter",
    "no-knobs": "the node's clocks cannot be set",
    "no-rights": "hpctune has no rights to set the node's clocks",
    "not-tuning": "hpctune had to leave the clocks alone",
    "stopped": "tuning stopped before it had begun",
}


class Advice(NamedTuple):
    verdict: Verdict
    next: str


def advise(job: JobSummary) -> Advice:
    if job.ended_badly:
        return _bad_ending(job)
    if not job.saved and job.bound_kept is not False and (obstacle := _untuned(job) or _unmeasured(job)):
        return obstacle
    bound_percent = math.inf if job.bound_percent is None else job.bound_percent
    verdict = decide(job.saving, job.tuned_s, job.overhead_percent or 0.0, bound_percent=bound_percent)
    if cause := _cut_short(job):
        # A longer run would meet the same end. And a poor saving says little about a run that is left alone.
        is_firm = verdict.action == "keep" or job.bound_kept is False
        action = verdict.action if is_firm else "undecided"
        return Advice(Verdict(action, f"{verdict.reason}; {cause.verdict.reason}"), cause.next)
    if verdict.action == "undecided" and _leans_to_loss(job):
        return Advice(replace(verdict, needs_s=None), f"Nothing so far points to a saving. {_DROP}.")
    return Advice(verdict, _next_step(job, verdict))


def _bad_ending(job: JobSummary) -> Advice:
    next_step = "Judge hpctune by a run that reaches its end."
    if job.ending == "failed":
        reason, next_step = (
            f"the job failed, with exit status {job.exit_status}",
            "Fix the job, and run it again.",
        )
    elif job.ending == "interrupted":
        reason = "the job was stopped by a signal"
    else:
        reason = "the job was killed, so it is not known how it ended"
    if job.changed_clocks:
        return Advice(Verdict("undecided", reason), next_step)
    obstacle = _untuned(job)
    if job.tuned_s or obstacle is None:
        return Advice(Verdict("untuned", reason), next_step)
    return Advice(replace(obstacle.verdict, reason=f"{obstacle.verdict.reason}; {reason}"), obstacle.next)


def _leans_to_loss(job: JobSummary) -> bool:
    return job.saved is not None and job.saved.percent < 0 and job.tuned_s >= LEARNING_S


def _untuned(job: JobSummary) -> Advice | None:
    """What kept every clock as it was."""

    def untuned(reason: str, next_step: str) -> Advice:
        return Advice(Verdict("untuned", reason), next_step)

    if job.changed_clocks:
        return None
    if job.first.policy == "monitor":
        return untuned("--policy monitor only watches", "Leave out --policy monitor to tune the job.")
    if job.first.policy == "per-step":
        reason = job.first.outcome.remark or "per-step could not keep its record of this step"
        return Advice(
            Verdict("undecided", reason), "Run the next step in the same way: it starts from this one."
        )
    is_short = job.runtime_s - job.suspended_s < LEARNING_S
    if not job.tuned_s:
        if refusal := next((why for kind, why in _REFUSALS.items() if kind in job.notice_kinds), None):
            return untuned(refusal, _DOCTOR)
        if not job.tuned_nodes:
            return untuned(
                _REFUSALS["not-tuning"] if job.energy_j else "no energy meter could be read", _DOCTOR
            )
    if not job.stacks and not any(record.sampler for record in job.records):
        return untuned("hpctune could not see which functions the program runs", _DOCTOR)
    if not job.stacks and "sampling" in job.notice_kinds:
        return untuned("hpctune got no look at the program's functions", "Do as the note says.")
    lacks_perf = any(record.sampler == "proc" for record in job.records)
    sees_only_programs = all(len(path) == 1 and path[0].startswith("[") for path in job.stacks)
    if lacks_perf and job.stacks and sees_only_programs:
        return untuned("without perf events hpctune cannot see a compiled program's functions", _ALLOW_PERF)
    if is_short:
        return untuned("the job ended too soon", "Give hpctune a job that runs for a minute or more.")
    mark = _ALLOW_PERF if lacks_perf else _MARK
    if not job.regions:
        return untuned("no function runs for the 100 ms at a time that it takes to tune one", mark)
    if not any(region.work_unit for region in job.regions):
        return untuned("hpctune found nothing to count the program's progress by", mark)
    return untuned(job.first.outcome.remark or _REFUSALS["not-tuning"], _DOCTOR)


def _unmeasured(job: JobSummary) -> Advice | None:
    """Why a tuned job has no saving, where no further run time would give one."""
    if job.first.policy != "guarded":
        reason = f"--policy {job.first.policy} does not measure what it saves"
        next_step = "Run the job again with --policy monitor, then `hpctune compare` the two runs."
        return Advice(Verdict("undecided", reason), next_step)
    accounts = [node.account for node in job.nodes.values()]
    if any(account.stuck_s > MAX_STUCK_SHARE * account.seconds for account in accounts):
        reason = "a clock could not be put back, so the saving is not measured"
        return Advice(Verdict("undecided", reason), "Run `hpctune restore` on that node.")
    if sum(a.unmetered_s for a in accounts) > MAX_UNMETERED_SHARE * sum(a.seconds for a in accounts):
        return Advice(Verdict("undecided", "the energy meters missed too much of the run"), _DOCTOR)
    return None


def _cut_short(job: JobSummary) -> Advice | None:
    """What ended the tuning, or a part of it, before it could show what it saves."""
    if "stopped" in job.notice_kinds:
        return Advice(Verdict("undecided", "tuning stopped early"), _REMOVE_CAUSE)
    if axes := job.lost_axes:
        clocks = f"the {' and '.join(axes)} {'clocks' if len(axes) > 1 else 'clock'}"
        return Advice(Verdict("undecided", f"{clocks} stopped being tuned during the run"), _REMOVE_CAUSE)
    return None


def _next_step(job: JobSummary, verdict: Verdict) -> str:
    if job.bound_kept is False:
        if verdict.action == "drop":
            return f"{_DROP}."
        return "If the job must end within its limit, lower --max-slowdown to leave a margin."
    if job.tuned_nodes < len(job.nodes):
        return f"Only {job.tuned_nodes} of {job.node_count} nodes were tuned. {_DOCTOR}"
    if verdict.action == "drop":
        return f"{_DROP}."
    if verdict.action == "undecided":
        if job.saved and job.saved.percent < 0:
            return "Judge hpctune on a job of several minutes. If yours are all this short, leave it off."
        return _RUN_AGAIN
    if job.simulated:
        return "Run on real nodes, without --virtual-node: only they can confirm a saving."
    return "Nothing: the next run starts from what this one learned."
