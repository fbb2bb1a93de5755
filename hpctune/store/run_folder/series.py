"""One node's power and regions over time, as arrays. Times count from the run's start."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import CallPath
from hpctune.store.run_folder import layout
from hpctune.store.run_folder.reader import NodeFiles

Floats = NDArray[np.float64]

MAX_PARTS_AT_ONCE = 8  # of 50,000 rows. A longer series is read a part at a time, where the caller allows
OVERVIEW_SAMPLES = 40_000
MAX_TOTAL_SAMPLES = 400_000  # 55 hours at 2 Hz


@dataclass(frozen=True)
class PowerSeries:
    """Mean watts over intervals that end at `time_s`, ascending. NaN is a gap."""

    time_s: Floats
    interval_s: Floats
    watts: Floats

    @property
    def energy_j(self) -> float:
        return float(np.nansum(self.watts * self.interval_s))

    def integrate(self, edges_s: Floats) -> tuple[Floats, Floats]:
        """The joules between each edge and the next, and the seconds of readings behind them."""
        read_s = np.where(np.isnan(self.watts), 0.0, self.interval_s)
        knots_s = np.maximum.accumulate(np.column_stack([self.time_s - self.interval_s, self.time_s]).ravel())

        def between_edges(amounts: Floats) -> Floats:
            if not len(amounts):
                return np.zeros(len(edges_s) - 1)
            totals = np.cumsum(amounts)
            return np.diff(np.interp(edges_s, knots_s, np.column_stack([totals - amounts, totals]).ravel()))

        return between_edges(np.nan_to_num(self.watts) * read_s), between_edges(read_s)


@dataclass(frozen=True)
class NodePower:
    """`total` adds up the domains that cover each joule once. It is empty on a node with no meter."""

    total: PowerSeries
    domains: dict[str, PowerSeries]


@dataclass(frozen=True)
class RegionTimeline:
    """From `time_s[i]` on, most of the node's ranks were in `paths[region[i]]`; -1 is no region."""

    time_s: Floats
    region: NDArray[np.int64]
    paths: list[CallPath]

    def at(self, time_s: Floats) -> NDArray[np.int64]:
        return np.append(self.region, -1)[np.searchsorted(self.time_s, time_s, side="right") - 1]


def read_power(files: NodeFiles, origin_unix_s: float, only_total: bool = False) -> NodePower:
    """Every sample. With `only_total`, the domains that the total leaves out are dropped as they are read."""
    pieces: dict[str, list[Floats]] = defaultdict(list)
    totalled: set[str] = set()
    for path in files.power:
        table = read_parts([path], ["time", "domain", "watts", "interval_s", "in_total"], "domain")
        if table is None:
            continue
        columns = np.array(
            [seconds_since(table, origin_unix_s), table["interval_s"].to_numpy(), table["watts"].to_numpy()]
        )
        codes, names = _codes(table["domain"])
        totalled |= {names[code] for code in np.unique(codes[table["in_total"].to_numpy()])}
        for code, name in enumerate(names):
            if name in totalled or not only_total:
                pieces[name].append(columns[:, codes == code])
    domains = {}
    for name in list(pieces):
        columns = np.hstack(pieces.pop(name))
        if not np.isnan(columns[2]).all():
            domains[name] = PowerSeries(*columns[:, np.argsort(columns[0], kind="stable")])
    parts = [series for name, series in domains.items() if name in totalled]
    return NodePower(_added(parts) if parts else PowerSeries(*np.empty((3, 0))), domains)


def read_overview(files: NodeFiles, origin_unix_s: float, duration_s: float) -> NodePower:
    """Like `read_power`, but a long series is averaged down, so that memory does not grow with the run."""
    if len(files.power) <= MAX_PARTS_AT_ONCE or duration_s <= 0:
        return read_power(files, origin_unix_s)
    return _averaged(files, origin_unix_s, np.linspace(0, duration_s, OVERVIEW_SAMPLES + 1), only_total=False)


