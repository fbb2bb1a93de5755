"""Turns one meter's readings into energy and power, and tells good readings from bad."""

from hpctune.hardware.meters.meter import Meter, Reading
from hpctune.hardware.meters.plausible import ImplausibleError, counter_step_j, is_plausible_power

GAP_AFTER_S = 0.25
DEAD_AFTER_S = 2.0
HOLD_POWER_S = 30.0
SAME_POWER_LIMIT_S = 300.0  # No live node draws the same power to the last digit for this long.


class Series:
    """`energy_j` counts from the first update and never falls."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.energy_j = 0.0
        self.has_moved = False
        self.in_gap = False  # as of the latest update
        self.fault = ""  # set once energy has gone uncounted
        self.throttled_at_s: float | None = None
        self._counted_j = 0.0  # up to `_good_s`
        self._good_s: float | None = None  # the time of the latest reading that told something new
        self._counter_j: float | None = None
        self._watts: float | None = None
        self._latest_watts = self._watts_since_s = 0.0
        self._unsampled_j = self._unsampled_s = 0.0
        self._spoiled = False
        self._updated_s = 0.0
        self._sampled: tuple[float, float] | None = None  # energy and time, unless that sample was a gap

    @property
    def is_silent(self) -> bool:
        """Whether it has told nothing so far, though it has had time to."""
        return not self.has_moved and (self.in_gap or bool(self.fault))

    def update(self, now_s: float) -> None:
        if self._good_s is None:
            self._good_s = now_s
        self.in_gap, self._updated_s = False, now_s
        elapsed_s = now_s - self._good_s
        try:
            reading = self.meter.read()
        except (OSError, ValueError):
            silence = "unreadable"
        else:
            silence = "stuck"
            self._take(reading, now_s, elapsed_s)
        silent_s = now_s - self._good_s
        overdue_s = silent_s - 3 * self.meter.period_s
        if overdue_s > GAP_AFTER_S:
            self.in_gap, self._watts = True, None
        if overdue_s > DEAD_AFTER_S:
            self.fault = self.fault or silence
        self.energy_j = max(self.energy_j, self._counted_j + (self._watts or 0) * silent_s)

    def sample(self) -> float | None:
        """Mean power since the last sample; None for a gap."""
        watts = self._watts
        if self._unsampled_s > 0:
            watts = self._unsampled_j / self._unsampled_s
        if self._watts and self._counter_j is not None and self._sampled:
            # A coarse counter steps twice in one interval and not in the next. `energy_j` evens that out.
            joules, seconds = self.energy_j - self._sampled[0], self._updated_s - self._sampled[1]
            watts = joules / seconds if joules > 0 and seconds > 0 else watts
        is_gap, self._spoiled = self._spoiled or self.in_gap, False
        self._unsampled_j = self._unsampled_s = 0.0
        self._sampled = None if is_gap else (self.energy_j, self._updated_s)
        return None if is_gap else watts

    def _take(self, reading: Reading, now_s: float, elapsed_s: float) -> None:
        watts, self.throttled_at_s = reading.watts, reading.throttled_at_s
        if watts is not None and not is_plausible_power(self.meter, watts):
            watts = None
        if reading.joules is not None:
            self._watts = watts
            self._take_counter(reading.joules, now_s, elapsed_s)
        elif watts is None:
            self._reject(now_s, "absurd")
        else:
            self._take_power(watts, now_s, elapsed_s)

    def _take_counter(self, joules: float, now_s: float, elapsed_s: float) -> None:
        previous_j, self._counter_j = self._counter_j, joules
        if previous_j is None:
            self._good_s = now_s
        elif joules != previous_j:
            try:
                self._count(counter_step_j(self.meter, previous_j, joules, elapsed_s), now_s, elapsed_s)
            except ImplausibleError as why:
                self._reject(now_s, str(why))

    def _take_power(self, watts: float, now_s: float, elapsed_s: float) -> None:
        if watts != self._latest_watts:
            self._latest_watts, self._watts_since_s = watts, now_s
        if now_s - self._watts_since_s > SAME_POWER_LIMIT_S and not self.meter.may_hold_still:
            return
        if self._watts is None or elapsed_s > HOLD_POWER_S:  # One power reading says nothing of the past.
            self._good_s = now_s
            if self.has_moved:
                self.fault = self.fault or "unreadable"
        else:
            self._count(self._watts * elapsed_s, now_s, elapsed_s)
        self._watts = watts

    def _count(self, joules: float, now_s: float, elapsed_s: float) -> None:
        self._counted_j += joules
        self._unsampled_j += joules
        self._unsampled_s += elapsed_s
        self._good_s, self.has_moved = now_s, True

    def _reject(self, now_s: float, why: str) -> None:
        self._good_s, self._watts = now_s, None
        self.in_gap = self._spoiled = True
        self.fault = self.fault or why
