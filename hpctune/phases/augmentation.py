"""Training data for the default method: known kernels joined, warped and cut, with the right answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpctune.phases.candidates import Candidates
from hpctune.phases.examples import Example
from hpctune.phases.features import TEXTURE, TraceSums
from hpctune.phases.forest import Features
from hpctune.phases.series import Floats, Indices

FOLDS = 5
NO_KERNEL = -1
MAX_STREAM_SAMPLES = 150_000
# Each stream's order and distortion. Neighbours of like power make the hardest transitions.
FOR_SINGLE_TRACES = (
    ("logged", None), ("level", None), ("random", None), ("random", None), ("level", None),
    ("random", "warp"), ("level", "warp"), ("random", "stretch"),
)  # fmt: skip
FOR_RECORDINGS = (
    ("logged", None), ("level", None), ("logged", None), ("random", None), ("logged", None),
    ("logged", "warp"), ("logged", "warp"), ("logged", "stretch"),
)  # fmt: skip
# Rows drawn from each stream.
EXACT_ROWS, CLOSE_ROWS, WRONG_ROWS, WINDOW_ROWS, TRANSITION_ROWS = 450, 700, 2200, 1500, 750
MISFIT_SCALE = 0.03  # an interval is less of an example for each such share by which its ends are off


class TrainingSpans:
    """Every span of every example. A `group` is one recording's pieces, which are held out together."""

    def __init__(
        self, examples: Sequence[Example], labels: Sequence[str], random: np.random.Generator
    ) -> None:
        spans = [(index, span) for index, example in enumerate(examples) for span in example.spans]
        codes = {label: code for code, label in enumerate(labels)}
        self.watts = [examples[index].watts[span.start : span.end] for index, span in spans]
        self.kernel = np.array([codes.get(span.label, NO_KERNEL) for _, span in spans])
        self.length = np.array([len(watts) for watts in self.watts])
        self.are_recordings = len(spans) > 1.5 * len(examples)
        self.group = np.array([index for index, _ in spans])
        if len(examples) == 1:
            self.group = np.arange(len(spans)) * FOLDS // len(spans)
        groups, first = np.unique(self.group, return_index=True)
        dealt = np.zeros(groups.max() + 1, dtype=np.intp)
        dealt[groups[np.lexsort((random.random(len(first)), self.kernel[first]))]] = (
            np.arange(len(first)) % FOLDS
        )
        self.fold = dealt[self.group]
        for kernel in range(len(labels)):
            if len(set(self.fold[self.kernel == kernel])) == 1:  # too rare to be held out
                self.fold[self.kernel == kernel] = -1

    def some_of_each(self, total: int, random: np.random.Generator) -> Indices:
        """About `total` labelled pieces at most, taken from each kernel in turn."""
        turn = np.zeros(len(self.kernel))
        for kernel in np.unique(self.kernel):
            turn[self.kernel == kernel] = random.permutation(np.count_nonzero(self.kernel == kernel))
        order = np.argsort(turn, kind="stable")
        return np.sort(order[self.kernel[order] != NO_KERNEL][:total])


class JoinedTrace(NamedTuple):
    watts: Floats
    edges: Indices
    piece: Indices
    distorted: bool = False

    @classmethod
    def join(cls, traces: Sequence[Floats], piece: Indices, distorted: bool = False) -> "JoinedTrace":
        return cls(np.concatenate(traces), np.cumsum([0, *map(len, traces)]), piece, distorted)


class TrainingRows(NamedTuple):
    """Intervals with the piece that each lies in, and whether it is that whole piece."""

    features: Features
    piece: Indices
    whole: Indices
    distorted: Indices

    @classmethod
    def of(cls, stream: JoinedTrace, features: Features, place: Indices, whole: Indices) -> "TrainingRows":
        return cls(features, stream.piece[place], whole, np.full(len(place), int(stream.distorted)))

    @classmethod
    def stack(cls, parts: Sequence["TrainingRows"]) -> "TrainingRows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: np.ndarray | slice) -> "TrainingRows":
        return TrainingRows._make(column[chosen] for column in self)


