"""Trains the default method."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesClassifier

from hpctune.phases.recognition.candidates import Candidates
from hpctune.phases.recognition.features import INNER, TraceFeatures
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.recognition.nearest_runs import NearestRuns
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.recognition.transitions import TransitionFinder, surroundings
from hpctune.phases.segmentation.merging import GaussianCost, rank_boundaries
from hpctune.phases.series import Floats, Indices, concatenate_fields
from hpctune.phases.training.examples import Example
from hpctune.phases.training.kernel_runs import NO_KERNEL, JoinedTrace, KernelRuns
from hpctune.phases.training.naming_trees import held_out_confusions, train_naming_trees
from hpctune.phases.training.rows import Intervals, draw_boundaries, draw_intervals

WHOLE_TREES, NAME_TREES = 40, 48
MAX_RUNS = 1000  # At most this many are kept for the search of nearest neighbours.
NEAREST_RUN_ROWS = 600  # That search learns from this many whole runs, and as many hard negatives.
NAME_ROWS = 2000


def train_recogniser(examples: Sequence[Example], labels: Sequence[str], seed: int) -> Recogniser:
    runs = KernelRuns(examples, labels, seed)
    lengths = runs.length[runs.kernel != NO_KERNEL]
    shortest, longest = max(int(lengths.min()) // 3, 1), 3 * int(lengths.max())

    traces = [
        (each, rank_boundaries(GaussianCost(each.watts), len(each.watts))) for each in runs.joined_traces()
    ]
    transitions = _train_transitions(runs, traces, seed)
    drawn = []
    for joined, strength in traces:
        trace = TraceFeatures(joined.watts, runs.tiny_w, strength, transitions)
        drawn.append(draw_intervals(joined, trace, Candidates(trace, shortest, longest), runs))
    intervals = concatenate_fields(drawn)
    intervals = intervals._replace(is_whole=intervals.is_whole & (runs.kernel[intervals.run] != NO_KERNEL))
    intervals = intervals.where(runs.random.permutation(len(intervals.run)))

    kept = runs.stratified_sample(MAX_RUNS)
    described = runs.describe(kept)
    answers = np.where(intervals.is_whole, runs.kernel[intervals.run], runs.kernels)
    wholes = ExtraTreesClassifier(runs.scaled(WHOLE_TREES), max_features=0.15, random_state=seed)
    whole_runs = intervals.where(np.flatnonzero(intervals.is_whole)[: runs.scaled(NAME_ROWS)])
    rows, named = whole_runs.features, whole_runs.run
    # In a recording, the steps to a run's neighbours help to name it at any clock. Single traces are joined
    # at random, so their boundary features would only mislead.
    if not runs.are_recordings:
        whole_runs = whole_runs._replace(features=rows[:, :INNER])
        rows, named = np.vstack([described, whole_runs.features]), np.append(kept, named)
    return Recogniser(
        transitions=transitions,
        wholes=Forest.from_sklearn(wholes.fit(np.asfortranarray(intervals.features), answers)),
        names=train_naming_trees(runs, rows, named, NAME_TREES, seed),
        nearest_runs=_train_nearest_runs(runs, kept, described, intervals.where(~intervals.is_distorted)),
        held_out=held_out_confusions(runs, whole_runs),
        kernels=runs.kernels,
        tiny_w=runs.tiny_w,
        shortest=shortest,
        usual=int(np.median(lengths)),
        longest=longest,
    )


def _train_transitions(
    runs: KernelRuns, traces: Sequence[tuple[JoinedTrace, Floats]], seed: int
) -> TransitionFinder:
    rows, answers = [], []
    for joined, strength in traces:
        positions, is_transition = draw_boundaries(joined, strength, runs)
        rows.append(surroundings(joined.watts, strength, runs.tiny_w, positions))
        answers.append(is_transition)
    return TransitionFinder.train(np.concatenate(rows), np.concatenate(answers), seed)


def _train_nearest_runs(
    runs: KernelRuns, kept: Indices, described: Features, intervals: Intervals
) -> NearestRuns:
    """A first fit shows which other intervals pass for repeats, and a second fit learns from those."""

    def arguments(*parts: Intervals) -> tuple[Features, Indices, NDArray[np.bool_]]:
        rows = concatenate_fields(parts)
        kernel = np.where(rows.is_whole, runs.kernel[rows.run], NO_KERNEL)
        return rows.features, kernel, rows.run[:, None] == kept

    count = runs.scaled(NEAREST_RUN_ROWS)
    half = slice(count // 2)
    wholes = intervals.where(np.flatnonzero(intervals.is_whole)[:count])
    others = intervals.where(~intervals.is_whole)
    nearest = NearestRuns.untrained(described, runs.kernel[kept], intervals.features)
    nearest = nearest.fitted(*arguments(wholes.where(half), others.where(half)))
    features, _, hidden = arguments(others)
    hard_negatives = np.argsort(-nearest.probabilities(features, runs.kernels, hidden).sum(axis=1))[:count]
    others = others.where(np.union1d(hard_negatives, np.arange(len(features))[half]))
    return nearest.fitted(*arguments(wholes, others))
