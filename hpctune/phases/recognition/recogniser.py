"""The default method at work: it weighs shape against repetition, and gathers the evidence on each tile."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctune.phases.options import LabelOptions
from hpctune.phases.recognition.features import FEATURES
from hpctune.phases.recognition.forest import Forest
from hpctune.phases.recognition.judging import Clues, Judge
from hpctune.phases.recognition.novelty import Novelty
from hpctune.phases.recognition.tiling import IntervalScores, Opinions, Tiler
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import Span, named_spans

TEXTURE_WEIGHT = 0.2  # so texture decides only where no whole kernel fits
SURE_REPEAT_WEIGHT = 3.0  # in a first tiling, which only all but certain repeats can sway
REPEAT_WEIGHT = 12.0  # in a trace that is all repeats; it falls with the cube of their share
REPEAT_NOVELTY = (0.6, 1.0)  # nearly all repeats lie under the first, and none over the second


@dataclass(frozen=True)
class Recogniser(Tiler):
    names: Forest  # which kernel an interval is, given that it is a whole one
    novelty: Novelty
    judge: Judge
    held_out: Indices  # samples by (as logged or distorted, kernel, answer); the last answer is `unknown`

    def is_sound(self, kernels: int) -> bool:
        counted = self.held_out.shape == (2, kernels, kernels + 1)
        return counted and super().is_sound(kernels) and self.names.is_sound(FEATURES, kernels)

    def label(
        self, watts: Floats, labels: Sequence[str], options: LabelOptions
    ) -> tuple[list[Span], Indices]:
        """The phases, and the boundaries between the tiles that they are made of."""
        tiles = self.tile(watts)
        evidence = Clues(*tiles.evidence.T)
        unknown = self.judge.is_unknown(evidence) & options.unknown
        edges = np.append(0, tiles.end)
        names = [labels[kernel] for kernel in tiles.kernel]
        return named_spans(edges, names, self.judge.confidence(evidence), unknown), edges

    def _score(self, opinions: Opinions) -> IntervalScores:
        """Each interval as the kernel whose shape it has and, if that is another, as the one it repeats."""
        start, end, rows, passed, votes, repeats, texture = opinions
        whole = votes.sum(axis=1, keepdims=True)
        shape = votes + TEXTURE_WEIGHT * texture
        shape[passed] += whole[passed] * self.names.tally(self.names.leaves(rows[passed]), self.kernels)
        by_shape, by_repeat = shape.argmax(axis=1), repeats.argmax(axis=1)
        second = np.flatnonzero(passed & (by_shape != by_repeat))
        row, kernel = np.append(np.arange(len(start)), second), np.append(by_shape, by_repeat[second])
        evidence = np.column_stack([shape[row, kernel], repeats[row, kernel], whole[row, 0]])
        return IntervalScores(start[row], end[row], kernel, evidence)

    def _choose(self, scores: IntervalScores) -> IntervalScores:
        """Level and length count as far as the trace as a whole turns out to repeat training runs.

        Otherwise any piece of a long kernel that happens to match a short one's run would win.
        """
        shape, repeat, whole = scores.evidence.T
        tiles = scores.best_tiling(shape + SURE_REPEAT_WEIGHT * np.sqrt(whole) * repeat**8)
        repeated = np.average(tiles.evidence[:, 1], weights=np.sqrt(tiles.end - tiles.start))
        return scores.best_tiling(shape + REPEAT_WEIGHT * repeated**3 * np.sqrt(whole) * repeat)

    def _examine(self, tiles: IntervalScores, opinions: Opinions) -> IntervalScores:
        own = np.arange(len(tiles.kernel)), tiles.kernel
        names = self.names.tally(self.names.leaves(opinions.rows), self.kernels)
        novelty = self.novelty.of(opinions.rows, tiles.kernel)
        # Where kernels are easy to tell apart, the nearest runs learn to overlook most of the texture.
        repeat = opinions.repeats[own] * np.interp(novelty, REPEAT_NOVELTY, (1, 0))
        # What the other tiles say of the trace. With none, it is an even chance.
        weight = np.sqrt(tiles.end - tiles.start)
        prior = 0.1 * weight.mean()
        others = (weight @ repeat - weight * repeat + prior / 2) / (weight.sum() - weight + prior)
        evidence = Clues(
            name=1 - (1 - names[own]) * self.kernels / max(self.kernels - 1, 1),
            whole=opinions.votes[own],
            repeat=repeat,
            others_repeat=others,
            novelty=novelty,
        )
        return tiles._replace(evidence=np.column_stack(evidence))
