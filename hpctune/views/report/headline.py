"""The report's first screen, as plain words: the verdict, energy, saving, slowdown and the next step."""

import os
import shlex
import time

from hpctune.analysis.advice import advise
from hpctune.analysis.job import JobSummary
from hpctune.model.text import plain
from hpctune.views import units, words
from hpctune.views.layout import Answer
from hpctune.views.tariff import Tariff

MAX_NOTICES = 6
NOTABLE_SHARE = 0.05  # of a job's time
SIMULATED_WARNING = "Simulated: this ran on the virtual node. No figure here comes from hardware."


def verdict(job: JobSummary) -> str:
    sentence = words.verdict_sentence(advise(job).verdict)
    return units.marked(sentence.removesuffix("."), job.simulated) + "."


def title(job: JobSummary) -> str:
    """The command, with absolute paths cut to their last part: they would fill the line."""
    command = [os.path.basename(word) or word if word.startswith("/") else word for word in job.first.command]
    return plain(shlex.join(command)) or "(no command recorded)"


def state(job: JobSummary) -> str:
    if not job.finished:
        return "still running" if job.is_running(time.time()) else "cut short"
    if job.ending == "failed":
        return f"failed with exit status {job.exit_status}"
    if job.ending == "interrupted":
        return "stopped by a signal"
    if job.ending == "unknown":
        return "killed, end unknown"
    if job.ranks_without_status:
        return f"finished (exit status of {units.counted(job.ranks_without_status, 'rank')} not seen)"
    return "finished"


def subtitle(job: JobSummary) -> str:
    ranks, observed = job.rank_count + job.missing.ranks, job.observed_rank_count
    parts = [
        f"job {job.first.job_id}" if job.first.job_id else "",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started_unix_s)),
        units.counted(job.node_count, "node"),
        units.counted(ranks, "rank") + (f" ({observed:,} observed)" if ranks > 1 or not observed else ""),
        words.policy(job.first.policy),
        state(job),
    ]
    return plain(", ".join(filter(None, parts)))


def first_screen(job: JobSummary, tariff: Tariff, replaced_runs: int) -> list[Answer]:
    found = [*figures(job, tariff), _origin(job), Answer("Next", advise(job).next)]
    return [answer for answer in found if answer.text] + [
        Answer("Note", n) for n in _notes(job, replaced_runs)
    ]


def figures(job: JobSummary, tariff: Tariff) -> list[Answer]:
    left_out = f"with {units.duration(job.suspended_s)} suspended" if job.suspended_s else ""
    found = [
        _energy(job),
        Answer("Cost", tariff.describe(job.energy_j), "of that metered energy"),
        _power_cap(job),
        _saved(job, tariff),
        _slowdown(job),
        _model(job),
        Answer("Time", units.duration(job.runtime_s), left_out),
        _work(job),
        _tuned(job),
        _overhead(job),
    ]
    return [
        answer._replace(text=units.marked(answer.text, job.simulated and answer.text != units.NOT_MEASURED))
        for answer in found
        if answer.text
    ]


def _energy(job: JobSummary) -> Answer:
    if job.energy_j is None:
        return Answer("Energy", units.NOT_MEASURED)
    text = f"{units.joules(job.energy_j)} = {units.watt_hours(job.energy_j)}"
    detail = f"covers {plain(job.coverage)}"
    if job.metered_nodes < job.node_count:
        detail += f" on {job.metered_nodes} of {job.node_count} nodes"
    detail += words.with_host_share(job)
    if any(record.energy_partial for record in job.records):
        detail += "; some of it was not metered"
    return Answer("Energy", f"at least {text}" if job.energy_partial else text, detail)


def _power_cap(job: JobSummary) -> Answer:
    if job.power_cap is None:
        return Answer("Power", "")
    detail = f"the mean while capped, counting {job.offset_w:.0f} W per node for parts that no meter covers"
    return Answer("Power", words.power_under_cap(job.power_cap), detail if job.offset_w else "")


def _saved(job: JobSummary, tariff: Tariff) -> Answer:
    if job.saved is None:
        return Answer("Saved", units.NOT_MEASURED)
    parts = []
    if job.saved_j is not None and job.saved_j > 0:
        parts += [f"about {units.joules(job.saved_j)}", tariff.describe(job.saved_j)]
    parts.append("net of the cost of learning" if job.is_format_1 else "net of learning and overhead")
    if job.offset_w:
        source = plain(job.offset_source)
        parts.append(f"counting {job.offset_w:.0f} W per node ({source}) for parts that no meter covers")
    return Answer("Saved", words.saving(job.saved), ", ".join(filter(None, parts)))


