"""Training data for the default method: known kernels joined, warped and cut, with the right answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpctune.phases.recognition.candidates import Candidates
from hpctune.phases.recognition.features import TEXTURE, TraceSums
from hpctune.phases.recognition.forest import Features
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training.distortions import at_another_length, deeper_or_flatter
from hpctune.phases.training.examples import Example

FOLDS = 5
NO_KERNEL = -1
MAX_STREAM_SAMPLES = 150_000
# The order of each stream as logged, and of each distorted one. Neighbours of like power are the hardest.
FOR_SINGLE_TRACES = ("logged", "level", "random", "level"), ("random", "level", "random", "level", "random")
FOR_RECORDINGS = ("logged", "level", "logged", "random"), ("logged",) * 5
DISTORTED_PIECES = 400  # in a stream; a smaller set is gone through several times
MAX_PASSES = 12
# A copy's power is scaled by up to about as much as each kernel's runs differ, and seldom by much more.
MIN_GAIN_OCTAVES, RARE_GAIN_OCTAVES = 0.01, 0.3
# Runs of one kernel this close in power and in length are repeats of one configuration.
REPEAT_LEVEL_OCTAVES, REPEAT_LENGTH_OCTAVES = 0.04, 0.15
# Rows drawn from each stream.
EXACT_ROWS, CLOSE_ROWS, WRONG_ROWS, WINDOW_ROWS, TRANSITION_ROWS = 450, 700, 2200, 1500, 750
MISFIT_SCALE = 0.03  # an interval is less of an example for each such share by which its ends are off


class TrainingSpans:
    """Every span of every example.

    A `group` is one recording's pieces. A group, or a configuration's repeats, is held out `together`.
    """

    def __init__(
        self, examples: Sequence[Example], labels: Sequence[str], random: np.random.Generator
    ) -> None:
        spans = [(index, span) for index, example in enumerate(examples) for span in example.spans]
        codes = {label: code for code, label in enumerate(labels)}
        self.watts = [examples[index].watts[span.start : span.end] for index, span in spans]
        self.kernel = np.array([codes.get(span.label, NO_KERNEL) for _, span in spans])
        self.length = np.array([len(watts) for watts in self.watts])
        self.are_recordings = len(spans) > 1.5 * len(examples)
        self.level = np.log2([np.abs(watts).mean() + 1e-9 for watts in self.watts])
        self.group = np.unique([examples[index].name for index, _ in spans], return_inverse=True)[1]
        if not self.group.any():
            self.group = np.arange(len(spans)) * FOLDS // len(spans)
        members = [np.flatnonzero(self.kernel == kernel) for kernel in range(len(labels))]
        self.level_spread = float(np.median([self.level[own].std() for own in members]))
        together = self.group.copy()
        for own in members if not self.are_recordings else ():
            if (first := self._first_repeat(own)).any():  # with one configuration, its runs go apart
                together[own] = len(spans) + FOLDS + own[first]
        _, first, self.together = np.unique(together, return_index=True, return_inverse=True)
        dealt = np.argsort(np.lexsort((random.random(len(first)), self.kernel[first]))) % FOLDS
        self.fold = dealt[self.together]
        for own in members:
            if len(set(self.fold[own])) == 1:  # too rare to be held out
                self.fold[own] = -1

    def _first_repeat(self, own: Indices) -> Indices:
        """For each of one kernel's pieces, the first of them that it repeats; perhaps itself."""
        place = np.column_stack(
            [self.level[own] / REPEAT_LEVEL_OCTAVES, np.log2(self.length[own]) / REPEAT_LENGTH_OCTAVES]
        )
        first = np.full(len(own), -1)
        while (left := first < 0).any():
            first[left & (np.abs(place - place[left.argmax()]) < 1).all(axis=1)] = left.argmax()
        return first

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
    as_logged, as_distorted = FOR_RECORDINGS if pieces.are_recordings else FOR_SINGLE_TRACES
    for arrangement in as_logged:
        order = limited(pieces, _arranged(pieces, arrangement, random), MAX_STREAM_SAMPLES, random)
        yield JoinedTrace.join([pieces.watts[index] for index in order], order)
    passes = min(-(-DISTORTED_PIECES // len(pieces.watts)), MAX_PASSES)
    for arrangement in as_distorted:
        orders = [
            limited(pieces, _arranged(pieces, arrangement, random), MAX_STREAM_SAMPLES // passes, random)
            for _ in range(passes)
        ]
        traces = [watts for order in orders for watts in distorted(pieces, order, random)]
        yield JoinedTrace.join(traces, np.concatenate(orders), distorted=True)


def _arranged(pieces: TrainingSpans, arrangement: str, random: np.random.Generator) -> Indices:
    count = len(pieces.watts)
    if arrangement == "level":
        return np.argsort(np.argsort(np.argsort(pieces.level)) + random.normal(0, count / 20, count))
    return np.arange(count) if arrangement == "logged" else random.permutation(count)


def distorted(pieces: TrainingSpans, order: Indices, random: np.random.Generator) -> list[Floats]:
    """Copies at other lengths and levels. A recording keeps its neighbours in proportion, as a clock does."""
    usual = max(pieces.level_spread / 2, MIN_GAIN_OCTAVES)
    count = pieces.group.max() + 1
    octaves = random.choice([0, usual, max(usual, RARE_GAIN_OCTAVES)], count, p=[0.35, 0.5, 0.15])
    gains = 2 ** random.normal(0, octaves)
    copies = [at_another_length(pieces.watts[index], random) for index in order]
    return [
        watts if gain == 1 else gain * deeper_or_flatter(watts, random)
        for watts, gain in zip(copies, gains[pieces.group[order]], strict=True)
    ]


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
