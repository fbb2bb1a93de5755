"""A region's windows, each set against the usual pace, and the shifts in that pace and in power."""

import math
from collections import deque
from statistics import median
from typing import Literal, NamedTuple

from hpctune.model.plan import Observation
from hpctune.model.settings import OWN_SETTING, Setting

PACE_WINDOWS = 7  # The usual pace is the median of this many.
# Comparisons see a window's pace only up to a multiple of the usual. A low cap gives less noise, and leaves
# more to be charged at the worst case. Each of them gives a true bound.
CAPS = (1.08, 1.16, 1.35, 2.0)
LONG = 3.0  # times the usual pace. Such a window is left out of comparisons.
FORGETTING = 0.995  # for each window, in the cost of an extra call
SHIFT_S, SHIFT_WINDOWS = 0.7, 3  # A shift must last about this long, and at least so many windows.
NEW_BASE_FACTOR = 2.0  # Across a change of base it must be larger, as the effect of each is only estimated.
LARGE_SHIFT = 3.0  # A shift in pace of so many times the least one needs only those windows.
MIN_PACE_SHIFT, MIN_POWER_SHIFT = 0.05, 0.03
FAST_REFERENCE = 1.5  # times the least shift in pace. A reference that is so much too fast shows one.
KEPT_VALUES = 128
SHIFT_DEVIATIONS = 4.0  # A shift must also be this many times the typical difference between two stretches.


class PacedWindow(NamedTuple):
    observation: Observation
    pace: float  # seconds per unit of work, had it held the average number of extra calls
    usual_pace: float  # of the windows before it
    is_base: bool

    @property
    def size(self) -> float:
        """Its work, with what its extra calls add to it."""
        return self.observation.seconds / self.pace

    @property
    def usual_s(self) -> float:
        """How long it would have taken at the usual pace."""
        return self.usual_pace * self.size

    @property
    def is_long(self) -> bool:
        """Such a window outlasts a slot, so no comparison can tell how much it was slowed."""
        return self.pace > LONG * self.usual_pace


class SettingEffect(NamedTuple):
    """Of a setting, against one that the region ran at before."""

    stretch: float = 1.0  # of the pace
    watts: float = 0.0


class Shift(NamedTuple):
    kind: Literal["pace", "power"]
    since_s: float
    ratio: float  # of the new level to the old


class ExtraCallCost:
    """The cost of a function that only some steps call, by regression between neighbouring windows.

    The cost is a share of a plain step's, so that it still holds when the node's speed changes.
    """

    def __init__(self) -> None:
        self._last = 0.0, 0.0
        self._count = self._mean = self._products = self._squares = 0.0

    @property
    def _cost(self) -> float:
        return max(0.0, self._products / self._squares) if self._squares else 0.0

    def evened(self, pace: float, calls: float) -> float:
        """`calls` are per unit of work."""
        return pace * (1 + self._cost * self._mean) / (1 + self._cost * calls)

    def add(self, pace: float, calls: float) -> None:
        last_pace, last_calls = self._last
        if self._count and calls != last_calls:
            plain_pace = (pace + last_pace) / (2 + self._cost * (calls + last_calls))
            self._products = (
                FORGETTING * self._products + (calls - last_calls) * (pace - last_pace) / plain_pace
            )
            self._squares = FORGETTING * self._squares + (calls - last_calls) ** 2
        self._count = FORGETTING * self._count + 1
        self._mean += (calls - self._mean) / self._count
        self._last = pace, calls


