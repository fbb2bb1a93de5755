"""The default method at work: score candidate intervals, tile the trace, and judge each tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctune.phases.candidates import Candidates, longest_path
from hpctune.phases.changes import prefix
from hpctune.phases.features import FEATURES, TEXTURE, TraceSums
from hpctune.phases.forest import Forest
from hpctune.phases.nearest_runs import NearestRuns
from hpctune.phases.novelty import Novelty
from hpctune.phases.options import LabelOptions
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import UNKNOWN, Span
from hpctune.phases.transitions import TransitionFinder

BLOCK_SAMPLES = 30_000  # longer traces go block by block, which bounds the memory
CANDIDATES_AT_ONCE = 4096
SCREENING_TREES = 10  # a candidate that nine of these reject is scored no further
REFINEMENTS = 2
TEXTURE_WEIGHT = 0.05  # so texture decides only where no whole kernel fits
COST_OF_A_PHASE = 1.0  # in samples; it keeps slivers out
# A tile is unknown when its novelty, times the shortfall of its support, is over the limit.
SURE_SCORE, MAX_NOVELTY, UNKNOWN_LIMIT = 0.55, 3.0, 0.25


class IntervalScores(NamedTuple):
    """Intervals with their best kernel. The columns of `evidence` are named below."""

    start: Indices
    end: Indices
    kernel: Indices
    evidence: Floats

    def where(self, chosen: np.ndarray) -> "IntervalScores":
        return IntervalScores(*(column[chosen] for column in self))

    @classmethod
    def stack(cls, parts: Sequence["IntervalScores"]) -> "IntervalScores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


SCORE, VOTE, LEAD, TEXTURE_VOTE, NOVELTY = range(5)


@dataclass(frozen=True)
class Recogniser:
    transitions: TransitionFinder
    wholes: Forest  # which kernel an interval is the whole of; the last class is "not one kernel"
    textures: Forest  # which kernel a short window lies in
    nearest_runs: NearestRuns
    novelty: Novelty
    calibration: Floats  # of a logistic model, from `calibration_inputs` to the chance of being right
    kernels: int
    tiny_w: float
    window: int
    shortest: int
    longest: int

    def is_sound(self, kernels: int) -> bool:
        sizes = self.kernels == kernels and min(self.window, self.shortest, self.longest, self.tiny_w) > 0
        return (
            sizes and self.wholes.is_sound(FEATURES, kernels + 1) and self.textures.is_sound(TEXTURE, kernels)
        )

    def label(
        self, watts: Floats, labels: Sequence[str], options: LabelOptions
    ) -> tuple[list[Span], Indices]:
        """The phases, and the boundaries between the tiles that they are made of."""
        tiles = self.tile(watts)
        confidence = 1 / (1 + np.exp(-calibration_inputs(tiles) @ self.calibration))
        unknown = is_unknown(tiles) & options.unknown
        spans = [
            Span(start, end, UNKNOWN)
            if unknown[i]
            else Span(start, end, labels[tiles.kernel[i]], float(confidence[i]))
            for i, (start, end) in enumerate(zip(tiles.start.tolist(), tiles.end.tolist(), strict=True))
        ]
        return spans, np.append(0, tiles.end)

    def tile(self, watts: Floats) -> IntervalScores:
        block = max(BLOCK_SAMPLES, 3 * self.longest)
        parts, done = [], 0
        while done < len(watts):
            tiles = self._tile_block(watts[done : done + block])
            if done + block < len(watts):  # the block's end may have cut a kernel: do that part again
                tiles = tiles.where(tiles.start < block - self.longest)
            parts.append(tiles._replace(start=tiles.start + done, end=tiles.end + done))
            done += int(tiles.end[-1])
        return IntervalScores.stack(parts)

    def _tile_block(self, watts: Floats) -> IntervalScores:
        profile = TraceSums(watts, self.tiny_w, self.transitions)
        candidates = Candidates(profile, self.shortest, self.longest)
        texture_sums = self._texture_sums(profile)
        scored: list[IntervalScores] = []
        start, end = candidates.first()
        for turn in range(REFINEMENTS + 1):
            for first in range(0, len(start), CANDIDATES_AT_ONCE):
                batch = slice(first, first + CANDIDATES_AT_ONCE)
                scored.append(self._score(profile, texture_sums, start[batch], end[batch]))
            scores = IntervalScores.stack(scored)
            weight = (scores.end - scores.start) * scores.evidence[:, SCORE] - COST_OF_A_PHASE
            tiles = scores.where(longest_path(scores.start, scores.end, weight))
            if turn < REFINEMENTS:
                start, end = candidates.around(np.append(0, tiles.end))
        novelty = self.novelty.of(profile.describe(tiles.start, tiles.end, TEXTURE), tiles.kernel)
        return tiles._replace(evidence=np.column_stack([tiles.evidence, np.minimum(novelty, MAX_NOVELTY)]))

    def _texture_sums(self, profile: TraceSums) -> Floats:
        """Running sums of each kernel's share of the votes on the window around each sample."""
        samples = len(profile.watts)
        width = min(self.window, samples)
        stride = max(width // 2, 1)
        start = np.clip(np.arange(0, samples, stride) + stride // 2 - width // 2, 0, samples - width)
        leaves = self.textures.leaves(profile.describe(start, start + width, TEXTURE))
        return prefix(np.repeat(self.textures.tally(leaves, self.kernels), stride, axis=0)[:samples])

    def _score(
        self, profile: TraceSums, texture_sums: Floats, start: Indices, end: Indices
    ) -> IntervalScores:
        rows = np.ascontiguousarray(profile.describe(start, end))
        classes = self.kernels + 1
        screened = self.wholes.tally(self.wholes.leaves(rows, slice(SCREENING_TREES)), classes)
        passed = screened[:, -1] < 0.85
        votes, repeats = screened[:, :-1] / 2, np.zeros((len(rows), self.kernels))
        votes[passed] = self.wholes.tally(self.wholes.leaves(rows[passed]), classes)[:, :-1]
        repeats[passed] = self.nearest_runs.chances(rows[passed], self.kernels)
        texture = (texture_sums[end] - texture_sums[start]) / (end - start)[:, None]
        # The forest is the better judge of wholeness, and the nearest runs of which kernel it is.
        agreed = np.sqrt(repeats * votes.sum(axis=1, keepdims=True))
        score = 0.6 * agreed + 0.2 * votes + 0.2 * repeats + TEXTURE_WEIGHT * texture
        kernel = score.argmax(axis=1)
        best = (np.arange(len(rows)), kernel)
        lead = score[best] / score.sum(axis=1)
        return IntervalScores(
            start, end, kernel, np.column_stack([score[best], votes[best], lead, texture[best]])
        )


def is_unknown(tiles: IntervalScores) -> np.ndarray:
    """Both forests agreeing makes up for a low score: that is a known kernel at a new length."""
    evidence = tiles.evidence
    support = evidence[:, SCORE] + evidence[:, VOTE] * evidence[:, TEXTURE_VOTE]
    return evidence[:, NOVELTY] * (SURE_SCORE - support) > UNKNOWN_LIMIT


def calibration_inputs(tiles: IntervalScores) -> Floats:
    return np.column_stack([tiles.evidence[:, :NOVELTY], np.ones(len(tiles.evidence))])
