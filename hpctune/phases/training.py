"""Trains the default method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from sklearn.ensemble import ExtraTreesClassifier

from hpctune.phases import augmentation
from hpctune.phases.augmentation import FOLDS, NO_KERNEL, JoinedTrace, TrainingRows, TrainingSpans
from hpctune.phases.candidates import Candidates
from hpctune.phases.changes import GaussianCost, prefix, rank_boundaries
from hpctune.phases.examples import Example
from hpctune.phases.features import TraceSums
from hpctune.phases.forest import Features, Forest
from hpctune.phases.nearest_runs import NearestRuns
from hpctune.phases.novelty import Novelty
from hpctune.phases.recogniser import Recogniser, calibration_inputs
from hpctune.phases.series import Floats, Indices
from hpctune.phases.transitions import TransitionFinder, surroundings

WHOLE_TREES, TEXTURE_TREES = 14 * FOLDS, 5 * FOLDS
MAX_RUNS = 1000  # kept as neighbours
NEAREST_RUN_ROWS = 900  # each of whole kernels, of other intervals, and of the most deceptive others
CALIBRATION_SAMPLES = 6000  # for each fold
# What the evidence is usually worth. Held-out traces move a model's calibration away from it.
PRIOR_CALIBRATION = np.array([2.0, 2.0, 4.0, 1.0, -3.5])
PRIOR_WEIGHT = 0.1  # in phases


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
    nearest_runs, novelty = _train_neighbours(
        pieces, runs, _describe_runs(pieces, runs, tiny_w, transitions), intervals, len(labels), random
    )
    recogniser = Recogniser(
        transitions,
        _grow(pieces, intervals, len(labels), WHOLE_TREES, seed, max_features=0.15),
        _grow(pieces, windows, len(labels), TEXTURE_TREES, seed, min_samples_leaf=2),
        nearest_runs, novelty, PRIOR_CALIBRATION, len(labels), tiny_w, window, shortest, longest,
    )  # fmt: skip
    return replace(recogniser, calibration=_calibrate(recogniser, pieces, runs, random))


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


def _train_neighbours(
    pieces: TrainingSpans,
    runs: Indices,
    described: Features,
    rows: TrainingRows,
    kernels: int,
    random: np.random.Generator,
) -> tuple[NearestRuns, Novelty]:
    def lesson(part: TrainingRows) -> tuple[Features, Indices, NDArray[np.bool_]]:
        hidden = pieces.group[part.piece][:, None] == pieces.group[runs]
        return part.features, np.where(part.whole, pieces.kernel[part.piece], NO_KERNEL), hidden

    rows = rows.where(random.permutation(np.flatnonzero(rows.distorted == 0)))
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
    return nearest_runs.fitted(*lesson(second)), Novelty.train(
        described, pieces.kernel[runs], *lesson(wholes)
    )


def _without_fold(recogniser: Recogniser, fold: int, kept: NDArray[np.bool_]) -> Recogniser:
    """The trees and the runs that have never seen a fold."""
    wholes, textures, nearest_runs = recogniser.wholes, recogniser.textures, recogniser.nearest_runs
    return replace(
        recogniser,
        wholes=replace(wholes, roots=wholes.roots[fold::FOLDS]),
        textures=replace(textures, roots=textures.roots[fold::FOLDS]),
        nearest_runs=replace(nearest_runs, runs=nearest_runs.runs[kept], kernel=nearest_runs.kernel[kept]),
    )


def _calibrate(
    recogniser: Recogniser, pieces: TrainingSpans, runs: Indices, random: np.random.Generator
) -> Floats:
    """Fit confidence to the share of samples that come out right in traces held out of training."""
    results = []
    for fold in np.unique(pieces.fold[pieces.fold >= 0]):
        order = np.flatnonzero(pieces.fold == fold)
        order = order if pieces.are_recordings else random.permutation(order)
        order = augmentation.limited(pieces, order, CALIBRATION_SAMPLES, random)
        watts = np.concatenate([pieces.watts[index] for index in order])
        tiles = _without_fold(recogniser, fold, pieces.fold[runs] != fold).tile(watts)
        truth = np.repeat(pieces.kernel[order], pieces.length[order])
        counts = prefix(
            np.column_stack([truth == np.repeat(tiles.kernel, tiles.end - tiles.start), truth >= 0])
        )
        results.append((calibration_inputs(tiles), counts[tiles.end] - counts[tiles.start]))
    if not results:
        return PRIOR_CALIBRATION
    inputs, counts = map(np.concatenate, zip(*results, strict=True))
    right, known = counts.T / np.average(pieces.length, weights=pieces.length**0.5)  # in phases

    def loss(weights: Floats) -> float:
        log_odds = inputs @ weights
        surprise = known @ np.logaddexp(0, log_odds) - right @ log_odds
        return float(surprise + PRIOR_WEIGHT * np.sum((weights - PRIOR_CALIBRATION) ** 2))

    weights: Floats = minimize(loss, PRIOR_CALIBRATION).x
    return weights
