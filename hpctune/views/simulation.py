"""The view of `hpctune simulate`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from rich import box
from rich.progress import track
from rich.table import Table

from hpctune.model.text import plain
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.scenario import Conditions
from hpctune.simulation.study import Finding, StudyJob, study
from hpctune.views.console import make_console, print_json
from hpctune.views.units import counted

WORTH_COMPARING_PERCENT = 0.5
SEEDS_PER_STUDY = 1009  # more than a table may have workloads


def report_study(
    jobs: Sequence[StudyJob], options: PolicyOptions, conditions: Conditions, runs: int, as_json: bool
) -> None:
    progress = make_console(stderr=True)
    findings = []
    shown = track(jobs, "Simulating", console=progress, transient=True, disable=not progress.is_terminal)
    for number, job in enumerate(shown):
        seed = conditions.seed * SEEDS_PER_STUDY + number  # else all workloads would share one run of luck
        findings.append(study(job, replace(options, seed=seed), replace(conditions, seed=seed), runs))
    if as_json:
        print_json(
            {
                "simulated": True,
                "policy": options.name,
                "max_slowdown_percent": options.max_slowdown_percent,
                "nodes": conditions.nodes,
                "windows": conditions.turns,
                "surfaces": findings,
            }
        )
        return
    console = make_console()
    console.print(
        f"Simulated: {options.name} on {counted(conditions.nodes, 'node')}, "
        f"{counted(conditions.turns, 'window')}, "
        f"{100 * conditions.noise:g}% noise, {options.max_slowdown_percent:g}% bound"
        + f", run {runs}"
        * (runs > 1),
        style="bold",
    )
    for machine, group in groupby(sorted(findings, key=lambda each: each.machine), lambda each: each.machine):
        console.print()
        console.print(_table(machine, list(group), options.max_slowdown_percent))
    console.print(
        "\nWhole runs, learning included, against the highest clocks.\n"
        "Best fixed is the best single setting within the bound; a mix can beat it."
    )
    if any(finding.slowdown_percent > options.max_slowdown_percent for finding in findings):
        console.print("! marks a run over the bound.")


def _table(machine: str, findings: list[Finding], bound_percent: float) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(plain(machine) or "workload", overflow="fold")
    for heading in ("saving", "slowdown", "best fixed", "share of it"):
        table.add_column(heading, justify="right", no_wrap=True)

    def add_row(name: str, some: list[Finding], style: str = "") -> None:
        saving, slowdown, best = (
            round(fmean(getattr(finding, figure) for finding in some), 6)
            for figure in ("saving_percent", "slowdown_percent", "best_saving_percent")
        )
        share = f"{saving / best:z.0%}" if best >= WORTH_COMPARING_PERCENT else "-"
        mark = "! " if slowdown > bound_percent else ""
        table.add_row(name, f"{saving:z.1f}%", f"{mark}{slowdown:z.1f}%", f"{best:z.1f}%", share, style=style)

    for finding in findings:
        add_row(plain(finding.workload), [finding])
    if len(findings) > 1:
        add_row("mean", findings, "bold")
    return table
