"""The view of `hpctune simulate`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import TypeVar

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import track
from rich.table import Table

from hpctune.model.text import plain
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cap_study import CapFinding, cap_study
from hpctune.simulation.scenario import Conditions
from hpctune.simulation.study import Finding, StudyJob, study
from hpctune.views.console import make_console, print_json
from hpctune.views.units import counted

WORTH_COMPARING_PERCENT = 0.5
SEEDS_PER_STUDY = 1009  # more than a table may have workloads
WIDEST_TABLE = 1000
CAP_NOTES = [
    "Over cap is the share of 10 s spans whose mean power is more than 2% above the cap.",
    "Best clocks is the least slowdown under the cap; - means that no clocks meet it.",
]
EQUAL_CAPS_NOTE = "Equal caps is the same, if no node could pass its spare watts to another."


Found = TypeVar("Found", Finding, CapFinding)


def report_study(
    jobs: Sequence[StudyJob], options: PolicyOptions, conditions: Conditions, runs: int, as_json: bool
) -> None:
    cap_w, bound_percent = options.power_cap_w, options.max_slowdown_percent
    findings: list[Finding] | list[CapFinding]
    if cap_w:
        findings = _findings(cap_study, jobs, options, conditions, runs)
        tables = [_cap_table(machine, some, conditions.nodes) for machine, some in _by_machine(findings)]
        notes = CAP_NOTES if conditions.nodes == 1 else [*CAP_NOTES, EQUAL_CAPS_NOTE]
    else:
        findings = _findings(study, jobs, options, conditions, runs)
        tables = [_table(machine, some, bound_percent) for machine, some in _by_machine(findings)]
        notes = ["Best fixed is what the best constant clocks save within the bound; a mix can beat it."]
        if any(finding.slowdown_percent > bound_percent for finding in findings):
            notes.append("! marks a run over the bound.")
    if as_json:
        print_json(
            {
                "simulated": True,
                "policy": options.name,
                "max_slowdown_percent": None if cap_w else bound_percent,
                "power_cap_w": cap_w,
                "nodes": conditions.nodes,
                "windows": conditions.turns,
                "surfaces": findings,
            }
        )
        return
    facts = [
        f"{options.name} on {counted(conditions.nodes, 'node')}",
        counted(conditions.turns, "window"),
        f"{100 * conditions.noise:g}% noise",
        f"{cap_w:g} W cap" if cap_w else f"{bound_percent:g}% bound",
    ]
    if runs > 1:
        facts.append(f"run {runs}")
    console = make_console()
    console.print(f"Simulated: {', '.join(facts)}", style="bold")
    for table in tables:
        console.print()
        console.print(_with_whole_words(table, console), crop=False)
    console.print(
        "\n".join(
            ["\nFigures are for whole runs, learning included, against runs at the highest clocks.", *notes]
        )
    )


def _findings(
    examine: Callable[[StudyJob, PolicyOptions, Conditions, int], Found],
    jobs: Sequence[StudyJob],
    options: PolicyOptions,
    conditions: Conditions,
    runs: int,
) -> list[Found]:
    progress, findings = make_console(stderr=True), []
    shown = track(jobs, "Simulating", console=progress, transient=True, disable=not progress.is_terminal)
    for number, job in enumerate(shown):
        # Each workload gets its own seed, or all would share one run of luck.
        seed = conditions.seed * SEEDS_PER_STUDY + number
        findings.append(examine(job, replace(options, seed=seed), replace(conditions, seed=seed), runs))
    return findings


def _by_machine(findings: list[Found]) -> list[tuple[str, list[Found]]]:
    ordered = sorted(findings, key=lambda each: each.machine)
    return [(machine, list(some)) for machine, some in groupby(ordered, lambda each: each.machine)]


def _empty_table(machine: str, headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(plain(machine) or "workload", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _with_whole_words(table: Table, console: Console) -> Table:
    """A name wraps between its words. A word that is too long for that makes the table wider."""
    names = [str(name) for name in (table.columns[0].header, *table.columns[0].cells)]
    longest_word = max((cell_len(word) for name in names for word in name.split()), default=0)
    unwrapped = console.measure(table, options=console.options.update_width(WIDEST_TABLE)).maximum
    if (needed := unwrapped - max(map(cell_len, names)) + longest_word) > console.width:
        table.width = needed
    return table


def _cap_table(machine: str, findings: list[CapFinding], nodes: int) -> Table:
    headings = ["mean power", "over cap", "slowdown", "best clocks"]
    table = _empty_table(machine, [*headings, "equal caps"] if nodes > 1 else headings)
    for each in findings:
        slowdowns = [each.slowdown_percent, each.best_slowdown_percent]
        if nodes > 1:
            slowdowns.append(each.equal_caps_slowdown_percent)
        shown = ["-" if percent is None else f"{percent:z.1f}%" for percent in slowdowns]
        table.add_row(plain(each.workload), f"{each.mean_w:.0f} W", f"{each.share_over:.1%}", *shown)
    return table


def _table(machine: str, findings: list[Finding], bound_percent: float) -> Table:
    table = _empty_table(machine, ["saving", "slowdown", "best fixed", "share of it"])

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
