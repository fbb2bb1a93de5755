"""Looks at a Python thread some ten times a second, until one of its numbers proves to count its work."""

import time
from contextlib import suppress
from typing import NamedTuple

from hpctune.model.settings import CallPath
from hpctune.sampling.machine import this_machine
from hpctune.sampling.progress import loop_choice
from hpctune.sampling.progress.loop_choice import Candidate, SampleFacts, ThreadUse
from hpctune.sampling.python.counters import CounterPlace, CounterReader
from hpctune.sampling.python.interpreter import Interpreter, RunningFrame
from hpctune.sampling.python.objects import TornError
from hpctune.sampling.threads import read_task_file, scheduled_s

_MAX_DEPTH = 40
_SAME_PACE = 3.0  # Two loops of one function use the same slot, and only their pace tells them apart.
_PROOF_S, _PROOF_RISES = 1.0, 4


class Loop(NamedTuple):
    region: CallPath
    unit: str
    frame: RunningFrame
    counter: CounterPlace
    step_s: float
    since_s: float

    def is_like(self, step_s: float) -> bool:
        return 1 / _SAME_PACE < step_s / self.step_s < _SAME_PACE


class LoopSearch:
    """Remembers the loops that it has found in one process, and knows them again at once."""

    def __init__(self, interpreter: Interpreter, pid: int) -> None:
        self._interpreter, self._pid = interpreter, pid
        self.counters = CounterReader(interpreter.objects)
        self._frames: list[RunningFrame] = []
        self._candidates: dict[tuple[CallPath, CounterPlace], Candidate] = {}
        self._known: dict[tuple[CallPath, CounterPlace], list[Loop]] = {}
        self._barred: set[tuple[CallPath, CounterPlace]] = set()
        self._use = ThreadUse()
        self._looked_s = 0.0

    def start_over(self) -> None:
        """The looks have paused, so what they had seen of each number's course holds no longer."""
        self._candidates.clear()

    def bar(self, loop: Loop) -> None:
        for key in [key for key, loops in self._known.items() if any(each[:2] == loop[:2] for each in loops)]:
            self._barred.add(key)
            del self._known[key]

    def is_running(self, frame: RunningFrame) -> bool:
        """Whether the latest look found it on the stack."""
        return frame in self._frames

    def look(self, tid: int, facts: SampleFacts) -> Loop | None:
        with suppress(TornError):
            # A thread that only runs compiled code works for the main thread.
            if not (frames := self._interpreter.running_frames(tid)):
                tid, frames = self._pid, self._interpreter.running_frames(self._pid)
            now_s = time.monotonic()
            self._measure_use(tid, frames)
            self._update_candidates(frames, now_s)
            return self._known_loop() or self._new_loop(facts, now_s)
        return None

    def _update_candidates(self, frames: list[RunningFrame], now_s: float) -> None:
        before, self._frames = self._frames, frames
        candidates = {}
        path: CallPath = ()
        for depth, (frame, earlier) in enumerate(zip(frames[:_MAX_DEPTH], before, strict=False)):
            name, module = frame.frame.name, frame.frame.module
            # A call that has not lasted since the last look holds no main loop, and nor does an import.
            if frame != earlier or (depth and frame.frame.is_library and name == module):
                break
            path = path if name in path else (*path, name)
            for counter, value in self.counters.values_in(frame):
                candidate = self._candidates.get((path, counter))
                if candidate is None or value < candidate.value or candidate.frame != frame:
                    candidate = Candidate(path, frame, counter, value, now_s)
                candidate.add(value, now_s, self._use)
                if candidate.key not in self._barred:
                    candidates[candidate.key] = candidate
        self._candidates, self._looked_s = candidates, now_s

    def _known_loop(self) -> Loop | None:
        for key, loops in self._known.items():
            candidate = self._candidates.get(key)
            if candidate and candidate.rose_s == self._looked_s:
                # Between two looks, a slow loop rises by one whatever its pace.
                is_slow = candidate.largest_rise == 1
                step_s = candidate.step_s
                for loop in loops:
                    if loop.is_like(step_s) or (is_slow and loop.step_s > step_s):
                        return loop._replace(frame=candidate.frame, since_s=candidate.moving_since_s)
        return None

    def _new_loop(self, facts: SampleFacts, now_s: float) -> Loop | None:
        candidates = list(self._candidates.values())
        plausible = [
            each
            for each in candidates
            if loop_choice.is_plausible(each, facts)
            and (self._is_data_loader(each) or not each.is_paced_by_timer(self._use, now_s))
        ]
        if not plausible:
            return None
        best = loop_choice.best_of(plausible)
        if best.rose_s != now_s:
            return None
        if not best.counter.is_iterator and not self._rises_by_one(best):
            self._barred.add(best.key)
            return None
        counted = loop_choice.step_number_of(best, candidates) or best
        unit = self._unit(best, counted)
        loop = Loop(best.path, unit, counted.frame, counted.counter, best.step_s, best.moving_since_s)
        self._known.setdefault(counted.key, []).append(loop)
        return loop

    def _unit(self, loop: Candidate, counted: Candidate) -> str:
        if "step" in counted.counter.name.lower():
            return "step"
        if self._is_data_loader(loop):
            return f"step of the batch loop in {loop.path[-1]}"
        is_outer = any(path == loop.path for path, counter in self._barred if counter.is_iterator)
        return f"step of the {'outer ' if is_outer else ''}loop in {loop.path[-1]}"

    def _is_data_loader(self, candidate: Candidate) -> bool:
        return self.counters.is_data_loader(candidate.frame, candidate.counter)

    def _rises_by_one(self, candidate: Candidate) -> bool:
        """A count of bytes or tokens, or a fine clock, rises in jumps. Looks are too rare to see that."""
        if candidate.largest_rise == 1:
            return True
        last, last_s, ones, jumps = None, 0.0, 0, 0
        deadline_s = time.monotonic() + max(_PROOF_S, 3 * _PROOF_RISES * candidate.step_s)
        while ones + jumps < _PROOF_RISES and (now_s := time.monotonic()) < deadline_s:
            value = self.counters.read(candidate.frame, candidate.counter)
            if value is not None and last is not None and value > last:
                if value == last + 1:
                    ones += 1
                elif time.monotonic() - last_s < (value - last) * candidate.step_s / 2:
                    jumps += 1
            last, last_s = value, now_s
            time.sleep(candidate.step_s / 3)
        return ones > 2 * jumps

    def _measure_use(self, tid: int, frames: list[RunningFrame]) -> None:
        cpu_s, queued_s = scheduled_s(self._pid, tid)
        use = self._use._replace(cpu_s=cpu_s, queued_s=queued_s)
        call = read_task_file(self._pid, tid, "syscall").split()
        if len(call) > 4 and frames:
            machine, number, timeout = this_machine(), int(call[0]), int(call[4], 16)
            has_timeout = number in machine.timed_waits or (number == machine.futex and timeout)
            # A GPU's driver waits with timeouts too, but returns only when the work is done.
            if has_timeout and self.counters.may_sleep(frames[-1]):
                use = use._replace(timed_waits=use.timed_waits + 1)
            else:
                use = use._replace(other_waits=use.other_waits + 1)
        self._use = use
