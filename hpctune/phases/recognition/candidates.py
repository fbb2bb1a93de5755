"""Which intervals are worth scoring, and the best way to cover a trace with them."""

import numpy as np

from hpctune.phases.recognition.features import TraceFeatures
from hpctune.phases.series import Floats, Indices

MIN_STRENGTH = 8.0
MIN_LOG_ODDS = -2.5
# At first a boundary pairs with this many on each side, when ranked by strength and by the network's odds.
STRENGTH_REACH, TRANSITION_REACH = 3, 6
# Later each edge may move by this many boundaries, or pair with this many transitions or edges on each side.
NUDGE, FAR_TRANSITIONS, FAR_ENDS = 2, 24, 6


class Candidates:
    """Intervals of one trace between `shortest` and `longest`, as arrays of starts and ends."""

    def __init__(self, trace: TraceFeatures, shortest: int, longest: int) -> None:
        self._strength, self._log_odds = trace.strength, trace.log_odds
        self._shortest, self._longest = shortest, longest
        self._base = len(self._strength)  # An interval is coded as start × base + end.
        self._seen = np.empty(0, dtype=np.intp)

    def first(self) -> tuple[Indices, Indices]:
        """Each boundary pairs with the nearest few on each side that rank at least as high.

        A phase seldom holds many changes that are sharper than its own ends. This leaves a fixed
        number of candidates a boundary, at every scale, where all pairs would be quadratic.
        """
        strong = np.flatnonzero(self._strength >= MIN_STRENGTH)
        likely = np.flatnonzero(self._log_odds > MIN_LOG_ODDS)
        # Neighbours pair whatever their distance, so that the trace can always be covered.
        chain = np.union1d(strong, np.arange(0, self._base, self._longest))
        return self._only_new(
            chain[:-1] * self._base + chain[1:],
            *self._by_rank(strong, self._strength[strong], STRENGTH_REACH),
            *self._by_rank(likely, np.floor(2 * self._log_odds[likely]), TRANSITION_REACH),
        )

    def around(self, edges: Indices) -> tuple[Indices, Indices]:
        """New intervals that would move, join or split the phases between `edges`."""
        likely = self._log_odds > MIN_LOG_ODDS
        nudged = _nearest(np.flatnonzero(likely | (self._strength >= MIN_STRENGTH / 1.6)), edges, NUDGE)
        return self._only_new(
            self._codes(nudged[:-1, :, None], nudged[1:, None, :]),
            self._codes(edges[:, None], _nearest(np.flatnonzero(likely), edges, FAR_TRANSITIONS)),
            self._codes(edges[:, None], _nearest(edges, edges, FAR_ENDS)),
        )

    def _by_rank(self, positions: Indices, rank: Floats, reach: int) -> list[Indices]:
        codes = []
        for level in np.unique(rank):
            positions, rank = positions[rank >= level], rank[rank >= level]
            own = positions[rank == level]
            codes.append(self._codes(own[:, None], _nearest(positions, own, reach)))
        return codes

    def _codes(self, one: Indices, other: Indices) -> Indices:
        start, end = np.minimum(one, other), np.maximum(one, other)
        codes: Indices = start * self._base + end
        return codes[(end - start >= self._shortest) & (end - start <= self._longest)]

    def _only_new(self, *codes: Indices) -> tuple[Indices, Indices]:
        ordered = np.sort(np.concatenate(codes))
        new = ordered[(np.diff(ordered, prepend=-1) > 0) & ~np.isin(ordered, self._seen)]
        self._seen = np.append(self._seen, new)
        start, end = np.divmod(new, self._base)
        return start, end


def _nearest(positions: Indices, to: Indices, reach: int) -> Indices:
    """For each of `to`, the `reach` positions on either side, and the one at it."""
    index = np.searchsorted(positions, to)[:, None] + np.arange(-reach, reach + 1)
    return positions.take(index, mode="clip")


def longest_path(start: Indices, end: Indices, weight: Floats) -> Indices:
    """The intervals, in order, that lead from 0 to the last end with the greatest total weight."""
    order = np.argsort(start, kind="stable")
    best = [0.0] + [-np.inf] * int(end.max())
    arrival = [0] * len(best)
    for edge, source, target, gain in zip(
        order.tolist(), start[order].tolist(), end[order].tolist(), weight[order].tolist(), strict=True
    ):
        if best[source] + gain > best[target]:
            best[target], arrival[target] = best[source] + gain, edge
    path, node = [], len(best) - 1
    while node:
        path.append(arrival[node])
        node = int(start[path[-1]])
    return np.array(path[::-1])
