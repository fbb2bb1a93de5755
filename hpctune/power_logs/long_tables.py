"""Tells apart the series of a table whose rows take turns, such as one row a second for each GPU."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns
from hpctune.power_logs.samples import Floats, Indices, Samples
from hpctune.power_logs.table import Table

# Columns that name a series by their own name. Any other has to show it.
SERIES = (
    "metric_id", "metric", "sensor", "domain", "meter", "channel", "outlet", "socket", "package", "gpu",
    "gpu_id", "index", "uuid", "pci.bus_id", "entity", "device", "run_id", "trace_id", "session_id",
)  # fmt: skip
PLACE = "row"  # stands in for a column where only a row's place among those of its time tells its series
MAX_SERIES = 10_000
MAX_PLACES = 64
MAX_COLUMNS_TRIED = 200
# A tool reads its devices one after another: rows this share of a step apart belong to one moment.
ONE_MOMENT = 0.1


def split(
    table: Table, samples: Samples, owner: Indices, ignored: Sequence[str | None]
) -> dict[str, "pd.Series[str]"]:
    """The columns that, within each owner (a node, or a labelled trace), tell one series from another."""
    names = [name for name in table.names if name not in (samples.column, samples.time_column, *ignored)]
    keys: dict[str, pd.Series[str]] = {}
    series = owner

    def refined(values: "pd.Series[str]") -> Indices:
        return _paired(series, pd.factorize(values)[0])

    for name in filter(names.__contains__, map(table.find, SERIES)):
        values = table.identities(str(name))
        finer = refined(values)
        if series.max() < finer.max() < len(table) / 2:
            keys[str(name)], series = values, finer
    untried = [name for name in names if name not in keys][:MAX_COLUMNS_TRIED]
    if samples.time_column is None:
        cycling = next((name for name in untried if not keys and _cycles(table, name)), None)
        return {cycling: table.identities(cycling)} if cycling else keys

    moment = _moments(samples.time_s, series)
    while moment.max() + 1 <= 0.9 * len(table) and moment.max() > series.max():
        # A column that names series adds moments as fast as it adds series. A measurement adds more series.
        best: tuple[float, str] | None = None
        for name in untried:
            codes = pd.factorize(table.frame[name], use_na_sentinel=False)[0]
            more_series = (_paired(series, codes).max() + 1) / (series.max() + 1)
            more_moments = (_paired(moment, codes).max() + 1) / (moment.max() + 1)
            if more_moments > max(1.1, 0.6 * more_series) and not _is_measurement(name):
                best = max(
                    best or (0.0, name), (more_moments**2 / more_series, name), key=lambda pair: pair[0]
                )
        if best is None:
            place = _places(moment, samples.readings)
            return keys if place is None else keys | {PLACE: place}
        keys[best[1]] = table.identities(best[1])
        series, moment = refined(keys[best[1]]), _paired(moment, pd.factorize(keys[best[1]])[0])
        untried.remove(best[1])
    return keys


def series_names(table: Table, keys: dict[str, "pd.Series[str]"]) -> "pd.Series[str]":
    """Each row's series, as COLUMN=VALUE."""
    parts = [columns.bare(name) + "=" + values for name, values in keys.items()]
    names = parts[0]
    for part in parts[1:]:
        names = names + " " + part
    if names.nunique() > MAX_SERIES:
        raise HpctuneError(f"{table.file_name} holds over {MAX_SERIES:,} series: choose some with --where.")
    return names


def added(series: Sequence[tuple[Floats, Floats]], file_name: str) -> tuple[int, Floats]:
    """Which of these (times, watts) has the most samples, and the sum at its times.

    Each series gives its nearest sample. Where one has none within its own step, the sum is missing.
    """
    finest = max(range(len(series)), key=lambda index: len(series[index][0]))
    at_s = series[finest][0]
    total = np.zeros(len(at_s))
    for time_s, watts in series:
        nearest = np.searchsorted((time_s[:-1] + time_s[1:]) / 2, at_s)
        step_s = np.median(np.diff(time_s)) if len(time_s) > 1 else 0.0
        total += np.where(np.abs(time_s[nearest] - at_s) <= step_s, watts[nearest], np.nan)
    if np.isnan(total).all():
        raise HpctuneError(f"the series of {file_name} have no time in common: leave out --sum.")
    return finest, total


def _paired(one: Indices, other: Indices) -> Indices:
    """A code for each distinct pair."""
    codes: Indices = pd.factorize(one * (other.max() + 1) + other)[0]
    return codes


def _moments(time_s: Floats, series: Indices) -> Indices:
    """A code that the rows of one series share if they were logged together."""
    order = np.lexsort((time_s, series))
    steps_s = np.where(np.diff(series[order]) == 0, np.diff(time_s[order]), np.nan)
    rising = np.sort(steps_s[steps_s > 0])
    near_s = 0.0
    if len(rising):
        usual_s = rising[np.searchsorted(np.cumsum(rising), rising.sum() / 2)]  # by time, not by count
        sizes = np.diff(np.flatnonzero(~(steps_s <= ONE_MOMENT * usual_s)))
        if len(sizes) >= 3 and np.mean(sizes == np.median(sizes)) >= 0.8:  # else a gap or a change of rate
            near_s = ONE_MOMENT * usual_s
    moment = np.empty(len(order), np.intp)
    moment[order] = np.cumsum(np.append(0, ~(steps_s <= near_s)))
    return moment


def _is_measurement(name: str) -> bool:
    return columns.is_power(name) or columns.is_energy(name)


def _cycles(table: Table, name: str) -> bool:
    """Whether a column goes round the same few names, or counts 0, 1, 2... again and again."""
    codes, values = pd.factorize(table.strings(name))
    if not 1 < len(values) <= len(table) / 3 or (codes != np.arange(len(codes)) % len(values)).any():
        return False
    return not table.holds_numbers(name) or list(values) == list(map(str, range(len(values))))


def _places(moment: Indices, readings: Floats) -> "pd.Series[str] | None":
    """Each row's place in its moment, unless the rows show that they are one meter's, with a coarse clock.

    They show it by a count that varies, by being copies, or by each being nearest to the row before.
    """
    sizes = np.bincount(moment)
    count = int(np.median(sizes))
    if not 1 < count <= MAX_PLACES or np.mean(sizes == count) < 0.8 or len(sizes) < 3:
        return None
    grid = readings[np.argsort(moment, kind="stable")][np.repeat(sizes == count, sizes)].reshape(-1, count)
    grid = grid[~np.isnan(grid).any(axis=1)]
    if len(grid) < 2 or not np.ptp(grid, axis=1).any():
        return None
    from_row_before = np.mean(np.diff(grid.ravel()) ** 2)
    # Series that rise together jump only between moments. One meter's jumps are within them too.
    within, from_moment_before = np.mean(np.diff(grid, axis=1) ** 2), np.mean(np.diff(grid, axis=0) ** 2)
    if from_row_before < 0.7 * from_moment_before and within > 0.1 * from_row_before:
        return None
    return (pd.Series(moment).groupby(moment).cumcount() + 1).astype("string[pyarrow]")
