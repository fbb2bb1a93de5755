"""Names segments with no model: they are clustered by level and ripple, and each cluster gets a letter.

This is leader clustering. Each segment joins the nearest cluster whose leader is near enough, or else it
leads a new cluster.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count, pairwise, product
from string import ascii_uppercase

import numpy as np

from hpctune.phases.segmentation.merging import MIN_SEGMENT, segment
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import IDLE, Span, join_repeats

# Two segments may differ in level by the largest of these: a share of the range of the trace's levels, a
# share of the highest level, and a multiple of their own spread.
SHARE_OF_RANGE, SHARE_OF_LEVEL, SHARE_OF_SPREAD = 0.025, 0.003, 1.0
# Their ripples may differ by this factor, after each has been raised by this share of the range.
RIPPLE_FACTOR, RIPPLE_FLOOR = 1.8, 0.005
STANDARD_ERRORS = 3.5  # Short segments are measured poorly, so they may differ by this many.
# An idle node's power wanders as daemons wake and fans slow down, so the lowest levels may differ by more.
IDLE_SHARE_OF_RANGE = 0.08
MAX_DIP_SHARE = 0.15  # Segments count as neighbours across a dip of up to this share of their length.
START_UP_SAMPLES = 10
EDGE_SAMPLES = 2  # Meters smear a step over a sample or two.
# The power of a part of the node, such as its GPUs, counts where it moves by this share of the total.
PART_SHARE = 0.04


class _Segments:
    """The level, spread and ripple of each segment of a trace."""

    def __init__(self, watts: Floats, edges: Indices, parts: Sequence[Floats] = ()) -> None:
        self.length = np.diff(edges)
        trim = np.minimum(EDGE_SAMPLES, (self.length - 1) // 4)
        inner = [watts[start:end] for start, end in zip(edges[:-1] + trim, edges[1:] - trim, strict=True)]
        self.level = np.array([np.median(each) for each in inner])
        self.spread = np.array([np.abs(each - np.median(each)).mean() for each in inner])
        ripple = np.array([np.abs(np.diff(each)).sum() / max(len(each) - 1, 1) for each in inner])
        range_w = np.ptp(self.level)
        self.tolerance_w = max(SHARE_OF_RANGE * range_w, SHARE_OF_LEVEL * np.abs(self.level).max(), 1e-12)
        self._log_ripple = np.log(ripple + self.tolerance_w * RIPPLE_FLOOR / SHARE_OF_RANGE)
        self._relative_variance = 1 / (self.length - 2 * trim)
        self._may_be_idle = self.level < self.level.min() + IDLE_SHARE_OF_RANGE * range_w
        self._parts = [_Segments(part, edges) for part in parts]
        self._part_tolerance_w = max(PART_SHARE * float(watts.mean()), 1e-12)

    def distance(self, one: int, others: Indices, are_neighbours: bool = False) -> Floats:
        """Under 1 means alike. A kernel's power drifts, so neighbours in time may differ by more."""
        error = STANDARD_ERRORS * np.sqrt(self._relative_variance[others] + self._relative_variance[one])
        spread = np.sqrt(self.spread[others] * self.spread[one])
        if are_neighbours:
            level_tolerance = np.maximum(2 * self.tolerance_w, 3 * spread)
            ripple_tolerance = np.maximum(4 * np.log(RIPPLE_FACTOR), error)
        else:
            level_tolerance = np.maximum(self.tolerance_w, np.maximum(SHARE_OF_SPREAD, error) * spread)
            ripple_tolerance = np.maximum(np.log(RIPPLE_FACTOR), error)
        distance: Floats = np.hypot(
            (self.level[others] - self.level[one]) / level_tolerance,
            (self._log_ripple[others] - self._log_ripple[one]) / ripple_tolerance,
        )
        if self._may_be_idle[one] and not are_neighbours:
            distance[self._may_be_idle[others]] /= 4
        for part in self._parts:
            tolerance_w = np.maximum(self._part_tolerance_w, 2 * (part.spread[others] + part.spread[one]))
            distance = np.maximum(distance, np.abs(part.level[others] - part.level[one]) / tolerance_w)
        return distance

    def neighbours(self, one: int) -> list[int]:
        found = []
        for side in -1, 1:
            adjacent, beyond = one + side, one + 2 * side
            if 0 <= adjacent < len(self.length):
                found.append(adjacent)
            if 0 <= beyond < len(self.length) and self.length[adjacent] <= MAX_DIP_SHARE * self.length[one]:
                found.append(beyond)
        return found


