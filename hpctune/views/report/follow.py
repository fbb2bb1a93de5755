"""Watches a running job's folder until the job ends."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live

from hpctune.analysis.job.summary import STALE_AFTER_S, JobSummary
from hpctune.store.run_folder.reader import Run, open_run
from hpctune.views import drawing, units, words
from hpctune.views.layout import Answer
from hpctune.views.report import headline
from hpctune.views.tariff import Tariff

PERIOD_S = 2.0


def updates(folder: Path, sleep: Callable[[float], None] = time.sleep) -> Iterator[JobSummary]:
    """The job each time its records change, until it ends or its agents fall silent."""
    seen_s, quiet_s = None, 0.0
    while quiet_s < STALE_AFTER_S:
        began_s = time.monotonic()
        job = JobSummary(open_run(folder).records())
        # Nodes' clocks may differ from this one, so only a long silence is judged by them.
        if job.finished or not job.is_running(time.time() - 10 * STALE_AFTER_S):
            return
        progress_s = sum(record.runtime_s for record in job.records)
        if progress_s != seen_s:
            seen_s, quiet_s = progress_s, 0.0
            yield job
        pause_s = max(PERIOD_S, 4 * (time.monotonic() - began_s))  # Spare a shared file system.
        sleep(pause_s)
        quiet_s += pause_s


def follow(folder: Path, console: Console, tariff: Tariff) -> Run:
    """The run once it has ended. Until then, figures that renew themselves, or a line at a time in a file."""
    if not console.is_terminal:
        for job in updates(folder):
            console.print(_progress_line(job), soft_wrap=True)
        return open_run(folder)
    with Live(console=console, auto_refresh=False, transient=True) as live:
        for job in updates(folder):
            top = Answer("Following", headline.title(job), headline.subtitle(job))
            leave = Answer("", "Ctrl-C stops following, and leaves the job running.")
            live.update(drawing.answer_grid([top, *headline.figures(job, tariff), leave]), refresh=True)
    return open_run(folder)


def _progress_line(job: JobSummary) -> str:
    saving = words.saving(job.saved) if job.saved else units.NOT_MEASURED
    line = f"{units.duration(job.runtime_s)}: energy {units.joules(job.energy_j)}, saved {saving}"
    return units.marked(line, job.simulated)
