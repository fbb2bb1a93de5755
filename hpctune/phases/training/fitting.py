"""Trains the default method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesClassifier

from hpctune.phases.recognition.candidates import Candidates
from hpctune.phases.recognition.features import SETTING, TraceSums
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.recognition.judging import Judge
from hpctune.phases.recognition.nearest_runs import NearestRuns
from hpctune.phases.recognition.novelty import Novelty
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.recognition.transitions import TransitionFinder, surroundings
from hpctune.phases.segmentation.merging import GaussianCost, rank_boundaries
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training import augmentation
from hpctune.phases.training.augmentation import FOLDS, NO_KERNEL, JoinedTrace, TrainingRows, TrainingSpans
from hpctune.phases.training.examples import Example
from hpctune.phases.training.held_out import self_tested

WHOLE_TREES, NAME_TREES, TEXTURE_TREES = 12 * FOLDS, 12 * FOLDS, 5 * FOLDS
MAX_RUNS = 1000  # kept as neighbours
NEAREST_RUN_ROWS = 900  # each of whole kernels, of other intervals, and of the most deceptive others


def train_recogniser(examples: Sequence[Example], labels: Sequence[str], seed: int) -> Recogniser:
    random = np.random.default_rng(seed)
    pieces = TrainingSpans(examples, labels, random)
    lengths = pieces.length[pieces.kernel != NO_KERNEL]
    tiny_w = 1e-4 * float(np.median([np.abs(watts).mean() for watts in pieces.watts])) or 1e-6
    window = int(np.clip(np.median(lengths) / 3, min(8, np.median(lengths)), 64))
    shortest, longest = max(int(lengths.min()) // 3, 1), 3 * int(lengths.max())

    streams = list(augmentation.streams(pieces, random))
    strengths = [rank_boundaries(GaussianCost(stream.watts), len(stream.watts)) for stream in streams]
    transitions = _train_transitions(streams, strengths, tiny_w, random, seed)
    all_intervals, all_windows = [], []
    for stream, strength in zip(streams, strengths, strict=True):
        profile = TraceSums(stream.watts, tiny_w, transitions, strength)
        all_intervals.append(
            augmentation.intervals(stream, profile, Candidates(profile, shortest, longest), random)
        )
        all_windows.append(augmentation.windows(stream, profile, window, random))
    intervals, windows = TrainingRows.stack(all_intervals), TrainingRows.stack(all_windows)
    intervals = intervals._replace(whole=intervals.whole * (pieces.kernel[intervals.piece] != NO_KERNEL))
    windows = windows.where(pieces.kernel[windows.piece] != NO_KERNEL)

    runs = pieces.some_of_each(MAX_RUNS, random)
    described = _describe_runs(pieces, runs, tiny_w, transitions)
    intervals = intervals.where(random.permutation(len(intervals.piece)))
    logged, wholes = intervals.where(intervals.distorted == 0), intervals.where(intervals.whole > 0)
    copies = wholes.where(np.flatnonzero(wholes.distorted)[:NEAREST_RUN_ROWS])
    alike = pieces.together[copies.piece][:, None] == pieces.together[runs]
    kernels = len(labels)
    # In a recording, power against the neighbours' outlasts a change of clock. Joined traces meet by chance.
    if not pieces.are_recordings:
        wholes = wholes._replace(features=wholes.features[:, :SETTING])
    recogniser = Recogniser(
        transitions=transitions,
        wholes=_grow(pieces, intervals, kernels, WHOLE_TREES, seed, max_features=0.15),
        textures=_grow(pieces, windows, kernels, TEXTURE_TREES, seed, min_samples_leaf=2),
        nearest_runs=_train_nearest_runs(pieces, runs, described, logged, kernels),
        kernels=kernels, tiny_w=tiny_w, window=window, shortest=shortest, longest=longest,
        names=_grow(
            pieces, wholes, kernels, NAME_TREES, seed,
            max_features=0.15,
        ),
        novelty=Novelty.train(
            described, pieces.kernel[runs], copies.features, pieces.kernel[copies.piece], alike
        ),
        judge=Judge.usual(),
        held_out=np.zeros((2, kernels, kernels + 1), np.intp),
    )  # fmt: skip
    return self_tested(recogniser, pieces, runs, random)


def _train_transitions(
    streams: Sequence[JoinedTrace],
    strengths: Sequence[Floats],
    tiny_w: float,
    random: np.random.Generator,
    seed: int,
) -> TransitionFinder:
    rows, answers = [], []
    for stream, strength in zip(streams, strengths, strict=True):
        positions, is_transition = augmentation.transitions_and_others(stream, strength, random)
        rows.append(surroundings(stream.watts, strength, tiny_w, positions))
        answers.append(is_transition)
    return TransitionFinder.train(np.concatenate(rows), np.concatenate(answers), seed)


def _grow(
    pieces: TrainingSpans, rows: TrainingRows, kernels: int, trees: int, seed: int, **options: float
) -> Forest:
    """Tree `i` never sees fold `i % FOLDS`, so every fold has trees that it can test."""
    answers = np.where(rows.whole, pieces.kernel[rows.piece], kernels)
    ensembles = []
    for fold in range(FOLDS):
        seen = pieces.fold[rows.piece] != fold
        ensemble = ExtraTreesClassifier(trees // FOLDS, random_state=seed + fold, **options)
        ensembles.append(ensemble.fit(np.asfortranarray(rows.features[seen]), answers[seen]))
    forest = Forest.from_sklearn(ensembles)
    return replace(forest, roots=forest.roots.reshape(FOLDS, -1).T.flatten())


def _describe_runs(
    pieces: TrainingSpans, runs: Indices, tiny_w: float, transitions: TransitionFinder
) -> Features:
    batch = np.cumsum(pieces.length[runs]) // augmentation.MAX_STREAM_SAMPLES
    rows = []
    for part in np.split(runs, np.flatnonzero(np.diff(batch)) + 1):
        stream = JoinedTrace.join([pieces.watts[index] for index in part], part)
        rows.append(
            TraceSums(stream.watts, tiny_w, transitions).describe(stream.edges[:-1], stream.edges[1:])
        )
    return np.concatenate(rows)


def _train_nearest_runs(
    pieces: TrainingSpans, runs: Indices, described: Features, rows: TrainingRows, kernels: int
) -> NearestRuns:
    def lesson(part: TrainingRows) -> tuple[Features, Indices, NDArray[np.bool_]]:
        hidden = part.piece[:, None] == runs
        return part.features, np.where(part.whole, pieces.kernel[part.piece], NO_KERNEL), hidden

    wholes = rows.where(np.flatnonzero(rows.whole)[:NEAREST_RUN_ROWS])
    others = rows.where(np.flatnonzero(rows.whole == 0)[: 10 * NEAREST_RUN_ROWS])
    nearest_runs = NearestRuns.untrained(described, pieces.kernel[runs], rows.features)
    first = TrainingRows.stack(
        [wholes.where(slice(NEAREST_RUN_ROWS // 2)), others.where(slice(NEAREST_RUN_ROWS // 2))]
    )
    nearest_runs = nearest_runs.fitted(*lesson(first))
    features, _, hidden = lesson(others)
    deceptive = np.argsort(-nearest_runs.chances(features, kernels, hidden).sum(axis=1))[:NEAREST_RUN_ROWS]
    second = TrainingRows.stack(
        [wholes, others.where(np.union1d(deceptive, np.arange(len(features))[: NEAREST_RUN_ROWS // 2]))]
    )
    return nearest_runs.fitted(*lesson(second))
