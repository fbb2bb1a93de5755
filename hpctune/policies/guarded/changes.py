"""Tells a change in a region's nature from a jump in the node's speed.

After a jump, the reference still lies where the beliefs put it against its neighbours; after a change, not.
"""

from collections import deque
from statistics import fmean, median

SURPRISE_SIGMAS = 2.0
MIN_SURPRISE = 0.03  # a smaller change is not worth starting again for
SURPRISES_FOR_A_CHANGE = 3  # references in a row, all to one side
JUMP_SIGMAS = 3.0
MIN_JUMP = 0.1


class ChangeWatch:
    """A level is a window's log time less the believed effects of the arms that it ran on."""

    def __init__(self) -> None:
        self.is_suspicious = False  # so a reference is wanted now
        self._surprises = 0  # signed
        self._levels: deque[float] = deque(maxlen=7)  # off the reference
        self._at_reference: list[float] = []  # of the stretch that is going on

    @property
    def has_changed(self) -> bool:
        return abs(self._surprises) >= SURPRISES_FOR_A_CHANGE

    def add(self, level: float, sigma: float, is_reference: bool) -> bool:
        """True if the region is now known to have been its old self until two windows ago."""
        levels, was_suspicious = self._levels, self.is_suspicious
        if is_reference:
            self._at_reference = [*self._at_reference[-3:], level]
            return False
        levels.append(level)
        if self._at_reference and len(levels) > 1:
            middle, self._at_reference = fmean(self._at_reference), []
            surprise = median([0.0, middle - levels[-2], middle - level])
            side = (abs(surprise) > max(MIN_SURPRISE, SURPRISE_SIGMAS * sigma)) * (1 if surprise > 0 else -1)
            self._surprises = side + self._surprises * (side * self._surprises > 0)
            self.is_suspicious = bool(side)
            return not side
        self._at_reference = []
        if len(levels) > 4 and not was_suspicious:
            jump = median([0.0, level - levels[-3], levels[-2] - levels[-4]])
            self.is_suspicious = abs(jump) > max(MIN_JUMP, JUMP_SIGMAS * sigma)
        return self.is_suspicious and not was_suspicious
