"""The sampler that needs no rights and never touches a thread: it reads CPU times from /proc.

It cannot tell which compiled function runs, so each sample holds one frame, which names the program.
Python frames and marks are added to it later, from the program's memory.
"""

import random
import select
import time
from collections.abc import Sequence

from hpctune.proc_stat import TICK_S, read_status
from hpctune.sampling.modules import Modules
from hpctune.sampling.orphans import Orphans
from hpctune.sampling.sampler import CounterReading, Event, Exec, Frame, Probe, Sample, SamplingNotice
from hpctune.sampling.threads import JobThread, ThreadList, program_name

_MAIN_THREADS_PER_TICK, _OTHER_THREADS_PER_TICK = 2, 1
_SHORTEST_SCAN_GAP_S, _LONGEST_SCAN_GAP_S = 0.02, 0.5


class ProcSampler:
    name = "proc"
    probe_slots = 0
    hit_cost_s = 0.0
    counts_instructions = False

    def __init__(self, pid: int, rate_hz: float, modules: Modules, notice: str = "") -> None:
        """The first wait gives the `notice`, which tells the user why no better sampler is used."""
        self.pid, self.modules, self._rate_hz = pid, modules, rate_hz
        self._threads = ThreadList(pid, Orphans(pid).find)
        self._threads.scan()
        self._started_s = self._next_tick_s = self._next_scan_s = time.monotonic()
        self._wakes_on_samples = False
        self._counted_ticks: dict[JobThread, int] = {}  # the CPU time that samples have stood for
        self._last_turns_s: dict[JobThread, float] = {}
        self._stacks: dict[int, tuple[Frame, ...]] = {}  # by process
        self._notices: list[Event] = [SamplingNotice(self._started_s, "no perf", notice)] if notice else []

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        deadline_s = time.monotonic() + timeout_s
        poller = select.poll()
        for fd in wake_fds:
            poller.register(fd, select.POLLIN)
        events, self._notices = self._notices, []
        while True:
            if poller.poll(1000 * max(min(deadline_s, self._next_tick_s) - time.monotonic(), 0)):
                return events
            if (now_s := time.monotonic()) >= self._next_tick_s:
                events += self._tick(now_s)
            if now_s >= deadline_s or (events and self._wakes_on_samples):
                return events

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        """Only perf events can set breakpoints that are sure to go away with the watcher."""

    def leave_out(self, pids: set[int]) -> None:
        self._threads.left_out = pids

    def set_rate(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        self._next_tick_s = min(self._next_tick_s, time.monotonic() + 1 / rate_hz)

    def wake_on_samples(self, enabled: bool) -> None:
        self._wakes_on_samples = enabled

    def instructions(self, tid: int) -> CounterReading | None:
        return None

    def close(self) -> None:
        self.modules.release()

    def _sample(self, thread: JobThread, weight_s: float) -> Sample | None:
        pid = thread.pid
        if pid not in self._stacks:
            program = program_name(pid)
            self._stacks[pid] = (Frame(f"[{program}]", program, kind="process"),)
        return Sample(time.monotonic(), pid, thread.tid, weight_s, self._stacks[pid])

    def _forget_program(self, pid: int) -> None:
        self._stacks.pop(pid, None)

    def _tick(self, now_s: float) -> list[Event]:
        """Samples the busy threads that have waited longest. Each sample stands for all the CPU time
        since the thread's last one, so the rate need not grow with their number."""
        # Uneven gaps cannot stay in step with the program's own period.
        self._next_tick_s = now_s + random.uniform(0.5, 1.5) / self._rate_hz
        events = self._scan_threads(now_s) if now_s >= self._next_scan_s else []
        busy = [thread for thread in self._threads.threads.values() if thread.is_busy]
        busy.sort(key=lambda thread: self._last_turns_s.get(thread, 0))
        mains = [thread for thread in busy if thread.is_main][:_MAIN_THREADS_PER_TICK]
        others = [thread for thread in busy if not thread.is_main][:_OTHER_THREADS_PER_TICK]
        for thread in mains + others:
            self._last_turns_s[thread] = now_s
            status = read_status(thread.pid, thread.tid)
            if status is None:
                continue
            if thread.has_made_exec(status):
                events.append(self._exec_event(thread.pid))
            # A sleeping thread's stack does not show where it spent its CPU time.
            ticks = status.cpu_ticks - self._counted_ticks.get(thread, 0)
            if status.state == b"R" and ticks > 0 and (sample := self._sample(thread, ticks * TICK_S)):
                self._counted_ticks[thread] = status.cpu_ticks
                events.append(sample)
        return events

    def _scan_threads(self, now_s: float) -> list[Event]:
        # Scans come often at first, when launcher scripts start the real program.
        gap_s = min(max((now_s - self._started_s) / 4, _SHORTEST_SCAN_GAP_S), _LONGEST_SCAN_GAP_S)
        self._next_scan_s = now_s + gap_s
        execs: list[Event] = [self._exec_event(pid) for pid in self._threads.scan()]
        for ended in self._last_turns_s.keys() - self._threads.threads.values():
            del self._last_turns_s[ended]
            self._counted_ticks.pop(ended, None)
            if ended.is_main:
                self._forget_program(ended.pid)
        return execs

    def _exec_event(self, pid: int) -> Exec:
        self._forget_program(pid)
        return Exec(time.monotonic(), pid)
