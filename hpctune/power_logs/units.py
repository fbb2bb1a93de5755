"""The unit of each reading, wherever the file states it."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from hpctune.power_logs import columns
from hpctune.power_logs.options import unit_named
from hpctune.power_logs.quantities import unit_in
from hpctune.power_logs.row_filter import describing_columns
from hpctune.power_logs.table import Table

# This matches "power in kW", "Units: kWh" and "Energy (Wh)".
_IN_A_TITLE = re.compile(r"(?:\bin\s+|\bunits?\W+|[\[(])([^\W\d]+)\b", re.IGNORECASE)


def read_scaled(
    table: Table, name: str, units: dict[str, float], given: str | None
) -> tuple[NDArray[np.float64], bool]:
    """A column in watts or joules, and whether any value had no stated unit and was left as it is.

    The nearest statement wins: the cell's own, then the row's, the column's and the title's.
    """
    suffixes = table.suffixes(name, units)
    values = table.numbers(name, suffixes)
    if given:
        return _scaled(values, units[unit_named(given, units) or given]), False
    scale = np.full(len(table), np.nan)

    def fill(codes: NDArray[np.intp], found: Iterable[str | None]) -> None:
        scales = np.array([units.get(unit or "", np.nan) for unit in found])
        np.copyto(scale, scales[codes], where=np.isnan(scale))

    def fill_from(column: str) -> None:
        codes, names = table.coded(column)
        fill(codes, (unit_in(text, units) for text in names))

    if suffixes:
        codes, endings = table.endings(name)
        fill(codes, (unit_named(ending, units) for ending in endings))
    if unit_column := columns.unit_column(table, name):
        fill_from(unit_column)
    if unit := unit_in(name, units):
        scale[np.isnan(scale)] = units[unit]
    elif np.isnan(scale).any():
        metrics, others = describing_columns(table, name)
        for column in metrics + others:
            fill_from(column)
    stated = {unit_named(word, units) for word in _IN_A_TITLE.findall(table.title)} - {None}
    if len(stated) == 1:
        scale[np.isnan(scale)] = units[str(stated.pop())]
    is_unstated = np.isnan(scale)
    return _scaled(values, np.where(is_unstated, 1.0, scale)), bool((is_unstated & ~np.isnan(values)).any())


def _scaled(values: NDArray[np.float64], scale: NDArray[np.float64] | float) -> NDArray[np.float64]:
    """A meter's mark for "no value" may be infinite, or the largest float. It stays absurd, but finite."""
    return np.clip(values, -1e100, 1e100) * scale
