"""Names for segments when there is no model: those that look alike share a letter."""

from collections import Counter
from collections.abc import Sequence
from itertools import count, product
from string import ascii_uppercase

import numpy as np

from hpctune.phases.segmentation.merging import MIN_SEGMENT, segment
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import IDLE, Span, join_repeats

# Two segments are alike when their levels differ by less than the largest of these...
SHARE_OF_RANGE = 0.025  # of the range between the trace's lowest and highest levels
SHARE_OF_LEVEL = 0.003
SHARE_OF_SPREAD = 1.0
# ...and their ripples by less than this factor, once each has been raised by a share of the range.
RIPPLE_FACTOR, RIPPLE_FLOOR = 1.8, 0.005
STANDARD_ERRORS = 3.5  # short segments are measured poorly, and may differ by this many
IDLE_BAND = 0.08  # of the range. An idle node wanders, as daemons wake and fans slow down
NEAR_SHARE = 0.15  # segments are neighbours across a dip of up to this share of their length
START_UP_SAMPLES = 10
EDGE_SAMPLES = 2  # meters smear a step over a sample or two
# The power of a part of the node, such as its GPUs, counts where it moves by this share of the total.
PART_SHARE = 0.04


class _Segments:
    def __init__(self, watts: Floats, edges: Indices, parts: Sequence[Floats] = ()) -> None:
        self.edges, self.length = edges, np.diff(edges)
        trim = np.minimum(EDGE_SAMPLES, (self.length - 1) // 4)
        cores = [watts[start:end] for start, end in zip(edges[:-1] + trim, edges[1:] - trim, strict=True)]
        self.level = np.array([np.median(core) for core in cores])
        self.spread = np.array(
            [np.abs(core - mid).mean() for core, mid in zip(cores, self.level, strict=True)]
        )
        ripple = np.array([np.abs(np.diff(core)).sum() / max(len(core) - 1, 1) for core in cores])
        span_w = np.ptp(self.level)
        self.near_w = max(SHARE_OF_RANGE * span_w, SHARE_OF_LEVEL * np.abs(self.level).max(), 1e-12)
        floor_w = self.near_w * RIPPLE_FLOOR / SHARE_OF_RANGE
        self._log_ripple = np.log(ripple + floor_w)
        self._variance = 1 / (self.length - 2 * trim)  # of either estimate, in its own scale
        self._low = self.level < self.level.min() + IDLE_BAND * span_w
        self._parts = [_Segments(part, edges) for part in parts]
        self._part_w = max(PART_SHARE * float(watts.mean()), 1e-12)

    def distance(self, one: int, others: Indices, beside: bool = False) -> Floats:
        """Under 1 is alike. A kernel drifts, so a segment `beside` the others may differ by more."""
        error = STANDARD_ERRORS * np.sqrt(self._variance[others] + self._variance[one])
        spread = np.sqrt(self.spread[others] * self.spread[one])
        reach = (
            np.maximum(2 * self.near_w, 3 * spread)
            if beside
            else np.maximum(self.near_w, np.maximum(SHARE_OF_SPREAD, error) * spread)
        )
        in_ripple = (self._log_ripple[others] - self._log_ripple[one]) / np.maximum(
            (4 if beside else 1) * np.log(RIPPLE_FACTOR), error
        )
        apart: Floats = np.hypot((self.level[others] - self.level[one]) / reach, in_ripple)
        apart = np.where(self._low[others] & self._low[one] & (not beside), apart / 4, apart)
        for part in self._parts:
            part_reach = np.maximum(self._part_w, 2 * (part.spread[others] + part.spread[one]))
            apart = np.maximum(apart, np.abs(part.level[others] - part.level[one]) / part_reach)
        return apart

    def neighbours(self, one: int) -> list[int]:
        found = []
        for side in -1, 1:
            next_one, next_but_one = one + side, one + 2 * side
            found += [next_one] if 0 <= next_one < len(self.length) else []
            if (
                0 <= next_but_one < len(self.length)
                and self.length[next_one] <= NEAR_SHARE * self.length[one]
            ):
                found.append(next_but_one)
        return found


def with_edges_of_parts(watts: Floats, edges: Indices, parts: Sequence[Floats]) -> Indices:
    """Work that moves from the CPUs to memory or to a GPU may leave the total as it was."""
    for part in parts:
        own = segment(part)
        levels = np.add.reduceat(part, own[:-1]) / np.diff(own)
        large = own[1:-1][np.abs(np.diff(levels)) > PART_SHARE * watts.mean()]
        after = np.searchsorted(edges, large)
        edges = np.union1d(
            edges, large[np.minimum(large - edges[after - 1], edges[after] - large) >= MIN_SEGMENT]
        )
    return edges


def name_by_likeness(watts: Floats, edges: Indices, parts: Sequence[Floats] = ()) -> list[Span]:
    """`idle` for the lowest group if it is also steady, then A, B, ... in order of appearance."""
    segments = _Segments(watts, edges, parts)
    level, spread = segments.level, segments.spread
    leader = _without_start_ups(segments, _find_leaders(segments))

    groups = list(dict.fromkeys(leader.tolist()))
    lowest = min(groups, key=lambda group: level[group])
    steady = spread[lowest] <= 2 * (spread[groups].min() + segments.near_w)
    stands_apart = level[groups].max() > level[lowest] + 3 * segments.near_w
    names = {lowest: IDLE} if steady and stands_apart else {}
    letters = ("".join(name) for size in count(1) for name in product(ascii_uppercase, repeat=size))
    names |= zip([group for group in groups if group not in names], letters, strict=False)
    return join_repeats(
        Span(int(edges[i]), int(edges[i + 1]), names[group]) for i, group in enumerate(leader.tolist())
    )


def _find_leaders(segments: _Segments) -> Indices:
    """For each segment, the longest one of its group. Long segments, being best measured, go first."""
    leader = np.full(len(segments.length), -1)
    leaders = np.empty(0, dtype=np.intp)
    for index in np.argsort(-segments.length, kind="stable").tolist():
        beside = leader[segments.neighbours(index)]
        beside = beside[beside >= 0]
        distance = np.append(segments.distance(index, leaders), segments.distance(index, beside, beside=True))
        if len(distance) and distance.min() < 1:
            leader[index] = np.append(leaders, beside)[distance.argmin()]
        else:
            leader[index], leaders = index, np.append(leaders, index)
    return leader


def _without_start_ups(segments: _Segments, leader: Indices) -> Indices:
    """A brief, lower stretch that leads into a new phase is that phase starting, unless it is a pattern.

    A pause stays if the trace also rests at that level for longer.
    """
    first = np.flatnonzero(np.diff(leader, prepend=-1))
    visit, length = leader[first], np.add.reduceat(segments.length, first)
    pairs = list(zip(visit[:-1].tolist(), visit[1:].tolist(), strict=True))
    seen = Counter(pairs)
    rest = visit[segments.level[visit].argmin()]
    rests = segments.length[rest] > START_UP_SAMPLES
    for at in reversed(range(len(pairs))):
        brief = length[at] <= min(START_UP_SAMPLES, length[at + 1] / 2) and seen[pairs[at]] == 1
        leads_in = segments.level[visit[at]] < segments.level[visit[at + 1]]
        is_dip = at > 0 and visit[at - 1] == visit[at + 1]
        if brief and leads_in and not is_dip and not (rests and visit[at] == rest):
            visit[at], length[at] = visit[at + 1], length[at] + length[at + 1]
    return np.repeat(visit, np.diff(first, append=len(leader)))
