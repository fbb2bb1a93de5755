"""Counts a Python job's work by its main loop's own counter, which is read from the interpreter's memory."""

import math
import random
import time
from collections import defaultdict
from typing import NamedTuple

from hpctune.model.settings import CallPath
from hpctune.sampling.progress.cycles import Cycles
from hpctune.sampling.progress.loop_choice import MIN_RUN_S, SampleFacts
from hpctune.sampling.progress.loop_search import Loop, LoopSearch
from hpctune.sampling.progress.step_total import StepTotal
from hpctune.sampling.progress.thread import Counted, ProgressThread
from hpctune.sampling.progress.timing import CountReading, StepTimer, Stretch
from hpctune.sampling.python.counters import CounterPlace
from hpctune.sampling.python.interpreter import Interpreter

_LOOK_S, _LONGEST_LOOK_S = 0.1, 1.0
_EAGER_S = 30.0  # After a search of this length, the looks grow rarer in proportion.
_LOOK_CPU_SHARE = 0.01
_PAUSE_S = MIN_RUN_S + 0.5  # A shorter pause between two runs of a loop stays in its region.
_STALL_STEPS = 2.5  # After this many steps' time with none, another loop is looked for.
_STOPPED_S, _STOPPED_STEPS = 3.0, 4
_LEAP_STEPS = 3  # times the steps that the loop's pace allows between two readings
_JUDGED_S, _MIN_COVERAGE = 10.0, 0.5


class PythonThread(NamedTuple):
    interpreter: Interpreter
    pid: int
    tid: int


class _FollowedLoop:
    """What is kept of a loop from one of its runs to the next."""

    def __init__(self, loop: Loop, total: StepTotal) -> None:
        self.cycles, self.total = Cycles(loop.step_s), total
        self.counted_s = self.followed_s = 0.0  # since it was last judged
        self._step_s = loop.step_s
        self._fell_from = -math.inf

    def begins_new_run(self, last: int, value: int, elapsed_s: float) -> bool:
        """An evaluation may borrow the loop's variable, which falls and later leaps back to where it was."""
        if value < last:
            self._fell_from = last
            return True
        return last + _LEAP_STEPS * (1 + elapsed_s / self._step_s) < self._fell_from <= value


