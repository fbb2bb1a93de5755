"""Draws training rows from joined traces: boundaries and intervals, both right and wrong."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.candidates import Candidates
from hpctune.phases.recognition.features import TraceFeatures
from hpctune.phases.recognition.forest import Features
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training.kernel_runs import JoinedTrace, KernelRuns

EXACT_ROWS, CLOSE_ROWS, WRONG_ROWS, TRANSITION_ROWS = 300, 400, 1500, 400  # from each joined trace
MISFIT_SCALE = 0.03  # An interval's weight falls by a factor e when its ends are off by this share.


class Intervals(NamedTuple):
    """Intervals, with the run that the middle of each lies in."""

    features: Features
    run: Indices
    is_whole: NDArray[np.bool_]
    is_distorted: NDArray[np.bool_]

    def where(self, chosen: np.ndarray | slice) -> "Intervals":
        return Intervals._make(column[chosen] for column in self)


def draw_boundaries(
    joined: JoinedTrace, strength: Floats, runs: KernelRuns
) -> tuple[Indices, NDArray[np.bool_]]:
    """Boundaries, and whether each is a transition: true ones, near misses, sharp changes and any others."""
    random, count = runs.random, runs.scaled(TRANSITION_ROWS)
    transitions = random.choice(joined.edges[1:-1] if len(joined.edges) > 2 else joined.edges, count)
    others = np.concatenate([
        transitions + random.choice([-3, -2, -1, -1, 1, 1, 2, 3], count),
        random.choice(np.flatnonzero(strength > 10), 2 * count),
        random.integers(0, len(strength), 2 * count),
    ])  # fmt: skip
    positions = np.append(transitions, np.setdiff1d(np.clip(others, 0, len(joined.watts)), joined.edges))
    return positions, np.arange(len(positions)) < count


def draw_intervals(
    joined: JoinedTrace, trace: TraceFeatures, candidates: Candidates, runs: KernelRuns
) -> Intervals:
    """Whole runs, candidates that nearly match one, and candidates that cut or straddle runs."""
    edges, lengths = joined.edges, np.diff(joined.edges)
    start, end = candidates.first()
    place = np.searchsorted(edges, (start + end) // 2, side="right") - 1
    misfit = (np.abs(start - edges[place]) + np.abs(end - edges[place + 1])) / lengths[place]
    closeness = np.exp(-np.maximum(misfit - 0.005, 0) / MISFIT_SCALE)
    importance = np.sqrt(lengths) / np.sqrt(lengths).sum()

    def draw(weight: Floats, rows: int) -> Indices:
        """Each run gets its share of the rows, however many candidates it has."""
        share = weight / np.maximum(np.bincount(place, weight), 1)[place]
        return np.repeat(
            np.arange(len(place)), runs.random.poisson(runs.scaled(rows) * importance[place] * share)
        )

    count = runs.scaled(EXACT_ROWS)
    # Systematic sampling draws each run in proportion to its importance, with little variance.
    exact = np.searchsorted(np.cumsum(importance), (np.arange(count) + runs.random.random()) / count)
    exact = np.minimum(exact, len(lengths) - 1)
    close = draw(closeness**2, CLOSE_ROWS)
    wrong = np.unique(draw((1 - closeness) * np.sqrt(end - start) * np.where(misfit < 0.4, 4, 1), WRONG_ROWS))
    drawn = np.append(close, wrong)
    features = trace.describe(np.append(edges[exact], start[drawn]), np.append(edges[exact + 1], end[drawn]))
    return Intervals(
        features,
        joined.run[np.append(exact, place[drawn])],
        np.arange(len(features)) < len(exact) + len(close),
        np.full(len(features), joined.distorted),
    )
