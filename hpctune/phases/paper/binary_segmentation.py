"""Wild Binary Segmentation (Fryzlewicz 2014), with the number of change points chosen by BIC."""

import heapq

import numpy as np

from hpctune.phases.segmentation.merging import prefix_sums
from hpctune.phases.series import Floats, Indices

INTERVALS = 5000  # as Fryzlewicz recommends


def best_split(sums: Floats, start: int, end: int) -> tuple[float, int]:
    """The largest absolute CUSUM statistic between two edges, and the boundary that gives it."""
    count = end - start
    left = np.arange(1.0, count)
    excess = sums[start + 1 : end] - sums[start] - left * ((sums[end] - sums[start]) / count)
    squared = excess * excess / (left * left[::-1])
    best = int(squared.argmax())
    return float(np.sqrt(squared[best] * count)), start + 1 + best


def wild_binary_segmentation(watts: Floats, seed: int = 0, intervals: int = INTERVALS) -> Indices:
    """Edges, both ends included, with at most 0.5 √n change points between them."""
    samples = len(watts)
    centred = watts - watts.mean()
    sums = prefix_sums(centred)
    drawn = np.unique(np.sort(np.random.default_rng(seed).integers(0, samples + 1, (intervals, 2))), axis=0)
    drawn = drawn[drawn[:, 1] - drawn[:, 0] >= 2]
    found = np.array([best_split(sums, start, end) for start, end in drawn.tolist()]).reshape(-1, 2)

    # Taking the strongest open split next gives the change points in the order in which a
    # falling threshold would admit them, so the recursion can stop at the limit.
    waiting: list[tuple[float, int, int, int]] = []

    def examine(start: int, end: int) -> None:
        if end - start >= 2:
            inside = found[(drawn[:, 0] >= start) & (drawn[:, 1] <= end)]
            options = np.vstack([best_split(sums, start, end), inside])
            statistic, split = options[options[:, 0].argmax()]
            heapq.heappush(waiting, (-statistic, int(split), start, end))

    examine(0, samples)
    splits: list[int] = []
    scatter = [float(centred @ centred)]
    while waiting and len(splits) < int(0.5 * np.sqrt(samples)):
        _, split, start, end = heapq.heappop(waiting)
        left, right, whole = sums[split] - sums[start], sums[end] - sums[split], sums[end] - sums[start]
        scatter.append(
            scatter[-1] - left**2 / (split - start) - right**2 / (end - split) + whole**2 / (end - start)
        )
        splits.append(split)
        examine(start, split)
        examine(split, end)
    rounding = max(1e-10 * scatter[0], 1e-20 * float(watts @ watts), 1e-300)
    bic = samples / 2 * np.log(np.maximum(scatter, rounding)) + np.arange(len(scatter)) * np.log(samples)
    return np.array(sorted([0, *splits[: bic.argmin()], samples]))
