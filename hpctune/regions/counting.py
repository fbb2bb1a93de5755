"""Counts a region's steps, which are the calls of one callee, and decides how many of them make a window.

Every step is counted. In a long visit the kernel records only the last one of each window, which spares the
watcher the others.
"""

from hpctune.regions.averages import median
from hpctune.regions.callee_probe import CalleeProbe
from hpctune.regions.extra_calls import ExtraCalls
from hpctune.sampling.sampler import Probe

# A visit's first batch and its unfinished last one are lost, so only long visits are counted in batches.
LONG_VISIT_S = 10.0
OFF_PACE = 2.0  # A window that is this many times too long or too short is off the pace.
# A change of pace must last so many windows, or two windows and so many seconds. Rare long steps do not.
NEW_PACE_WINDOWS, NEW_PACE_S = 6, 10.0


class CallCounter:
    def __init__(self, counted: CalleeProbe, window_s: float, *, is_batching: bool) -> None:
        self.counted, self.extra = counted, ExtraCalls(counted.callee)
        self.is_batching = is_batching
        self._wanted_window_s = window_s
        self._off_pace: list[tuple[float, float]] = []  # the latest windows' seconds and steps
        self._counted_s = counted.callee.time_s
        self._set_pace(median(counted.gaps_s))

    @property
    def overdue_s(self) -> float:
        """A window that takes this long has stalled."""
        return max(2.5, 3 * self._window_s)

    @property
    def unfinished_call_s(self) -> float:
        """How long the samples have shown the callee running since the last window."""
        return self.counted.callee.time_s - self._counted_s

    def probes(self, allowance: int) -> list[Probe]:
        """The one that gives the windows, then any that counts extra calls."""
        if self.is_batching:  # Its allowance is topped up when half is gone.
            probes = [
                Probe(self.counted.address, 2 * max(allowance, 4 * self.per_window), batch=self.per_window)
            ]
        else:
            probes = [Probe(self.counted.address, allowance)]
        if extra := self.extra.probe:
            # A callee on trial may be hot, so it gets just enough hits to show that.
            limit = 4 * self.per_window + 8 if self.extra.is_searching else allowance
            probes.append(Probe(extra.address, limit, batch=1))
        return probes

    def finish_window(self, duration_s: float, steps: float) -> None:
        self._counted_s = self.counted.callee.time_s
        if 1 / OFF_PACE < duration_s * self.per_window / steps / self._window_s < OFF_PACE:
            self._off_pace.clear()
            return
        self._off_pace.append((duration_s, steps))
        has_lasted = len(self._off_pace) >= 2 and sum(s for s, _ in self._off_pace[1:]) >= NEW_PACE_S
        if has_lasted or len(self._off_pace) >= NEW_PACE_WINDOWS:
            self._set_pace(median([seconds / steps for seconds, steps in self._off_pace]))
            self._off_pace.clear()

    def continue_visit(self, inside_s: float) -> None:
        if inside_s >= LONG_VISIT_S:
            self.is_batching = True

    def end_visit(self, duration_s: float) -> None:
        """The next visit is taken to be like this one."""
        self.is_batching = duration_s >= LONG_VISIT_S
        self.extra.pause()

    def _set_pace(self, step_s: float) -> None:
        self.per_window = max(1, round(self._wanted_window_s / step_s))
        self.step_s, self._window_s = step_s, self.per_window * step_s
