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
    extra_calls: float = 0.0  # of a second function that only some steps call


class WindowCutter:
    """Windows run from one reading of the work to a later one, so that they hold whole units.

    Each starts where the one before it ended, however long it took.
    """

    def __init__(self, region: CallNode, unit: str, window_s: float, counter: CallCounter | None) -> None:
        self._region, self._unit, self._window_s, self._counter = region, unit, window_s, counter
        self._open: WorkWindow | None = None
        self._held: WorkWindow | None = None  # It is full, and waits to see if the visit ends just after it.

    def restart(self, time_s: float) -> list[WorkWindow]:
        """The work since the last reading is not known. Gives any window that ended at that reading."""
        finished = self.close()
        self._open = self._empty(time_s)
        return finished

    def advance(self, time_s: float, work: float, extra_calls: float = 0.0) -> list[WorkWindow]:
        """`work` was finished at `time_s`. The first reading only starts the window."""
        if self._open is None:
            self._open = self._empty(time_s)
            return []
        window = self._open = _joined(
            self._open, self._empty(time_s)._replace(work=work, extra_calls=extra_calls)
        )
        finished = []
        is_full = self._is_full(window)
        if self._held and (is_full or self._is_measurable(window)):
            finished, self._held = [self._held], None
        if is_full:
            self._open = self._empty(time_s)
            if self._counter and not self._counter.is_batching:
                self._held = window
            else:
                finished.append(window)
        return finished

    def close(self, end_s: float | None = None, work: float = 0.0) -> list[WorkWindow]:
        """Ends the last window at its last reading, or at `end_s` with some more work."""
        window, held, self._open, self._held = self._open, self._held, None, None
        if window and end_s is not None:
            window = _joined(window, self._empty(end_s)._replace(work=work))
        if window and held:
            return [_joined(held, window)]
        return [window] if window and window.work > 0 and self._is_measurable(window) else []

    def _empty(self, time_s: float) -> WorkWindow:
        return WorkWindow(self._region, self._unit, time_s, time_s, 0.0)

    def _is_measurable(self, window: WorkWindow) -> bool:
        return window.end_s - window.start_s >= SHORTEST_WINDOW_SHARE * self._window_s

    def _is_full(self, window: WorkWindow) -> bool:
        elapsed_s = window.end_s - window.start_s
        if window.work <= 0:
            return False
        if counter := self._counter:
            return window.work >= counter.per_window or elapsed_s > counter.overdue_s
        return elapsed_s >= 0.7 * self._window_s  # The last mark lies some way before the look.


def _joined(first: WorkWindow, second: WorkWindow) -> WorkWindow:
    return first._replace(
        end_s=second.end_s, work=first.work + second.work, extra_calls=first.extra_calls + second.extra_calls
    )
