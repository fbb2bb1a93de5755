"""Counts the calls of a region's callee with as few hits and records as give the same windows.

At first every hit is recorded, which shows the pace and the cycle. Then, while the thread stays in the
region, the kernel records only the last hit of each window. If another callee runs once in every so many
steps, its calls are counted instead, and the ratio is checked now and then.
"""

from collections.abc import Callable, Iterable

from hpctune.regions.averages import mean
from hpctune.regions.cycles import LONGEST_CYCLE_S, MIN_REPEATS, calls_per_window, find_cycle
from hpctune.regions.hot_lines import HotLines
from hpctune.regions.tree import CallNode
from hpctune.sampling.sampler import Hit, Probe

LEARNING_S = MIN_REPEATS * LONGEST_CYCLE_S
BATCH_AFTER_S = 2.0  # of one visit, since its last, unfinished batch is lost
PACE_CHANGE, OFF_PACE_WINDOWS = 2.5, 3  # so many in a row, this much longer or shorter, show another phase
MAX_GAPS = 4096
CHEAP_RATE_HZ = 20.0  # needs no substitute
MIN_RATIO = 3
EQUAL_RATIOS = 5
MAX_SUBSTITUTES = 12
SUBSTITUTE_GAP_S = 0.5  # a rarer callee would make the windows too long
CHECK_GAP_S = 30.0


class CalleeProbe:
    """A probe on a callee, with the gaps between its hits."""

    def __init__(self, callee: CallNode) -> None:
        self.callee = callee
        self.address = self._entry = self.hits = 0
        self.gaps_s: list[float] = []
        self.unbroken = 0  # how many of the last gaps follow each other
        self._last_hit_s: float | None = None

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
            self.unbroken += 1
        elif len(self.gaps_s) < MAX_GAPS:
            self.unbroken = 0
        self._last_hit_s, self.hits = hit.time_s, self.hits + 1

    def interrupt(self) -> None:
        self._last_hit_s = None


