"""A node's side of one region: it follows the steps, and turns its ranks' windows into tallies."""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.easing import Easing
from hpctune.policies.guarded.messages import RegionReport, Step, Tally
from hpctune.policies.policy import Window
from hpctune.store.records import CallPath, Setting

CLEAN_PURITY = 0.95  # or a little under what the region usually reaches, if that is less
MIN_PURITY = 0.6
MAX_SPOILED_WINDOWS = 4  # per rank, before a step is given up
SMOOTHING = 0.15


class _Taken(NamedTuple):
    """A step as this node took it, by its own clock."""

    number: int
    start_s: float
    arm: int
    arm_since_s: float


@dataclass(slots=True)
class _Member:
    """One rank in one region."""

    easing: Easing = field(default_factory=Easing)
    baseline: float | None = None  # log time per work; ranks count work in different units
    last_end_s: float | None = None


class Gauge:
    """`skew_s` is how long other nodes may take to follow a switch."""

    def __init__(self, path: CallPath, arms: Arms, skew_s: float) -> None:
        self._path, self._arms, self._skew_s = path, arms, skew_s
        self._taken = deque([_Taken(0, -math.inf, REFERENCE, -math.inf)], maxlen=16)
        self._members: dict[tuple[int, CallPath], _Member] = {}
        self._spent_s: dict[int, float] = {}
        self._tallies: dict[tuple[int, int], Tally] = {}
        self._baseline: tuple[float, float] | None = None
        self._row, self._row_values = (0, REFERENCE), dict[tuple[int, CallPath], float]()
        self._reference_value = 0.0
        self._usual_purity = 1.0
        self._expected: set[int] = set()  # the ranks that ran the region in the step before
        self._heard: set[int] = set()
        self._clean: set[int] = set()
        self._window_count = 0
        self.window_s = self._cycle_s = 0.0
        self.critical_busy_share = 0.0

    @property
    def arm(self) -> int:
        return self._taken[-1].arm

    def follow(self, step: Step, now_s: float) -> bool:
        """Take a step, unless it is an old one. True if the arm changes."""
        last = self._taken[-1]
        if step.number <= last.number:
            return False
        self._taken.append(
            _Taken(step.number, now_s, step.arm, last.arm_since_s if step.arm == last.arm else now_s)
        )
        self._expected = self._heard or self._expected
        self._heard, self._clean, self._window_count = set(), set(), 0
        return step.arm != last.arm

    def setting(self, rank: int, region: CallPath) -> Setting:
        planned = self._arms.settings[self.arm]
        member = self._members.get((rank, region))
        if member is None or member.easing.scale == 1 or self.arm == REFERENCE or planned.core_mhz is None:
            return planned
        clocks = self._arms.grid.core_mhz
        return Setting(
            clocks[bisect_left(clocks, planned.core_mhz * member.easing.scale)], planned.uncore_mhz
        )

    @property
    def is_measured(self) -> bool:
        """Whether every rank has had a clean window in this step, or waiting longer is useless."""
        if self._clean and self._clean >= self._expected:
            return True
        return self._window_count >= MAX_SPOILED_WINDOWS * max(1, len(self._expected))

    def add(self, window: Window) -> bool:
        """True if the rank runs at the planned clocks rather than eased ones."""
        key = window.rank, window.region
        member = self._members.get(key) or self._members.setdefault(key, _Member())
        self._time(member, window)
        middle_s = window.end_s - window.duration_s / 2
        for step in reversed(self._taken):
            if step.start_s <= middle_s:
                break
        planned = self._arms.settings[step.arm]
        is_eased = member.easing.scale < 1
        as_planned = window.setting == planned or (
            is_eased and step.arm != REFERENCE and window.setting.uncore_mhz == planned.uncore_mhz
        )
        arm = step.arm if as_planned else self._arms.number_of(window.setting)
        row = step.number, arm
        tally = self._tallies.get(row) or self._tallies.setdefault(row, Tally(*row))
        tally.duration_s += window.duration_s
        tally.energy_j += window.energy_j

        is_clean = self._is_clean(window, step)
        self._heard.add(window.rank)
        if step is self._taken[-1]:
            self._window_count += 1
            if is_clean:
                self._clean.add(window.rank)
        if is_clean:
            self._read(window, member, tally)
            if self._arms.grid.core_mhz and not (is_eased and step.arm == REFERENCE):
                member.easing.add(window.duration_s, window.wait_share, self.critical_busy_share)
        return not is_eased

    def _time(self, member: _Member, window: Window) -> None:
        self._spent_s[window.rank] = self._spent_s.get(window.rank, 0.0) + window.duration_s
        if not self.window_s:
            self.window_s = self._cycle_s = window.duration_s
        self.window_s += SMOOTHING * (window.duration_s - self.window_s)
        if member.last_end_s is not None:  # capped, since a pause between phases is not a cycle
            gap_s = min(window.end_s - member.last_end_s, 4 * self._cycle_s)
            self._cycle_s = max(self.window_s, self._cycle_s + 2 * SMOOTHING * (gap_s - self._cycle_s))
        member.last_end_s = window.end_s

    def _is_clean(self, window: Window, step: _Taken) -> bool:
        """Whether the window shows its setting alone, here and on the other nodes."""
        settled_s = window.end_s - window.duration_s - step.arm_since_s - self._skew_s
        is_telling = step.arm != REFERENCE or window.purity < self._usual_purity  # defaults need no switch
        if is_telling and settled_s > window.duration_s / 2:
            self._usual_purity += 2 * SMOOTHING * (window.purity - self._usual_purity)
        needed = max(MIN_PURITY, min(CLEAN_PURITY, self._usual_purity - 0.05))
        return window.purity >= needed and settled_s >= -(1 - CLEAN_PURITY) * window.duration_s

    def _read(self, window: Window, member: _Member, tally: Tally) -> None:
        log_time = math.log(window.duration_s) - math.log(window.work)
        log_power = math.log(window.energy_j) - math.log(window.duration_s)
        if self._baseline is None:
            if tally.arm != REFERENCE:
                return
            self._baseline = log_time, log_power
        tally.powers += 1
        tally.log_power += log_power - self._baseline[1]
        if member.easing.scale < 1:
            return
        if self._row != (tally.step, tally.arm):
            self._align()
            self._row = tally.step, tally.arm
        if member.baseline is None:
            if not self._row_values and tally.arm != REFERENCE:
                return
            peers = fmean(self._row_values.values()) if self._row_values else self._reference_value
            member.baseline = log_time - peers
        self._row_values[window.rank, window.region] = log_time - member.baseline
        tally.times += 1
        tally.log_time += log_time - member.baseline

    def _align(self) -> None:
        """Draw the ranks' baselines together, so that a mean does not depend on which ranks are in it."""
        if not self._row_values:
            return
        mean = sum(self._row_values.values()) / len(self._row_values)
        if self._row[1] == REFERENCE:
            self._reference_value = mean
        for key, value in self._row_values.items():
            member = self._members[key]
            member.baseline = (member.baseline or 0.0) + SMOOTHING * (value - mean)
        self._row_values = {}

    def report(self) -> RegionReport | None:
        """What is new since the last call."""
        if not self._tallies:
            return None
        tallies, self._tallies = list(self._tallies.values()), {}
        easings = [member.easing for member in self._members.values()]
        return RegionReport(
            self._path,
            max(self._spent_s.values()),
            self.window_s,
            self._cycle_s,
            max(easing.busy_share for easing in easings),
            any(easing.scale < 1 for easing in easings),
            self._baseline or (0.0, 0.0),
            tallies,
        )
