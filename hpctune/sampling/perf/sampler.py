"""The perf sampler: turns the records of the seated threads into events."""

import errno
import select
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hpctune.model.errors import HpctuneError
from hpctune.sampling.machine import this_machine
from hpctune.sampling.perf import breakpoints, events
from hpctune.sampling.perf.records import (
    ExecRecord,
    ForkRecord,
    LostRecord,
    MappingRecord,
    RingRecord,
    SampleRecord,
)
from hpctune.sampling.perf.rotation import ThreadRotation
from hpctune.sampling.perf.thread_events import ThreadEvents
from hpctune.sampling.sampler import Event, Exec, Hit, Probe, Sample
from hpctune.sampling.threads import JobThread, ThreadList

if TYPE_CHECKING:
    from hpctune.sampling.stacks import StackReader

_ROUND_S = 0.5
_ROUND_SLACK_S = 0.3
_REFRESH_S = 10.0  # only for code that a thread without a seat has mapped
_PROMPT_FORKS_PER_ROUND = 8  # later ones wait for the census, so that a fork storm costs little


class PerfSampler:
    name = "perf"

    def __init__(self, pid: int, rate_hz: float, cache_dir: Path | None) -> None:
        self._machine = this_machine()
        self._threads = ThreadList(pid)
        self._cache_dir = cache_dir
        self._counters: dict[int, events.PerfEvent | None] = {}
        self._events: list[Event] = []
        self._is_urgent = False
        self._forks_left = _PROMPT_FORKS_PER_ROUND
        self._next_scan_s = time.monotonic() + _ROUND_S / 4
        try:
            self._rotation = ThreadRotation(self._machine, self._threads.add(pid, pid), 1 / rate_hz)
        except OSError as error:
            raise HpctuneError(_refusal(error)) from error
        self.probe_slots = breakpoints.count_slots(self._machine, pid)
        self.hit_cost_s = breakpoints.measure_hit_cost_s(self._machine)

    @cached_property
    def _stacks(self) -> "StackReader":
        from hpctune.sampling.stacks import StackReader  # not while the job is held

        return StackReader(self._machine, self._cache_dir, _REFRESH_S)

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        deadline_s = time.monotonic() + timeout_s
        while True:
            # A round that is nearly due waits for the caller's next look, which spares a wake-up.
            until_s = deadline_s if deadline_s < self._next_scan_s + _ROUND_SLACK_S else self._next_scan_s
            pause_s = 0 if self._is_urgent else until_s - time.monotonic()
            is_woken = self._poll(max(pause_s, 0), wake_fds)
            self._collect()
            now_s = time.monotonic()
            if now_s >= self._next_scan_s + (_ROUND_S if self._is_urgent else 0):
                self._scan_threads(now_s)
            if is_woken or self._is_urgent or now_s >= deadline_s:
                found, self._events, self._is_urgent = self._events, [], False
                return sorted(found, key=lambda event: event.time_s)

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        seats = self._rotation.kept
        for seat in seats.values():
            if seat.probes and seat.thread.tid != tid:
                seat.arm(())
        if probes and tid not in seats:
            self._rotation.keep(self._threads.add(pid, tid), by_force=True)
        if tid in seats:
            seats[tid].arm(probes[: self.probe_slots])

    def set_rate(self, rate_hz: float) -> None:
        if self._rotation.period_s != 1 / rate_hz:
            self._rotation.period_s = 1 / rate_hz
            self._restart_clocks()

    def wake_on_samples(self, enabled: bool) -> None:
        if self._rotation.wakes_on_samples != enabled:
            self._rotation.wakes_on_samples = enabled
            self._restart_clocks()

    def instructions(self, tid: int) -> int | None:
        if tid not in self._counters:
            self._counters[tid] = None
            with suppress(OSError):
                self._counters[tid] = events.instruction_event(self._machine, tid)
        counter = self._counters[tid]
        return counter.count() if counter else None

    def helper_cpu_s(self) -> float:
        return 0.0

    def build_id(self, pid: int) -> str | None:
        return self._stacks.space(pid).build_id()

    def close(self) -> None:
        self._rotation.close()
        self._close_counters(self._counters)

    def _close_counters(self, tids: Iterable[int]) -> None:
        for tid in list(tids):
            if counter := self._counters.pop(tid):
                counter.close()

    def _restart_clocks(self) -> None:
        self._collect()
        for seat in self._rotation:
            self._rotation.start_clock(seat)

    def _poll(self, timeout_s: float, wake_fds: Sequence[int]) -> bool:
        live = [seat for seat in self._rotation if not seat.has_ended]
        seats = {seat.ring.event.fd: seat for seat in live}
        if self._forks_left > 0:
            seats |= {seat.task_ring.event.fd: seat for seat in live if seat.task_ring}
        poller = select.poll()
        for fd in (*seats, *wake_fds):
            poller.register(fd, select.POLLIN)
        ready = poller.poll(timeout_s * 1000)
        for fd, flags in ready:
            if fd in seats and flags & select.POLLHUP:
                seats[fd].has_ended = True
        return any(fd in wake_fds for fd, _ in ready)

    def _collect(self) -> None:
        records = [(record, seat) for seat in self._rotation for record in seat.take()]
        records.sort(key=lambda pair: pair[0].time_s)
        execs_s = {seat.thread.pid: record.time_s for record, seat in records if type(record) is ExecRecord}
        newcomers: list[JobThread] = []
        for record, seat in records:
            if seat.thread.pid in execs_s:
                self._stacks.space(seat.thread.pid).is_current = record.time_s > execs_s[seat.thread.pid]
            self._handle(record, seat, newcomers)
        for seat in self._rotation:
            seat.retired_probes.clear()
        for thread in newcomers:
            self._rotation.welcome(thread)
            if thread.is_main:  # there is no record of what it mapped before
                self._stacks.space(thread.pid).reload()

    def _handle(self, record: RingRecord, seat: ThreadEvents, newcomers: list[JobThread]) -> None:
        pid = seat.thread.pid
        match record:
            case SampleRecord():
                self._handle_sample(record, seat)
            case MappingRecord():
                self._stacks.space(pid).add(record.mapping)
            case ExecRecord():
                seat.arm(())
                seat.retired_probes.clear()
                self._stacks.forget(pid)
                self._events.append(Exec(record.time_s, pid))
            case ForkRecord():
                self._forks_left -= 1
                if self._forks_left >= 0:
                    newcomers.append(self._threads.add(record.pid, record.tid))
            case LostRecord():
                for armed in seat.probes.values():
                    armed.is_spent = True  # it may be
                self._stacks.space(pid).reload()

    def _handle_sample(self, record: SampleRecord, seat: ThreadEvents) -> None:
        time_s, event_id, registers, stack = record
        pid, tid = seat.thread.pid, seat.thread.tid
        if armed := seat.probes.get(event_id) or seat.retired_probes.get(event_id):
            armed.count_hit(time_s)
            hit = Hit(time_s, tid, armed.probe.address)
            if armed.probe.urgent:
                hit = Hit(*hit[:3], *self._stacks.read(pid, registers, stack))
                self._is_urgent = True
            self._events.append(hit)
        elif event_id in seat.clock_ids:
            frames, complete = self._stacks.read(pid, registers, stack)
            weight_s = seat.count_sample(complete) * self._rotation.threads_stood_for(seat)
            address = self._stacks.address(registers)
            self._events.append(Sample(time_s, pid, tid, weight_s, frames, complete, address))
            self._is_urgent |= self._rotation.wakes_on_samples

    def _scan_threads(self, now_s: float) -> None:
        self._next_scan_s, self._forks_left = now_s + _ROUND_S, _PROMPT_FORKS_PER_ROUND
        self._stacks.refresh_if_due()
        for pid in self._threads.scan():
            if not any(
                seat.thread.tid == pid and seat.task_ring and not seat.has_ended for seat in self._rotation
            ):
                self._stacks.forget(pid)
                self._events.append(Exec(now_s, pid))
        self._rotation.review(self._threads.threads.values(), now_s)
        self._close_counters(self._counters.keys() - self._threads.threads.keys())


def _refusal(error: OSError) -> str:
    if error.errno == errno.EACCES:
        fix = "ask the administrator for kernel.perf_event_paranoid=2"
    elif error.errno in (errno.EPERM, errno.ENOSYS):
        fix = "allow perf_event_open in the container, or raise the locked-memory limit (ulimit -l)"
    else:
        fix = "they need Linux 4.1 or later and a few free descriptors"
    return f"perf events are not available ({error.strerror}): {fix}, or use --sampler ptrace."
