"""Tells apart the series of a table whose rows take turns, such as one row a second for each GPU."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats, Indices
from hpctune.power_logs import columns
from hpctune.power_logs.quantities import Quantity, quantity_of
from hpctune.power_logs.samples import groups
from hpctune.power_logs.table import Table, folded

# Columns that name a series by their own name. Any other has to show it.
SERIES = (
    "metric_id", "metric", "sensor", "domain", "meter", "channel", "outlet", "socket", "package", "gpu",
    "gpu_id", "index", "uuid", "pci.bus_id", "entity", "device", "run_id", "trace_id", "session_id",
    "series", "__name__", "field",
)  # fmt: skip
PLACE = "row"  # stands in for a column where only a row's place among those of its time tells its series
MAX_SERIES = 10_000
MAX_PLACES = 64
MAX_COLUMNS_TRIED = 200
# A tool reads its devices one after another: rows this share of a step apart belong to one moment.
ONE_MOMENT = 0.1


# The columns that tell a series, each with its folded value. A column's default value is left out.
Key = frozenset[tuple[str, str]]


class SeriesColumns:
    """Learns from a table's first piece which columns tell its series apart, and groups each piece's rows.

    `owner` numbers the nodes, or the labelled traces. `time_s` is None for a log with no times. In a table
    that `is_tagged`, as a database's is, every column of text names a series.
    """

    def __init__(
        self,
        table: Table,
        time_s: Floats | None,
        readings: Floats,
        owner: Indices,
        ignored: Iterable[str | None],
        is_tagged: bool = False,
    ) -> None:
        self._ignored, self._is_tagged = set(ignored), is_tagged
        self.telling: list[str] = []  # those that tell the first piece's series apart
        self._columns: list[str] = []  # and also those that may tell later ones
        self._places = 0
        self._spellings: dict[tuple[str, str], str] = {}
        series = self._take_named(table, owner)
        untried = [name for name in table.names if name not in self._ignored and name not in self._columns]
        untried = untried[:MAX_COLUMNS_TRIED]
        if time_s is not None:
            self._take_by_times(table, time_s, readings, series, untried)
        elif not self.telling:
            self.telling = [name for name in untried if _cycles(table, name)][:1]
        self._columns += [name for name in self.telling if name not in self._columns and name != PLACE]
        self._known = set(table.names)
        self._defaults = {
            name: table.coded(name)[1][0]
            for name in untried
            if name not in self._columns and len(table.coded(name)[1]) == 1
        }
        self._watched = list(self._defaults)
        self._last_s: float | None = None
        self._extremes_s = np.inf, -np.inf

    def _is_tag(self, table: Table, name: str) -> bool:
        is_unit = name == table.find("unit", "units", "uom")
        return self._is_tagged and not is_unit and name not in self._ignored and not table.holds_numbers(name)

    def _take_named(self, table: Table, series: Indices) -> Indices:
        tags = [name for name in table.names[:MAX_COLUMNS_TRIED] if self._is_tag(table, name)]
        for name in dict.fromkeys([*map(table.find, SERIES), *tags]):
            if name is None or name in self._ignored:
                continue
            finer = _paired(series, table.identities(name)[0])
            if finer.max() == series.max():
                self._columns.append(name)
            elif finer.max() < len(table) / 2:
                self._columns.append(name)
                self.telling.append(name)
                series = finer
        return series

    def _take_by_times(
        self, table: Table, time_s: Floats, readings: Floats, series: Indices, untried: list[str]
    ) -> None:
        untried = [name for name in untried if quantity_of(name) <= Quantity.UNKNOWN]
        moment = _moments(time_s, series)
        while moment.max() + 1 <= 0.9 * len(table) and moment.max() > series.max():
            # A column that names series adds moments as fast as series. A measurement adds more series.
            scores = {}
            for name in untried:
                codes = table.coded(name)[0]
                more_series = (_paired(series, codes).max() + 1) / (series.max() + 1)
                more_moments = (_paired(moment, codes).max() + 1) / (moment.max() + 1)
                if more_moments > max(1.1, 0.6 * more_series):
                    scores[name] = more_moments**2 / more_series
            if not scores:
                self._places = _count_places(moment, readings)
                self.telling += [PLACE] if self._places else []
                return
            best = max(scores, key=scores.__getitem__)
            codes = table.identities(best)[0]
            series, moment = _paired(series, codes), _paired(moment, codes)
            self.telling.append(best)
            untried.remove(best)

    def rows(self, table: Table, time_s: Floats, owner: str | Indices | None) -> dict[Key, Indices]:
        """The positions of each series' rows. `owner` is the column of nodes, or a code for each row."""
        is_first = self._last_s is None
        self._watch(table, time_s)
        named = [owner] if isinstance(owner, str) else []
        coded = {name: table.identities(name) for name in named + self._columns if name in table.frame}
        series = np.zeros(len(table), np.intp)
        for codes, values in coded.values():
            if len(values) > 1:
                series = _paired(series, codes)
        if self._places:
            moment = _moments(time_s, _paired(series, owner) if isinstance(owner, np.ndarray) else series)
            place = pd.Series(moment).groupby(moment).cumcount().to_numpy().astype(np.intp)
            if not is_first:  # the piece may begin in the middle of a moment
                begun = moment == moment[0]
                place[begun] += -begun.sum() % self._places
            coded[PLACE] = place, [str(number + 1) for number in range(place.max() + 1)]
            series = _paired(series, place)
        if series.max() >= MAX_SERIES:
            raise too_many_series(table.file_name)
        return {
            self._key({name: values[codes[rows[0]]] for name, (codes, values) in coded.items()}): rows
            for rows in groups(series)
        }

    def _key(self, values: dict[str, str]) -> Key:
        pairs = []
        for name, value in values.items():
            if (plain := folded(value)) != folded(self._defaults.get(name, "")):
                self._spellings.setdefault((name, plain), value)
                pairs.append((name, plain))
        return frozenset(pairs)

    def _watch(self, table: Table, time_s: Floats) -> None:
        """A log may hold one series after another. A column that changes as the times restart tells it."""
        self._columns += [
            name for name in table.names if name not in self._known and self._is_tag(table, name)
        ]
        self._known.update(table.names)
        steps_s = np.abs(np.diff(time_s, prepend=time_s[0] if self._last_s is None else self._last_s))
        for name in [name for name in self._watched if name in table.frame]:
            changed = (table.strings(name) != self._defaults[name]).to_numpy(bool)
            if changed.any():
                self._watched.remove(name)
                row = int(changed.argmax())
                earliest_s, latest_s = _extremes(self._extremes_s, time_s[:row])
                if steps_s[row] > (latest_s - earliest_s) / 2:
                    self._columns.append(name)
        self._last_s, self._extremes_s = time_s[-1], _extremes(self._extremes_s, time_s)

    def names(self, keys: Sequence[Key], node: str | None) -> tuple[list[str], list[str]]:
        """A name for each series, as in `n1 gpu=2`, and the columns besides the node's that it takes."""
        known = [dict(key) for key in keys]

        def values(name: str) -> list[str]:
            default = self._defaults.get(name, "")
            return [self._spellings[name, key[name]] if name in key else default for key in known]

        names = values(node) if node else [""] * len(keys)
        needed = []
        for name in [*self._columns, PLACE]:
            longer = [
                f"{so_far} {columns.bare(name)}={own}".lstrip()
                for so_far, own in zip(names, values(name), strict=True)
            ]
            if len(set(longer)) > len(set(names)):
                names = longer
                needed.append(name)
        return names, needed


