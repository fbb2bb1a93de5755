"""The settings tried in a region as a table: what each costs, how sure that is, and the choice."""

import math
from collections import Counter
from itertools import groupby, pairwise
from typing import NamedTuple

from hpctune.analysis.job import JobSummary, RegionUse
from hpctune.model.outcome import Cell, RegionMap
from hpctune.model.settings import Setting
from hpctune.model.text import plain
from hpctune.views import units, words
from hpctune.views.report.listings import names_of_regions

SHADES = 4
MAX_SURE_MARGIN = 0.03  # of the untuned energy
MIN_SURE_VISITS = 3  # where a cell is a plain mean
CHOSEN, TOO_SLOW, UNSURE = "*", "!", "?"

# By the sign of the step along the rows (up is a higher clock), then along the columns.
_ARROWS = {
    (1, 0): "↑", (-1, 0): "↓", (0, 1): "→", (0, -1): "←",
    (1, 1): "↗", (1, -1): "↖", (-1, 1): "↘", (-1, -1): "↙",
}  # fmt: skip
_MARKS = {
    CHOSEN: "is the choice",
    TOO_SLOW: "takes less energy than the choice, but more time",
    UNSURE: "was tried too little to be sure",
}


class Square(NamedTuple):
    shade: int  # 0 for the least visited, up to SHADES - 1
    energy: str  # in percent of the untuned energy; empty for a choice that was never tried
    mark: str
    detail: str


class HeatMap(NamedTuple):
    """The last axis runs along the top, and the others down the side, from the highest clocks down."""

    name: str
    corner: str
    columns: list[str]
    rows: list[tuple[str, list[Square | None]]]
    caption: str


def heat_maps(job: JobSummary, max_columns: int) -> list[HeatMap]:
    """A map for each region in which settings were tried, the longest region first."""
    names = names_of_regions(job)
    return [
        _heat_map(names[region.path], region, region.map, max_columns)
        for region in job.regions
        if region.map and any(cell.visits and cell.setting for cell in region.map.cells)
    ]


def legend(maps: list[HeatMap]) -> str:
    marks = {square.mark for heat in maps for _, row in heat.rows for square in row if square}
    meanings = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks]
    if marks & set(_ARROWS.values()):
        meanings.append("an arrow points to the setting tried next")
    return (
        "Rows and columns are clocks in GHz. A number is the node's energy for the same work, in percent of "
        "that at the highest clocks: lower is better. Stronger shading marks settings that were tried more "
        f"often; {'; '.join(meanings)}."
    )


def _heat_map(name: str, region: RegionUse, learned: RegionMap, max_columns: int) -> HeatMap:
    cells = {cell.setting: cell for cell in learned.cells if cell.visits}
    *down, across = dict.fromkeys(axis for setting in cells for axis in setting)

    def place(setting: Setting) -> tuple[tuple[int, ...], int]:
        return tuple(setting.get(axis, 0) for axis in down), setting.get(across, 0)

    visits = Counter({place(learned.chosen)[1]: sum(cell.visits for cell in cells.values())})
    for setting, cell in cells.items():
        visits[place(setting)[1]] += cell.visits
    columns = sorted(column for column, _ in visits.most_common(max_columns))
    top = cells[max(cells, key=place)]
    chosen, most_visits = cells.get(learned.chosen), max(cell.visits for cell in cells.values())
    # Only a search that moves a step at a time, and so has no fit, leaves a path worth drawing.
    trail = [] if top.fit else [place(setting) for setting, _ in groupby(learned.trail)]
    arrows = {
        old: _ARROWS.get((_sign(old[0], new[0]), _sign(old[1:], new[1:])), "") for old, new in pairwise(trail)
    }

    squares = {place(learned.chosen): Square(0, "", CHOSEN, "never tried itself")}
    for setting, cell in cells.items():
        mark = _mark(cell, chosen, top) or arrows.get(place(setting), "")
        energy = _ratios(cell, top)[0]
        percent = f"{min(999, 100 * energy):.0f}" if math.isfinite(energy) else UNSURE
        squares[place(setting)] = Square(
            (SHADES * cell.visits - 1) // most_visits, percent, mark, _figures(cell, top)
        )
    rows = sorted({row for row, column in squares if column in columns}, reverse=True)
    return HeatMap(
        name,
        plain(f"{', '.join(down)} \\ {across}" if down else across),
        list(map(units.gigahertz, columns)),
        [
            (", ".join(map(units.gigahertz, row)), [squares.get((row, column)) for column in columns])
            for row in rows
        ],
        _caption(region, learned, chosen, top, len(visits) - len(columns)),
    )


def _sign(old: tuple[int, ...], new: tuple[int, ...]) -> int:
    return (new > old) - (new < old)


def _ratios(cell: Cell, top: Cell) -> tuple[float, float]:
    """Energy and time against the highest clocks: by the fit behind the choice, if there is one."""
    if cell.fit:
        return cell.fit.energy, cell.fit.time
    if top.energy_j > 0 and top.time_s > 0:
        return cell.energy_j / top.energy_j, cell.time_s / top.time_s
    return math.nan, math.nan


def _mark(cell: Cell, chosen: Cell | None, top: Cell) -> str:
    if cell is chosen:
        return CHOSEN
    if cell.fit and chosen:
        (energy, time), (chosen_energy, chosen_time) = _ratios(cell, top), _ratios(chosen, top)
        if round(100 * energy) < round(100 * chosen_energy):
            return TOO_SLOW if time > chosen_time else UNSURE
    is_unsure = cell.fit.energy_margin > MAX_SURE_MARGIN if cell.fit else False
    return UNSURE if is_unsure else ""


def _figures(cell: Cell, top: Cell) -> str:
    energy, time = _ratios(cell, top)
    tries = units.counted(cell.visits, "measurement")
    if not math.isfinite(energy):
        return tries
    margin = f" ±{100 * cell.fit.energy_margin:.1f}" if cell.fit and cell.fit.energy_margin else ""
    return f"{100 * energy:.1f}{margin}% of the energy and {100 * time:.1f}% of the time, from {tries}"


def _caption(
    region: RegionUse, learned: RegionMap, chosen: Cell | None, top: Cell, hidden_columns: int
) -> str:
    parts = [
        f"Chose {units.clocks(learned.chosen)}: "
        + (f"{_figures(chosen, top)}." if chosen else "never tried itself, but judged from its neighbours."),
        f"At the highest clocks, each {words.work(region.work_unit)} takes {units.joules(top.energy_j)}.",
    ]
    if not top.fit:
        unsure = sum(0 < cell.visits < MIN_SURE_VISITS for cell in learned.cells)
        parts.append(
            "The numbers are plain means of noisy measurements, so the lowest need not be the choice."
        )
        if unsure > 1:
            parts.append(f"{unsure:,} of them rest on one or two measurements.")
    if learned.rank is not None and (maps := region.votes.total()) > 1:
        parts.append(f"Rank {learned.rank} is shown; {region.votes[region.chosen]} of {maps} chose the same.")
    if hidden_columns:
        parts.append(f"{units.counted(hidden_columns, 'little-tried column')} left out: --html has all.")
    return " ".join(parts)
