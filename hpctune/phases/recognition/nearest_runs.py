"""Is an interval a repeat of some training run? Nearest neighbours under a learned measure of distance.

Each training run votes for its kernel with the odds

    exp(boundary features · c) × (1 + (a × difference in log length)²)^-α × (1 + Σ w × difference²)^-β

against odds of 1 for "none of them". Training sets a, w, c, α and β by maximum likelihood, with
each run itself left out. Length so counts for much where runs repeat exactly, and for
little where they do not.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.features import INNER, LENGTH, TEXTURE
from hpctune.phases.recognition.forest import Features
from hpctune.phases.series import Floats, Indices

ITERATIONS = 30
LIKELIHOOD_FLOOR = 0.003  # With this added, a run that resembles no other cannot steer the fit.
COMPARED_RUNS = 100  # A kernel's tolerance comes from at most this many of its runs.
LONE_RUN_TOLERANCE = 0.25  # A kernel with one run gets this many standard deviations.
MAX_LOG_ODDS = 25.0
BATCH_PAIRS = 1 << 16  # This keeps the working arrays in cache.


@dataclass(frozen=True)
class NearestRuns:
    runs: Features  # standardised
    kernel: NDArray[np.int16]
    tolerance: Features  # (kernels, inner features): how far a run is from its closest repeat
    centre: Features
    spread: Features
    parameters: Floats  # log w for each inner column, c for each other, a constant, log α, log β

    @classmethod
    def untrained(cls, runs: Features, kernel: Indices, rows: Features) -> "NearestRuns":
        centre, spread = rows.mean(axis=0), rows.std(axis=0) + np.float32(1e-6)
        parameters = np.concatenate([np.full(INNER, -2.5), np.zeros(len(centre) - INNER), [3.0, 0.0, 1.6]])
        parameters[[0, LENGTH]] = 2.0, 5.0
        standard = (runs[:, :INNER] - centre[:INNER]) / spread[:INNER]
        return cls(
            standard, kernel.astype(np.int16), _tolerance(standard, kernel), centre, spread, parameters
        )

    def probabilities(self, rows: Features, kernels: int, hidden: NDArray[np.bool_] | None = None) -> Floats:
        """The probability that each row repeats a run of each kernel: (rows, kernels)."""
        standard = (rows - self.centre) / self.spread
        kernel_of_run = np.eye(kernels, dtype=np.float32)[self.kernel]
        by_kernel = np.zeros((len(rows), kernels))
        for batch in self._batches(len(rows)):
            odds = _Odds(self.runs, standard[batch], self.parameters).odds
            if hidden is not None:
                odds[hidden[batch]] = 0
            by_kernel[batch] = odds @ kernel_of_run
        probabilities: Floats = by_kernel / (1 + by_kernel.sum(axis=1, keepdims=True))
        return probabilities

    def distances(self, rows: Features, kernel: Indices) -> tuple[Floats, Floats]:
        """Two distances from each row to the nearest run of its kernel.

        The first is against how much that kernel's repeats differ. The second, in level and texture alone,
        is against how much all intervals differ.
        """
        from_repeats, in_texture = np.zeros((2, len(rows)))
        for index, row in enumerate((rows - self.centre) / self.spread):
            gaps = self.runs[self.kernel == kernel[index]] - row[:INNER]
            from_repeats[index] = np.log1p((gaps / self.tolerance[kernel[index]]) ** 2).mean(axis=1).min()
            in_texture[index] = np.log1p(gaps[:, :TEXTURE] ** 2).mean(axis=1).min()
        return from_repeats, in_texture

    def fitted(self, rows: Features, kernel: Indices, hidden: NDArray[np.bool_]) -> "NearestRuns":
        """Fits the parameters. `kernel` is negative for a row that is no whole run.

        `hidden` has the shape (rows, runs), and marks the run that each row was drawn from.
        """
        from scipy.optimize import minimize

        standard = (rows - self.centre) / self.spread
        is_other_kernel = kernel[:, None] != self.kernel
        # The answer "none of them" has odds of 1, and is right for a row that is no whole run.
        odds_of_none = np.where(kernel < 0, np.float32(1), np.float32(0))

        def loss(parameters: Floats) -> tuple[float, Floats]:
            excess = parameters[:INNER] + 3  # A weak prior keeps the weights of useless features small.
            value, gradient = 1e-4 * excess @ excess, np.pad(2e-4 * excess, (0, len(parameters) - INNER))
            for batch in self._batches(len(rows)):
                terms = _Odds(self.runs, standard[batch], parameters)
                odds = np.where(hidden[batch], 0, terms.odds)
                right_odds = np.where(is_other_kernel[batch], 0, odds)
                total, right = 1 + odds.sum(axis=1), right_odds.sum(axis=1) + odds_of_none[batch] + 1e-20
                likelihood = right / total
                weight = likelihood / (likelihood + LIKELIHOOD_FLOOR) / len(rows)
                value -= np.log(likelihood + LIKELIHOOD_FLOOR).sum() / len(rows)
                gradient += terms.gradient(
                    odds * (weight / total)[:, None] - right_odds * (weight / right)[:, None]
                )
            return float(value), gradient

        bounds = [(-9, 11)] * INNER + [(-20, 20)] * (len(self.centre) - INNER + 1) + [(-3, 3)] * 2
        options = {"maxiter": ITERATIONS, "maxfun": ITERATIONS}
        best = minimize(loss, self.parameters, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return replace(self, parameters=best.x)

    def _batches(self, rows: int) -> list[slice]:
        step = BATCH_PAIRS // (len(self.runs) + 1) + 1
        return [slice(first, first + step) for first in range(0, rows, step)]


def _tolerance(runs: Features, kernel: Indices) -> Features:
    gaps = np.full((kernel.max() + 1, INNER), LONE_RUN_TOLERANCE, np.float32)
    for code in np.flatnonzero(np.bincount(kernel) > 1):
        own = runs[kernel == code][:COMPARED_RUNS]
        pairs = np.abs(own[:, None] - own)
        closest = np.where(np.eye(len(own)), np.inf, pairs.mean(axis=2)).argmin(axis=1)
        gaps[code] = pairs[np.arange(len(own)), closest].mean(axis=0)
    # A kernel's few runs may agree by chance, so the other kernels have a say.
    tolerance: Features = gaps + 0.3 * np.median(gaps, axis=0) + 0.003
    return tolerance


class _Odds:
    """The odds of each row against each run, and what their gradient needs."""

    def __init__(self, runs: Features, rows: Features, parameters: Floats) -> None:
        single = parameters.astype(np.float32)
        self._runs, self._rows, self._boundaries = runs, rows[:, :INNER], rows[:, INNER:]
        self._weights, self._exponents = np.exp(single[:INNER]), np.exp(single[-2:])
        length_weight, self._weights[LENGTH] = self._weights[LENGTH], 0
        self._in_length = 1 + length_weight * (rows[:, LENGTH, None] - runs[:, LENGTH]) ** 2
        self._in_rest = (self._rows * (-2 * self._weights)) @ runs.T
        self._in_rest += 1 + runs**2 @ self._weights
        self._in_rest += (self._rows**2 @ self._weights)[:, None]
        np.maximum(self._in_rest, 1, out=self._in_rest)
        self._logs = np.log(self._in_length), np.log(self._in_rest)
        from_boundaries = self._boundaries @ single[INNER:-3] + single[-3]
        log_odds = from_boundaries[:, None] - self._exponents[0] * self._logs[0]
        log_odds -= self._exponents[1] * self._logs[1]
        self.odds = np.exp(np.clip(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS, out=log_odds), out=log_odds)

    def gradient(self, by_log_odds: Features) -> Floats:
        """Turns a loss's gradient by the log odds into its gradient by the parameters."""
        by_log_odds = by_log_odds.astype(np.float32, copy=False)
        by_distance = by_log_odds / self._in_rest
        squares = by_distance.sum(axis=1) @ self._rows**2 + by_distance.sum(axis=0) @ self._runs**2
        squares -= 2 * ((by_distance @ self._runs) * self._rows).sum(axis=0)
        by_weight = -self._exponents[1] * self._weights * squares
        by_weight[LENGTH] = -self._exponents[0] * np.vdot(by_log_odds, 1 - 1 / self._in_length)
        by_row = by_log_odds.sum(axis=1)
        by_exponent = -self._exponents * [np.vdot(by_log_odds, logs) for logs in self._logs]
        return np.concatenate(
            [by_weight, by_row @ self._boundaries, [by_row.sum()], by_exponent], dtype=float
        )
