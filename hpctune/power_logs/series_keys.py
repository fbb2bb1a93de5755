"""Tells apart the series of a long table, which has a row for each GPU, node or sensor at each time.

A *scan* is one round of readings: the rows that a tool logged together, one for each device.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats, Indices
from hpctune.power_logs import columns
from hpctune.power_logs.quantities import Quantity, quantity_of
from hpctune.power_logs.samples import groups
from hpctune.power_logs.table import Table, folded

# A column with one of these names always tells series apart. Others do only if their values show it.
SERIES = (
    "metric_id", "metric", "sensor", "domain", "meter", "channel", "outlet", "socket", "package", "gpu",
    "gpu_id", "index", "uuid", "pci.bus_id", "entity", "device", "run_id", "trace_id", "session_id",
    "series", "__name__", "field",
)  # fmt: skip
# This stands in for a column where only a row's position in its scan tells its series.
POSITION = "row"
MAX_SERIES = 10_000
MAX_POSITIONS = 64
MAX_COLUMNS_TRIED = 200
# A tool reads its devices one after another, so rows within this share of a step belong to one scan.
SCAN_SHARE = 0.1


# A series is identified by pairs of a column and its folded value. A column's default value is left out.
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
        self.key_columns: list[str] = []  # These tell the first piece's series apart.
        self._columns: list[str] = []  # These also include columns that may differ in later pieces.
        self._positions = 0
        self._spellings: dict[tuple[str, str], str] = {}
        series = self._take_named(table, owner)
        untried = [name for name in table.names if name not in self._ignored and name not in self._columns]
        untried = untried[:MAX_COLUMNS_TRIED]
        if time_s is not None:
            self._take_by_times(table, time_s, readings, series, untried)
        elif not self.key_columns:
            self.key_columns = [name for name in untried if _cycles(table, name)][:1]
        self._columns += [name for name in self.key_columns if name not in self._columns and name != POSITION]
        self._known = set(table.names)
        self._defaults = {
            name: table.coded(name)[1][0]
            for name in untried
            if name not in self._columns and len(table.coded(name)[1]) == 1
        }
        self._constant_so_far = list(self._defaults)
        self._last_s: float | None = None
        self._extremes_s = np.inf, -np.inf

    def _is_tag(self, table: Table, name: str) -> bool:
        is_unit = name == table.find(*columns.UNIT)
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
                self.key_columns.append(name)
                series = finer
        return series

    def _take_by_times(
        self, table: Table, time_s: Floats, readings: Floats, series: Indices, untried: list[str]
    ) -> None:
        untried = [name for name in untried if quantity_of(name) <= Quantity.UNKNOWN]
        scan = _scans(time_s, series)
        while scan.max() + 1 <= 0.9 * len(table) and scan.max() > series.max():
            # A key column splits scans as much as it splits series. A measurement splits series far more.
            scores = {}
            for name in untried:
                codes = table.coded(name)[0]
                more_series = (_paired(series, codes).max() + 1) / (series.max() + 1)
                more_scans = (_paired(scan, codes).max() + 1) / (scan.max() + 1)
                if more_scans > max(1.1, 0.6 * more_series):
                    scores[name] = more_scans**2 / more_series
            if not scores:
                self._positions = _rows_per_scan(scan, readings)
                if self._positions:
                    self.key_columns.append(POSITION)
                return
            best = max(scores, key=scores.__getitem__)
            codes = table.identities(best)[0]
            series, scan = _paired(series, codes), _paired(scan, codes)
            self.key_columns.append(best)
            untried.remove(best)

    def rows(self, table: Table, time_s: Floats, owner: str | Indices | None) -> dict[Key, Indices]:
        """The positions of each series' rows. `owner` is the column of nodes, or a code for each row."""
        is_first = self._last_s is None
        self._notice_new_keys(table, time_s)
        named = [owner] if isinstance(owner, str) else []
        coded = {name: table.identities(name) for name in named + self._columns if name in table.frame}
        series = np.zeros(len(table), np.intp)
        for codes, values in coded.values():
            if len(values) > 1:
                series = _paired(series, codes)
        if self._positions:
            scan = _scans(time_s, _paired(series, owner) if isinstance(owner, np.ndarray) else series)
            position = pd.Series(scan).groupby(scan).cumcount().to_numpy().astype(np.intp)
            if not is_first:  # The piece may begin in the middle of a scan.
                begun = scan == scan[0]
                position[begun] += -begun.sum() % self._positions
            coded[POSITION] = position, [str(number + 1) for number in range(position.max() + 1)]
            series = _paired(series, position)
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

    def _notice_new_keys(self, table: Table, time_s: Floats) -> None:
        """A log may hold one series after another. A column is a key if it changes as the times restart."""
        self._columns += [
            name for name in table.names if name not in self._known and self._is_tag(table, name)
        ]
        self._known.update(table.names)
        steps_s = np.abs(np.diff(time_s, prepend=time_s[0] if self._last_s is None else self._last_s))
        for name in [name for name in self._constant_so_far if name in table.frame]:
            changed = (table.strings(name) != self._defaults[name]).to_numpy(bool)
            if changed.any():
                self._constant_so_far.remove(name)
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
        for name in [*self._columns, POSITION]:
            longer = [
                f"{so_far} {columns.without_unit(name)}={own}".lstrip()
                for so_far, own in zip(names, values(name), strict=True)
            ]
            if len(set(longer)) > len(set(names)):
                names = longer
                needed.append(name)
        return names, needed


