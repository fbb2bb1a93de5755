"""Undoes the jump of a local clock at a change to or from summer time. Grafana writes dates with no zone."""

import numpy as np

from hpctune.phases.series import Floats

HOUR_S = 3600
FIRST_SUNDAY = 3  # days after 1 January 1970
CHANGE_HOURS = (1, 2, 3, 4)  # at which countries change their clocks


class SummerTime:
    """Takes the times of a table's pieces in turn, as seconds since 1970 by the local clock."""

    def __init__(self) -> None:
        self.changes = 0
        self._last_s, self._shift_s = np.nan, 0.0

    def without_jumps(self, time_s: Floats) -> Floats:
        timed = np.flatnonzero(~np.isnan(time_s))
        clock_s = np.append(self._last_s, time_s[timed])
        self._last_s = clock_s[-1]
        steps_s = np.diff(clock_s)
        leaps = np.flatnonzero(np.abs(steps_s) > HOUR_S / 4)
        rising_s = steps_s[steps_s > 0]
        if not len(leaps) or not len(rising_s):
            return time_s + self._shift_s
        usual_s = np.quantile(rising_s, 0.9)  # Rows that were logged together may be a little apart.
        jumps_s = np.sign(steps_s[leaps]) * HOUR_S
        rest_s = steps_s[leaps] - jumps_s
        hour = (clock_s[leaps + 1] - jumps_s) // HOUR_S
        is_change = (
            (rest_s > 0) & (rest_s <= min(2 * usual_s, HOUR_S / 2)) & (hour > clock_s[leaps] // HOUR_S)
        )
        is_change &= np.isin(hour % 24, CHANGE_HOURS) & (hour // 24 % 7 == FIRST_SUNDAY)
        shifts_s = np.full(len(time_s), self._shift_s)
        counted = is_change | (jumps_s < 0) if is_change.any() or self._shift_s else is_change
        for leap, jump_s, changes in zip(leaps[counted], jumps_s[counted], is_change[counted], strict=True):
            # Any other fall is the start of the next series.
            self._shift_s = self._shift_s - jump_s if changes else 0.0
            self.changes += int(changes)
            shifts_s[timed[leap] :] = self._shift_s
        return np.asarray(time_s + shifts_s)
