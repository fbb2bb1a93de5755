"""The unit of each reading, wherever the file states it."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hpctune.power_logs import columns
from hpctune.power_logs.options import unit_named
from hpctune.power_logs.table import Table

# As in "power in kW", "Units: kWh" and "Energy (Wh)".
_IN_A_TITLE = re.compile(r"(?:\bin\s+|\bunits?\W+|[\[(])([^\W\d]+)\b", re.IGNORECASE)


def read_scaled(
    table: Table, name: str, units: dict[str, float], given: str | None
) -> tuple[NDArray[np.float64], bool]:
    """A column in watts or joules, and whether some of it had to be taken to be in those already.

    The nearest statement wins: the cell's own, then the row's, the column's and the title's.
    """
    suffixes = table.suffixes(name, units)
    values = table.numbers(name, suffixes)
    if given:
        return values * units[unit_named(given, units) or given], False
    scale = np.full(len(table), np.nan)

    def fill(words: "pd.Series[str]", is_name: bool = False) -> None:
        codes, distinct = pd.factorize(words)
        found = [columns.unit_in(word, units) if is_name else unit_named(word, units) for word in distinct]
        np.copyto(
            scale, np.array([units.get(unit or "", np.nan) for unit in found])[codes], where=np.isnan(scale)
        )

    if suffixes:
        fill(table.strings(name).str.replace(r"^.*[\d\s.,]", "", regex=True))
    if unit_column := columns.unit_column(table, name):
        fill(table.strings(unit_column), is_name=True)
    if unit := columns.unit_in(name, units):
        scale[np.isnan(scale)] = units[unit]
    elif metric := table.find(*columns.METRIC):
        fill(table.strings(metric), is_name=True)
    stated = {unit_named(word, units) for word in _IN_A_TITLE.findall(table.title)} - {None}
    if len(stated) == 1:
        scale[np.isnan(scale)] = units[str(stated.pop())]
    return values * np.nan_to_num(scale, nan=1.0), bool(np.isnan(scale[~np.isnan(values)]).any())
