"""Energy, savings and slowdowns summed over many jobs, in memory that does not grow with their number.

A job's parts may lie in any files, so they are first brought together. It then counts once in each group.
"""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from msgspec import Struct

from hpctune.analysis.usage.parts import JobParts
from hpctune.analysis.usage.spilling import Grouping, Row, merge_sorted, reduce_rows
from hpctune.model.errors import HpctuneError

GROUPINGS = ("user", "account", "partition", "program", "job", "node", "day", "month")
DATE_FORMATS = {"day": "%Y-%m-%d", "month": "%Y-%m"}
UNTUNED_LISTED = 10
QUARTER_HOUR_S = 900  # In every time zone, midnight falls on a quarter of an hour.

# `weighted_slowdown` is percent times seconds, so that it adds up.
_AMOUNTS = dict.fromkeys(
    ("energy_j", "estimated_j", "saved_j", "low_j", "high_j", "slowed_s", "weighted_slowdown", "lost_s"),
    "sum",
)
_OF_JOB = _AMOUNTS | dict.fromkeys(("tuned", "unmeasured", "partial", "bound"), "max")
_COUNTS = ("jobs", "tuned", "unmeasured", "partial", "over_bound", "without_bound")
_OF_GROUP = _AMOUNTS | dict.fromkeys(_COUNTS, "sum") | {"worst_slowdown": "max"}


class SummedSaving(Struct, frozen=True):
    """The interval is cautious: it assumes that all jobs err in the same direction."""

    value: float
    low: float
    high: float


class Group(Struct, frozen=True, kw_only=True):
    key: str  # the values of `keys`, with commas
    keys: dict[str, str]
    jobs: int
    energy_j: float | None
    saved_j: SummedSaving | None
    tuned_jobs: int
    unmeasured_jobs: int  # on at least one of their nodes
    partial_jobs: int  # whose energy leaves out a meter or a stretch of time
    estimated_j: float  # of `energy_j`: shares of shared nodes
    mean_slowdown_percent: float | None  # of the jobs that measured one, weighted by their node-hours
    worst_slowdown_percent: float | None
    jobs_over_bound: int
    jobs_without_bound: int  # with a slowdown, but no bound on record
    node_hours_lost: float | None


class Usage(Struct, kw_only=True):
    by: tuple[str, ...]
    source: str
    simulated: bool
    has_overlap: bool
    groups: Iterator[Group]  # There may be millions, so they can be gone through only once.
    group_count: int
    total: Group
    untuned: list[Group]  # the programs that used most energy untuned
    idle_energy_j: float | None  # between jobs
    energy_covers: list[str]
    skipped: int
    simulated_left_out: int


