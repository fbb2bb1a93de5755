"""The report of one run, in the terminal."""

from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text

from hpctune.analysis.job import JobSummary
from hpctune.model.text import plain
from hpctune.store.run_folder.reader import Run
from hpctune.views import drawing, units
from hpctune.views.phases.terminal import bars, label_colours, plot_columns, power_plot
from hpctune.views.report import headline, heat_map, listings
from hpctune.views.report.power_history import PowerHistory
from hpctune.views.tariff import Tariff

MAX_HEAT_MAPS = 4
CLOCK_BAR_HEIGHT = 0.85  # of its plot, which leaves a gap to the plot above
# Each shade is a colour, and a glyph for where there are none.
_SHADES = (
    ("░", "white on grey23"),
    ("▒", "white on dark_cyan"),
    ("▓", "black on green3"),
    ("█", "black on yellow1"),
)
SQUARE_WIDTH = 6
ROW_LABEL_WIDTH = 20  # the most that the axes' names are given


def draw_report(
    console: Console, run: Run, job: JobSummary, history: PowerHistory | None, tariff: Tariff
) -> None:
    _draw_first_screen(console, run, job, tariff)
    drawing.draw_listing(console, listings.tree(job))
    if history:
        drawing.heading(console, history.title)
        colours = label_colours(history.job_phases)
        ascii_only = console.options.ascii_only
        for line in (
            *_clock_plots(history, console.width, ascii_only),
            *power_plot(history.node, colours, console.width, ascii_only),
        ):
            console.print(line, no_wrap=True, crop=True)
        drawing.caption(console, f"{history.caption} `hpctune phases` lists the phases.")
    for listing in listings.breakdowns(job):
        drawing.draw_listing(console, listing)
    _draw_heat_maps(console, job)


def _draw_first_screen(console: Console, run: Run, job: JobSummary, tariff: Tariff) -> None:
    drawing.paragraph(console, headline.verdict(job), "bold")
    console.print()
    console.print(Text(drawing.shortened(headline.title(job), console.width)))
    drawing.caption(console, headline.subtitle(job))
    if job.simulated:
        console.print(Text(headline.SIMULATED_WARNING, "yellow"))
    console.print()
    drawing.draw_answers(console, headline.first_screen(job, tariff, run.replaced_runs))


def _clock_plots(history: PowerHistory, width: int, ascii_only: bool) -> Iterator[Text]:
    """Bars of each clock's mean limit, in the columns of the power plot below them."""
    edges_s = np.linspace(0, history.node.phases[-1].end_s, plot_columns(width) + 1)
    for axis, mhz in history.clocks_mhz.items():
        cycles = np.interp(edges_s, history.clock_s, np.cumsum(mhz) * history.clock_s[1])
        means = np.clip(np.diff(cycles) / np.diff(edges_s), mhz.min(), mhz.max())
        bottom_mhz = 100 * int(0.9 * mhz.min() / 100)  # A round figure just below the lowest limit.
        ticks = [
            f"{units.gigahertz(int(mhz.max()))} GHz",
            plain(axis)[:9],
            f"{units.gigahertz(bottom_mhz)} GHz",
        ]
        shares = CLOCK_BAR_HEIGHT * (means - bottom_mhz) / (mhz.max() - bottom_mhz)
        yield from bars(shares, ticks, ["grey62"] * len(shares), ascii_only)


def _draw_heat_maps(console: Console, job: JobSummary) -> None:
    maps = heat_map.heat_maps(job, (console.width - ROW_LABEL_WIDTH) // SQUARE_WIDTH)
    for heat in maps[:MAX_HEAT_MAPS]:
        name = drawing.shortened(heat.name, console.width - 36)
        _draw_heat_map(console, units.marked(f"Settings tried in {name}", job.simulated), heat)
    if maps:
        console.print()
        more = len(maps) - MAX_HEAT_MAPS
        drawing.caption(
            console, heat_map.legend(maps[:MAX_HEAT_MAPS]) + (f" --html has {more} more." if more > 0 else "")
        )


def _draw_heat_map(console: Console, title: str, heat: heat_map.HeatMap) -> None:
    drawing.heading(console, title)
    labels = "".join(f"{label:>{SQUARE_WIDTH - 1}} " for label in heat.columns)
    corner = drawing.shortened(heat.corner, ROW_LABEL_WIDTH - 1)
    width = max(len(corner), *(len(label) for label, _ in heat.rows))
    console.print(Text(f"{corner:>{width}} {labels}".rstrip(), "bold"))
    coloured = console.color_system is not None and not console.no_color
    for label, squares in heat.rows:
        drawn = (_square(square, coloured) for square in squares)
        console.print(Text.assemble((f"{label:>{width}} ", "bold"), *drawn))
    drawing.caption(console, heat.caption)


def _square(square: heat_map.Square | None, coloured: bool) -> Text:
    if square is None:
        return Text("    · ", "dim")
    if not square.energy:
        return Text("    ·*", "bold")
    glyph, style = _SHADES[square.shade]
    bold = " bold" if square.mark == "*" else ""
    return Text.assemble(
        " ", (f"{' ' if coloured else glyph}{square.energy:>3}{square.mark:1}", style + bold)
    )
