"""A region's map laid out on the core × uncore grid: visits, energy, the path taken and the choice."""

import math
from itertools import groupby, pairwise
from typing import NamedTuple

from hpctune.analysis.job import Job, Region
from hpctune.model.text import plain
from hpctune.model.outcome import Cell
from hpctune.model.settings import Setting
from hpctune.views import units
from hpctune.views.listings import region_names

SHADES = 4
MAX_PATH_STEPS = 8
LEGEND = (
    "Axes are in GHz. A cell is the node's energy per unit of work, unmetered power included, in percent. "
    "Stronger shading is more visits, an arrow is the way the search went on, and * is the choice."
)

# By the sign of the step along the rows (up is a higher clock), then along the columns.
_ARROWS = {
    (1, 0): "↑", (-1, 0): "↓", (0, 1): "→", (0, -1): "←",
    (1, 1): "↗", (1, -1): "↖", (-1, 1): "↘", (-1, -1): "↙",
}  # fmt: skip


class Square(NamedTuple):
    visits: int
    shade: int  # 0 for the least visited, up to SHADES - 1
    energy: str  # in percent of the reference
    mark: str  # * if chosen, else the way the search last left it


class HeatMap(NamedTuple):
    """Only rows and columns with a visit, or the choice, are kept. Rows run from the highest clock down."""

    name: str
    corner: str
    columns: list[str]
    rows: list[tuple[str, list[Square | None]]]
    caption: str


def heat_maps(job: Job, max_columns: int) -> list[HeatMap]:
    """A map for each region in which settings were tried, the longest region first."""
    names = region_names([region.path for region in job.regions])
    return list(filter(None, (_heat_map(names[region.path], region, max_columns) for region in job.regions)))


def _heat_map(name: str, region: Region, max_columns: int) -> HeatMap | None:
    learned = region.map
    cells = {cell.setting: cell for cell in learned.cells if cell.visits} if learned else {}
    if not learned or not cells:
        return None
    # Uncore runs along the top. With one knob only, that knob does.
    across = 1 if any(setting.uncore_mhz for setting in cells) else 0
    down = 1 - across
    visits = {learned.chosen[across]: math.inf}  # the choice may lie between the settings tried
    for setting, cell in cells.items():
        visits[setting[across]] = visits.get(setting[across], 0) + cell.visits
    columns = sorted(sorted(visits, key=lambda mhz: -visits[mhz])[:max_columns], key=lambda mhz: mhz or 0)
    rows = sorted(
        {s[down] for s in (*cells, learned.chosen) if s[across] in columns}, key=lambda mhz: -(mhz or 0)
    )

    trail = [setting for setting, _ in groupby(learned.trail)]
    marks = {
        old: _ARROWS.get((_step(old, new, down), _step(old, new, across)), "") for old, new in pairwise(trail)
    }
    marks[learned.chosen] = "*"
    reference = max(
        cells.values(), key=lambda cell: (cell.setting.core_mhz or 0, cell.setting.uncore_mhz or 0)
    )
    most_visits = max(cell.visits for cell in cells.values())

    def square(row: int | None, column: int | None) -> Square | None:
        setting = Setting(row, column) if across else Setting(column, row)
        if not (cell := cells.get(setting)):
            return Square(0, 0, "", "*") if setting == learned.chosen else None
        percent = (
            f"{min(999, 100 * cell.energy_j / reference.energy_j):.0f}" if reference.energy_j > 0 else "?"
        )
        return Square(cell.visits, (SHADES * cell.visits - 1) // most_visits, percent, marks.get(setting, ""))

    return HeatMap(
        name,
        "core" if not across else "uncore" if rows == [None] else "core\\uncore",
        [units.gigahertz(mhz) for mhz in columns],
        [(units.gigahertz(row) if row else "", [square(row, column) for column in columns]) for row in rows],
        _caption(region, reference, trail, len(visits) - len(columns)),
    )


def _step(old: Setting, new: Setting, axis: int) -> int:
    change = (new[axis] or 0) - (old[axis] or 0)
    return (change > 0) - (change < 0)


def _caption(region: Region, reference: Cell, trail: list[Setting], hidden_columns: int) -> str:
    assert region.map is not None
    work = plain(region.work_unit or "unit of work")[:80]
    visits = sum(cell.visits for cell in region.map.cells)
    parts = [
        f"Chose {units.clocks(region.chosen)} after {units.counted(visits, 'visit')}.",
        f"100 is {units.joules(reference.energy_j)} per {work}, at {units.clocks(reference.setting)}.",
    ]
    if len(trail) > 1:
        steps = [units.clocks(setting) for setting in trail]
        if len(steps) > MAX_PATH_STEPS:
            steps[MAX_PATH_STEPS - 3 : -2] = ["…"]
        parts.append(f"Path: {' > '.join(steps)}.")
    if region.map.rank is not None and (maps := region.votes.total()) > 1:
        parts.append(
            f"Rank {region.map.rank} is shown; {region.votes[region.chosen]} of {maps} chose the same."
        )
    if hidden_columns:
        parts.append(f"{units.counted(hidden_columns, 'little-visited column')} left out: --html has all.")
    return " ".join(parts)
