"""A job's verdict, with what kept it from being tuned or measured, and what its owner should do next."""

from typing import NamedTuple

from hpctune.analysis.job import JobSummary
from hpctune.analysis.verdict import LEARNING_S, PROMISING_PERCENT, Verdict, decide
from hpctune.model.account import MAX_STUCK_SHARE, MAX_UNMETERED_SHARE
from hpctune.model.notices import NoticeKind
from hpctune.model.outcome import WIDER_BOUND_PERCENT

_DOCTOR = "Run `hpctune doctor` in a job on these nodes: it says how to fix this."
_MARK = "Mark one step of the main loop as a region: docs/marks.md shows how."
_RUN_AGAIN = "Run for longer, or run again: the next run starts from what this one learned."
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
    if not job.saved and (obstacle := _untuned(job) or _unmeasured(job)):
        return obstacle
    forecast = job.first.outcome.forecast
    # What tuning would save, had it not stopped or left nodes out, is no promise for the next run.
    promise = forecast.within_bound * (job.tuned_share or 0.0) if forecast else None
    verdict = decide(job.saving, job.tuned_s, job.overhead_percent or 0.0, promise)
    if verdict.action == "undecided" and (cause := _cut_short(job)):
        return Advice(Verdict("undecided", f"{verdict.reason}; {cause.verdict.reason}"), cause.next)
    return Advice(verdict, _next_step(job, verdict))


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
    if job.exit_status and is_short:
        return untuned(
            f"the job failed first, with exit status {job.exit_status}", "Fix the job, and run it again."
        )
    if not job.stacks and not any(record.sampler for record in job.records):
        return untuned("hpctune could not see which functions the program runs", _DOCTOR)
    if not job.stacks and "sampling" in job.notice_kinds:
        return untuned("hpctune got no look at the program's functions", "Do as the note says.")
    if is_short:
        return untuned("the job ended too soon", "Give hpctune a job that runs for a minute or more.")
    if not job.regions:
        return untuned("no function runs for the 100 ms at a time that it takes to tune one", _MARK)
    if not any(region.work_unit for region in job.regions):
        return untuned("hpctune found nothing to count the program's progress by", _MARK)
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
    """What a longer run of the same kind would only repeat."""
    if "stopped" in job.notice_kinds:
        return Advice(Verdict("undecided", "tuning stopped early"), "Remove the cause that the note names.")
    if job.exit_status and job.runtime_s < LEARNING_S:
        reason = f"the job failed, with exit status {job.exit_status}"
        return Advice(Verdict("undecided", reason), "Fix the job, and run it again.")
    return None


def _next_step(job: JobSummary, verdict: Verdict) -> str:
    bound, forecast = job.first.max_slowdown_percent, job.first.outcome.forecast
    if verdict.action != "undecided" and "stopped" in job.notice_kinds:
        return "Tuning stopped early. Remove the cause that the note names, and judge again."
    if job.tuned_nodes < len(job.nodes):
        return f"Only {job.tuned_nodes} of {job.node_count} nodes were tuned. {_DOCTOR}"
    if verdict.action == "undecided":
        return _RUN_AGAIN
    wider = f"--max-slowdown {WIDER_BOUND_PERCENT:g}"
    gains = forecast and bound < WIDER_BOUND_PERCENT and forecast.within_wider_bound - forecast.within_bound
    if verdict.action == "drop":
        drop = "Take `hpctune run --` out of the job script, or export HPCTUNE_DISABLE=1"
        if (
            forecast
            and gains
            and forecast.within_wider_bound - (job.overhead_percent or 0) >= PROMISING_PERCENT
        ):
            return f"{drop}. Or try {wider}."
        return f"{drop}."
    if job.simulated:
        return "Run on real nodes, without --virtual-node: only they can confirm a saving."
    if job.slowdown and job.slowdown.low > bound:
        return f"The slowdown was over its limit of {bound:g}%: lower --max-slowdown to make up for it."
    if gains and gains >= 1:
        return f"If the job may take longer, try {wider}."
    return "Nothing: the next run starts from what this one learned."
