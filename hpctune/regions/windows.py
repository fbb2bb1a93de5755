"""Cuts a rank's active in a region into windows, each with the work done in it."""

from typing import NamedTuple

from hpctune.regions.tree import LONG_VISIT_S, CallNode
from hpctune.regions.work import WorkMeasure


class WorkWindow(NamedTuple):
    """A finished window."""

    region: CallNode
    unit: str
    start_s: float
    end_s: float
    work: float
    wait_share: float = 0.0


class WindowCutter:
    """Windows run from one reading of the work to a later one, so that they hold whole units."""

    def __init__(self, region: CallNode, measure: WorkMeasure, window_s: float) -> None:
        self.measure = measure
        self._region = region
        self._window_s = window_s
        self._usual_s = window_s / 2  # a first window is looked at early, to learn its pace
        self._start_s: float | None = None
        self._end_s = 0.0
        self._work = 0.0

    def advance(self, time_s: float, work: float) -> WorkWindow | None:
        """`work` was finished at `time_s`. The first reading only starts the window."""
        if self._start_s is None:
            self._start_s = time_s
            return None
        self._end_s, self._work = time_s, self._work + work
        elapsed_s = time_s - self._start_s
        if self.measure.kind == "count":
            full = self._work >= self.measure.counts_per_window or elapsed_s > 4 * self._window_s
        else:
            full = elapsed_s >= self._window_s
        return self.close() if full else None

    def close(self) -> WorkWindow | None:
        """End the window at the last reading, unless it is too short to measure."""
        if self._start_s is None or self._work <= 0 or self._end_s - self._start_s < LONG_VISIT_S:
            return None
        window = WorkWindow(self._region, self.measure.unit, self._start_s, self._end_s, self._work)
        self._start_s, self._work = self._end_s, 0.0
        self._usual_s = window.end_s - window.start_s
        return window

    def due_s(self) -> float | None:
        """When the window should be full, at the pace so far."""
        if self._start_s is None:
            return None
        if self.measure.kind == "count" and self._work:
            return self._start_s + (self._end_s - self._start_s) * self.measure.counts_per_window / self._work
        return self._start_s + (self._usual_s if self.measure.kind == "count" else self._window_s)