def too_many_series(file_name: str) -> HpctuneError:
    return HpctuneError(f"{file_name} holds over {MAX_SERIES:,} series: choose some with --where.")


def at_times(time_s: Floats, watts: Floats, at_s: Floats) -> Floats:
    """A series' nearest readings, or NaN where it has none within its own step."""
    read = ~np.isnan(watts)
    time_s, watts = time_s[read], watts[read]
    if not len(time_s):
        return np.full(len(at_s), np.nan)
    nearest = np.searchsorted((time_s[:-1] + time_s[1:]) / 2, at_s)
    step_s = np.median(np.diff(time_s)) if len(time_s) > 1 else 0.0
    return np.where(np.abs(time_s[nearest] - at_s) <= step_s, watts[nearest], np.nan)


def added(series: Sequence[tuple[Floats, Floats]], file_name: str) -> tuple[int, Floats]:
    """Which of these (times, watts) has the most samples, and the sum at its times."""
    finest = max(range(len(series)), key=lambda index: len(series[index][0]))
    total = np.zeros(len(series[finest][0]))
    for time_s, watts in series:
        total += at_times(time_s, watts, series[finest][0])
    if np.isnan(total).all():
        raise HpctuneError(f"the series of {file_name} have no time in common: leave out --sum.")
    return finest, total


def _extremes(so_far_s: tuple[float, float], time_s: Floats) -> tuple[float, float]:
    return np.fmin.reduce(time_s, initial=so_far_s[0]), np.fmax.reduce(time_s, initial=so_far_s[1])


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


def _cycles(table: Table, name: str) -> bool:
    """Whether a column goes round the same few names, or counts 0, 1, 2... again and again."""
    codes, values = table.coded(name)
    if not 1 < len(values) <= len(table) / 3 or (codes != np.arange(len(codes)) % len(values)).any():
        return False
    return not table.holds_numbers(name) or list(values) == list(map(str, range(len(values))))


def _count_places(moment: Indices, readings: Floats) -> int:
    """The rows in each moment, or 0 if the rows show that they are one meter's, with a coarse clock.

    They show it by a count that varies, by being copies, or by each being nearest to the row before.
    """
    sizes = np.bincount(moment)
    count = int(np.median(sizes))
    if not 1 < count <= MAX_PLACES or np.mean(sizes == count) < 0.8 or len(sizes) < 3:
        return 0
    grid = readings[np.argsort(moment, kind="stable")][np.repeat(sizes == count, sizes)].reshape(-1, count)
    grid = grid[~np.isnan(grid).any(axis=1)]
    if len(grid) < 2 or not np.ptp(grid, axis=1).any():
        return 0
    from_row_before = np.mean(np.diff(grid.ravel()) ** 2)
    # Series that rise together jump only between moments. One meter's jumps are within them too.
    within, from_moment_before = np.mean(np.diff(grid, axis=1) ** 2), np.mean(np.diff(grid, axis=0) ** 2)
    if from_row_before < 0.7 * from_moment_before and within > 0.1 * from_row_before:
        return 0
    return count
