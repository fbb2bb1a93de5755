"""How far to trust a segment's label, and whether the segment is a known kernel at all."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.features import PARTS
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

    def _unknown(self, limits: tuple[float, ...]) -> NDArray[np.bool_]:
        """A long run of a known kernel is cut into pieces, which need not look like whole runs.

        So a piece between two others is no odd one out, and one too short to have a shape is not judged.
        """
        is_odd, is_far = self.novelty_scores() > np.array(limits)[:, None]
        is_known, is_same = ~(is_odd | is_far), self.kernel[:-1] == self.kernel[1:]
        follows_piece = np.append(False, is_same & is_known[:-1])
        precedes_piece = np.append(is_same & is_known[1:], False)
        is_middle = follows_piece & precedes_piece
        is_leftover = (follows_piece | precedes_piece) & (np.diff(self.edges) < PARTS)
        unknown: NDArray[np.bool_] = (is_far | (is_odd & ~is_middle)) & ~is_leftover
        return unknown

    def spans(self, labels: Sequence[str], constants: ScoreConstants, allow_unknown: bool) -> list[Span]:
        *weights, bias = constants.confidence_weights
        confidence = 1 / (1 + np.exp(-self.evidence @ weights - bias))
        is_unknown = self._unknown(constants.unknown_limits)
        spans = []
        for index, (start, end) in enumerate(pairwise(self.edges.tolist())):
            name = labels[self.kernel[index]]
            if allow_unknown and is_unknown[index]:
                spans.append(Span(start, end, UNKNOWN, guess=name))
            else:
                spans.append(Span(start, end, name, float(confidence[index])))
        return spans
