"""A job's phases in the terminal: a power plot with the phases marked, and their tables."""

from collections.abc import Iterator
from itertools import cycle, groupby, pairwise
from string import ascii_letters
from typing import Any

import numpy as np
from rich.cells import set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hpctune.model.text import plain
from hpctune.phases.job import JobPhases, NodePhases
from hpctune.phases.naming.regions import run_edges
from hpctune.phases.segmentation.merging import prefix_sums
from hpctune.phases.series import Floats
from hpctune.phases.table import IDLE, UNKNOWN
from hpctune.views.console import make_console
from hpctune.views.units import counted, joules, share, significant

# Okabe and Ito's colours, which colour-blind readers can tell apart, then two more.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#c9bd2a", "#8c6bb1", "#66c2a5")
GREYS = {IDLE: "#999999", UNKNOWN: "#666666"}
NAMED_BY = {
    "regions": "Named from the sampled regions and functions",
    "likeness": "No model: phases that look alike share a letter",
    "model": "Named by the model",
}
PLOT_ROWS = 8
BLOCKS = " ▁▂▃▄▅▆▇█"
MIN_NAME_CELLS = 5
MIN_NAMED_SHARE = 0.2  # of the main label's time, for another to share its name under the plot
MAX_ROWS = 20
MAX_OUTLIERS = 10


def as_json(job: JobPhases) -> dict[str, Any]:
    return {
        "simulated": job.simulated,
        "named_by": job.named_by,
        "phases": job.phases,
        "labels": job.totals,
        "traces": [node.summary for node in job.nodes],
        "outliers": job.outliers,
        "notices": job.notices,
    }


def label_colours(job: JobPhases) -> dict[str, str]:
    names = dict.fromkeys([total.label for total in job.totals] + [phase.label for phase in job.phases])
    labels = [label for label in names if label not in GREYS]
    return dict(zip(labels, cycle(COLOURS))) | GREYS


def title(job: JobPhases) -> str:
    return f"{'Simulated phases' if job.simulated else 'Phases'} of {plain(job.source)}"


def plural(job: JobPhases) -> str:
    return "series" if job.of_series else "nodes"


def print_phases(job: JobPhases, console: Console | None = None, max_rows: int | None = MAX_ROWS) -> None:
    console = console or make_console()
    console.print(Text(title(job), "bold"))
    if node := job.typical:
        colours = label_colours(job)
        console.print(_description(job, node))
        console.print()
        for line in power_plot(node, colours, console.width, console.options.ascii_only):
            console.print(line, no_wrap=True, crop=True)
        console.print()
        console.print(_phase_table(node, colours, max_rows))
        if max_rows is not None and len(node.phases) > max_rows:
            console.print(
                f"and {len(node.phases) - max_rows:,} more: --all lists them, and --export saves them",
                style="dim",
            )
        if node.recorded_totals or len(job.totals) < len(job.phases):
            console.print()
            console.print(_totals_table(job, colours, max_rows))
        _print_outliers(job, console)
    for notice in job.notices:
        console.print(plain(notice), style="yellow")


def _description(job: JobPhases, node: NodePhases) -> str:
    summary = node.summary
    where = (
        f"{len(job.nodes):,} {plural(job)}; {plain(summary.node)} is the typical one\n"
        if len(job.nodes) > 1
        else ""
    )
    loop = summary.iteration
    looping = (
        f"\nAn iteration takes {significant(loop.period_s, 3)} s, and there are about {loop.count:,}"
        if loop
        else ""
    )
    samples = counted(summary.samples, "simulated sample" if job.simulated else "sample")
    read = f"{samples} over {_seconds(summary.duration_s)}, mean {node.mean_w:,.2f} W"
    return f"{where}{read}\n{NAMED_BY[job.named_by]}{looping}"


def plot_columns(width: int) -> int:
    return max(width - 10, 10)


def bars(shares: Floats, ticks: list[str], styles: list[str], ascii_only: bool) -> Iterator[Text]:
    """A bar chart with a line for each tick, from the top down. A share of 1 fills its column."""
    blocks = " ...::###" if ascii_only else BLOCKS
    eighths = np.maximum(np.rint(shares * len(ticks) * 8), 1).astype(int)
    for row, tick in zip(reversed(range(len(ticks))), ticks, strict=True):
        fills = zip(np.clip(eighths - 8 * row, 0, 8), styles, strict=True)
        yield Text.assemble((f"{tick:>9} ", "dim"), *((blocks[fill], style) for fill, style in fills))


