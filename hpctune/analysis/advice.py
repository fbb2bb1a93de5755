"""A job's verdict, with what kept it from being tuned or measured, and what its owner should do next."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from hpctune.analysis.job import JobSummary
from hpctune.analysis.job.power_cap import PowerCap
from hpctune.analysis.verdict import LEARNING_S, Action, Verdict, decide, pace_in_words
from hpctune.model.account import MAX_STUCK_SHARE, MAX_UNMETERED_SHARE
from hpctune.model.notices import NoticeKind
from hpctune.model.outcome import NO_FREQUENCIES, NO_PLAIN_SRUN, NO_PROGRESS, NOT_APPLIED

MIN_RUNTIME_S = 5.0  # In a shorter job hpctune may not find a measure of work that is there.

_DOCTOR = "Run `hpctune doctor` in a job on these nodes: it says how to fix this."
_COUNT_LINES = (
    "If the job prints a line for each step, add `--progress` with a pattern for it, such as "
    "`--progress 'step (\\d+)'`."
)
_PROGRESS = f"{_COUNT_LINES} Or call hpctune_progress once in each step of the main loop."
_ALLOW_PERF = f"{_PROGRESS} Or ask the administrator to allow perf events: `hpctune doctor` says how."
_RUN_AGAIN = "Run for longer, or run again: the next run starts from what this one learned."
_RUN_ONCE_MORE = (
    "Nothing so far points to a saving. Run the job once more, since the next run starts from what this one "
    "learned. If that saves nothing either, leave hpctune off."
)
_TRY_A_LONGER_JOB = (
    "Judge hpctune on a job of several minutes, since its start costs the same in any job. "
    "If yours are all this short, leave it off."
)
_REMOVE_CAUSE = "Remove the cause that the note names, and run the job again."
_DROP = "Take `hpctune run --` out of the job script, or export HPCTUNE_DISABLE=1."
_REAL_NODES = "Run on real nodes, without --virtual-node: only they can confirm these figures."
_REFUSALS: dict[NoticeKind, str] = {
    "no-meter": "the node has no energy meter",
    "no-knobs": "the node's clocks cannot be set",
    "no-rights": "hpctune has no rights to set the node's clocks",
    "not-tuning": "hpctune had to leave the clocks alone",
    "stopped": "tuning stopped before it had begun",
}
_PER_STEP_OBSTACLES = {
    NO_PLAIN_SRUN: "Put `hpctune run --policy per-step --` before srun, with no --cpu-freq or --gpu-freq.",
    NOT_APPLIED: _DOCTOR,
    NO_FREQUENCIES: _DOCTOR,
    NO_PROGRESS: _PROGRESS,
}


class Advice(NamedTuple):
    verdict: Verdict
    next: str


def _advice(action: Action, reason: str, next_step: str) -> Advice:
    return Advice(Verdict(action, reason), next_step)


def advise(job: JobSummary) -> Advice:
    if job.ended_badly:
        return _bad_ending(job)
    if job.power_cap:
        return _under_cap(job, job.power_cap)
    if not job.saved and job.bound_kept is not False and (obstacle := _untuned(job) or _unmeasured(job)):
        return obstacle
    bound_percent = math.inf if job.bound_percent is None else job.bound_percent
    verdict = decide(job.saving, job.tuned_s, job.overhead_percent or 0.0, bound_percent=bound_percent)
    if cause := _cut_short(job):
        # A longer run would meet the same end, and a poor saving says little about a run that was left alone.
        is_firm = verdict.action == "keep" or job.bound_kept is False
        return _advice(
            verdict.action if is_firm else "undecided", f"{verdict.reason}; {cause}", _REMOVE_CAUSE
        )
    if verdict.action != "keep" and job.bound_kept is not False and _is_mostly_uncounted(job):
        reason = f"{verdict.reason}; for most of the job there was nothing to count its progress by"
        return _advice(verdict.action, reason, _how_to_count(job))
    if verdict.action == "undecided" and job.saved and job.saved.percent < 0 and job.tuned_s >= LEARNING_S:
        return Advice(replace(verdict, needs_s=None), _RUN_ONCE_MORE)
    return Advice(verdict, _next_step(job, verdict))


def _bad_ending(job: JobSummary) -> Advice:
    next_step = "Judge hpctune by a run that reaches its end."
    if job.ending == "failed":
        reason = f"the job failed, with exit status {job.exit_status}"
        next_step = "Fix the job, and run it again."
    elif job.ending == "interrupted":
        reason = "the job was stopped by a signal"
    else:
        reason = "the job was killed, so it is not known how it ended"
    obstacle = _untuned(job)
    if obstacle is None:
        return _advice("undecided", reason, next_step)
    if job.tuned_s:
        return _advice("untuned", reason, next_step)
    return _advice(obstacle.verdict.action, f"{obstacle.verdict.reason}; {reason}", obstacle.next)


def _under_cap(job: JobSummary, cap: PowerCap) -> Advice:
    """A cap asks for the least time at that power, so neither the slowdown nor the saving can fail it."""
    the_cap = cap.in_words
    if refusal := _refusal(job):
        return _advice(
            "untuned", f"{refusal.verdict.reason}, so hpctune did not hold {the_cap}", refusal.next
        )
    if cap.mean_w is None:
        reason = f"no power was measured under {the_cap}"
        is_short = job.runtime_s < LEARNING_S and job.energy_j
        return _advice(
            "undecided", reason, "Judge the cap on a job of a minute or more." if is_short else _DOCTOR
        )
    cause = _cut_short(job)
    if job.tuned_nodes < len(job.nodes):
        cause = f"only {job.tuned_nodes} of {job.node_count} nodes were capped"
    drew = f"drew {cap.mean_w:,.0f} W on average"
    if not cap.is_held:
        reason = f"a node {drew}, and was over {the_cap} for {cap.share_over:.0%} of the time"
        if cause:
            return _advice("over-cap", f"{reason}; {cause}", _REMOVE_CAUSE)
        if "power-cap" in job.notice_kinds:
            return _advice("over-cap", reason, "Do as the note on the cap says.")
        return _advice("over-cap", reason, "Raise --power-cap, or run fewer ranks on each node.")
    reason = f"it held {the_cap}, and a node {drew}"
    if job.slowdown:
        reason += f"; the job {pace_in_words(job.slowdown.percent)}"
    if cause:
        return _advice("keep", f"{reason}; {cause}", _REMOVE_CAUSE)
    if job.simulated:
        return _advice("keep", reason, _REAL_NODES)
    if not job.tunable_share:
        return _advice(
            "keep", reason, f"hpctune needs a measure of work to find the fastest clocks. {_PROGRESS}"
        )
    return _advice("keep", reason, "Nothing to do: the cap was held.")


def _refusal(job: JobSummary) -> Advice | None:
    """Why hpctune never held the clocks."""
    if job.first.policy == "monitor":
        return _advice(
            "untuned", "--policy monitor only watches", "Leave out --policy monitor to tune the job."
        )
    if job.tuned_s:
        return None
    if reason := next((why for kind, why in _REFUSALS.items() if kind in job.notice_kinds), None):
        return _advice("untuned", reason, _DOCTOR)
    if not job.tuned_nodes:
        reason = _REFUSALS["not-tuning"] if job.energy_j else "no energy meter could be read"
        return _advice("untuned", reason, _DOCTOR)
    return None


def _untuned(job: JobSummary) -> Advice | None:
    """What kept every clock as it was."""
    if job.changed_clocks:
        return None
    if job.first.policy == "per-step":
        reason = job.first.outcome.remark or "per-step could not keep its record of this step"
        for obstacle, next_step in _PER_STEP_OBSTACLES.items():
            if reason.startswith(obstacle):
                return _advice("untuned", reason, next_step)
        return _advice("undecided", reason, "Run the next step in the same way: it starts from this one.")
    if refusal := _refusal(job):
        return refusal
    if any(region.work_unit for region in job.regions):
        return _advice("untuned", job.first.outcome.remark or _REFUSALS["not-tuning"], _DOCTOR)
    if any(notice.startswith("--progress") for notice in job.notices):
        return _advice("untuned", "--progress could count no steps", _REMOVE_CAUSE)
    if not job.stacks and not any(record.sampler for record in job.records):
        return _advice("untuned", "hpctune could not see which functions the program runs", _ALLOW_PERF)
    if not job.stacks and "sampling" in job.notice_kinds:
        reason = "hpctune got no samples of the program's functions"
        return _advice("untuned", reason, f"Do as the note says. {_PROGRESS}")
    sees_only_programs = all(len(path) == 1 and path[0].startswith("[") for path in job.stacks)
    if _lacks_perf(job) and job.stacks and sees_only_programs:
        reason = "without perf events hpctune cannot see a compiled program's functions"
    elif job.runtime_s - job.suspended_s < MIN_RUNTIME_S:
        next_step = (
            "hpctune tunes jobs of a minute or more. If it cannot count their steps, it needs --progress."
        )
        return _advice("untuned", "the job ended too soon", next_step)
    elif job.work:
        reason = "hpctune counted the program's steps, but not in any function that it could tune"
        return _advice("untuned", reason, _COUNT_LINES)
    else:
        reason = "hpctune found nothing to count the program's progress by"
    return _advice("untuned", reason, _how_to_count(job))


def _lacks_perf(job: JobSummary) -> bool:
    return any(record.sampler == "proc" for record in job.records)


def _is_mostly_uncounted(job: JobSummary) -> bool:
    uncounted_s = sum(job.time_in(region) for region in job.regions if not region.work_unit)
    return uncounted_s > (job.runtime_s - job.suspended_s) / 2


def _how_to_count(job: JobSummary) -> str:
    return _ALLOW_PERF if _lacks_perf(job) else _PROGRESS


def _unmeasured(job: JobSummary) -> Advice | None:
    """Why a tuned job has no saving, where no further run time would give one."""
    if job.first.policy != "guarded":
        next_step = "Run the job again with --policy monitor, then `hpctune compare` the two runs."
        return _advice("undecided", f"--policy {job.first.policy} does not measure what it saves", next_step)
    accounts = [node.account for node in job.nodes.values()]
    if any(account.stuck_s > MAX_STUCK_SHARE * account.seconds for account in accounts):
        reason = "a clock could not be put back, so the saving is not measured"
        return _advice("undecided", reason, "Run `hpctune restore` on that node.")
    if sum(a.unmetered_s for a in accounts) > MAX_UNMETERED_SHARE * sum(a.seconds for a in accounts):
        return _advice("undecided", "the energy meters missed too much of the run", _DOCTOR)
    return None


def _cut_short(job: JobSummary) -> str | None:
    """What ended the tuning, or a part of it, before it could show what it saves."""
    if "stopped" in job.notice_kinds:
        return "tuning stopped early"
    if axes := job.lost_axes:
        clocks = "clocks" if len(axes) > 1 else "clock"
        return f"the {' and '.join(axes)} {clocks} stopped being tuned during the run"
    return None


def _next_step(job: JobSummary, verdict: Verdict) -> str:
    if job.bound_kept is False and job.tuned_s < LEARNING_S and verdict.action != "drop":
        return _TRY_A_LONGER_JOB
    if job.bound_kept is False and verdict.action != "drop":
        if job.slowdown and (job.overhead_percent or 0.0) > job.slowdown.percent / 2:
            return "Most of the slowdown was hpctune's own work. Lower --sample-rate, or leave hpctune off."
        return "If the job must end within its limit, lower --max-slowdown to leave a margin."
    if job.bound_kept is not False and job.tuned_nodes < len(job.nodes):
        return f"Only {job.tuned_nodes} of {job.node_count} nodes were tuned. {_DOCTOR}"
    if verdict.action == "drop":
        return _DROP
    if verdict.action == "undecided":
        return _TRY_A_LONGER_JOB if job.saved and job.saved.percent < 0 else _RUN_AGAIN
    return _REAL_NODES if job.simulated else "Nothing to do: the next run starts from what this one learned."