def read_total(files: NodeFiles, origin_unix_s: float) -> tuple[PowerSeries, bool]:
    """The total in all the detail that a bounded memory allows, and whether it had to be averaged down."""
    samples, first_s, last_s = 0, np.inf, -np.inf
    for path in files.power if len(files.power) > MAX_PARTS_AT_ONCE else ():
        part = read_power(NodeFiles(power=[path]), origin_unix_s, only_total=True).total
        samples += len(part.time_s)
        first_s = (part.time_s - part.interval_s).min(initial=first_s)
        last_s = part.time_s.max(initial=last_s)
    if samples <= MAX_TOTAL_SAMPLES:
        return read_power(files, origin_unix_s, only_total=True).total, False
    # A whole number of samples to each mean, or the ripple would beat against the steps.
    samples_per_mean = math.ceil(samples / MAX_TOTAL_SAMPLES)
    edges_s = np.linspace(first_s, last_s, samples // samples_per_mean + 1)
    return _averaged(files, origin_unix_s, edges_s, only_total=True).total, True


def _averaged(files: NodeFiles, origin_unix_s: float, edges_s: Floats, only_total: bool) -> NodePower:
    """The mean power between each edge and the next, read a part at a time."""
    sums: dict[str | None, Floats] = defaultdict(lambda: np.zeros((2, len(edges_s) - 1)))
    for path in files.power:
        part = read_power(NodeFiles(power=[path]), origin_unix_s, only_total)
        for name, series in (None, part.total), *(() if only_total else part.domains.items()):
            if len(series.time_s):
                first, last = np.searchsorted(
                    edges_s, [(series.time_s - series.interval_s).min(), series.time_s[-1]]
                )
                first = max(first - 1, 0)
                sums[name][:, first:last] += series.integrate(edges_s[first : last + 1])

    def means(energy_j: Floats, read_s: Floats) -> PowerSeries:
        is_read = read_s > np.diff(edges_s) / 2
        return PowerSeries(edges_s[1:], np.diff(edges_s), energy_j / np.where(is_read, read_s, np.nan))

    return NodePower(means(*sums[None]), {name: means(*each) for name, each in sums.items() if name})


def _added(domains: list[PowerSeries]) -> PowerSeries:
    """The sum on the finest domain's intervals. A gap in any domain is a gap in the sum."""
    finest = max(domains, key=lambda series: len(series.time_s))
    edges_s = np.column_stack([finest.time_s - finest.interval_s, finest.time_s]).ravel()
    watts = np.zeros(len(finest.time_s))
    for series in domains:
        if np.array_equal(series.time_s, finest.time_s):
            watts += series.watts
        else:
            energy_j, read_s = (values[::2] for values in series.integrate(edges_s))
            watts += energy_j / np.where(read_s > finest.interval_s / 2, read_s, np.nan)
    return PowerSeries(finest.time_s, finest.interval_s, watts)


def read_timeline(files: NodeFiles, origin_unix_s: float) -> RegionTimeline:
    empty = RegionTimeline(np.empty(0), np.empty(0, np.int64), [])
    return next(_timelines([files.timeline], origin_unix_s), empty)


def regions_at(
    files: NodeFiles, origin_unix_s: float, time_s: Floats
) -> tuple[NDArray[np.int64], list[CallPath]]:
    """What `read_timeline` gives at these ascending times, in memory that does not grow with the timeline."""
    parts = files.timeline
    batches = [parts] if len(parts) <= MAX_PARTS_AT_ONCE else [[part] for part in parts]
    region, paths = np.full(len(time_s), -1), []
    for timeline in _timelines(batches, origin_unix_s):
        first, last = np.searchsorted(time_s, timeline.time_s[[0, -1]])
        region[first:last], region[last:] = timeline.at(time_s[first:last]), timeline.region[-1]
        paths = timeline.paths
    return region, paths


def _timelines(batches: list[list[Path]], origin_unix_s: float) -> Iterator[RegionTimeline]:
    """One for each batch of parts. Its ranks begin where the batch before left them."""
    known: dict[str, int] = {}
    latest: dict[int, int] = {}  # each rank's state
    for batch in batches:
        table = read_parts(batch, ["time", "rank", "region", "followed"], "region")
        if table is None:
            continue
        time_s = seconds_since(table, origin_unix_s)
        order = np.argsort(time_s, kind="stable")
        codes, names = _codes(table["region"])
        codes = np.array([*(known.setdefault(name, len(known)) for name in names), -1])[codes]
        states = np.append(list(latest.values()), np.where(table["followed"].to_numpy(), codes, -2)[order])
        ranks = np.append(list(latest), table["rank"].to_numpy()[order]).astype(np.int64)
        time_s, majority = time_s[order], _majority(ranks, states.astype(np.int64))[len(latest) :]
        numbers, from_end = np.unique(ranks[::-1], return_index=True)
        latest = dict(zip(numbers.tolist(), states[::-1][from_end].tolist(), strict=True))
        is_last = np.append(np.diff(time_s) > 0, True)  # Of rows with the same time, the last one counts.
        time_s, majority = time_s[is_last], majority[is_last]
        changed = np.append(True, np.diff(majority) != 0)
        yield RegionTimeline(time_s[changed], majority[changed], list(map(layout.split_path, known)))


def _majority(ranks: NDArray[Any], states: NDArray[np.int64]) -> NDArray[np.int64]:
    """After each row, the state that most ranks are in. State -2 has no vote, and -1 loses ties."""
    by_rank = np.argsort(ranks, kind="stable")
    same_rank = np.diff(ranks[by_rank]) == 0
    previous = np.full(len(states), -2)
    previous[by_rank[1:][same_rank]] = states[by_rank[:-1][same_rank]]
    majority, most = np.full(len(states), -1), np.zeros(len(states), np.int64)
    for state in np.unique(states[states >= -1]):
        count = np.cumsum((states == state).astype(np.int64) - (previous == state))
        ahead = (count >= most) & (count > 0)
        majority[ahead], most[ahead] = state, count[ahead]
    return majority


def read_parts(paths: list[Path], columns: list[str] | None, text_column: str) -> Any:
    """The parts as one Arrow table, or None if they hold no row."""
    tables = []
    for path in paths:
        try:
            # One read of the whole file, which an agent may replace at any moment.
            part = pq.ParquetFile(pa.BufferReader(path.read_bytes()), read_dictionary=[text_column])
            tables.append(part.read(columns, use_threads=False).select(columns or part.schema_arrow.names))
        except (OSError, KeyError, pa.ArrowException) as error:
            raise HpctuneError(f"{path} is damaged or unreadable: move it away to see the rest.") from error
    tables = [table for table in tables if table.num_rows]
    return pa.concat_tables(tables) if tables else None


def seconds_since(table: Any, origin_unix_s: float) -> Floats:
    time_us: NDArray[np.int64] = table["time"].to_numpy().view(np.int64)
    return (time_us - round(origin_unix_s * 1e6)) / 1e6


def _codes(text: Any) -> tuple[NDArray[np.int64], list[str]]:
    """A text column as indices into its distinct values, with -1 for null."""
    merged = text.unify_dictionaries().combine_chunks()
    return merged.indices.fill_null(-1).to_numpy().astype(np.int64), merged.dictionary.to_pylist()