def limited(pieces: TrainingSpans, order: Indices, samples: int, random: np.random.Generator) -> Indices:
    """Runs of neighbours from `order`, up to about that many samples."""
    if pieces.length[order].sum() <= samples:
        return order
    runs = np.array_split(order, max(len(order) // 8, 1))
    order = np.concatenate([runs[index] for index in random.permutation(len(runs))])
    return order[: max(np.searchsorted(np.cumsum(pieces.length[order]), samples), 2)]


def streams(pieces: TrainingSpans, random: np.random.Generator) -> Iterator[JoinedTrace]:
    count = len(pieces.watts)
    level_rank = np.argsort(np.argsort([watts.mean() for watts in pieces.watts]))
    for arrangement, distortion in FOR_RECORDINGS if pieces.are_recordings else FOR_SINGLE_TRACES:
        orders = {
            "logged": np.arange(count),
            "level": np.argsort(level_rank + random.normal(0, count / 20, count)),
            "random": random.permutation(count),
        }
        order = limited(pieces, orders[arrangement], MAX_STREAM_SAMPLES, random)
        traces = [pieces.watts[index] for index in order]
        if distortion == "stretch":
            traces = [stretch(watts, 2 ** random.uniform(-1.2, 1.2)) for watts in traces]
        elif distortion == "warp":
            # A recording keeps its neighbours in proportion, as another frequency or node would.
            gains = 2 ** random.normal(0, 0.05, count)
            alike = pieces.group[order] if pieces.are_recordings else order
            traces = [
                _warp(watts, random) * gain for watts, gain in zip(traces, gains[alike % count], strict=True)
            ]
        yield JoinedTrace.join(traces, order, distortion is not None)


def stretch(watts: Floats, factor: float) -> Floats:
    """The same curve over a longer or shorter time."""
    samples = max(2, round(len(watts) * factor))
    return np.interp(np.linspace(0, len(watts) - 1, samples), np.arange(len(watts)), watts)


def _warp(watts: Floats, random: np.random.Generator, block: int = 6) -> Floats:
    """A little longer or shorter, and deeper or flatter. Whole blocks move, which keeps the ripple."""
    factor = 2 ** random.normal(0, 0.15)
    index = np.arange(max(2, round(len(watts) * factor)))
    from_start = np.rint(index // block * block / factor).astype(int) + index % block
    source = np.where(index < len(index) / 2, from_start, len(watts) - 1 - from_start[::-1])
    middle = np.median(watts)
    warped: Floats = middle + (watts[np.clip(source, 0, len(watts) - 1)] - middle) * 2 ** random.normal(
        0, 0.2
    )
    return warped


def transitions_and_others(
    stream: JoinedTrace, strength: Floats, random: np.random.Generator
) -> tuple[Indices, Indices]:
    """Boundaries, and whether each is a transition: true ones, near misses, sharp changes and any others."""
    transitions = random.choice(
        stream.edges[1:-1] if len(stream.edges) > 2 else stream.edges, TRANSITION_ROWS
    )
    others = np.concatenate([
        transitions + random.choice([-3, -2, -1, -1, 1, 1, 2, 3], TRANSITION_ROWS),
        random.choice(np.flatnonzero(strength > 10), 2 * TRANSITION_ROWS),
        random.integers(0, len(strength), 2 * TRANSITION_ROWS),
    ])  # fmt: skip
    positions = np.append(transitions, np.setdiff1d(np.clip(others, 0, len(stream.watts)), stream.edges))
    return positions, (np.arange(len(positions)) < TRANSITION_ROWS).astype(np.intp)


def intervals(
    stream: JoinedTrace, profile: TraceSums, candidates: Candidates, random: np.random.Generator
) -> TrainingRows:
    """Whole pieces, candidates that nearly match one, and candidates that cut or straddle pieces."""
    edges, lengths = stream.edges, np.diff(stream.edges)
    start, end = candidates.first()
    place = np.searchsorted(edges, (start + end) // 2, side="right") - 1
    misfit = (np.abs(start - edges[place]) + np.abs(end - edges[place + 1])) / lengths[place]
    closeness = np.exp(-np.maximum(misfit - 0.005, 0) / MISFIT_SCALE)
    importance = np.sqrt(lengths) / np.sqrt(lengths).sum()

    def draw(weight: Floats, rows: int, least_total: float) -> Indices:
        """Each piece gets its share of the rows, however many candidates it has."""
        share = weight / np.maximum(np.bincount(place, weight), least_total)[place]
        return np.repeat(np.arange(len(place)), random.poisson(rows * importance[place] * share))

    exact = np.searchsorted(np.cumsum(importance), (np.arange(EXACT_ROWS) + random.random()) / EXACT_ROWS)
    exact = np.minimum(exact, len(lengths) - 1)
    close = draw(closeness**2, CLOSE_ROWS, 1)
    wrong = np.unique(
        draw((1 - closeness) * np.sqrt(end - start) * np.where(misfit < 0.4, 4, 1), WRONG_ROWS, 1)
    )
    drawn = np.append(close, wrong)
    features = profile.describe(
        np.append(edges[exact], start[drawn]), np.append(edges[exact + 1], end[drawn])
    )
    whole = (np.arange(len(features)) < len(exact) + len(close)).astype(np.intp)
    return TrainingRows.of(stream, features, np.append(exact, place[drawn]), whole)


def windows(stream: JoinedTrace, profile: TraceSums, width: int, random: np.random.Generator) -> TrainingRows:
    """Short stretches from inside the pieces."""
    centre = random.integers(0, len(stream.watts), WINDOW_ROWS)
    place = np.searchsorted(stream.edges, centre, side="right") - 1
    widths = np.minimum(width, np.diff(stream.edges)[place])
    start = np.clip(centre - widths // 2, stream.edges[place], stream.edges[place + 1] - widths)
    return TrainingRows.of(
        stream, profile.describe(start, start + widths, TEXTURE), place, np.ones_like(place)
    )
