"""Adds to a native sampler's stacks what only the program's memory knows: Python frames and marks."""

import time
from collections.abc import Sequence
from contextlib import suppress

from hpctune.sampling.marks import Marks, ProgressTotal
from hpctune.sampling.python.interpreter import Interpreter, PythonStack, TornError, find_interpreter
from hpctune.sampling.python.merge import interpreter_module, merge
from hpctune.sampling.sampler import Event, Exec, Frame, Hit, Probe, Sample, Sampler

_MAX_PROCESSES = 64
_MAX_THREADS = 256
_PROMPT_FOR_S = 10.0  # after the last stack that needed the program's memory
_READ_ATTEMPTS = 3
_STALE_AFTER_S = 0.5  # until then, a thread's last reading stands in for one that fails


class AnnotatingSampler:
    """A Sampler. Memory tells only of the present, so while it is needed, each sample is taken at once."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.name, self.probe_slots, self.hit_cost_s = sampler.name, sampler.probe_slots, sampler.hit_cost_s
        self._processes: dict[int, _ProcessAnnotator] = {}  # the one used last comes last
        self._probed_pid = 0
        self._urgent: set[int] = set()
        self._prompt_until_s = 0.0
        self._is_prompt = self._caller_wants_prompt = False

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        deadline_s = time.monotonic() + timeout_s
        events: list[Event] = []
        while True:
            wakes_for_us = self._is_prompt and not self._caller_wants_prompt
            batch = self._annotate_all(self._sampler.wait(timeout_s, wake_fds))
            events += batch
            timeout_s = deadline_s - time.monotonic()
            has_sample = any(isinstance(event, Sample) for event in batch)
            is_urgent = any(isinstance(event, Hit) and event.address in self._urgent for event in batch)
            # A readable descriptor stays so, and ends the next wait at once with no sample.
            if not (wakes_for_us and has_sample) or is_urgent or timeout_s <= 0:
                return events

    def progress(self, pid: int) -> ProgressTotal | None:
        """None until the process has made a progress mark."""
        return self._process(pid, time.monotonic()).marks.progress()

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        if probes:
            self._probed_pid = pid
        self._urgent = {probe.address for probe in probes if probe.urgent}
        self._sampler.arm(pid, tid, probes)

    def wake_on_samples(self, enabled: bool) -> None:
        self._caller_wants_prompt = enabled
        self._set_prompt(enabled or time.monotonic() < self._prompt_until_s)

    def set_rate(self, rate_hz: float) -> None:
        self._sampler.set_rate(rate_hz)

    def instructions(self, tid: int) -> int | None:
        return self._sampler.instructions(tid)

    def helper_cpu_s(self) -> float:
        return self._sampler.helper_cpu_s()

    def build_id(self, pid: int) -> str | None:
        return self._sampler.build_id(pid)

    def close(self) -> None:
        self._sampler.close()

    def _annotate_all(self, events: list[Event]) -> list[Event]:
        now_s = time.monotonic()
        execs_s = {event.pid: event.time_s for event in events if isinstance(event, Exec)}
        for pid in execs_s:
            self._processes.pop(pid, None)
        for index, event in enumerate(events):
            if isinstance(event, Exec) or not event.frames:
                continue
            pid = event.pid if isinstance(event, Sample) else self._probed_pid
            if event.time_s >= execs_s.get(pid, 0):  # else the memory is a later program's
                events[index] = self._annotate(event, pid, now_s)
        self._set_prompt(self._caller_wants_prompt or now_s < self._prompt_until_s)
        return events

    def _annotate(self, event: Sample | Hit, pid: int, now_s: float) -> Sample | Hit:
        frames, complete = self._process(pid, now_s).stack(event, now_s)
        if frames is event.frames:
            return event
        self._prompt_until_s = now_s + _PROMPT_FOR_S
        return event._replace(frames=frames, complete=complete)

    def _process(self, pid: int, now_s: float) -> "_ProcessAnnotator":
        known = self._processes.pop(pid, None)
        process = self._processes[pid] = known or _ProcessAnnotator(pid, now_s)
        if len(self._processes) > _MAX_PROCESSES:
            del self._processes[next(iter(self._processes))]
        process.marks.search(now_s)
        return process

    def _set_prompt(self, is_prompt: bool) -> None:
        if is_prompt != self._is_prompt:
            self._is_prompt = is_prompt
            self._sampler.wake_on_samples(is_prompt)


class _ProcessAnnotator:
    def __init__(self, pid: int, now_s: float) -> None:
        self._pid = pid
        self.marks = Marks(pid, now_s)
        self._interpreters: dict[str, Interpreter | None] = {}
        self._is_embedded = False
        self._readings: dict[int, tuple[float, PythonStack]] = {}  # each thread's latest

    def stack(self, event: Sample | Hit, now_s: float) -> tuple[tuple[Frame, ...], bool]:
        frames, complete, callers = event.frames, event.complete, None
        python = self._python_stack(event, now_s)
        if python is not None:
            frames, callers, is_embedded = merge(frames, complete, python)
            self._is_embedded = self._is_embedded or is_embedded
            complete = complete or not self._is_embedded  # Python's own list of frames is never cut off
        if self.marks and complete and event.tid == self._pid:
            callers = callers or tuple(frame.return_address for frame in frames)
            frames = self.marks.splice(frames, callers, _after_root(frames))
        return frames, complete

    def _python_stack(self, event: Sample | Hit, now_s: float) -> PythonStack | None:
        module = interpreter_module(event.frames)
        if module is None:
            return None
        if module not in self._interpreters:
            self._interpreters[module] = find_interpreter(self._pid, module)
        interpreter = self._interpreters[module]
        if interpreter is None:
            return None
        read_s, last = self._readings.get(event.tid, (0.0, []))
        if abs(event.time_s - read_s) <= now_s - event.time_s:  # no further from the sample than the present
            return last
        if len(self._readings) >= _MAX_THREADS:
            self._readings.clear()
        for _ in range(_READ_ATTEMPTS):
            with suppress(TornError):
                last = interpreter.stack(event.tid)
                self._readings[event.tid] = now_s, last
                return last
        return last if event.time_s - read_s < _STALE_AFTER_S else None


def _after_root(frames: tuple[Frame, ...]) -> int:
    """The index that follows `main` or a Python program's file, whatever libc's start-up code is called."""
    in_libc = [index for index, frame in enumerate(frames[:3]) if frame.module.startswith(("libc.", "libc-"))]
    return min(in_libc[-1] + 2, len(frames)) if in_libc and frames[0].kind == "native" else 1
