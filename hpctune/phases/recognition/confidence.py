"""How far to trust a segment's label, and whether the segment is a known kernel at all."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import UNKNOWN, Span


class ScoreConstants(NamedTuple):
    """`benchmarks/phases_accuracy.py` chooses these."""

    whole_weight: float  # This weighs the whole-run trees' own choice of kernel.
    repeat_support: float  # A repeat counts this much as a whole run, whatever those trees say.
    confidence_weights: tuple[float, ...] = ()  # A logistic model has these for `evidence`, and a bias.
    unknown_limits: tuple[float, ...] = ()  # There is one for each of the `novelty_scores`.


CONSTANTS = ScoreConstants(0.5, 1.0, (4.98, 3.92, -1.91), (0.66, 0.46))


class Segmentation(NamedTuple):
    """Segments that cover a trace, each with its kernel and the models' scores for that kernel."""

    edges: Indices
    kernel: Indices
    whole_votes: Floats
    name_votes: Floats
    repeat_probability: Floats
    distance_from_repeats: Floats  # `NearestRuns.distances` explains both distances.
    distance_in_texture: Floats
    held_out_accuracy: float  # The naming trees reached this on configurations that they had not seen.

    @property
    def repeat_share_of_others(self) -> Floats:
        """For each segment, how far the rest of the trace repeats training runs. It is 0 for a lone one."""
        weight, probability = np.sqrt(np.diff(self.edges)), self.repeat_probability
        share: Floats = (weight @ probability - weight * probability) / (weight.sum() - 0.9 * weight)
        return share

    @property
    def evidence(self) -> Floats:
        """The trees' votes, discounted by their held-out accuracy, and being a repeat among other repeats."""
        votes = (self.name_votes + self.whole_votes) * self.held_out_accuracy
        return np.column_stack([votes, self.repeat_probability * self.repeat_share_of_others**2])

    def novelty_scores(self) -> Floats:
        """Two signs of an unknown kernel: being the odd one out, and being far from all runs of the kernel.

        A new clock or input changes every phase of a trace, and a new kernel changes only one.
        """
        misfit = 1 - (self.name_votes + self.whole_votes + self.repeat_probability) / 3
        odd_one_out = self.repeat_share_of_others * self.distance_from_repeats * misfit
        return np.array([odd_one_out, self.distance_in_texture * (1 - self.whole_votes)])

    def spans(self, labels: Sequence[str], constants: ScoreConstants, allow_unknown: bool) -> list[Span]:
        *weights, bias = constants.confidence_weights
        confidence = 1 / (1 + np.exp(-self.evidence @ weights - bias))
        is_over_limit = np.array(constants.unknown_limits) < self.novelty_scores().T
        spans = []
        for index, (start, end) in enumerate(pairwise(self.edges.tolist())):
            name = labels[self.kernel[index]]
            if allow_unknown and is_over_limit[index].any():
                spans.append(Span(start, end, UNKNOWN, guess=name))
            else:
                spans.append(Span(start, end, name, float(confidence[index])))
        return spans
