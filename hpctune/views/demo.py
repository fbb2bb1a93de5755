"""The demonstration: a progress display, then both reports."""

import shlex
import time
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from hpctune.analysis.phases.labelling import find_phases
from hpctune.model.text import plain
from hpctune.simulation.virtual.demo import run_demo
from hpctune.store.run_folder.reader import open_run
from hpctune.views.console import make_console
from hpctune.views.phases.terminal import print_phases
from hpctune.views.report.outputs import Outputs, report_one
from hpctune.views.tariff import Tariff

PHASE_ROWS = 6


def show_demo(folder: Path, seconds: float, json: bool, gpu: bool) -> None:
    aside = make_console(stderr=True)
    what = (
        "a training loop on the virtual GPU node" if gpu else "a program with two regions on the virtual node"
    )
    aside.print(f"Tuning {what}, for about {seconds:g} s.")
    columns = TextColumn("{task.description:<14}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=aside, transient=True, refresh_per_second=2) as progress:
        task, started_s = progress.add_task("starting", total=seconds), time.monotonic()
        for region in run_demo(folder, seconds, gpu):
            progress.update(task, description=region, completed=time.monotonic() - started_s)
    if json:
        report_one(open_run(folder), Tariff(), Outputs(json=True))
        return
    console, name = make_console(), plain(shlex.quote(str(folder)))
    console.print(f"\n$ hpctune report {name}", style="bold")
    report_one(open_run(folder), Tariff(), Outputs())
    console.print(f"\n$ hpctune phases {name}", style="bold")
    print_phases(find_phases(folder), max_rows=PHASE_ROWS)
    console.print("\nFor a job of your own: srun hpctune run -- ./app", style="bold")
