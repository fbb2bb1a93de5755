"""What comparisons say about the arms' effects, in a form that adds up."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

FREE_SIGMA = 10.0  # so wide that it says nothing, and only keeps a matrix invertible


@dataclass(frozen=True, slots=True)
class Evidence:
    """The log-likelihood of effects θ on these arms is pull·θ − θ·precision·θ / 2.

    An effect is the logarithm of a ratio to the reference, which is therefore never among the arms.
    """

    arms: Ints = field(default_factory=lambda: np.zeros(0, np.intp))  # ascending
    precision: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    pull: Floats = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of_difference(cls, arm: int, other: int, difference: float, variance: float) -> "Evidence":
        """From one measurement of an arm's effect less another's."""
        arms = np.array(sorted({arm, other} - {0}), np.intp)
        signs = np.where(arms == arm, 1.0, -1.0)
        return cls(arms, np.outer(signs, signs) / variance, signs * difference / variance)

    def __add__(self, other: "Evidence") -> "Evidence":
        if not len(self.arms) or not len(other.arms):
            return self if len(self.arms) else other
        arms = np.array(sorted({*self.arms.tolist(), *other.arms.tolist()}), np.intp)
        precision, pull = np.zeros((len(arms), len(arms))), np.zeros(len(arms))
        for part in (self, other):
            places = arms.searchsorted(part.arms)
            precision[places[:, None], places] += part.precision
            pull[places] += part.pull
        return Evidence(arms, precision, pull)

    def __mul__(self, weight: float) -> "Evidence":
        return Evidence(self.arms, self.precision * weight, self.pull * weight)

    def blurred(self, variances: Floats) -> "Evidence":
        """As if each arm's effect had been measured with a further error of this variance."""
        both = np.column_stack([self.precision, self.pull])
        both = np.linalg.solve(np.eye(len(self.arms)) + self.precision * variances, both).astype(
            float, copy=False
        )
        return Evidence(self.arms, both[:, :-1], both[:, -1])

    def alone(self) -> dict[int, float]:
        """The effects by measurement alone, with no shape assumed."""
        effects = np.linalg.solve(self.precision + np.eye(len(self.arms)) / FREE_SIGMA**2, self.pull)
        return dict(zip(self.arms.tolist(), effects.tolist(), strict=True))

    def only(self, kept: NDArray[np.bool_]) -> "Evidence":
        """What it says about some of its arms, whatever the effects of the others."""
        gone = ~kept
        others = self.precision[np.ix_(gone, gone)] + np.eye(int(gone.sum())) / FREE_SIGMA**2
        through = np.linalg.solve(others, self.precision[np.ix_(gone, kept)]).T
        return Evidence(
            self.arms[kept],
            self.precision[np.ix_(kept, kept)] - through @ self.precision[np.ix_(gone, kept)],
            self.pull[kept] - through @ self.pull[gone],
        )
