"""The report's first screen, as plain words: energy, saving, slowdown and the next step."""

import os
import shlex
import time
from typing import NamedTuple

from hpctune.analysis.advice import advise
from hpctune.analysis.job import Job, Measured, virtual_percentages
from hpctune.model.text import plain
from hpctune.views import units
from hpctune.views.tariff import Tariff

MAX_NOTICES = 6
SIMULATED_WARNING = "Simulated: this ran on the virtual node. No figure here comes from hardware."


class Answer(NamedTuple):
    question: str
    text: str
    detail: str = ""


def title(job: Job) -> str:
    """The command, with absolute paths cut to their last part: they would fill the line."""
    words = [os.path.basename(word) or word if word.startswith("/") else word for word in job.first.command]
    return plain(shlex.join(words)) or "(no command recorded)"


def state(job: Job) -> str:
    if not job.finished:
        return "still running" if job.is_running(time.time()) else "cut short"
    return f"exit status {job.exit_status}" if job.exit_status else "finished"


def subtitle(job: Job) -> str:
    parts = [
        f"job {job.first.job_id}" if job.first.job_id else "",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started_unix_s)),
        units.counted(job.node_count, "node"),
        units.counted(job.rank_count, "rank"),
        f"{job.first.policy} policy",
        state(job),
    ]
    return plain(", ".join(filter(None, parts)))


def first_screen(job: Job, tariff: Tariff, earlier_runs: int) -> list[Answer]:
    advice = advise(job)
    found = figures(job, tariff)
    if advice.why:
        lack = "No sure saving" if job.saving else "No saving was measured"
        found.append(Answer("Why", f"{lack}: {plain(advice.why).rstrip('.')}."))
    return [
        *found,
        Answer("Next", advice.next),
        *(Answer("Note", note) for note in _notes(job, earlier_runs)),
    ]


def figures(job: Job, tariff: Tariff) -> list[Answer]:
    overhead = job.overhead_percent
    bound = f"the bound was {job.first.max_slowdown_percent:g}%" if job.first.policy == "guarded" else ""
    found = [
        _energy(job),
        Answer("Cost", cost := tariff.describe(job.energy_j), "of that metered energy" if cost else ""),
        _estimate("Saved", job.saving, job, _saving_detail(job, tariff)),
        _estimate("Slowdown", job.slowdown, job, bound),
        Answer(
            "Time",
            units.duration(job.runtime_s),
            "" if overhead is None else f"hpctune's own CPU time was {overhead:.2f}% of the job's",
        ),
        _virtual_account(job),
    ]
    return [
        answer._replace(text=units.marked(answer.text, job.simulated and answer.text != units.NOT_MEASURED))
        for answer in found
        if answer.text
    ]


def _energy(job: Job) -> Answer:
    if job.energy_j is None:
        return Answer("Energy", units.NOT_MEASURED)
    text = f"{units.joules(job.energy_j)} = {units.kwh(job.energy_j)}"
    detail = f"covers {plain(job.coverage)}"
    if job.metered_nodes < job.node_count:
        detail += f" on {job.metered_nodes} of {job.node_count} nodes"
    if any(record.energy_partial for record in job.records):
        detail += "; a meter was unreadable or had gaps"
    return Answer("Energy", f"at least {text}" if job.energy_partial else text, detail)


def _estimate(question: str, measured: Measured | None, job: Job, detail: str) -> Answer:
    if measured is None:
        return Answer(question, units.NOT_MEASURED)
    if measured.nodes < len(job.nodes):
        detail = "; ".join(filter(None, [f"on {measured.nodes} of {job.node_count} nodes", detail]))
    return Answer(question, units.interval(measured.estimate), detail)


def _saving_detail(job: Job, tariff: Tariff) -> str:
    parts = []
    if job.saved_j is not None and job.saved_j > 0:
        parts += [f"about {units.joules(job.saved_j)}", tariff.describe(job.saved_j)]
    parts.append("learning included")
    if offset_w := job.first.power_offset_w:
        parts.append(f"counting {offset_w:.0f} W a node unmetered ({plain(job.first.power_offset_source)})")
    return ", ".join(filter(None, parts))


def _virtual_account(job: Job) -> Answer:
    book = job.virtual
    if not book or not (own := virtual_percentages(book)):
        return Answer("Model", "")
    return Answer(
        "Model",
        "saved {:z.1f}%, slowdown {:z.1f}%".format(*own),
        f"the virtual node's own account: {units.joules(book.energy_j)} in {units.duration(book.time_s)}, "
        f"against {units.joules(book.untuned_energy_j)} in {units.duration(book.untuned_time_s)} untuned; "
        f"the saving also counts {book.unmetered_w:.0f} W unmetered",
    )


def shortfalls(job: Job) -> list[str]:
    """What makes the folder less than the whole job."""
    found = []
    if state(job) == "cut short":
        unfinished = units.counted(len({r.node for r in job.records if not r.finished}), "node")
        found.append(
            f"{unfinished} left no final record, as after a SIGKILL: the last seconds may be missing."
        )
    if len(job.nodes) < job.node_count:
        found.append(f"Only {len(job.nodes)} of {job.node_count} nodes wrote to this folder.")
    if lost := sum(record.rows_lost for record in job.records):
        found.append(
            f"{units.counted(lost, 'row')} of the logs were lost while the folder could not be written."
        )
    if thinned := sum(record.ranks_thinned for record in job.records):
        found.append(f"To stay small, the timeline stopped following {units.counted(thinned, 'rank')}.")
    return found


def _notes(job: Job, earlier_runs: int) -> list[str]:
    found, notices = shortfalls(job), job.notices
    for notice, count in notices.most_common(MAX_NOTICES):
        found.append(plain(notice) + (f" ({units.counted(count, 'node')})" if len(job.nodes) > 1 else ""))
    if len(notices) > MAX_NOTICES:
        found.append(f"--json lists {units.counted(len(notices) - MAX_NOTICES, 'more notice')}.")
    if earlier_runs:
        found.append(f"The folder also holds {units.counted(earlier_runs, 'earlier run')}, under earlier/.")
    return found
