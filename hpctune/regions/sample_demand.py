"""How many samples the tracker needs: all that it can get while it searches, and a few once it is settled."""

from collections import deque

from hpctune.regions.averages import median
from hpctune.regions.tree import LONG_VISIT_S, CallStack

SETTLE_S = 3.0  # with nothing new
FAMILIAR_SAMPLES = 5
SAMPLES_PER_VISIT = 40
RECENT_CHANGE_S = 30.0
LONGEST_PAUSE_S = 120.0


class SampleDemand:
    def __init__(self) -> None:
        self.is_settled = False
        self._searching_until_s = self._sparse_until_s = 0.0
        self._unfamiliar: deque[bool] = deque(maxlen=3)
        self._outside: deque[bool] = deque(maxlen=3)
        self._pause_s = self._paused_until_s = 0.0
        # The latest visits: the length of each, and whether a probe saw it begin.
        self._visits: deque[tuple[float, bool]] = deque(maxlen=8)
        self._changed_s = 0.0
        self.rate_for_changes_hz = 0.0  # for those that no probe sees, as between Python functions

    def was_settled(self, time_s: float) -> bool:
        """Whether a sample of this time may have been taken at the settled rate."""
        return self.is_settled or time_s < self._sparse_until_s

    def search(self, time_s: float) -> None:
        if self.is_settled:
            self._sparse_until_s = time_s + SETTLE_S
        self.is_settled = False
        self._searching_until_s = max(self._searching_until_s, time_s + SETTLE_S)

    def settle(self) -> None:
        self.is_settled, self.rate_for_changes_hz = True, 0.0

    def found_region(self, time_s: float) -> None:
        self._pause_s = self._paused_until_s = 0.0
        self.search(time_s)

    def sample(self, stack: CallStack, time_s: float, is_in_region: bool) -> None:
        """Rare functions turn up all through a run, so a search takes two odd samples in three."""
        below_long = next((call for call in stack.calls if not call.long), stack.calls[-1])
        self._unfamiliar.append(below_long.samples <= FAMILIAR_SAMPLES)
        self._outside.append(not is_in_region and not stack.waiting)
        if self._unfamiliar.count(True) >= 2:
            self.search(time_s)
        elif self._outside.count(True) >= 2 and self.is_settled and time_s >= self._paused_until_s:
            # The last search found no region in this code. Another may, so searches go on with longer pauses.
            self._pause_s = min(2 * self._pause_s + SETTLE_S, LONGEST_PAUSE_S)
            self._paused_until_s = time_s + SETTLE_S + self._pause_s
            self.search(time_s)

    def region_left(self, time_s: float, duration_s: float, is_exact: bool) -> None:
        self._visits.append((duration_s, is_exact))
        self._changed_s, self.rate_for_changes_hz = time_s, 0.0
        if sum(not was_exact for _, was_exact in self._visits) >= 2:
            usual_s = median([visit_s for visit_s, _ in self._visits])
            self.rate_for_changes_hz = SAMPLES_PER_VISIT / max(LONG_VISIT_S, usual_s)

    def review(self, now_s: float) -> None:
        self.is_settled = 0 < self._searching_until_s <= now_s
        if now_s > self._changed_s + RECENT_CHANGE_S:
            self.rate_for_changes_hz = 0.0
