"""Tests a new model on its own training runs, each with only the trees and runs that never saw it."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.forest import Forest
from hpctune.phases.recognition.judging import Clues
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.series import Indices
from hpctune.phases.training import augmentation
from hpctune.phases.training.augmentation import FOLDS, NO_KERNEL, TrainingSpans

SAMPLES = 4000  # from each fold, as logged and again distorted


def self_tested(
    recogniser: Recogniser, pieces: TrainingSpans, runs: Indices, random: np.random.Generator
) -> Recogniser:
    """With its `held_out` counts, and its confidence fitted to them. `runs` are the pieces that it keeps."""
    counts = np.zeros_like(recogniser.held_out)
    results = []
    for fold in np.unique(pieces.fold[pieces.fold >= 0]):
        order = np.flatnonzero(pieces.fold == fold)
        order = order if pieces.are_recordings else random.permutation(order)
        order = augmentation.limited(pieces, order, SAMPLES, random)
        blind = _without_fold(recogniser, fold, pieces.fold[runs] != fold)
        versions = [pieces.watts[index] for index in order], augmentation.distorted(pieces, order, random)
        for traces, confusions in zip(versions, counts, strict=True):
            tiles = blind.tile(np.concatenate(traces))
            named = ~blind.judge.is_unknown(Clues(*tiles.evidence.T))
            answer = np.repeat(np.where(named, tiles.kernel, recogniser.kernels), tiles.end - tiles.start)
            truth = np.repeat(pieces.kernel[order], list(map(len, traces)))
            np.add.at(confusions, (truth[truth != NO_KERNEL], answer[truth != NO_KERNEL]), 1)
            samples = np.add.reduceat(
                np.column_stack([truth == answer, truth != NO_KERNEL]), tiles.start, dtype=float
            )
            if traces is versions[0]:  # real runs say more of confidence than copies do
                results.append((tiles.evidence[named], samples[named]))
    if not results:
        return recogniser
    evidence, samples = map(np.concatenate, zip(*results, strict=True))
    right, size = samples.T / np.average(pieces.length, weights=pieces.length**0.5)
    return replace(
        recogniser, held_out=counts, judge=recogniser.judge.doubting(Clues(*evidence.T), right, size)
    )


def _without_fold(recogniser: Recogniser, fold: int, kept: NDArray[np.bool_]) -> Recogniser:
    def blind(forest: Forest) -> Forest:
        return replace(forest, roots=forest.roots[fold::FOLDS])

    nearest_runs, novelty = recogniser.nearest_runs, recogniser.novelty
    return replace(
        recogniser,
        wholes=blind(recogniser.wholes),
        names=blind(recogniser.names),
        textures=blind(recogniser.textures),
        nearest_runs=replace(nearest_runs, runs=nearest_runs.runs[kept], kernel=nearest_runs.kernel[kept]),
        novelty=replace(novelty, runs=novelty.runs[kept], kernel=novelty.kernel[kept]),
    )
