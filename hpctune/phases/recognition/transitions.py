"""A small network that tells where one kernel ends and the next begins, from the samples around it.

Change-point strength alone misses a transition between two kernels of equal power, and is drawn to
steps inside a kernel. Programs often start with a mark of their own, which this learns.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.forest import Features
from hpctune.phases.segmentation.merging import prefix_sums
from hpctune.phases.series import Floats, Indices

NEAR, FAR = 12, 40  # samples looked at on each side
HIDDEN_UNITS = 32
LOWEST_LOG_ODDS, HIGHEST_LOG_ODDS = -8.0, 5.0


def surroundings(watts: Floats, strength: Floats, tiny_w: float, positions: Indices) -> Features:
    """For each boundary, the nearest samples against the level and the noise on either side."""
    padded = np.pad(watts, FAR + 1, mode="reflect")
    at = positions + FAR + 1
    sums, steps = prefix_sums(padded), prefix_sums(np.abs(np.diff(padded)) + tiny_w)

    def sides(totals: Floats, gap: int, reach: int, shift: int = 0) -> Floats:
        left, right = (
            totals[at - gap - shift] - totals[at - reach - shift],
            totals[at + reach] - totals[at + gap],
        )
        return np.array([left, right]) / (reach - gap)

    level, far_level = sides(sums, 2, NEAR), sides(sums, 0, FAR)
    noise, far_noise = sides(steps, 1, NEAR + 1, 1), sides(steps, 0, FAR, 1)
    samples = padded[at + np.arange(-4, 4)[:, None]]
    contrasts = np.vstack([
        (samples[2:] - level[1]) / noise[1],
        (samples[:6] - level[0]) / noise[0],
        np.diff(samples[2:6], axis=0) / noise.min(axis=0),
        np.diff(level, axis=0) / noise.min(axis=0),
        4 * np.diff(far_level, axis=0) / far_noise.min(axis=0),
    ], dtype=np.float32)  # fmt: skip
    contrasts = np.vstack([np.arcsinh(contrasts), np.log([noise[0] / noise[1], far_noise[0] / far_noise[1]])])
    size = np.abs(level) + tiny_w
    scales = [
        np.log1p(np.minimum(strength[positions], 1e4)),
        *np.log(far_noise / size),
        *np.log(size / tiny_w),
    ]
    return np.vstack(
        [contrasts, np.abs(contrasts[[1, 2, 9, 10]]), np.abs(contrasts[12:]), scales], dtype=np.float32
    ).T


@dataclass(frozen=True)
class TransitionFinder:
    hidden: Features
    hidden_bias: Features
    output: Features
    output_bias: float

    @classmethod
    def train(cls, rows: Features, is_transition: NDArray[np.bool_], seed: int) -> "TransitionFinder":
        from sklearn.neural_network import MLPClassifier

        centre, spread = rows.mean(axis=0), np.maximum(rows.std(axis=0), 0.3)
        network = MLPClassifier(
            (HIDDEN_UNITS,), batch_size=min(512, len(rows)), learning_rate_init=0.01, alpha=0.05, max_iter=12,
            random_state=seed,
        )  # fmt: skip
        with warnings.catch_warnings(action="ignore"):  # It would warn of stopping early, which is meant.
            network.fit((rows - centre) / spread, is_transition)
        # The standardisation is folded into the first layer, so that it need not be stored.
        hidden = network.coefs_[0] / spread[:, None]
        return cls(
            hidden,
            network.intercepts_[0] - centre @ hidden,
            network.coefs_[1][:, 0],
            float(network.intercepts_[1][0]),
        )

    def log_odds(self, rows: Features) -> Floats:
        odds = np.maximum(rows @ self.hidden + self.hidden_bias, 0) @ self.output + self.output_bias
        clipped: Floats = np.clip(odds, LOWEST_LOG_ODDS, HIGHEST_LOG_ODDS).astype(float)
        return clipped