class CallCounter:
    def __init__(self, counted: CalleeProbe, window_s: float) -> None:
        self.counted, self._window_s = counted, window_s
        self.per_window = 1
        self.window_s = window_s  # as the windows really last
        self.is_batching = False
        self.substitute: CalleeProbe | None = None
        self._ratio = 0  # counted calls for each of the substitute's; 0 while it is on trial
        self._ratios: list[int] = []
        self._calls_since_substitute: int | None = None
        self._calls_on_trial = 0  # since the substitute's last hit, or the start of its trial
        self._tried = {counted.callee}
        self._cycle = 1
        self._planned_with_s = self._seen_s = 0.0
        self._visit_s = self._unchecked_s = 0.0
        self._off_pace = 0
        self._plan()

    @property
    def is_learning(self) -> bool:
        return self._seen_s < LEARNING_S

    @property
    def overdue_s(self) -> float:
        """A window that takes this long has stalled."""
        return max(2.5, 3 * self.window_s)

    def review(self, candidates: Callable[[], Iterable[CallNode]]) -> None:
        """Try the next substitute, or go over to batches."""
        if self.is_batching:
            return
        is_dear = self.per_window > CHEAP_RATE_HZ * self.window_s
        may_try = is_dear and self.substitute is None and len(self._tried) <= MAX_SUBSTITUTES
        if may_try and (callee := next((call for call in candidates() if call not in self._tried), None)):
            self._tried.add(callee)
            self.substitute, self._ratios, self._calls_on_trial = CalleeProbe(callee), [], 0
            self._calls_since_substitute = None
        elif not (self.is_learning or self._off_pace or (self.substitute and not self._ratio)):
            self.is_batching = self._visit_s >= BATCH_AFTER_S

    def drop_substitute(self) -> None:
        self.substitute, self._ratio = None, 0

    @property
    def uses_substitute(self) -> bool:
        return self.is_batching and self._ratio > 0

    def probes(self, allowance: int) -> list[Probe]:
        """The one that gives the windows, then any that tests a substitute."""
        every_call = Probe(self.counted.address, allowance)
        if not self.is_batching:
            on_trial = self.substitute if not self._ratio else None
            return [every_call, Probe(on_trial.address, 2 * EQUAL_RATIOS)] if on_trial else [every_call]
        allowance = 2 * max(allowance, 4 * self.per_window)  # it is topped up when half is gone
        if not (self.substitute and self._ratio):
            return [Probe(self.counted.address, allowance, batch=self.per_window)]
        batch = Probe(self.substitute.address, allowance // self._ratio, batch=self.per_window // self._ratio)
        return [batch, every_call] if self._unchecked_s >= CHECK_GAP_S else [batch]

    def count(self, hit: Hit) -> int | None:
        """The calls that a hit stands for: 0 if some were missed before it, None if it is not for windows."""
        if hit.address == self.counted.address:
            return self._count_own(hit)
        if not (self.substitute and hit.address == self.substitute.address):
            return None
        calls, self._calls_since_substitute, self._calls_on_trial = self._calls_since_substitute, 0, 0
        if not self.uses_substitute:
            if calls is not None and hit.calls == 1 and not self._ratio:
                self._test_ratio(calls)
            return None
        if calls and hit.calls and self._unchecked_s >= CHECK_GAP_S:
            self._unchecked_s = 0.0
            if calls != hit.calls * self._ratio:
                self._learn_anew(self.window_s / self.per_window)
                return 0
        return hit.calls * self._ratio

    def finish_window(self, duration_s: float, calls: float) -> None:
        self._visit_s += duration_s
        self._unchecked_s += duration_s
        pace = duration_s * self.per_window / calls / self.window_s
        self._off_pace = 0 if 1 / PACE_CHANGE < pace < PACE_CHANGE else self._off_pace + 1
        if self._off_pace >= OFF_PACE_WINDOWS:
            self._learn_anew(duration_s / calls)

    def interrupt(self) -> None:
        """The thread has left the region."""
        self.counted.interrupt()
        self.is_batching, self._visit_s, self._calls_since_substitute = False, 0.0, None

    def _count_own(self, hit: Hit) -> int | None:
        if self._calls_since_substitute is not None:
            self._calls_since_substitute = self._calls_since_substitute + hit.calls if hit.calls else None
        if self.uses_substitute:
            return None
        if self.is_learning:
            self._learn(hit)
        if self.substitute and not self._ratio:
            self._calls_on_trial += hit.calls
            if self._calls_on_trial > self.per_window * max(2, SUBSTITUTE_GAP_S / self.window_s):
                self.drop_substitute()
        return hit.calls

    def _learn_anew(self, step_s: float) -> None:
        self.counted.gaps_s, self.counted.unbroken = [step_s], 0
        self._cycle, self._planned_with_s, self._seen_s, self._off_pace = 1, 0.0, 0.0, 0
        self._tried = {self.counted.callee}
        self.drop_substitute()
        self.interrupt()
        self._plan()

    def _learn(self, hit: Hit) -> None:
        self.counted.add_hit(hit)
        self._seen_s += self.counted.gaps_s[-1] if self.counted.unbroken else 0.0
        if self._seen_s > 2 * self._planned_with_s + self._window_s or not self.is_learning:
            self._planned_with_s = self._seen_s
            self._plan()

    def _test_ratio(self, calls: int) -> None:
        self._ratios.append(calls)
        if calls < MIN_RATIO or calls != self._ratios[0]:
            self.drop_substitute()
        elif len(self._ratios) >= EQUAL_RATIOS:
            self._ratio = calls
            self._plan()

    def _plan(self) -> None:
        gaps_s, unbroken = self.counted.gaps_s, self.counted.unbroken
        if unbroken > 3 * self._cycle and (cycle := find_cycle(gaps_s[-unbroken:], self._window_s)) > 1:
            self._cycle = cycle
        whole = self._ratio if self._ratio and self._cycle % self._ratio else self._cycle
        self.per_window = calls_per_window(mean(gaps_s), whole, self._window_s)
        self.window_s = self.per_window * mean(gaps_s)
