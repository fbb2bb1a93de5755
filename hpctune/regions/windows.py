"""Cuts the time that a thread spends in a region into windows, each with the work done in it."""

from typing import NamedTuple

from hpctune.regions.counting import CallCounter
from hpctune.regions.tree import CallNode

SHORTEST_WINDOW_SHARE = 0.2  # of the usual length


class WorkWindow(NamedTuple):
    """A finished window."""

    region: CallNode
    unit: str
    start_s: float
    end_s: float
    work: float
    wait_share: float = 0.0  # of the region's latest samples


class WindowCutter:
    """Windows run from one reading of the work to a later one, so that they hold whole units."""

    def __init__(self, region: CallNode, unit: str, window_s: float, counter: CallCounter | None) -> None:
        self._region, self._unit, self._window_s, self._counter = region, unit, window_s, counter
        self._start_s: float | None = None
        self._end_s = self._work = 0.0

    def restart(self, time_s: float) -> None:
        """The work up to this moment is not known."""
        self._start_s, self._end_s, self._work = time_s, time_s, 0.0

    def advance(self, time_s: float, work: float) -> WorkWindow | None:
        """`work` was finished at `time_s`. The first reading only starts the window."""
        if self._start_s is None:
            self.restart(time_s)
            return None
        self._end_s, self._work = time_s, self._work + work
        elapsed_s = time_s - self._start_s
        if counter := self._counter:
            full = self._work >= counter.per_window or elapsed_s > counter.overdue_s
        else:
            full = elapsed_s >= 0.7 * self._window_s  # the last mark lies some way before the look
        return self.close() if full else None

    def close(self) -> WorkWindow | None:
        """End the window at the last reading, unless it is too short to measure."""
        if self._start_s is None or self._work <= 0:
            return None
        if self._end_s - self._start_s < SHORTEST_WINDOW_SHARE * self._window_s:
            return None
        window = WorkWindow(self._region, self._unit, self._start_s, self._end_s, self._work)
        self.restart(self._end_s)
        return window