def _slowdown(job: JobSummary) -> Answer:
    if job.slowdown is None:
        return Answer("Slowdown", units.NOT_MEASURED)
    detail = ""
    if job.power_cap:
        detail = "what the cap cost, against the same work with no cap; --max-slowdown does not apply"
    elif job.bound_percent is not None:
        detail = f"{'within' if job.bound_kept else 'over'} the limit of {job.bound_percent:g}%"
    return Answer("Slowdown", units.interval(job.slowdown), detail)


def _model(job: JobSummary) -> Answer:
    text = words.modelled(*job.modelled_saving) if job.modelled_saving else ""
    return Answer("Model", text, "by the virtual node's own model, which knows what the work costs untuned")


def _work(job: JobSummary) -> Answer:
    if (work := job.work) is None:
        return Answer("Work", "")
    detail = {
        "job": "over the whole job, start-up included",
        "loop": "the rate and the joules are those of the loop alone, without start-up",
        "regions": "estimated from the stretches that hpctune counted; time outside regions is left out",
    }[work.stretch]
    return Answer("Work", words.steps(work, job.energy_partial), detail)


def _tuned(job: JobSummary) -> Answer:
    if not job.changed_clocks or job.tuned_share is None:
        return Answer("Tuned", "")
    share, detail = job.tuned_share, ""
    if job.needs_work and job.tunable_share < share - NOTABLE_SHARE:
        share = job.tunable_share
        detail = (
            f"hpctune controlled the clocks for {job.tuned_share:.0%} of it, "
            "but can tune only the functions whose progress it can count"
        )
    text = f"{share:.0%} of the job's time"
    if job.tuned_nodes < job.node_count:
        text += f", on {job.tuned_nodes:,} of {job.node_count:,} nodes"
    return Answer("Tuned", text, detail)


def _overhead(job: JobSummary) -> Answer:
    if job.overhead_percent is None or job.overhead_percent > 100:
        return Answer("Overhead", units.NOT_MEASURED)
    time_kind = "CPU time" if job.is_format_1 else "time"
    return Answer("Overhead", f"hpctune's own work took {job.overhead_percent:.2f}% of the job's {time_kind}")


def _origin(job: JobSummary) -> Answer:
    outcome = job.first.outcome
    if not (outcome.case and job.changed_clocks):
        return Answer("Started", "")
    if outcome.earlier_runs:
        text = f"from what it learned in {units.counted(outcome.earlier_runs, 'earlier run')} of this input"
    elif outcome.started_from:
        text = "from the clocks that suited another input of this program"
    else:
        text = "with nothing learned yet"
    return Answer("Started", text, f'`hpctune learned` lists this input as "{plain(outcome.case)}"')


def shortfalls(job: JobSummary) -> list[str]:
    """What makes the folder less than the whole job."""
    found = []
    if state(job) == "cut short":
        unfinished = units.counted(len({r.node for r in job.records if not r.finished}), "node")
        found.append(
            f"{unfinished} left no final record, as after a SIGKILL: the last seconds may be missing."
        )
    if job.missing.nodes:
        found.append(
            f"Only {len(job.nodes):,} of {job.node_count:,} nodes wrote to this folder: "
            f"{words.missing_nodes(job)} did not."
            + (" A missing node counts as saving nothing." if job.saved else "")
        )
    elif job.missing.ranks:
        found.append(
            f"{units.counted(job.missing.ranks, 'rank')} ran without hpctune, or with another --out."
        )
    if job.suspended_s:
        found.append(
            f"The job was suspended for {units.duration(job.suspended_s)}, "
            "which is left out of the regions and the saving."
        )
    if lost := sum(record.rows_lost for record in job.records):
        found.append(
            f"The logs lost {units.counted(lost, 'row')} while the folder could not be written. "
            "Power over time has a gap there; the totals do not."
        )
    if thinned := sum(record.ranks_thinned for record in job.records):
        found.append(f"To save space, the log of regions over time dropped {units.counted(thinned, 'rank')}.")
    return found


def _notes(job: JobSummary, replaced_runs: int) -> list[str]:
    found, notices = shortfalls(job), job.notices
    for notice, count in notices.most_common(MAX_NOTICES):
        found.append(plain(notice) + (f" ({units.counted(count, 'node')})" if len(job.nodes) > 1 else ""))
    if len(notices) > MAX_NOTICES:
        found.append(f"--json lists {units.counted(len(notices) - MAX_NOTICES, 'more notice')}.")
    if replaced_runs:
        found.append(f"The folder also holds {units.counted(replaced_runs, 'older run')}, under earlier/.")
    return found
