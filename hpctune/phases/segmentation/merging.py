"""Change points in level or spread, by bottom-up merging. Time and memory are linear in the samples.

Every sample starts as a segment. A boundary's *gain* is twice the Gaussian log-likelihood that it
adds. Boundaries whose gain is under a rising threshold are dropped, so the threshold at which one
goes is its *strength*.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.series import Floats, Indices

NOISE_BLOCK = 16  # samples over which the local noise is estimated
THRESHOLD_GROWTH = 1.3
# A boundary must gain this many times log(n). BIC would charge 3, which still lets noise through.
PENALTY = 4.0
MAX_AUTOCORRELATION = 0.9
MIN_SEGMENT = 3
COARSEST_METER = 0.1  # No meter's resolution is taken to be coarser than this share of the mean power.


def prefix_sums(values: NDArray[Any]) -> Floats:
    """Prefix sums: those of the first 0, 1, 2, ... values, along the first axis."""
    sums = np.zeros((len(values) + 1, *values.shape[1:]))
    np.cumsum(values, axis=0, out=sums[1:])
    return sums


class GaussianCost:
    """The cost of any interval in constant time."""

    def __init__(self, watts: Floats) -> None:
        centred = watts - watts.mean()
        steps = np.abs(np.diff(watts, prepend=watts[0]))
        # Without a floor, a run of equal readings from a coarse meter would be infinitely likely.
        resolution = steps[steps > 0].min(initial=COARSEST_METER * np.abs(watts).mean())
        self.floor = max(resolution**2 / 4, 1e-8 * np.ptp(watts) ** 2, 1e-12 * watts.mean() ** 2, 1e-30)
        blocks = np.pad(steps, (0, -len(steps) % NOISE_BLOCK), mode="symmetric").reshape(-1, NOISE_BLOCK)
        noise = np.repeat(np.sort(blocks, axis=1)[:, NOISE_BLOCK // 2] ** 2, NOISE_BLOCK)[: len(watts)]
        self._sums, self._squares, self._noise = (
            prefix_sums(centred),
            prefix_sums(centred**2),
            prefix_sums(noise),
        )

    def mean(self, start: Indices, end: Indices) -> Floats:
        """The mean power of each interval, less that of the whole trace."""
        return (self._sums[end] - self._sums[start]) / (end - start)

    def variance(self, start: Indices, end: Indices) -> Floats:
        """The local noise stands in for the degree of freedom that the mean takes."""
        count = end - start
        total = self._sums[end] - self._sums[start]
        excess = self._noise[end] - self._noise[start] - total * total
        scatter = self._squares[end] - self._squares[start] + excess / count
        variance: Floats = np.maximum(scatter, 0) / count + self.floor
        return variance

    def __call__(self, start: Indices, end: Indices) -> Floats:
        cost: Floats = (end - start) * np.log(self.variance(start, end))
        return cost

    def gains(self, edges: Indices) -> Floats:
        """How far the cost would rise if each inner edge were dropped."""
        apart = self(edges[:-1], edges[1:])
        return self(edges[:-2], edges[2:]) - apart[:-1] - apart[1:]

    def refine(self, edges: Indices) -> Indices:
        """Move each inner edge to the best place between its neighbours."""
        edges = edges.copy()
        for first in (1, 2):
            inner = np.arange(first, len(edges) - 1, 2)
            if len(inner):
                edges[inner] = self._best_splits(edges[inner - 1], edges[inner + 1])
        return edges

    def _best_splits(self, start: Indices, end: Indices) -> Indices:
        """The cheapest place to cut each interval. All places of all intervals are costed in one array."""
        counts = end - start - 1
        offsets = np.cumsum(counts) - counts
        interval = np.repeat(np.arange(len(start)), counts)
        split = np.arange(len(interval)) + (start + 1 - offsets)[interval]
        costs = self(start[interval], split) + self(split, end[interval])
        cheapest = np.flatnonzero(costs == np.minimum.reduceat(costs, offsets)[interval])
        return np.asarray(split[cheapest[np.searchsorted(cheapest, offsets)]])


def _thin(cost: GaussianCost, edges: Indices, threshold: float, parity: int) -> Indices:
    """Drop the edges under the threshold, but never two neighbours at once."""
    gains = cost.gains(edges)
    weak = gains < threshold
    padded = np.concatenate([[np.inf], gains, [np.inf]])
    lowest = weak & (gains < padded[:-2]) & (gains < padded[2:])
    beside_lowest = np.convolve(lowest, [True, False, True])[1:-1]
    weak[parity::2] = False  # Ties and slopes have no local minimum, so every other edge is spared.
    return np.delete(edges, np.flatnonzero(lowest | (weak & ~beside_lowest)) + 1)


def rank_boundaries(cost: GaussianCost, samples: int) -> Floats:
    """The strength of each boundary from 0 to `samples`. The two ends are infinitely strong."""
    strength = np.zeros(samples + 1)
    edges = np.arange(samples + 1)
    threshold, sweep = 1.0, 0
    while len(edges) > 2:
        edges = _thin(cost, edges, threshold, sweep % 2)
        strength[edges] = threshold
        sweep += 1
        if sweep % 4 == 0 and 6 < threshold < 1000:
            edges = cost.refine(edges)
            strength[edges] = threshold
        threshold *= THRESHOLD_GROWTH
    strength[[0, -1]] = np.inf
    return strength


def _prune(cost: GaussianCost, edges: Indices, threshold: float, penalty: float) -> Indices:
    """Thin, from `threshold` upwards, until every edge left pays the penalty."""
    sweep = 0
    while len(edges) > 2 and (threshold < penalty or cost.gains(edges).min() < penalty):
        edges = _thin(cost, edges, min(threshold, penalty), sweep % 2)
        threshold *= THRESHOLD_GROWTH
        sweep += 1
    return edges


def _noise_inflation(cost: GaussianCost, watts: Floats, edges: Indices) -> float:
    """How many samples are worth one independent sample, going by the residuals' autocorrelation."""
    lengths = np.diff(edges)
    residuals = watts - watts.mean() - np.repeat(cost.mean(edges[:-1], edges[1:]), lengths)
    residuals /= np.repeat(np.sqrt(cost.variance(edges[:-1], edges[1:])), lengths)
    correlation = np.clip(residuals[1:] @ residuals[:-1] / len(watts), 0, MAX_AUTOCORRELATION)
    return float((1 + correlation) / (1 - correlation))


