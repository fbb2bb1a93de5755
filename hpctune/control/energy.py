"""The node's metered energy over the last minutes."""

from bisect import bisect_left

MEMORY_S = 120.0
DEAD_AFTER_S = 2.0


class EnergyHistory:
    """`lag_s` is how long after a change of power the meters take to show all of it."""

    def __init__(self, start_s: float, lag_s: float) -> None:
        self.lag_s = lag_s
        self.total_j = self.unmetered_s = 0.0
        self.offset_w = 0.0  # the power that the meters do not cover
        self.has_read = False
        self._times_s, self._totals_j = [start_s], [0.0]
        self._good_s = self._gap_end_s = start_s

    def add(self, now_s: float, total_j: float | None) -> None:
        if now_s <= self._times_s[-1]:
            return
        if total_j is None:
            self.unmetered_s += now_s - self._times_s[-1]
            self._gap_end_s = now_s
        else:
            self.total_j, self._good_s, self.has_read = total_j, now_s, True
        self._times_s.append(now_s)
        self._totals_j.append(self.total_j)
        if now_s - self._times_s[0] > 2 * MEMORY_S:
            stale = bisect_left(self._times_s, now_s - MEMORY_S)
            del self._times_s[:stale], self._totals_j[:stale]

    @property
    def is_dead(self) -> bool:
        return self._times_s[-1] - self._good_s > DEAD_AFTER_S

    def at_j(self, time_s: float) -> float:
        """The total at a recent time, taking power as steady between readings."""
        times_s, totals_j = self._times_s, self._totals_j
        after = bisect_left(times_s, time_s)
        if after in (0, len(times_s)):
            return totals_j[min(after, len(totals_j) - 1)]
        part = (time_s - times_s[after - 1]) / (times_s[after] - times_s[after - 1])
        return totals_j[after - 1] + part * (totals_j[after] - totals_j[after - 1])

    def joules(self, start_s: float, end_s: float) -> float:
        return self.at_j(end_s) - self.at_j(start_s)

    def watts(self, start_s: float, end_s: float) -> float | None:
        """None if the meters missed some of that time."""
        end_s = min(end_s, self._times_s[-1])
        if start_s < max(self._times_s[0], self._gap_end_s) or end_s <= start_s:
            return None
        return self.joules(start_s, end_s) / (end_s - start_s)
