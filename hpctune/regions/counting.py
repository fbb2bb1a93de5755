"""Counts a region's steps, which are the calls of one callee, and decides how many of them make a window.

Every step is counted. In a long visit the kernel records only the last one of each window, which spares the
watcher the others.
"""

from collections.abc import Iterable

from hpctune.regions.averages import median
from hpctune.regions.probes import HotLines
from hpctune.regions.tree import CallNode
from hpctune.sampling.sampler import Hit, Probe

MAX_GAPS = 4096
MAX_CALLS_PER_STEP = 0.7  # A function that is called more often is a part of every step.
CALLS_TO_REJECT = 5
TRIAL_STEPS = 10
MAX_REJECTED = 24
HEAVIER = 2.0  # Another callee must take this many times as long to replace the one that is counted.
# A visit's first batch and its unfinished last one are lost, so only long visits are counted in batches.
BATCHED_VISIT_S = 10.0
OFF_PACE = 2.0  # A window that is this many times too long or too short is off the pace.
# A change of pace must last so many windows, or two windows and so many seconds. Rare long steps do not.
NEW_PACE_WINDOWS, NEW_PACE_S = 6, 10.0


class CalleeProbe:
    """Counts the calls of one callee. While that is on trial, it also keeps the gaps between the hits."""

    def __init__(self, callee: CallNode) -> None:
        self.callee = callee
        self.address = self._entry = self.hits = 0
        self.gaps_s: list[float] = []
        self._last_hit_s: float | None = None

    @property
    def is_at_entry(self) -> bool:
        return self.address == self._entry

    def place(self, hot_lines: HotLines, taken: Iterable[int]) -> bool:
        """At the entry, or where the calls return to if that is beside a loop. False if both are."""
        if self._entry != self.callee.entry or hot_lines.is_hot(self.address):
            places = {0, *taken}
            free = (place for place in (self.callee.entry, self.callee.return_address) if place not in places)
            self._entry = self.callee.entry
            self.address = next((place for place in free if not hot_lines.is_hot(place)), 0)
        return self.address != 0

    def add_hit(self, hit: Hit) -> None:
        if hit.calls == 1 and self._last_hit_s is not None and len(self.gaps_s) < MAX_GAPS:
            self.gaps_s.append(hit.time_s - self._last_hit_s)
        self._last_hit_s, self.hits = hit.time_s, self.hits + 1

    def interrupt(self) -> None:
        self._last_hit_s = None


class ExtraCalls:
    """Counts the calls of a function that only some steps call, such as a rebuild of neighbour lists.

    Their number explains why windows of the same number of steps differ in length. The region's callees are
    tried, heaviest first, until one proves rare.
    """

    def __init__(self, step: CallNode) -> None:
        self.probe: CalleeProbe | None = None
        self._rejected = {step}
        self._has_just_rejected = False
        self._was_armed = False  # since the last reading of the steps
        self._new_calls = 0
        self._total_calls = self._total_steps = 0

    @property
    def is_searching(self) -> bool:
        return self._has_just_rejected or (self.probe is not None and self._total_steps < TRIAL_STEPS)

    def choose(self, candidates: Iterable[CallNode]) -> None:
        """`candidates` are the region's short callees that have run of late."""
        counted = self.probe.callee if self.probe else None
        if counted and counted.long and not counted.outlined:
            self.reject()  # It may become a region, whose entry needs another kind of probe.
        self._has_just_rejected = False
        untried = [callee for callee in candidates if callee not in self._rejected and not callee.gpu_call]
        if not untried or len(self._rejected) > MAX_REJECTED:
            return
        heaviest = max(untried, key=lambda callee: callee.working_s)
        if self.probe is None or heaviest.working_s > HEAVIER * self.probe.callee.working_s:
            self.probe = CalleeProbe(heaviest)
            self._total_calls = self._total_steps = 0
            self.pause()

    def reject(self) -> None:
        if self.probe:
            self._rejected.add(self.probe.callee)
        self.probe, self._has_just_rejected = None, True

    def pause(self) -> None:
        """The probe is not armed, so the calls up to the next reading of the steps are not all known."""
        self._was_armed = False

    def count(self, hit: Hit) -> None:
        if self.probe and hit.address == self.probe.address:
            self._new_calls += hit.calls or 1

    def take(self, steps: int) -> int:
        """The calls during the `steps` that have just been read; 0 unless they are known to be extra."""
        calls, self._new_calls = self._new_calls, 0
        was_armed, self._was_armed = self._was_armed, True
        if not (self.probe and was_armed and steps):
            return 0
        self._total_calls += calls
        self._total_steps += steps
        if self._total_calls <= MAX_CALLS_PER_STEP * self._total_steps:
            return calls
        if self._total_calls >= CALLS_TO_REJECT:
            self.reject()
        return 0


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
        if self.is_batching:
            limit = 2 * max(allowance, 4 * self.per_window)  # It is topped up only when half is gone.
            probes = [Probe(self.counted.address, limit, batch=self.per_window)]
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
        if inside_s >= BATCHED_VISIT_S:
            self.is_batching = True

    def end_visit(self, duration_s: float) -> None:
        """The next visit is taken to be like this one."""
        self.is_batching = duration_s >= BATCHED_VISIT_S
        self.extra.pause()

    def _set_pace(self, step_s: float) -> None:
        self.per_window = max(1, round(self._wanted_window_s / step_s))
        self.step_s, self._window_s = step_s, self.per_window * step_s
