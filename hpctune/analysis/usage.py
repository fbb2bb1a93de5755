"""Energy and savings summed over many jobs."""

import time
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from msgspec import Struct

from hpctune.analysis.usage_sources import JobParts
from hpctune.model.errors import HpctuneError

GROUPINGS = ("user", "account", "partition", "program", "day")
UNTUNED_LISTED = 10
QUARTER_HOUR_S = 900  # every time zone's midnight falls on one


class SummedSaving(Struct, frozen=True):
    """The ends of the jobs' intervals are added, since their errors may be alike."""

    value: float
    low: float
    high: float


class Group(Struct, frozen=True):
    key: str
    jobs: int
    energy_j: float | None
    saved_j: SummedSaving | None
    tuned_jobs: int
    unmeasured_jobs: int  # on at least one of their nodes
    estimated_j: float  # of `energy_j`: shares of shared nodes


class Usage(Struct, kw_only=True):
    by: str
    source: str
    simulated: bool
    groups: list[Group]
    total: Group
    untuned: list[Group]  # the programs that used most energy untuned
    idle_energy_j: float | None  # between jobs
    energy_covers: list[str]
    skipped: int
    simulated_left_out: int


def sum_usage(parts: JobParts, by: str) -> Usage:
    table = parts.table.unify_dictionaries()
    groups = _groups(table, _days(table["end_unix_s"]) if by == "day" else table[by])
    is_untuned = pc.and_(pc.invert(table["tuned"]), pc.is_valid(table["energy_j"]))
    untuned = _groups(table, table["program"], is_untuned, UNTUNED_LISTED)
    whole = _groups(table, pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), ["total"]))
    covers = set(pc.unique(table["covers"]).to_pylist()) - {""}
    return Usage(
        by=by,
        source=parts.source,
        simulated="simulated" in covers and parts.source == "run folders",
        groups=sorted(groups, key=lambda group: group.key) if by == "day" else groups,
        total=whole[0] if whole else Group("total", 0, None, None, 0, 0, 0.0),
        untuned=untuned,
        idle_energy_j=pc.sum(table["idle_j"]).as_py() if parts.source == "ledger" else None,
        energy_covers=sorted(covers),
        skipped=parts.skipped,
        simulated_left_out=parts.simulated_left_out,
    )


def _days(ends_unix_s: Any) -> Any:
    quarters = pc.dictionary_encode(pa.array(ends_unix_s.to_numpy() // QUARTER_HOUR_S))
    starts = np.clip(quarters.dictionary.to_numpy() * QUARTER_HOUR_S, 0, 2e11)
    days = pc.dictionary_encode(
        pa.array([time.strftime("%Y-%m-%d", time.localtime(s)) for s in starts], pa.string())
    )
    return days.take(quarters.indices)


def _groups(table: Any, keys: Any, only: Any = None, most: int | None = None) -> list[Group]:
    """Those that used most energy come first."""
    keys = keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys
    code, count, job = keys.indices.to_numpy(), len(keys.dictionary), table["job"].to_numpy()
    counted = np.ones(len(table), bool) if only is None else only.to_numpy()

    def jobs(where: Any) -> Any:
        pairs = pc.unique(pa.array((job * count + code)[counted & where])).to_numpy()
        return np.bincount(pairs % max(1, count), minlength=count)

    def added(name: str, where: Any = True) -> list[float | None]:
        values = table[name].to_numpy()
        known = counted & where & ~np.isnan(values)
        sums = np.bincount(code[known], values[known], count)
        return [
            float(s) if n else None
            for s, n in zip(sums, np.bincount(code[known], minlength=count), strict=True)
        ]

    all_jobs, tuned, unmeasured = (
        jobs(True),
        jobs(table["tuned"].to_numpy()),
        jobs(table["energy_j"].is_null().to_numpy()),
    )
    energy_j, estimated_j = added("energy_j"), added("energy_j", table["shared"].to_numpy())
    saved = list(zip(added("saved_j"), added("low_j"), added("high_j"), strict=True))
    order = sorted(np.flatnonzero(all_jobs), key=lambda index: -(energy_j[index] or 0))
    return [
        Group(
            keys.dictionary[index].as_py(),
            int(all_jobs[index]),
            energy_j[index],
            None if None in saved[index] else SummedSaving(*(value or 0.0 for value in saved[index])),
            int(tuned[index]),
            int(unmeasured[index]),
            estimated_j[index] or 0.0,
        )
        for index in order[:most]
    ]


def read_moment(text: str, flag: str) -> float:
    """Local time. What is left out makes `--since` the start of a day or month, and `--until` its end."""
    year = datetime.now().year
    rest = datetime(year, 12, 31, 23, 59, 59, 999_999) if flag == "--until" else datetime(year, 1, 1)
    text = text.strip()
    orders = [False] if text[:4].isdecimal() else [True] if "." in text else [False, True]
    try:
        if text.isdecimal() and len(text) not in (4, 8):  # a bare number would pass for a day or a month
            raise ValueError
        moments = {parser.parse(text, default=rest, dayfirst=order).timestamp() for order in orders}
    except (ValueError, OverflowError, OSError):
        raise HpctuneError(f"{flag} {text!r} is not a date: write one like 2026-11-30, or 2026-11.") from None
    if len(moments) > 1:
        raise HpctuneError(
            f"{flag} {text!r} could have the day or the month first: write it like 2026-11-30."
        )
    return float(moments.pop())