class ShiftDetector:
    """Compares the median of the latest values with that of the values before them."""

    def __init__(self, kind: Literal["pace", "power"], min_shift: float) -> None:
        self._kind, self._min_shift = kind, min_shift
        self._values: list[float] = []  # as logarithms
        self._starts_s: list[float] = []
        self._squares = self._count = 0.0
        self._values_at_base = 0

    def note_new_base(self) -> None:
        self._values_at_base = 0

    def add(self, start_s: float, value: float) -> None:
        if value > 0:
            self._values.append(math.log(value))
            self._starts_s.append(start_s)
            del self._values[:-KEPT_VALUES], self._starts_s[:-KEPT_VALUES]
            self._values_at_base += 1

    def clear(self) -> None:
        self._values, self._starts_s = [], []

    @property
    def _least(self) -> float:
        return max(self._min_shift, SHIFT_DEVIATIONS * math.sqrt(self._squares / (self._count + 1)))

    def shift(self, length: int) -> Shift | None:
        """Each look also teaches how much two stretches typically differ."""
        if len(self._values) < 2 * length:
            return None
        least, (before, latest) = self._least, self._stretches(length)
        self._squares = 0.99 * self._squares + min(abs(median(latest) - before), least) ** 2
        self._count = 0.99 * self._count + 1
        return self._shift_over(least, before, latest)

    def large_shift(self) -> Shift | None:
        if len(self._values) < 2 * SHIFT_WINDOWS:
            return None
        return self._shift_over(LARGE_SHIFT * self._least, *self._stretches(SHIFT_WINDOWS))

    def is_far_below(self, value: float) -> bool:
        if len(self._values) < SHIFT_WINDOWS:
            return False
        return math.log(value) < median(self._values[-PACE_WINDOWS:]) - FAST_REFERENCE * self._least

    def _stretches(self, length: int) -> tuple[float, list[float]]:
        """The median before the latest values, and those in ascending order."""
        return median(self._values[-3 * length : -length]), sorted(self._values[-length:])

    def _shift_over(self, least: float, before: float, latest: list[float]) -> Shift | None:
        length = len(latest)
        if self._values_at_base < min(2 * length, len(self._values)):
            least *= NEW_BASE_FACTOR
        # Three quarters of the latest values must have moved.
        if max(latest[length // 4] - before, before - latest[-1 - length // 4]) <= least:
            return None
        # It may have begun before the latest values.
        values, after = self._values, median(latest)
        start = len(values) - length
        while start > 0 and abs(values[start - 1] - after) < abs(values[start - 1] - before):
            start -= 1
        return Shift(self._kind, self._starts_s[start], math.exp(after - before))


class WindowLog:
    """Of one source of windows."""

    def __init__(self, first: Observation) -> None:
        self.source, self.unit = first.source, first.unit
        self.windows: list[PacedWindow] = []  # those that no round has measured yet
        self.heard_s = first.end_s
        self._lengths_s: deque[float] = deque(maxlen=PACE_WINDOWS)
        self._gaps_s: deque[float] = deque(maxlen=PACE_WINDOWS)
        self._paces: deque[float] = deque(maxlen=PACE_WINDOWS)
        self._extra_calls = ExtraCallCost()
        self._pace_shifts = ShiftDetector("pace", MIN_PACE_SHIFT)
        self._power_shifts = ShiftDetector("power", MIN_POWER_SHIFT)
        self._base: Setting | None = None
        self._base_effect: SettingEffect | None = None
        self._has_stale_power = False  # in that effect, so the next base's power is not comparable
        self._windows_since_look = 0
        self._shift: Shift | None = None  # that the planner has yet to hear of

    @property
    def window_s(self) -> float:
        return median(self._lengths_s)

    @property
    def cycle_s(self) -> float:
        """The usual time from one window to the next."""
        return max(self.window_s, median(self._gaps_s or [0.0]))

    def add(
        self, observation: Observation, base: Setting, effects: dict[Setting, SettingEffect]
    ) -> PacedWindow:
        if self._lengths_s:
            self._gaps_s.append(observation.end_s - self.heard_s)
        self._lengths_s.append(observation.seconds)
        self.heard_s = observation.end_s
        raw_pace, calls = observation.seconds / observation.work, observation.extra_calls / observation.work
        pace = self._extra_calls.evened(raw_pace, calls)
        is_base = dict(observation.time_shares).get(base, 0.0) > 0.9
        window = PacedWindow(observation, pace, median(self._paces or [pace]), is_base)
        self.windows.append(window)
        if base != self._base or self._base_effect is None:
            self._base, self._base_effect = base, effects.get(base)
            self._pace_shifts.note_new_base()
            self._power_shifts.note_new_base()
            if self._has_stale_power:
                self._power_shifts.clear()
                self._has_stale_power = False
        if is_base:
            self._extra_calls.add(raw_pace, calls)
            self._paces.append(pace)
        if is_base and self._base_effect is not None:
            # Shifts are sought with the setting's effect taken out, so that a new base hides none.
            self._pace_shifts.add(observation.start_s, pace / self._base_effect.stretch)
            if not window.is_long and len(observation.power) == 1:
                watts = observation.power[0].watts - self._base_effect.watts
                self._power_shifts.add(observation.start_s, watts)
            self._look_for_shift()
        elif self._is_fast_reference(window, effects[OWN_SETTING]):
            self._shift = self._shift or Shift("pace", observation.start_s, 1.0)
        return window

    def _is_fast_reference(self, window: PacedWindow, effect: SettingEffect) -> bool:
        """A new phase may happen to run at the old pace under the base. Only a reference gives it away."""
        if dict(window.observation.time_shares).get(OWN_SETTING, 0.0) <= 0.9:
            return False
        return self._pace_shifts.is_far_below(window.pace / effect.stretch)

    def take_windows(self, planned: set[Setting]) -> list[PacedWindow]:
        """Those that ran at a round's own settings, and not at those of the round before."""
        windows, self.windows = self.windows, []
        return [
            window
            for window in windows
            if all(setting in planned or share < 0.1 for setting, share in window.observation.time_shares)
        ]

    def _look_for_shift(self) -> None:
        """Windows arrive in batches. One look at the end of each could miss a shift in the middle."""
        length = min(40, max(SHIFT_WINDOWS, round(SHIFT_S / self.window_s)))
        self._windows_since_look += 1
        if self._windows_since_look < length / 2 or (self._shift and self._shift.kind == "power"):
            return
        self._windows_since_look = 0
        self._shift = (
            self._power_shifts.shift(length)
            or self._shift
            or self._pace_shifts.shift(length)
            or self._pace_shifts.large_shift()
        )

    def take_shift(self) -> Shift | None:
        """Whether the region has lately changed, although its setting has not."""
        shift, self._shift = self._shift, None
        if shift:
            self._pace_shifts.clear()
        return shift

    def forget_shifts(self) -> None:
        self._pace_shifts.clear()
        self._power_shifts.clear()
        self._base_effect = self._shift = None

    def forget_power(self) -> None:
        self._power_shifts.clear()
        self._has_stale_power = True
