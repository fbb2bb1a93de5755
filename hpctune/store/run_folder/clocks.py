"""The frequency limits of one node over time. Times count from the run's start."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hpctune.store.run_folder.reader import NodeFiles
from hpctune.store.run_folder.series import Floats, read_parts, seconds_since


def limits_at(files: NodeFiles, origin_unix_s: float, time_s: Floats) -> dict[str, Floats]:
    """The MHz of each axis at these ascending times, for the lowest rank. NaN is the node's own value."""
    limits_mhz: dict[str, Floats] = {}
    lowest_rank = np.inf
    for row_s, ranks, by_axis in _parts(files, origin_unix_s):
        lowest_rank = min(lowest_rank, ranks.min())
        rows = np.flatnonzero(ranks == lowest_rank)
        latest = np.searchsorted(row_s[rows], time_s, side="right") - 1
        for axis, mhz in by_axis.items():
            known = limits_mhz.setdefault(axis, np.full(len(time_s), np.nan))
            known[latest >= 0] = mhz[rows[latest[latest >= 0]]]
    return limits_mhz


def clock_changes_before(files: NodeFiles, origin_unix_s: float, time_s: Floats) -> NDArray[np.intp]:
    """How many times any rank's setting had changed by each of these ascending times."""
    counts = np.zeros(len(time_s), np.intp)
    for row_s, ranks, by_axis in _parts(files, origin_unix_s):
        differs = np.zeros(len(ranks) - 1, bool)
        for mhz in by_axis.values():
            differs |= np.diff(np.nan_to_num(mhz)) != 0
        changed_s = row_s[1:][differs & (np.diff(ranks) == 0)]
        counts += np.searchsorted(np.sort(changed_s), time_s, side="right")
    return counts


def _parts(files: NodeFiles, origin_unix_s: float) -> Iterator[tuple[Floats, Floats, dict[str, Floats]]]:
    """The times, ranks and limits in each part of the timeline, sorted by rank and then by time."""
    for path in files.timeline:
        if (table := read_parts([path], None, "region")) is None:
            continue
        row_s, ranks = seconds_since(table, origin_unix_s), table["rank"].to_numpy()
        order = np.lexsort((row_s, ranks))
        columns = [name for name in table.column_names if name.endswith("_mhz")]
        by_axis = {name.removesuffix("_mhz"): table[name].to_numpy()[order] for name in columns}
        yield row_s[order], ranks[order], by_axis
