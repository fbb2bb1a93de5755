"""Cuts a count that can only be polled into windows which begin and end just as it steps.

A window that ended at any other time would hold a part of a step, and the account would take that for noise.
So the count is left alone for most of a window, and is read often only when the closing step is due.
"""

from collections import deque
from typing import NamedTuple

# Of a window, between two readings while its closing step is awaited. Uneven steps need less precision.
FINEST_POLL_SHARE, COARSEST_POLL_SHARE = 0.01, 0.06
TOLERATED_POLLS = 1.5  # The closing step's time must be known to within so many of those gaps.
EARLY_SHARE = 0.05  # A step may come this much sooner than the latest did, as at a faster clock.
BACK_OFF_SHARE = 0.05  # of the time for which a step is overdue, added to the gap between readings
LONGEST_GAP_S = 0.5
MAX_MISSES = 12


class CountReading(NamedTuple):
    total: float
    began_s: float  # The count had this total at some time between these two.
    ended_s: float


class Stretch(NamedTuple):
    start_s: float
    end_s: float
    work: float


class StepTimer:
    """Each stretch starts where the one before it ended, however long it took."""

    def __init__(self, window_s: float, period_s: float = 0.0) -> None:
        """`period_s` is the usual time between two changes of the count, where that is known."""
        self.window_s = window_s
        self._periods_s = deque([period_s], maxlen=5)
        self._paces_s: deque[float] = deque(maxlen=5)
        self._last: CountReading | None = None
        self._start: tuple[float, float] | None = None  # the time and the total
        self._misses = 0  # changes that came when the watcher was kept from looking
        self.changed_s = 0.0
        self.period_s = period_s
        self._is_period_unknown = not period_s
        self._missed_s = 0.0
        self._poll_share = FINEST_POLL_SHARE

    def restart(self) -> None:
        """The work since the last stretch is not known."""
        self._last = self._start = None

    def add(self, reading: CountReading) -> Stretch | None:
        last, self._last = self._last, reading
        if last is None:
            self.changed_s = reading.ended_s
        if last is None or reading.total == last.total:
            return None
        jump, quiet_s = reading.total - last.total, reading.ended_s - self.changed_s
        self.changed_s = reading.ended_s
        uncertainty_s = reading.ended_s - last.began_s
        if self._is_period_unknown:
            self._add_period(quiet_s)
        if reading.ended_s < self._due_s:
            return None
        # On a busy node no reading may be prompt, and a rough window is better than none.
        if uncertainty_s > TOLERATED_POLLS * self._poll_s * (1 + self._misses / 2):
            if last.ended_s >= self._due_s:
                self._misses, self._missed_s = min(self._misses + 1, MAX_MISSES), last.began_s
            return None
        end_s = reading.ended_s - uncertainty_s / 2
        start, self._start, self._misses = self._start, (end_s, reading.total), 0
        if start is None:
            return None
        self._is_period_unknown = False
        stretch = Stretch(start[0], end_s, reading.total - start[1])
        pace_s = (end_s - stretch.start_s) / stretch.work
        self._add_pace(pace_s)
        self._add_period(pace_s * jump)
        return stretch

    def wait_s(self, now_s: float) -> float:
        """Until the next reading."""
        overdue_s = max(0.0, now_s - max(self._due_s, self.changed_s + self.period_s))
        gap_s = self._poll_s + BACK_OFF_SHARE * overdue_s
        next_s = max(self._due_s, self._missed_s + self._early_period_s / 2)
        return min(max(gap_s, next_s - now_s), LONGEST_GAP_S)

    def _add_period(self, period_s: float) -> None:
        self._periods_s.append(period_s)
        self.period_s = sorted(self._periods_s)[len(self._periods_s) // 2]

    def _add_pace(self, pace_s: float) -> None:
        self._paces_s.append(pace_s)
        if len(self._paces_s) == self._paces_s.maxlen:
            _, low_s, usual_s, high_s, _ = sorted(self._paces_s)
            spread = (high_s - low_s) / usual_s
            self._poll_share = min(max(spread / 3, FINEST_POLL_SHARE), COARSEST_POLL_SHARE)

    @property
    def _poll_s(self) -> float:
        return self._poll_share * max(self.window_s, self.period_s)

    @property
    def _early_period_s(self) -> float:
        return (1 - EARLY_SHARE) * min(self._periods_s[-1], self.period_s)

    @property
    def _due_s(self) -> float:
        if self._start is None:
            return 0.0
        period_s = self._early_period_s
        if period_s < EARLY_SHARE * self.window_s:
            return self._start[0] + self.window_s
        return self._start[0] + max(1, round(self.window_s / period_s)) * period_s
