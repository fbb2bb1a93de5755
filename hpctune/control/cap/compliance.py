"""Measures how well a node keeps its cap, for its record."""

from collections import deque

from hpctune.model.cap import TOLERANCE, WINDOW_S
from hpctune.store.records import PowerCapRecord


class Compliance:
    """It is told of all metered time under a cap, whether or not the clocks can be set."""

    def __init__(self) -> None:
        self._capped_s = self._energy_j = self._allowed_j = self._over_s = 0.0
        self._cap_w = 0.0
        self._window: deque[tuple[float, float]] = deque()  # Seconds, and joules over the tolerance.
        self._window_s = self._window_excess_j = self._unjudged_s = 0.0

    def set_cap(self, watts: float) -> None:
        self._cap_w = watts

    def add(self, seconds: float, watts: float, share_w: float) -> None:
        """`watts` include the offset. `share_w` is the cap, after sharing watts with other nodes."""
        self._capped_s += seconds
        self._energy_j += watts * seconds
        self._allowed_j += self._cap_w * seconds
        self._window.append((seconds, (watts - (1 + TOLERANCE) * share_w) * seconds))
        self._window_s += seconds
        self._window_excess_j += self._window[-1][1]
        while self._window_s - self._window[0][0] >= WINDOW_S:
            old_s, old_j = self._window.popleft()
            self._window_s -= old_s
            self._window_excess_j -= old_j
        # The first ten seconds are judged together, once they are complete.
        self._unjudged_s += seconds
        if self._window_s >= WINDOW_S:
            self._over_s, self._unjudged_s = self._seconds_over(), 0.0

    def _seconds_over(self) -> float:
        return self._over_s + (self._unjudged_s if self._window_excess_j > 0 else 0.0)

    def record(self) -> PowerCapRecord | None:
        if not self._cap_w:
            return None
        watts = round(self._allowed_j / self._capped_s, 3) if self._capped_s else self._cap_w
        has_changed = abs(watts - self._cap_w) > 0.5
        return PowerCapRecord(watts, self._capped_s, self._energy_j, self._seconds_over(), has_changed)
