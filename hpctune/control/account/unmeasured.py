"""The time whose slowdown no comparison can show. It is charged at the worst case."""

from collections import deque

import numpy as np

from hpctune.control.account.contrasts import Floats
from hpctune.control.account.windows import CAPS, LONG, PacedWindow

RECENT_WINDOWS = 256  # over the lowest cap, from which the charge for other settings is foreseen


class Unmeasured:
    """It has three parts: long windows, what other windows take beyond the cap, and time in no window."""

    def __init__(self) -> None:
        self.seconds = self.worst_s = 0.0  # of all the region's time
        self._windows_s = self._base_worst_loss = 0.0
        self._windows_worst_s = self._withdrawn_s = self._open_worst_s = 0.0
        self._over_cap_s = [0.0] * len(CAPS)
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=RECENT_WINDOWS)

    def spend(self, seconds: float, worst_s: float) -> None:
        self.seconds += seconds
        self.worst_s += worst_s

    def add(self, window: PacedWindow) -> None:
        each = window.observation
        taken_s, usual_s = each.seconds, window.usual_s
        if window.is_long:
            self._recent.append((self._windows_s, taken_s, 0.0))
            # Untuned, it might have been short enough to count, and would then have counted up to the cap.
            might_count = taken_s - each.worst_s <= LONG * usual_s
            for index, cap in enumerate(CAPS):
                self._over_cap_s[index] += each.worst_s + ((cap - 1) * usual_s if might_count else 0.0)
        elif taken_s > CAPS[0] * usual_s:
            if window.is_base:
                self._recent.append((self._windows_s, taken_s, usual_s))
            for index, cap in enumerate(CAPS):
                self._over_cap_s[index] += min(each.worst_s, max(0.0, taken_s - cap * usual_s))
        self._windows_s += each.seconds
        if window.is_base:
            self._base_worst_loss = each.worst_loss
        self._windows_worst_s += each.worst_s
        self._open_worst_s = each.worst_loss * usual_s if each.worst_loss else self._open_worst_s

    def withdraw(self, window: PacedWindow) -> None:
        """The window turns out to be of a phase that nothing has measured."""
        self._withdrawn_s += window.observation.worst_s

    def charge_slowdown(self, seconds: float, stretch: float) -> None:
        """The base has run that much slower for so long, before it was noticed."""
        self._withdrawn_s += seconds * min(max(0.0, 1 - 1 / stretch), self._base_worst_loss)

    @property
    def coverage(self) -> float:
        """The share of the tuned time that lies in windows."""
        seen_s = self._windows_worst_s + self._open_worst_s
        return min(1.0, seen_s / self.worst_s) if seen_s and self.worst_s else 1.0

    def charge_s(self, cap_index: int) -> float:
        """The window that is still open is not held against the region."""
        uncovered_s = max(0.0, self.worst_s - self._windows_worst_s - self._open_worst_s)
        return self._over_cap_s[cap_index] + uncovered_s + self._withdrawn_s

    def foreseen_loss(self, cap_index: int, worst_losses: Floats) -> Floats:
        """The share of the time that would be charged at settings with these worst cases."""
        uncovered = 1 - self.coverage
        if not self._recent:
            return uncovered * worst_losses
        starts_s, taken_s, usual_s = np.array(self._recent).T
        over_cap_s = np.maximum(taken_s - CAPS[cap_index] * usual_s, 0)
        charged_s = np.minimum(over_cap_s[:, None], taken_s[:, None] * worst_losses).sum(axis=0)
        since_s = starts_s[0] if len(self._recent) == RECENT_WINDOWS else 0.0
        losses: Floats = uncovered * worst_losses + charged_s / (self._windows_s - since_s)
        return losses
