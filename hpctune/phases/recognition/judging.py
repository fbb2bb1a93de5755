"""Whether a tile is a known kernel at all, and how far to trust its name. Both are logistic models."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.series import Floats

# `benchmarks/phases_constants.py` fits these. A model keeps its own copy, so a new fit changes no stored one.
KNOWN_WEIGHTS = (1.89, 3.07, -1.65, -5.63, -1.04)
RIGHT_WEIGHTS = (3.21, 3.99, 3.02, -2.34)
# Under the first, novelty is noise. Over the second a tile is unknown however the trees vote.
NOVELTY_RANGE = (0.3, 2.0)
POOR_LOG_ODDS = -1.0  # where full doubt leaves the chance of being right
PRIOR_WEIGHT = 4.0  # in phases: what holds a model's doubt near zero


class Clues(NamedTuple):
    """What speaks for each tile's kernel. All but the novelty are from 0 to 1."""

    name: Floats  # the naming trees' vote, with 0 for no more than chance
    whole: Floats  # the vote that the tile is the whole of that kernel
    repeat: Floats  # the chance that it repeats a training run
    others_repeat: Floats  # the same for the rest of the trace
    novelty: Floats  # under 1 for nine in ten distorted copies of runs in other configurations

    @property
    def for_known(self) -> Floats:
        """A new clock or input changes every phase. One that alone is no repeat is another kernel."""
        odd_one_out = (self.others_repeat * (1 - self.repeat)) ** 2
        novelty = np.log(np.clip(self.novelty, *NOVELTY_RANGE))
        return np.column_stack([self.name, self.whole, novelty, odd_one_out, np.ones(len(self.name))])

    @property
    def for_right(self) -> Floats:
        return np.column_stack(
            [self.name, self.whole, self.repeat * self.others_repeat, np.ones(len(self.name))]
        )


@dataclass(frozen=True)
class Judge:
    known: Floats
    right: Floats
    doubt: float  # how much less the evidence is worth for this model's kernels in a new configuration

    @classmethod
    def usual(cls) -> "Judge":
        return cls(np.array(KNOWN_WEIGHTS), np.array(RIGHT_WEIGHTS), 0.0)

    def is_unknown(self, evidence: Clues) -> NDArray[np.bool_]:
        return (evidence.for_known @ self.known < 0) | (evidence.novelty > NOVELTY_RANGE[1])

    def confidence(self, evidence: Clues) -> Floats:
        chance: Floats = 1 / (1 + np.exp(-self._log_odds(evidence)))
        return chance

    def doubting(self, evidence: Clues, right: Floats, size: Floats) -> "Judge":
        """Fitted to held-out tiles, of which `right` out of `size`, in phases, was named right."""
        from scipy.optimize import minimize_scalar

        def loss(doubt: float) -> float:
            log_odds = replace(self, doubt=doubt)._log_odds(evidence)
            return float(size @ np.logaddexp(0, log_odds) - right @ log_odds + PRIOR_WEIGHT * doubt**2)

        return replace(self, doubt=float(minimize_scalar(loss, bounds=(-1, 1), method="bounded").x))

    def _log_odds(self, evidence: Clues) -> Floats:
        """Doubt fades as tile and trace become repeats, which are easy whatever the kernels are like."""
        usual = evidence.for_right @ self.right
        doubt = self.doubt * (1 - evidence.repeat * evidence.others_repeat)
        log_odds: Floats = usual - doubt * np.maximum(usual - POOR_LOG_ODDS, 0)
        return log_odds