def read_groupings(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= set(GROUPINGS):
        raise HpctuneError(f"--by cannot be {text!r}: use one or more of {', '.join(GROUPINGS)}.")
    return names


def sum_usage(parts: JobParts, by: tuple[str, ...]) -> Usage:
    """Groups are in the order of their dates, and then those that used most energy come first."""
    keys = ["id", "is_untuned", *(name for name in by if name != "program")]
    jobs = Grouping(keys, _OF_JOB | {"program": "max", "name": "max"}, together=["id"])
    covers, idle_j = set(), None
    for table in parts.tables:
        jobs.add(_with_amounts(table, by))
        covers.update(pc.unique(table["covers"]).to_pylist())
        if (more_j := pc.sum(table["idle_j"]).as_py()) is not None:
            idle_j = (idle_j or 0.0) + more_j
    groups, untuned, total = (
        Grouping(by, _OF_GROUP),
        Grouping(["program"], _OF_GROUP),
        Grouping([], _OF_GROUP),
    )
    for table in map(_with_programs, jobs.results()):
        groups.add(_summed(table, by))
        untuned.add(_summed(table.filter(table["is_untuned"]), ["program"]))
        total.add(_summed(table, []))
    group_count, listed = _in_order(groups, by)
    return Usage(
        by=by,
        source=parts.source,
        simulated=parts.simulated,
        has_overlap=parts.has_overlap,
        groups=listed,
        group_count=group_count,
        total=_group(next((table.to_pylist()[0] for table in total.results()), dict.fromkeys(_OF_GROUP)), ()),
        untuned=list(islice(_in_order(untuned, ("program",), UNTUNED_LISTED)[1], UNTUNED_LISTED)),
        idle_energy_j=idle_j,
        energy_covers=sorted(covers - {""}),
        skipped=parts.skipped,
        simulated_left_out=parts.simulated_left_out,
    )


def _with_columns(table: Any, **columns: Any) -> Any:
    return pa.table({name: table[name] for name in table.column_names} | columns)


def _with_amounts(parts: Any, by: tuple[str, ...]) -> Any:
    """Adds the columns that can be summed over a job's parts, and the dates that are asked for."""
    slowdown, energy_j = parts["slowdown"], parts["energy_j"]
    slowed_s = pc.if_else(pc.greater(slowdown, -100.0), pc.max_element_wise(parts["slowed_s"], 1e-3), None)
    weighted = pc.multiply(slowdown, slowed_s)
    return _with_columns(
        parts,
        is_untuned=pc.and_(pc.invert(parts["tuned"]), pc.is_valid(energy_j)),
        unmeasured=pc.is_null(energy_j),
        estimated_j=pc.if_else(parts["shared"], energy_j, None),
        slowed_s=slowed_s,
        weighted_slowdown=weighted,
        lost_s=pc.divide(weighted, pc.add(slowdown, 100.0)),
        **{name: _dates(parts["end_unix_s"], DATE_FORMATS[name]) for name in by if name in DATE_FORMATS},
    )


def _dates(ends_unix_s: Any, date_format: str) -> Any:
    quarters = pc.dictionary_encode(pa.array(ends_unix_s.to_numpy() // QUARTER_HOUR_S))
    starts = np.clip(quarters.dictionary.to_numpy() * QUARTER_HOUR_S, 0, 2e11)
    dates = pa.array([time.strftime(date_format, time.localtime(s)) for s in starts], pa.string())
    return dates.take(quarters.indices)


def _with_programs(parts: Any) -> Any:
    """Gives all of a job's parts the program that hpctune saw on one of its nodes, or else the job's name."""
    ids = pc.dictionary_encode(parts["id"].combine_chunks()).indices
    parts = _with_columns(parts, id=ids)
    jobs = reduce_rows(parts, ["id"], {"program": "max", "name": "max"}).sort_by("id")
    programs = pc.if_else(pc.equal(jobs["program"], ""), jobs["name"], jobs["program"])
    return _with_columns(parts, program=programs.take(ids))


def _summed(parts: Any, by: Sequence[str]) -> Any:
    jobs = reduce_rows(parts, ["id", *by], _OF_JOB)
    slowdown = pc.divide(jobs["weighted_slowdown"], jobs["slowed_s"])
    counts = {name: jobs[name] for name in ("tuned", "unmeasured", "partial")} | {
        "jobs": pc.is_valid(jobs["id"]),
        # A job is judged by the figure that its report shows, which has one decimal.
        "over_bound": pc.greater(pc.round(slowdown, 1), pc.add(jobs["bound"], 1e-9)),
        "without_bound": pc.and_(pc.is_valid(slowdown), pc.is_null(jobs["bound"])),
    }
    counts = {name: column.cast(pa.int64()) for name, column in counts.items()}
    return reduce_rows(_with_columns(jobs, worst_slowdown=slowdown, **counts), by, _OF_GROUP)


def _in_order(groups: Grouping, by: tuple[str, ...], most: int | None = None) -> tuple[int, Iterator[Group]]:
    """The number of groups, and the groups. With `most`, only so many need to be right."""
    order = [*(name for name in by if name in DATE_FORMATS), "rank", *by]
    count = 0

    def sorted_tables() -> Iterator[Any]:
        nonlocal count
        for table in groups.results():
            count += len(table)
            ranked = _with_columns(table, rank=pc.negate(table["energy_j"].fill_null(0.0)))
            yield ranked.sort_by([(name, "ascending") for name in order]).slice(0, most)

    rows = merge_sorted(sorted_tables(), lambda row: [row[name] for name in order])
    return count, (_group(row, by) for row in rows)


def _group(row: Row, by: tuple[str, ...]) -> Group:
    saved = row["saved_j"], row["low_j"], row["high_j"]
    has_slowdown = row["slowed_s"] is not None
    return Group(
        key=",".join(row[name] for name in by) if by else "total",
        keys={name: row[name] for name in by},
        jobs=row["jobs"] or 0,
        energy_j=row["energy_j"],
        saved_j=None if None in saved else SummedSaving(*saved),
        tuned_jobs=row["tuned"] or 0,
        unmeasured_jobs=row["unmeasured"] or 0,
        partial_jobs=row["partial"] or 0,
        estimated_j=row["estimated_j"] or 0.0,
        mean_slowdown_percent=round(row["weighted_slowdown"] / row["slowed_s"], 3) if has_slowdown else None,
        worst_slowdown_percent=round(row["worst_slowdown"], 3) if has_slowdown else None,
        jobs_over_bound=row["over_bound"] or 0,
        jobs_without_bound=row["without_bound"] or 0,
        node_hours_lost=row["lost_s"] / 3600 if has_slowdown else None,
    )


def read_moment(text: str, flag: str) -> float:
    """Local time. What is left out makes `--since` the start of a day or month, and `--until` its end."""
    year = datetime.now().year
    rest = datetime(year, 12, 31, 23, 59, 59, 999_999) if flag == "--until" else datetime(year, 1, 1)
    text = text.strip()
    if text[:4].isdecimal():
        day_first = [False]
    elif "." in text:
        day_first = [True]
    else:
        day_first = [False, True]  # Both orders are tried, and must agree.
    try:
        if text.isdecimal() and len(text) not in (4, 8):  # It would pass for a day or a month.
            raise ValueError
        moments = {parser.parse(text, default=rest, dayfirst=order).timestamp() for order in day_first}
    except (ValueError, OverflowError, OSError):
        raise HpctuneError(f"{flag} {text!r} is not a date: write one like 2026-11-30, or 2026-11.") from None
    if len(moments) > 1:
        raise HpctuneError(
            f"{flag} {text!r} could have the day or the month first: write it like 2026-11-30."
        )
    return float(moments.pop())
