"""Adds to a native sampler's stacks what only the program's memory knows: Python frames and marks."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from hpctune.sampling.marks import Marks, ProgressTotal
from hpctune.sampling.memory import Mapping, is_memory_refused
from hpctune.sampling.modules import Modules
from hpctune.sampling.python.interpreter import (
    Interpreter,
    PythonStack,
    UnknownVersionError,
    find_interpreter,
    mapped_interpreter,
)
from hpctune.sampling.python.layout import KNOWN_VERSIONS
from hpctune.sampling.python.merge import interpreter_module, merge
from hpctune.sampling.python.objects import TornError
from hpctune.sampling.sampler import Event, Exec, Frame, Hit, Probe, Sample, Sampler, SamplingNotice

_MAX_PROCESSES = 64
_MAX_THREADS = 256
_WAKING_FOR_S = 10.0  # after the last stack that needed the program's memory
_READ_ATTEMPTS = 3
_STALE_AFTER_S = 0.5  # until then, a thread's last reading stands in for one that fails
_FIRST_RETRY_AFTER = 4  # samples with no Python stack, before the interpreter is looked for anew


class AnnotatingSampler:
    """Memory tells only of the present, so while it is needed, each sample is taken at once."""

    def __init__(self, native: Sampler) -> None:
        self.native = native
        self._processes: dict[int, _ProcessAnnotator] = {}  # the one used last comes last
        self._probed_pid = 0
        self._waking: set[int] = set()
        self._waking_until_s = 0.0
        self.wakes_on_samples = False
        self._notices: list[SamplingNotice] = []

    def wait(
        self, timeout_s: float, wake_fds: Sequence[int], is_urgent: Callable[[Sample], bool] = lambda _: False
    ) -> list[Event]:
        """As a Sampler's. Of the samples that it takes at once, only an urgent one ends it."""
        deadline_s = time.monotonic() + timeout_s
        events: list[Event] = []
        while True:
            woke_on_samples = self.wakes_on_samples
            batch = self.native.wait(timeout_s, wake_fds)
            now_s = time.monotonic()
            self._annotate_all(batch, now_s)
            events += batch
            timeout_s = deadline_s - now_s
            # A readable descriptor stays so, and ends the next wait at once with no sample.
            samples = [event for event in batch if type(event) is Sample]
            goes_on = woke_on_samples and timeout_s > 0 and samples and not any(map(is_urgent, samples))
            if not goes_on or any(type(event) is Hit and event.address in self._waking for event in batch):
                events += self._notices
                self._notices.clear()
                return events

    def progress(self, pid: int) -> ProgressTotal | None:
        """None until the process has made a progress mark."""
        marks = self._process(pid, time.monotonic()).marks
        return marks.progress() if marks else None

    def interpreter(self, pid: int) -> Interpreter | None:
        """The one that samples have shown running in this process."""
        return self._processes[pid].interpreter if pid in self._processes else None

    def has_marks(self, pid: int) -> bool:
        return pid in self._processes and bool(self._processes[pid].marks)

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        if probes:
            self._probed_pid = pid
        self._waking = {probe.address for probe in probes if probe.urgent}
        self.native.arm(pid, tid, probes)

    def close(self) -> None:
        self.native.close()

    def _annotate_all(self, events: list[Event], now_s: float) -> None:
        execs_s = {event.pid: event.time_s for event in events if type(event) is Exec}
        for pid in execs_s:
            self._processes.pop(pid, None)
        for index, event in enumerate(events):
            if not isinstance(event, (Sample, Hit)) or not event.frames:
                continue
            pid = event.pid if isinstance(event, Sample) else self._probed_pid
            if event.time_s >= execs_s.get(pid, 0):  # Before an exec, the memory was another program's.
                frames, complete = self._process(pid, now_s).stack(event, now_s)
                if frames is not event.frames:
                    self._waking_until_s = now_s + _WAKING_FOR_S
                    events[index] = event._replace(frames=frames, complete=complete)
        if self.wakes_on_samples != (now_s < self._waking_until_s):
            self.wakes_on_samples = not self.wakes_on_samples
            self.native.wake_on_samples(self.wakes_on_samples)

    def _process(self, pid: int, now_s: float) -> "_ProcessAnnotator":
        known = self._processes.pop(pid, None)
        process = known or _ProcessAnnotator(pid, now_s, self.native.modules, self._notices)
        self._processes[pid] = process
        if len(self._processes) > _MAX_PROCESSES:
            del self._processes[next(iter(self._processes))]
        process.marks.search(now_s)
        return process


