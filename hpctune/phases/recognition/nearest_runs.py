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
HOPELESS = 0.003  # added to each likelihood, so that a run with none like it cannot steer the fit
COMPARED_RUNS = 100  # of each kernel, for its tolerance
LONE_RUN_TOLERANCE = 0.25  # in standard deviations, for a kernel with one run
MAX_LOG_ODDS = 25.0
PAIRS_AT_ONCE = 1 << 16  # keeps the working arrays in cache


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

    def chances(self, rows: Features, kernels: int, hidden: NDArray[np.bool_] | None = None) -> Floats:
        """The chance that each row repeats a run of each kernel: (rows, kernels)."""
        standard, kernel_of_run = (
            (rows - self.centre) / self.spread,
            np.eye(kernels, dtype=np.float32)[self.kernel],
        )
        by_kernel = np.zeros((len(rows), kernels))
        for part in self._parts(len(rows)):
            odds = _Odds(self.runs, standard[part], self.parameters).odds
            by_kernel[part] = (odds if hidden is None else odds * ~hidden[part]) @ kernel_of_run
        chances: Floats = by_kernel / (1 + by_kernel.sum(axis=1, keepdims=True))
        return chances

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
        """`kernel` is negative for a row that is no whole kernel. `hidden` is (rows, runs)."""
        from scipy.optimize import minimize

        standard = (rows - self.centre) / self.spread
        visible, same = (~hidden).astype(np.float32), (kernel[:, None] == self.kernel).astype(np.float32)

        def loss(parameters: Floats) -> tuple[float, Floats]:
            excess = parameters[:INNER] + 3  # a weak prior keeps the weights of useless features small
            value, gradient = 1e-4 * excess @ excess, np.pad(2e-4 * excess, (0, len(parameters) - INNER))
            for part in self._parts(len(rows)):
                terms = _Odds(self.runs, standard[part], parameters)
                odds = terms.odds * visible[part]
                right_odds = odds * same[part]
                total, right = 1 + odds.sum(axis=1), right_odds.sum(axis=1) + (kernel[part] < 0) + 1e-20
                likelihood = right / total
                pull = likelihood / (likelihood + HOPELESS) / len(rows)
                value -= np.log(likelihood + HOPELESS).sum() / len(rows)
                gradient += terms.gradient(
                    odds * (pull / total)[:, None] - right_odds * (pull / right)[:, None]
                )
            return float(value), gradient

        bounds = [(-9, 11)] * INNER + [(-20, 20)] * (len(self.centre) - INNER + 1) + [(-3, 3)] * 2
        options = {"maxiter": ITERATIONS, "maxfun": ITERATIONS}
        best = minimize(loss, self.parameters, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return replace(self, parameters=best.x)

    def _parts(self, rows: int) -> list[slice]:
        step = PAIRS_AT_ONCE // (len(self.runs) + 1) + 1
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
        log_odds = (self._boundaries @ single[INNER:-3] + single[-3])[:, None] - self._exponents[
            0
        ] * self._logs[0]
        log_odds -= self._exponents[1] * self._logs[1]
        self.odds = np.exp(np.clip(log_odds, -MAX_LOG_ODDS, MAX_LOG_ODDS, out=log_odds), out=log_odds)

    def gradient(self, by_log_odds: Features) -> Floats:
        """By the parameters, of a loss whose gradient by each of the log odds is given."""
        by_log_odds = by_log_odds.astype(np.float32, copy=False)
        by_distance = by_log_odds / self._in_rest
        squares = by_distance.sum(axis=1) @ self._rows**2 + by_distance.sum(axis=0) @ self._runs**2
        squares -= 2 * ((by_distance @ self._runs) * self._rows).sum(axis=0)
        by_weight = -self._exponents[1] * self._weights * squares
        by_weight[LENGTH] = -self._exponents[0] * np.vdot(by_log_odds, 1 - 1 / self._in_length)
        by_row = by_log_odds.sum(axis=1)
        by_exponent = -self._exponents * [np.vdot(by_log_odds, logs) for logs in self._logs]
        return np.concatenate([by_weight, by_row @ self._boundaries, [by_row.sum()], by_exponent]).astype(
            float
        )