class LoopProgress(ProgressThread):
    """The watcher keeps `thread` and `facts` up to date."""

    def __init__(self, thread: PythonThread, wake_fd: int, window_scale: float) -> None:
        super().__init__(wake_fd, window_scale)
        self.thread, self.facts = thread, SampleFacts()
        self._searched = thread.interpreter
        self._search = LoopSearch(thread.interpreter.copy(), thread.pid)
        self._tid = thread.tid
        self._next_look_s = 0.0
        self._unconfirmed: list[Stretch] | None = None
        self._followed: dict[tuple[CallPath, CounterPlace, float], _FollowedLoop] = {}
        self._totals: dict[tuple[str, CounterPlace], StepTotal] = {}  # A count goes on when its pace changes.

    @property
    def totals(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (unit, _), total in list(self._totals.items()):
            if total.has_windows:
                totals[unit] += total.steps
        return totals

    def _follow(self) -> None:
        loop = None
        while loop := loop or self._find():
            key = loop.region, loop.counter, loop.step_s
            if key not in self._followed:
                total = self._totals.setdefault((loop.unit, loop.counter), StepTotal(loop.step_s))
                self._followed[key] = _FollowedLoop(loop, total)
            followed = self._followed[key]
            began_s = time.monotonic()
            self._move(loop.since_s, loop.region)
            following = self._count(loop, followed)
            followed.followed_s += time.monotonic() - began_s
            loop = following if self._is_worthwhile(loop, followed) else None

    def _find(self) -> Loop | None:
        """None once the follower is stopped."""
        lost_s = time.monotonic()
        while self._sleep(self._next_look_s - time.monotonic()):
            interpreter, pid, self._tid = self.thread
            if interpreter is not self._searched:
                self._searched, self._search = interpreter, LoopSearch(interpreter.copy(), pid)
            if loop := self._look(time.monotonic() - lost_s):
                return loop
            if time.monotonic() > lost_s + _PAUSE_S:
                self._move(lost_s, None)
        return None

    def _look(self, searched_s: float) -> Loop | None:
        cpu_s = time.thread_time()
        loop = self._search.look(self._tid, self.facts)
        gap_s = max(_LOOK_S * max(1.0, searched_s / _EAGER_S), (time.thread_time() - cpu_s) / _LOOK_CPU_SHARE)
        # Uneven gaps cannot stay in step with a short inner loop.
        self._next_look_s = time.monotonic() + min(gap_s, _LONGEST_LOOK_S) * random.uniform(0.7, 1.3)
        return loop

    def _count(self, loop: Loop, followed: _FollowedLoop) -> Loop | None:
        """Until it ends, restarts or gives way. Gives the loop that follows, if that is known."""
        search, cycles = self._search, followed.cycles
        timer = StepTimer(self._window_s(time.monotonic()), cycles.steps * loop.step_s)
        self._unconfirmed = []
        last: int | None = None
        wait_s = stepped_s = read_s = 0.0
        while self._sleep(wait_s):
            began_s = time.monotonic()
            value = search.counters.read(loop.frame, loop.counter, last)
            now_s = time.monotonic()
            if value is None or (last is not None and followed.begins_new_run(last, value, now_s - read_s)):
                if value is not None or loop.counter.is_iterator:
                    followed.total.end_run(now_s)
                else:  # A variable may go on where it was.
                    followed.total.lose_sight(now_s)
                return None if value is None else loop._replace(since_s=now_s - wait_s / 2)
            read_s = began_s
            followed.total.add(value, now_s, loop.since_s)
            if value != last:
                search.start_over()
                last, stepped_s = value, now_s
            if cycles.add(value, now_s):
                timer = StepTimer(timer.window_s, cycles.steps * loop.step_s)
            if stretch := timer.add(CountReading(cycles.whole(value), began_s, now_s)):
                if not self._publish(loop, followed, stretch):
                    break
                self._end_window(timer, now_s)
            if now_s - stepped_s > max(_STOPPED_S, _STOPPED_STEPS * timer.period_s):
                self._move(now_s, None)
                break
            if now_s - stepped_s > max(_LOOK_S, _STALL_STEPS * timer.period_s) and now_s >= self._next_look_s:
                other = self._look(0.0)
                if other and other.region != loop.region:
                    return other
                if not search.is_running(loop.frame):
                    break
            wait_s = timer.wait_s(time.monotonic())
        return None

    def _publish(self, loop: Loop, followed: _FollowedLoop, stretch: Stretch) -> bool:
        """A loop that begins anew may be another of the same function, such as a wait. False if it is."""
        stretches = [stretch]
        if self._unconfirmed is not None:
            stretches = self._unconfirmed = [*self._unconfirmed, stretch]
            duration_s = stretch.end_s - stretches[0].start_s
            if not loop.is_like(duration_s / sum(each.work for each in stretches)):
                return duration_s < MIN_RUN_S
            self._unconfirmed = None
        followed.total.has_windows = True
        followed.counted_s += stretch.end_s - stretches[0].start_s
        self._events.extend(Counted(loop.region, loop.unit, each) for each in stretches)
        return True

    def _is_worthwhile(self, loop: Loop, followed: _FollowedLoop) -> bool:
        """A loop that mostly starts or ends gives few windows. The loop around it is then the better one."""
        if followed.followed_s < _JUDGED_S:
            return True
        is_covered = followed.counted_s >= _MIN_COVERAGE * followed.followed_s
        followed.counted_s = followed.followed_s = 0.0
        if not is_covered:
            self._search.bar(loop)
        return is_covered