class _ProcessAnnotator:
    def __init__(self, pid: int, now_s: float, modules: Modules, notices: list[SamplingNotice]) -> None:
        self._pid, self._modules, self._notices = pid, modules, notices
        self.marks = Marks(pid, now_s)
        self._interpreters: dict[str, Interpreter | None] = {}
        self._failures, self._retry_after = 0, _FIRST_RETRY_AFTER
        self._mapped_module: str | None = None
        self._examined: set[Mapping] = set()
        self._samples_without_module = 0
        self._is_embedded = False
        self._is_refused: bool | None = None
        self._readings: dict[int, tuple[float, PythonStack]] = {}  # each thread's latest

    @property
    def interpreter(self) -> Interpreter | None:
        return next(filter(None, self._interpreters.values()), None)

    def stack(self, event: Sample | Hit, now_s: float) -> tuple[tuple[Frame, ...], bool]:
        frames, complete, callers = event.frames, event.complete, None
        has_native_frames = frames[0].kind != "process"
        module = interpreter_module(frames) if has_native_frames else self._mapped_interpreter()
        if not (module or self.marks) or self._is_unreadable(now_s):
            return frames, complete
        python = self._python_stack(module, event, now_s) if module else None
        if python and any(python) and not has_native_frames:
            frames, callers, _ = merge((), False, python)
        elif python is not None and has_native_frames:
            frames, callers, is_embedded = merge(frames, complete, python)
            self._is_embedded = self._is_embedded or is_embedded
            complete = complete or not self._is_embedded  # Python's own list of frames is never cut off
        if self.marks and complete and event.tid == self._pid:
            callers = callers or tuple(frame.return_address for frame in frames)
            frames = self.marks.splice(frames, callers, _after_root(frames))
        return frames, complete

    def _mapped_interpreter(self) -> str | None:
        """A program may load one at any time. Most never do, so it is looked for ever more rarely."""
        if self._mapped_module is None:
            self._samples_without_module += 1
            if self._samples_without_module.bit_count() == 1:
                self._mapped_module = mapped_interpreter(self._pid, self._modules, self._examined)
        return self._mapped_module

    def _is_unreadable(self, now_s: float) -> bool:
        if self._is_refused is None:
            self._is_refused = is_memory_refused(self._pid)
            if self._is_refused:
                line = (
                    "the program's memory may not be read, so its Python names and marks are missing. Let a "
                    "wrapper script `exec` the program, and check that kernel.yama.ptrace_scope is 0 or 1."
                )
                self._notices.append(SamplingNotice(now_s, "memory refused", line))
        return self._is_refused

    def _python_stack(self, module: str, event: Sample | Hit, now_s: float) -> PythonStack | None:
        read_s, last = self._readings.get(event.tid, (0.0, []))
        # The last reading is as near to the sample as a new one would be.
        if abs(event.time_s - read_s) <= now_s - event.time_s:
            return last
        if len(self._readings) >= _MAX_THREADS:
            self._readings.clear()
        if interpreter := self._interpreter(module, now_s):
            for _ in range(_READ_ATTEMPTS):
                with suppress(TornError):
                    last = interpreter.stack(event.tid)
                    self._readings[event.tid], self._failures = (now_s, last), 0
                    return last
        self._failures += 1
        if self._failures >= self._retry_after:  # It was still being loaded, or has been loaded again.
            self._interpreters.clear()
            self._failures, self._retry_after = 0, 2 * self._retry_after
        return last if event.time_s - read_s < _STALE_AFTER_S else None

    def _interpreter(self, module: str, now_s: float) -> Interpreter | None:
        if module not in self._interpreters:
            self._interpreters[module] = None
            try:
                self._interpreters[module] = find_interpreter(self._pid, module, self._modules)
            except UnknownVersionError as version:
                line = (
                    f"Python {version} is not known to this hpctune, which reads {KNOWN_VERSIONS}. "
                    "Only native functions are named; marks still work."
                )
                self._notices.append(SamplingNotice(now_s, "unknown python", line))
        return self._interpreters[module]


def _after_root(frames: tuple[Frame, ...]) -> int:
    """The index that follows `main` or a Python program's file, whatever libc's start-up code is called."""
    in_libc = [index for index, frame in enumerate(frames[:3]) if frame.is_in_libc]
    return min(in_libc[-1] + 2, len(frames)) if in_libc and frames[0].kind == "native" else 1
