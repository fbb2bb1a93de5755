"""How far to trust a tile's name, and whether it is a known kernel at all."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpctune.phases.series import Floats, Indices
from hpctune.phases.table import UNKNOWN, Span


class ScoreConstants(NamedTuple):
    """What `benchmarks/phases_accuracy.py` chooses."""

    whole_weight: float  # of the whole-run trees' own choice of kernel
    repeat_support: float  # how far a repeat counts as a whole run, whatever those trees say
    confidence_weights: tuple[float, ...] = ()  # logistic: one for each kind of evidence, and a bias
    unknown_limits: tuple[float, ...] = ()  # one for each sign of an unknown kernel


CONSTANTS = ScoreConstants(0.5, 1.0, (4.98, 3.92, -1.91), (0.66, 0.46))


class Tiles(NamedTuple):
    """Intervals that cover a trace, each with its kernel and the models' scores for that kernel."""

    edges: Indices
    kernel: Indices
    whole: Floats
    name: Floats
    repeat: Floats
    distance_from_repeats: Floats  # see `NearestRuns.distances`
    distance_in_texture: Floats
    held_out_accuracy: float  # of the model's naming trees, on configurations that they had not seen

    @property
    def others_repeat(self) -> Floats:
        """How far the rest of the trace repeats training runs. It is 0 for a tile that stands alone."""
        weight = np.sqrt(np.diff(self.edges))
        share: Floats = (weight @ self.repeat - weight * self.repeat) / (weight.sum() - 0.9 * weight)
        return share

    @property
    def evidence(self) -> Floats:
        """Votes are worth as much as the model's own test showed. A repeat among repeats needs no test."""
        votes = (self.name + self.whole) * self.held_out_accuracy
        return np.column_stack([votes, self.repeat * self.others_repeat**2])

    def signs_of_unknown(self) -> Floats:
        """Being the odd one out, and being far from every run of the kernel: (2, tiles).

        A new clock or input changes every phase of a trace, and a new kernel changes only one.
        """
        misfit = 1 - (self.name + self.whole + self.repeat) / 3
        odd_one_out = self.others_repeat * self.distance_from_repeats * misfit
        return np.array([odd_one_out, self.distance_in_texture * (1 - self.whole)])

    def spans(self, labels: Sequence[str], constants: ScoreConstants, allow_unknown: bool) -> list[Span]:
        *weights, bias = constants.confidence_weights
        confidence = 1 / (1 + np.exp(-self.evidence @ weights - bias))
        is_over_limit = np.array(constants.unknown_limits) < self.signs_of_unknown().T
        spans = []
        for index, (start, end) in enumerate(pairwise(self.edges.tolist())):
            name = labels[self.kernel[index]]
            if allow_unknown and is_over_limit[index].any():
                spans.append(Span(start, end, UNKNOWN, guess=name))
            else:
                spans.append(Span(start, end, name, float(confidence[index])))
        return spans
