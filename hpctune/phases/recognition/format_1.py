"""How a default model of format 1 scores and judges intervals. It serves stored models only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctune.phases.options import LabelOptions
from hpctune.phases.recognition.novelty import Novelty
from hpctune.phases.recognition.tiling import IntervalScores, Opinions, Tiler
from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import Span, named_spans

# A tile is unknown when its novelty, times the shortfall of its support, is over the limit.
SURE_SCORE, MAX_NOVELTY, UNKNOWN_LIMIT = 0.55, 3.0, 0.25


@dataclass(frozen=True)
class Format1Recogniser(Tiler):
    novelty: Novelty
    calibration: Floats  # of a logistic model of the chance of being right

    def label(
        self, watts: Floats, labels: Sequence[str], options: LabelOptions
    ) -> tuple[list[Span], Indices]:
        tiles = self.tile(watts)
        score, vote, lead, texture, novelty = tiles.evidence.T
        log_odds = np.column_stack([score, vote, lead, texture, np.ones(len(score))]) @ self.calibration
        unknown = (novelty * (SURE_SCORE - (score + vote * texture)) > UNKNOWN_LIMIT) & options.unknown
        edges = np.append(0, tiles.end)
        names = [labels[kernel] for kernel in tiles.kernel]
        return named_spans(edges, names, 1 / (1 + np.exp(-log_odds)), unknown), edges

    def _score(self, opinions: Opinions) -> IntervalScores:
        start, end, _, _, votes, repeats, texture = opinions
        agreed = np.sqrt(repeats * votes.sum(axis=1, keepdims=True))
        score = 0.6 * agreed + 0.2 * votes + 0.2 * repeats + 0.05 * texture
        kernel = score.argmax(axis=1)
        best = (np.arange(len(start)), kernel)
        lead = score[best] / score.sum(axis=1)
        return IntervalScores(
            start, end, kernel, np.column_stack([score[best], votes[best], lead, texture[best]])
        )

    def _choose(self, scores: IntervalScores) -> IntervalScores:
        return scores.best_tiling(scores.evidence[:, 0])

    def _examine(self, tiles: IntervalScores, opinions: Opinions) -> IntervalScores:
        novelty = np.minimum(self.novelty.of(opinions.rows, tiles.kernel), MAX_NOVELTY)
        return tiles._replace(evidence=np.column_stack([tiles.evidence, novelty]))