def _merge_short_segments(cost: GaussianCost, edges: Indices) -> Indices:
    """A spike, or the samples half-way up a step, join the neighbour nearer in level."""
    while len(edges) > 2:
        short = np.flatnonzero(np.diff(edges) < MIN_SEGMENT)
        if not len(short):
            break
        jumps = np.concatenate([[np.inf], np.abs(np.diff(cost.mean(edges[:-1], edges[1:]))), [np.inf]])
        edges = np.delete(edges, np.where(jumps[short + 1] < jumps[short], short + 1, short))
    return edges


def segment(watts: Floats) -> Indices:
    """The edges of the trace's steady stretches, both ends included. It needs no tuning."""
    cost = GaussianCost(watts)
    base = PENALTY * np.log(max(len(watts), 100))
    edges = cost.refine(_prune(cost, np.arange(len(watts) + 1), 1.0, base / 2))
    edges = _prune(cost, edges, base / 2, base)
    penalty = base
    # Cuts made in slow noise hide its autocorrelation, so the estimate grows as they go.
    while (wanted := base * _noise_inflation(cost, watts, edges)) > 1.1 * penalty:
        edges, penalty = _prune(cost, edges, penalty, wanted), wanted
    return _prune(cost, _merge_short_segments(cost, cost.refine(edges)), penalty, penalty)
