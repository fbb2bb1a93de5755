"""The default method: cover a trace with the intervals that look most like whole runs of known kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctune.phases.options import LabelOptions
from hpctune.phases.recognition.candidates import Candidates, longest_path
from hpctune.phases.recognition.confidence import CONSTANTS, ScoreConstants, Segmentation
from hpctune.phases.recognition.features import FEATURES, INNER, SLOPES, TraceFeatures, with_length_at_level
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.recognition.nearest_runs import NearestRuns
from hpctune.phases.recognition.transitions import TransitionFinder
from hpctune.phases.segmentation.merging import GaussianCost, rank_boundaries
from hpctune.phases.series import Floats, Indices, concatenate_fields
from hpctune.phases.table import Span

# Longer traces go block by block, which bounds the memory. Every candidate has a score for every kernel.
BLOCK_SAMPLES, BLOCK_SCORES = 30_000, 1_000_000
SCREENING_TREES = 8  # A candidate that all of these trees reject is scored no further.
REFINEMENTS = 2
UNTESTED_ACCURACY = 0.75  # This is assumed of a model whose kernels have one run each.
PHASE_COST = 0.03  # Each segment costs this share of a typical run's length, which keeps very short ones out.
MIN_WHOLE_SCORE = 0.03  # Where no whole run fits, as in a long idle stretch, the naming trees still decide.


class Scores(NamedTuple):
    """The models' scores for some intervals. The last three have the shape (intervals, kernels)."""

    start: Indices
    end: Indices
    rows: Features
    whole_votes: Floats  # the share of trees that take it for a whole run of that kernel
    name_votes: Floats  # the share of trees that name that kernel, given that it is a whole run
    repeat_probability: Floats  # that it repeats a training run of that kernel


@dataclass(frozen=True)
class Recogniser:
    """The names of these fields are part of the model's file format."""

    transitions: TransitionFinder
    wholes: Forest  # These trees say which kernel an interval is a whole run of. The last class is "none".
    names: Forest  # These trees say which kernel a whole run is.
    nearest_runs: NearestRuns
    held_out: Floats  # This is the result of `held_out_confusions`.
    kernels: int
    tiny_w: float  # A smaller difference in power does not matter.
    shortest: int  # The three lengths of runs are in samples.
    usual: int
    longest: int

    def is_valid(self, kernels: int) -> bool:
        return (
            self.kernels == kernels
            and min(self.shortest, self.usual, self.longest, self.tiny_w) > 0
            and np.array_equal(np.unique(self.nearest_runs.kernel), np.arange(kernels))
            and self.nearest_runs.tolerance.shape == (kernels, INNER)
            and self.held_out.shape == (2, kernels, kernels)
            and self.wholes.is_valid(FEATURES, kernels + 1)
            and self.names.is_valid(FEATURES + len(SLOPES), kernels)
        )

    def label(
        self, watts: Floats, labels: Sequence[str], options: LabelOptions
    ) -> tuple[list[Span], Indices]:
        """The phases, and the boundaries between the segments that they are made of."""
        block = max(min(BLOCK_SAMPLES, BLOCK_SCORES // self.kernels), 3 * self.longest)
        spans: list[Span] = []
        done = 0
        while done < len(watts):
            segmentation = self.segment(self.score(watts[done : done + block]), CONSTANTS)
            found = segmentation.spans(labels, CONSTANTS, options.unknown)
            # The block's end may have cut a kernel, so that part is done again.
            if done + block < len(watts):
                found = [span for span in found if span.start < block - self.longest]
            spans += [span._replace(start=done + span.start, end=done + span.end) for span in found]
            done = spans[-1].end
        return spans, np.array([0, *(span.end for span in spans)])

    def score(self, watts: Floats) -> Scores:
        """The first candidates, and in further rounds those around the best segments so far."""
        strength = rank_boundaries(GaussianCost(watts), len(watts))
        trace = TraceFeatures(watts, self.tiny_w, strength, self.transitions)
        candidates = Candidates(trace, self.shortest, self.longest)
        scores = self._score_intervals(trace, *candidates.first())
        for _ in range(REFINEMENTS):
            chosen, _ = self._best_segments(scores, 0, 0)
            more = self._score_intervals(trace, *candidates.around(np.append(0, scores.end[chosen])))
            scores = concatenate_fields([scores, more])
        return scores

    def segment(self, scores: Scores, constants: ScoreConstants) -> Segmentation:
        """The best segments, with the evidence on each."""
        # Some runs meet with no visible step, so a repeat may count as a whole run whatever the trees say.
        # That is safe only in a trace of repeats: elsewhere, a piece of a long kernel may match a short run.
        chosen, kernel = self._best_segments(scores, 0, 0)
        lengths = np.diff(scores.end[chosen], prepend=0)
        repeated = np.average(scores.repeat_probability[chosen, kernel], weights=np.sqrt(lengths))
        support = constants.repeat_support * repeated
        chosen, kernel = self._best_segments(scores, constants.whole_weight, support)
        from_repeats, in_texture = self.nearest_runs.distances(scores.rows[chosen], kernel)
        right, tested = np.trace(self.held_out[0]), self.held_out[0].sum()
        return Segmentation(
            edges=np.append(0, scores.end[chosen]),
            kernel=kernel,
            whole_votes=scores.whole_votes[chosen, kernel],
            name_votes=scores.name_votes[chosen, kernel],
            repeat_probability=scores.repeat_probability[chosen, kernel],
            distance_from_repeats=from_repeats,
            distance_in_texture=in_texture,
            held_out_accuracy=right / tested if tested else UNTESTED_ACCURACY,
        )

    def _best_segments(
        self, scores: Scores, whole_weight: float, repeat_support: float
    ) -> tuple[Indices, Indices]:
        """The intervals of the greatest summed length × score, and their kernels."""
        whole, repeat = scores.whole_votes, scores.repeat_probability
        wholeness = (whole + repeat_support * repeat).sum(axis=1, keepdims=True) + MIN_WHOLE_SCORE
        score = wholeness * (scores.name_votes + repeat) + whole_weight * whole
        length = scores.end - scores.start
        # An interval under the shortest is a candidate only as a last resort, so it costs more.
        cost = np.where(length < self.shortest, self.shortest, PHASE_COST * self.usual)
        weight = length * score.max(axis=1) - cost
        chosen = longest_path(scores.start, scores.end, weight)
        return chosen, score[chosen].argmax(axis=1)

    def _score_intervals(self, trace: TraceFeatures, start: Indices, end: Indices) -> Scores:
        rows = trace.describe(start, end)
        for_names = with_length_at_level(rows)
        whole = self.wholes.votes(rows, self.kernels + 1, SCREENING_TREES)[:, :-1]
        passed = whole.any(axis=1)
        name, repeat = np.zeros_like(whole), np.zeros_like(whole)
        name[~passed] = self.names.votes(for_names[~passed], self.kernels, SCREENING_TREES)
        whole[passed] = self.wholes.votes(rows[passed], self.kernels + 1)[:, :-1]
        name[passed] = self.names.votes(for_names[passed], self.kernels)
        repeat[passed] = self.nearest_runs.probabilities(rows[passed], self.kernels)
        return Scores(start, end, rows, whole, name, repeat)