def power_plot(node: NodePhases, colours: dict[str, str], width: int, ascii_only: bool) -> Iterator[Text]:
    """Bars of mean power in each phase's colour, over a strip of names that needs no colour."""
    mark, rule = "|-" if ascii_only else "├─"
    columns = plot_columns(width)
    end_s = node.phases[-1].end_s
    edges_s = np.linspace(0, end_s, columns + 1)
    energy_j = np.cumsum([0, *(node.curve_w * np.diff(node.curve_s, append=end_s))])
    knots_s = [*node.curve_s, end_s]
    watts = np.diff(np.interp(np.linspace(knots_s[0], end_s, columns + 1), knots_s, energy_j))
    watts *= columns / (end_s - knots_s[0])
    labels, names = _column_labels(node, edges_s)

    top = watts.max()
    bottom = watts.min() - max(np.ptp(watts) / 6, 0.02 * abs(top))
    bottom = max(bottom, 0) if watts.min() >= 0 else bottom
    ticks = [_watts(top), *[""] * (PLOT_ROWS - 2), _watts(bottom)]
    yield from bars(
        (watts - bottom) / (top - bottom or 1), ticks, [colours[each] for each in labels], ascii_only
    )
    runs = [(label, len(list(group))) for label, group in groupby(names)]
    names_fit = 2 * sum(cells >= MIN_NAME_CELLS for _, cells in runs) > len(runs)
    letters = dict(zip(dict.fromkeys(names), cycle(ascii_letters)))
    if all(len(label) == 1 or label == IDLE for label in letters):
        letters = {label: "." if label == IDLE else plain(label)[0] for label in letters}
    strip = Text(" " * 10)
    for label, cells in runs:
        marks = (
            set_cell_size(mark + plain(label) + rule * cells, cells) if names_fit else letters[label] * cells
        )
        strip.append(marks, colours.get(label, ""))
    yield strip
    yield Text(f"{'':10}0{_seconds(end_s):>{columns - 1}}", "dim")
    if not names_fit:
        keys = [
            Text(f"{key} {plain(label)}  ", colours.get(label, ""))
            for label, key in letters.items()
            if key != label
        ]
        yield from _wrapped(keys, width)


def _column_labels(node: NodePhases, edges_s: Floats) -> tuple[list[str], list[str]]:
    """For each column, the label with the most time in it, and the name to write under it.

    Where phases alternate faster than the columns, the whole stretch gets one name: `a + b`.
    """
    labels, code = np.unique([phase.label for phase in node.phases], return_inverse=True)
    knots_s = np.array([0, *(phase.end_s for phase in node.phases)])
    time_s = np.array(
        [
            np.diff(np.interp(edges_s, knots_s, prefix_sums(np.where(code == index, np.diff(knots_s), 0.0))))
            for index in range(len(labels))
        ]
    )
    main = [str(label) for label in labels[time_s.argmax(axis=0)]]
    crowded = np.diff(np.searchsorted(knots_s[1:-1], edges_s)) > 1
    names = main.copy()
    for start, end in pairwise(run_edges(crowded.astype(np.intp)).tolist()):
        if crowded[start] and end - start > 1:
            spent_s = time_s[:, start:end].sum(axis=1)
            large = labels[spent_s >= MIN_NAMED_SHARE * spent_s.max()]
            name = " + ".join(sorted({part for label in large for part in str(label).split(" + ")}))
            names[start:end] = [name] * (end - start)
    return main, names


def _wrapped(keys: list[Text], width: int) -> list[Text]:
    lines: list[Text] = []
    for key in keys:
        if not lines or lines[-1].cell_len + key.cell_len > width:
            lines.append(Text(" " * 10))
        lines[-1].append(key)
    return lines


def _table(*headers: str) -> Table:
    columns = [
        Column(header, overflow="fold")
        if header in ("label", "all nodes", "all series")
        else Column(header, justify="right", no_wrap=True)
        for header in headers
    ]
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def _phase_table(node: NodePhases, colours: dict[str, str], max_rows: int | None) -> Table:
    has_confidence = any(phase.confidence is not None for phase in node.phases)
    confidence_column = ["confidence"] if has_confidence else []
    table = _table("start", "duration", "label", *confidence_column, "power", "energy", "share")
    total_j = sum(phase.energy_j for phase in node.phases)
    for phase in node.phases[:max_rows]:
        table.add_row(
            _seconds(phase.start_s),
            _seconds(phase.duration_s),
            Text(
                plain(phase.label + (f" (nearest: {phase.guess})" if phase.guess else "")),
                colours[phase.label],
            ),
            *("" if phase.confidence is None else f"{phase.confidence:.0%}" for _ in confidence_column),
            _watts(phase.mean_w),
            joules(phase.energy_j),
            share(phase.energy_j, total_j),
        )
    return table


def _totals_table(job: JobPhases, colours: dict[str, str], max_rows: int | None) -> Table:
    several = len(job.nodes) > 1
    table = _table(
        f"all {plural(job)}" if several else "label",
        "phases",
        f"time per {'series' if job.of_series else 'node'}" if several else "time",
        "energy",
        "share",
    )
    totals = job.totals
    total_j = sum(total.energy_j for total in totals)
    for total in totals[:max_rows]:
        table.add_row(
            Text(plain(total.label), colours[total.label]),
            f"{total.phases:,}",
            _seconds(total.time_s / len(job.nodes)),
            joules(total.energy_j),
            share(total.energy_j, total_j),
        )
    return table


def _print_outliers(job: JobPhases, console: Console) -> None:
    if len(job.nodes) < 3:
        return
    outliers = job.outliers
    console.print()
    console.print(
        f"Outlier {plural(job)} (--node NAME shows one)"
        if outliers
        else f"None of the {plural(job)} stands out.",
        style="bold",
    )
    for outlier in outliers[:MAX_OUTLIERS]:
        console.print(f"  {plain(outlier.node)} {plain(outlier.reason)}")
    if len(outliers) > MAX_OUTLIERS:
        console.print(f"  and {len(outliers) - MAX_OUTLIERS} more: --json lists them", style="dim")


def _seconds(time_s: float) -> str:
    return f"{time_s:,.{2 if 0 < time_s < 1 else 1 if time_s < 10_000 else 0}f} s"


def _watts(power_w: float) -> str:
    """One digit more than elsewhere: phases of a large node may differ by under 1%."""
    return f"{significant(power_w, 4)} W"