def too_many_series(file_name: str) -> HpctuneError:
    return HpctuneError(f"{file_name} holds over {MAX_SERIES:,} series: choose some with --where.")


def _extremes(so_far_s: tuple[float, float], time_s: Floats) -> tuple[float, float]:
    return np.fmin.reduce(time_s, initial=so_far_s[0]), np.fmax.reduce(time_s, initial=so_far_s[1])


def _paired(one: Indices, other: Indices) -> Indices:
    """A code for each distinct pair."""
    codes: Indices = pd.factorize(one * (other.max() + 1) + other)[0]
    return codes


def _scans(time_s: Floats, series: Indices) -> Indices:
    """A code that the rows of one series share if they were logged together."""
    order = np.lexsort((time_s, series))
    steps_s = np.where(np.diff(series[order]) == 0, np.diff(time_s[order]), np.nan)
    rising = np.sort(steps_s[steps_s > 0])
    near_s = 0.0
    if len(rising):
        # The median is weighted by time, so that the many short steps within scans do not decide it.
        usual_s = rising[np.searchsorted(np.cumsum(rising), rising.sum() / 2)]
        sizes = np.diff(np.flatnonzero(~(steps_s <= SCAN_SHARE * usual_s)))
        # Scans are all of one size. Groups of other sizes come from gaps or from a change of rate.
        if len(sizes) >= 3 and np.mean(sizes == np.median(sizes)) >= 0.8:
            near_s = SCAN_SHARE * usual_s
    scan = np.empty(len(order), np.intp)
    scan[order] = np.cumsum(np.append(0, ~(steps_s <= near_s)))
    return scan


def _cycles(table: Table, name: str) -> bool:
    """Whether a column goes round the same few names, or counts 0, 1, 2... again and again."""
    codes, values = table.coded(name)
    if not 1 < len(values) <= len(table) / 3 or (codes != np.arange(len(codes)) % len(values)).any():
        return False
    return not table.holds_numbers(name) or list(values) == list(map(str, range(len(values))))


def _rows_per_scan(scan: Indices, readings: Floats) -> int:
    """The rows in each scan, or 0 if the rows show that they are one meter's, with a coarse clock.

    They show it by a count that varies, by being copies, or by each being nearest to the row before.
    """
    sizes = np.bincount(scan)
    count = int(np.median(sizes))
    if not 1 < count <= MAX_POSITIONS or np.mean(sizes == count) < 0.8 or len(sizes) < 3:
        return 0
    grid = readings[np.argsort(scan, kind="stable")][np.repeat(sizes == count, sizes)].reshape(-1, count)
    grid = grid[~np.isnan(grid).any(axis=1)]
    if len(grid) < 2 or not np.ptp(grid, axis=1).any():
        return 0
    from_row_before = np.mean(np.diff(grid.ravel()) ** 2)
    # Series that rise together jump only between scans. One meter's jumps are within them too.
    within, from_scan_before = np.mean(np.diff(grid, axis=1) ** 2), np.mean(np.diff(grid, axis=0) ** 2)
    if from_row_before < 0.7 * from_scan_before and within > 0.1 * from_row_before:
        return 0
    return count
