"""How unlike a kernel's training runs an interval is, in texture alone, so at any length."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.recognition.features import TEXTURE
from hpctune.phases.recognition.forest import Features
from hpctune.phases.series import Floats, Indices

USUAL_QUANTILE = 0.9
MIN_REPEATS = 10  # rows with another run of their kernel; with fewer, nothing is known of what is usual
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Novelty:
    runs: Features
    kernel: NDArray[np.int16]
    tolerance: Features  # (kernels, features): how far the runs of each kernel differ
    usual: float

    @classmethod
    def train(
        cls, runs: Features, run_kernel: Indices, rows: Features, kernel: Indices, hidden: NDArray[np.bool_]
    ) -> "Novelty":
        """`rows` are whole kernels as found in a stream, and `hidden` hides each one's own configuration."""
        kernels = int(run_kernel.max()) + 1
        spread = rows[:, :TEXTURE].std(axis=0) + np.float32(1e-3)
        rough = cls(runs[:, :TEXTURE], run_kernel.astype(np.int16), np.tile(spread, (kernels, 1)), 1.0)
        distance, gaps = rough._nearest(rows, kernel, hidden)
        repeated = np.isfinite(distance)
        if repeated.sum() < MIN_REPEATS:
            return rough
        pooled = np.median(gaps[repeated], axis=0)
        own = [gaps[repeated & (kernel == code)] for code in range(kernels)]
        tolerance = np.array([each.mean(axis=0) if len(each) else pooled + spread / 4 for each in own])
        fitted = replace(rough, tolerance=tolerance + 0.3 * pooled + 1e-3 * spread)
        usual = np.quantile(fitted._nearest(rows, kernel, hidden)[0][repeated], USUAL_QUANTILE)
        return replace(fitted, usual=max(float(usual), 0.5))

    def of(self, rows: Features, kernel: Indices) -> Floats:
        """Nine in ten of the rows that it was trained on score under 1."""
        return self._nearest(rows, kernel)[0] / self.usual

    def _nearest(
        self, rows: Features, kernel: Indices, hidden: NDArray[np.bool_] | None = None
    ) -> tuple[Floats, Features]:
        """The distance to the nearest run of each row's kernel, and the gap in each feature."""
        distance, gaps = np.full(len(rows), np.inf), np.zeros((len(rows), TEXTURE), np.float32)
        for code in np.intersect1d(kernel, self.kernel):
            runs, asking = np.flatnonzero(self.kernel == code), np.flatnonzero(kernel == code)
            for part in np.array_split(asking, len(asking) // ROWS_AT_ONCE + 1):
                gap = np.abs(rows[part, None, :TEXTURE] - self.runs[runs])
                each = np.log1p((gap / self.tolerance[code]) ** 2).mean(axis=2)
                if hidden is not None:
                    each[hidden[np.ix_(part, runs)]] = np.inf
                distance[part], gaps[part] = each.min(axis=1), gap[np.arange(len(part)), each.argmin(axis=1)]
        return distance, gaps
