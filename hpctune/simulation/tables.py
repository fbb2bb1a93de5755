"""Reads tables of measured time and energy by frequency. See docs/formats/surface-table.md."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import Setting
from hpctune.power_logs.table import Table, folded, read_table
from hpctune.simulation import gpu_model
from hpctune.simulation.surfaces import Surface

AXES = ("core", "uncore", "gpu")
MAX_SURFACES = 1000
MAX_CLOCKS = 256  # on one axis of one surface
MAX_RATIO = 100.0  # between a surface's times, or its energies
MAX_VALUE = 1e30
CLOCK_RANGE_MHZ = (50, 50_000)
# What spreadsheets and people call a row that sums up others, perhaps with a workload's name beside it.
_SUMMARY = (
    r"(?:.* )?(?:(?:sub|grand ?)?totals?|sum|summary|averages?|avg|mean|median|overall|min|max)(?:[ :.(].*)?"
)


class Workload(NamedTuple):
    machine: str
    name: str
    surface: Surface
    default_s: float = 1.0  # its time at the highest clocks


def _column(table: Table, path: Path, name: str) -> NDArray[np.float64]:
    """A column of positive numbers, with NaN where it is empty or absent."""
    found = table.find(name)
    unit = {"s": "s", "j": "J", "mhz": "MHz"}[name.rpartition("_")[2]]
    values = table.numbers(found, [unit]) if found else np.full(len(table), np.nan)
    wrong = (values <= 0) | (values > MAX_VALUE)
    if name.endswith("mhz"):
        wrong |= (values < CLOCK_RANGE_MHZ[0]) | (values > CLOCK_RANGE_MHZ[1])
    if wrong.any():
        advice = "give clocks in MHz" if name.endswith("mhz") else "it must be above zero, and finite"
        place = f"data row {wrong.argmax() + 1} ({table.line_word} {table.lines[int(wrong.argmax())]})"
        raise HpctuneError(f"{path} has {name} {values[wrong][0]:g} in {place}: {advice}.")
    return values


def _named_summaries(table: Table) -> NDArray[np.bool_]:
    """Rows that say "Total" in place of a number, or "stream average" in place of a name."""
    clocks = [name for axis in AXES if (name := table.find(f"{axis}_mhz"))]
    settings = np.unique([table.coded(name)[0] for name in clocks], axis=1, return_inverse=True)[1].ravel()
    found = np.zeros(len(table), bool)
    for name in filter(None, [*clocks, table.find("workload"), table.find("machine")]):
        codes, distinct = table.coded(name)
        for code in np.flatnonzero(distinct.str.fullmatch(_SUMMARY, case=False))[:MAX_SURFACES]:
            own = codes == code
            # A workload may be called "sum". It then has several settings, which any others have too.
            is_shared = 2 * own.sum() >= len(table) or np.isin(settings[own], settings[~own]).any()
            if name in clocks or not (np.ptp(settings[own]) and is_shared):
                found |= own
    return found


def _sums_up(columns: NDArray[np.float64]) -> bool:
    """Whether the last row holds the sum or the mean of the others in every column, whatever it is called."""
    columns = columns[~np.isnan(columns).any(axis=1)]
    last, sums = columns[:, -1], columns[:, :-1].sum(axis=1)
    is_sum, is_mean = (np.isclose(last, each, rtol=0.002) for each in (sums, sums / (columns.shape[1] - 1)))
    return bool((is_sum | is_mean).all() and np.ptp(columns[2:, :-1], axis=1).any())


def read_workloads(path: Path, decimal: str | None = None) -> list[Workload]:
    """One surface for each machine and workload, in the file's order. Repeats give their median."""
    table = read_table(path, decimal)
    if not (
        table.find("time_s") and table.find("energy_j") and table.find(*(f"{axis}_mhz" for axis in AXES))
    ):
        raise HpctuneError(
            f"{path} is not a surface table: it needs the columns core_mhz, time_s and energy_j."
        )
    table = table.only(~_named_summaries(table))
    clocks = {axis: _column(table, path, f"{axis}_mhz") for axis in AXES}
    times, energies = _column(table, path, "time_s"), _column(table, path, "energy_j")
    machines, names = (
        table.texts(found).tolist() if (found := table.find(name)) else [otherwise] * len(table)
        for name, otherwise in (("machine", ""), ("workload", path.stem))
    )
    groups: dict[tuple[str, str], dict[Setting, list[int]]] = defaultdict(lambda: defaultdict(list))
    spellings: dict[str, str] = {}  # names that differ only in case or in how accents are stored are one

    def spelled(name: str) -> str:
        return spellings.setdefault(folded(name), name)

    # A row with no clock, such as a total, is no measurement.
    rows = np.flatnonzero(~np.isnan(times + energies + np.fmax.reduce(list(clocks.values()))))
    while len(rows) > 3 and _sums_up(np.array([times, energies, *clocks.values()])[:, rows]):
        rows = rows[:-1]
    for row in rows.tolist():
        setting = Setting({axis: round(mhz[row]) for axis, mhz in clocks.items() if not np.isnan(mhz[row])})
        groups[spelled(machines[row]), spelled(names[row])][setting].append(row)
    if not groups:
        raise HpctuneError(f"{path} has no row with a clock, time_s and energy_j: add the measurements.")
    if len(groups) > MAX_SURFACES:
        raise HpctuneError(f"{path} has over {MAX_SURFACES} workloads: split it.")
    workloads = []
    for (machine, name), repeats in groups.items():
        medians = {s: (float(np.median(times[r])), float(np.median(energies[r]))) for s, r in repeats.items()}
        surface = _surface(medians, f"{name!r} in {path}")
        workloads.append(Workload(machine, name, surface, medians[surface.grid.top][0]))
    return workloads


def _surface(medians: dict[Setting, tuple[float, float]], where: str) -> Surface:
    for axis in AXES:
        if 0 < sum(axis in setting for setting in medians) < len(medians):
            raise HpctuneError(f"{where} gives {axis}_mhz in only some rows: fill or drop the others.")
    grid = Surface(medians).grid
    if any(len(axis.steps_mhz) > MAX_CLOCKS for axis in grid.axes):
        raise HpctuneError(
            f"{where} has over {MAX_CLOCKS} clocks on one axis: round them to the steps asked for."
        )
    if grid.top not in medians:
        clocks_text = " and ".join(map(str, grid.top.values()))
        raise HpctuneError(
            f"{where} lacks its highest clocks ({clocks_text} MHz), which savings count from: add that row."
        )
    if any(max(values) > MAX_RATIO * min(values) for values in zip(*medians.values(), strict=True)):
        raise HpctuneError(
            f"{where} has times or energies over {MAX_RATIO:g} times apart: check their units."
        )
    default_s = medians[grid.top][0]
    points = {s: (time_s / default_s, energy_j / time_s) for s, (time_s, energy_j) in medians.items()}
    return Surface(points, gpu_model.SWITCH_S if "gpu" in grid.top else 0.0)