def add_edges_of_parts(watts: Floats, edges: Indices, parts: Sequence[Floats]) -> Indices:
    """Adds the parts' large steps, since work that moves from CPUs to a GPU may leave the total the same."""
    for part in parts:
        own = segment(part)
        levels = np.add.reduceat(part, own[:-1]) / np.diff(own)
        large = own[1:-1][np.abs(np.diff(levels)) > PART_SHARE * watts.mean()]
        after = np.searchsorted(edges, large)
        edges = np.union1d(
            edges, large[np.minimum(large - edges[after - 1], edges[after] - large) >= MIN_SEGMENT]
        )
    return edges


def name_by_cluster(watts: Floats, edges: Indices, parts: Sequence[Floats] = ()) -> list[Span]:
    """`idle` for the lowest cluster if it is also steady, then A, B, ... in order of appearance."""
    segments = _Segments(watts, edges, parts)
    level, spread = segments.level, segments.spread
    leader = _without_start_ups(segments, _find_leaders(segments))

    clusters = list(dict.fromkeys(leader.tolist()))
    lowest = min(clusters, key=lambda cluster: level[cluster])
    steady = spread[lowest] <= 2 * (spread[clusters].min() + segments.tolerance_w)
    stands_apart = level[clusters].max() > level[lowest] + 3 * segments.tolerance_w
    names = {lowest: IDLE} if steady and stands_apart else {}
    letters = ("".join(name) for size in count(1) for name in product(ascii_uppercase, repeat=size))
    names |= zip([cluster for cluster in clusters if cluster not in names], letters, strict=False)
    return join_repeats(
        Span(int(edges[i]), int(edges[i + 1]), names[cluster]) for i, cluster in enumerate(leader.tolist())
    )


def _find_leaders(segments: _Segments) -> Indices:
    """For each segment, the longest one of its cluster. Long segments, being best measured, go first."""
    leader = np.full(len(segments.length), -1)
    leaders = np.empty(0, dtype=np.intp)
    for index in np.argsort(-segments.length, kind="stable").tolist():
        beside = leader[segments.neighbours(index)]
        beside = beside[beside >= 0]
        distance = np.append(
            segments.distance(index, leaders), segments.distance(index, beside, are_neighbours=True)
        )
        if len(distance) and distance.min() < 1:
            leader[index] = np.append(leaders, beside)[distance.argmin()]
        else:
            leader[index], leaders = index, np.append(leaders, index)
    return leader


def _without_start_ups(segments: _Segments, leader: Indices) -> Indices:
    """Adds a brief, lower stretch to the phase that it leads into, as that phase's start-up.

    The stretch stays if it is part of a pattern, or if the trace idles at that level for longer elsewhere.
    """
    first = np.flatnonzero(np.diff(leader, prepend=-1))
    cluster, length = leader[first], np.add.reduceat(segments.length, first)
    transitions = list(pairwise(cluster.tolist()))
    counts = Counter(transitions)
    lowest = cluster[segments.level[cluster].argmin()]
    idle = lowest if segments.length[lowest] > START_UP_SAMPLES else None
    for at in reversed(range(len(transitions))):
        is_brief = length[at] <= min(START_UP_SAMPLES, length[at + 1] / 2)
        is_lower = segments.level[cluster[at]] < segments.level[cluster[at + 1]]
        is_dip = at > 0 and cluster[at - 1] == cluster[at + 1]
        if is_brief and is_lower and not is_dip and counts[transitions[at]] == 1 and cluster[at] != idle:
            cluster[at], length[at] = cluster[at + 1], length[at] + length[at + 1]
    return np.repeat(cluster, np.diff(first, append=len(leader)))
