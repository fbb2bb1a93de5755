"""The true power of a simulated job over time, against which a power cap is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hpctune.model.cap import TOLERANCE, WINDOW_S
from hpctune.policies.guarded.evidence import Floats
from hpctune.simulation.cluster import ModelledNode

STEP_S = 0.1


@dataclass
class TruePower:
    """Its watts are the mean of the job's nodes."""

    _times_s: list[float] = field(default_factory=lambda: [0.0])
    _joules: list[float] = field(default_factory=lambda: [0.0])

    def add(self, now_s: float, nodes: Sequence[ModelledNode]) -> None:
        self._times_s.append(now_s)
        self._joules.append(sum(node.energy_j for node in nodes) / len(nodes))

    @property
    def mean_w(self) -> float:
        return self._joules[-1] / self._times_s[-1]

    def window_means_w(self, since_s: float = WINDOW_S, until_s: float = np.inf) -> Floats:
        """Of every ten seconds between these two times."""
        starts_s = np.arange(since_s, min(until_s, self._times_s[-1]) - WINDOW_S, STEP_S)
        before_j, after_j = (np.interp(starts_s + s, self._times_s, self._joules) for s in (0, WINDOW_S))
        means_w: Floats = (after_j - before_j) / WINDOW_S
        return means_w

    def share_over(self, cap_w: float) -> float:
        means_w = self.window_means_w()
        return float(np.mean(means_w > (1 + TOLERANCE) * cap_w)) if len(means_w) else 0.0
