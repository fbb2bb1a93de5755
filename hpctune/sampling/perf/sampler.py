"""The perf sampler: turns the records of the sampled threads into events."""

import errno
import select
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from operator import itemgetter

from hpctune.model.errors import HpctuneError
from hpctune.sampling.memory import live_id
from hpctune.sampling.modules import Modules
from hpctune.sampling.orphans import Orphans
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
from hpctune.sampling.sampler import CounterReading, Event, Exec, Hit, Probe, Sample
from hpctune.sampling.stacks import StackReader
from hpctune.sampling.threads import JobThread, ThreadList

# Reading /proc costs as much as several samples, so it grows rare as they do.
_SCAN_GAP_S, _SCAN_GAP_SAMPLES = 0.5, 25
_REFRESH_S = 10.0  # of the mappings, and only for code that a thread with no ring has mapped
_PROMPT_FORKS_PER_SCAN = 8  # Later ones wait for the scan, so that a fork storm costs little.


class PerfSampler:
    name = "perf"

    def __init__(self, pid: int, rate_hz: float, modules: Modules, *, is_held: bool) -> None:
        self.pid, self.modules, self._machine = pid, modules, modules.machine
        self._is_held = is_held
        self._threads = ThreadList(pid, Orphans(pid).find) if is_held else ThreadList(pid)
        self._stacks = StackReader(modules)
        self._counter: tuple[int, events.PerfEvent | None] = 0, None
        self._events: list[Event] = []
        self._is_urgent = False
        self._forks_left = _PROMPT_FORKS_PER_SCAN
        self._scanned_s = time.monotonic() - (0.75 * _SCAN_GAP_S if is_held else 0)
        self._scan_gap_s = _SCAN_GAP_S
        try:
            self._rotation = ThreadRotation(self._machine, self._first_thread(), 1 / rate_hz, is_held)
        except OSError as error:
            raise HpctuneError(_refusal(error, pid)) from error
        if not is_held:
            self._rotation.review(self._threads.threads.values(), self._scanned_s)

    def _first_thread(self) -> JobThread:
        if not self._is_held:
            self._threads.scan_new()
        return self._threads.add(self.pid, self.pid if self._is_held else live_id(self.pid))

    @cached_property
    def probe_slots(self) -> int:
        return breakpoints.count_slots(self._machine)

    @cached_property
    def hit_cost_s(self) -> float:
        return breakpoints.measure_hit_cost_s(self._machine)

    @cached_property
    def counts_instructions(self) -> bool:
        with suppress(OSError), closing(events.instruction_event(self._machine, 0)):
            return True
        return False

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        now_s = time.monotonic()
        deadline_s = now_s + timeout_s
        while True:
            # A scan waits for a wake-up that comes anyway, unless it is long overdue.
            until_s = min(deadline_s, self._scanned_s + 2 * self._scan_gap_s)
            is_woken = self._poll(0 if self._is_urgent else max(until_s - now_s, 0), wake_fds)
            self._collect()
            now_s = time.monotonic()
            if now_s >= self._scanned_s + self._scan_gap_s:
                self._scan_threads(now_s)
            if is_woken or self._is_urgent or now_s >= deadline_s:
                found, self._events, self._is_urgent = self._events, [], False
                return sorted(found, key=itemgetter(0))

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        permanent = self._rotation.permanent
        for each in permanent.values():
            if each.probes and each.thread.tid != tid:
                each.arm(())
        if probes and tid not in permanent and pid not in self._threads.left_out:
            self._rotation.keep(self._threads.add(pid, tid), by_force=True)
        if tid in permanent and (probes or permanent[tid].probes):
            permanent[tid].arm(probes[: self.probe_slots])

    def leave_out(self, pids: set[int]) -> None:
        self._threads.left_out = pids

    def set_rate(self, rate_hz: float) -> None:
        if self._rotation.period_s != 1 / rate_hz:
            self._rotation.period_s = 1 / rate_hz
            self._scan_gap_s = max(_SCAN_GAP_S, _SCAN_GAP_SAMPLES / rate_hz)
            self._restart_clocks()

    def wake_on_samples(self, enabled: bool) -> None:
        if self._rotation.wakes_on_samples != enabled:
            self._rotation.wakes_on_samples = enabled
            self._restart_clocks()

    def instructions(self, tid: int) -> CounterReading | None:
        if self._counter[0] != tid:
            self._close_counter()
            with suppress(OSError):
                self._counter = tid, events.instruction_event(self._machine, tid)
        return self._counter[1].read() if self._counter[1] else None

    def close(self) -> None:
        self._rotation.close()
        self._close_counter()
        self._stacks.close()
        if self._is_held:
            self.modules.release()

    def _close_counter(self) -> None:
        if counter := self._counter[1]:
            counter.close()
        self._counter = 0, None

    def _restart_clocks(self) -> None:
        self._collect()
        for each in self._rotation.sampled:
            self._rotation.start_clock(each)

    def _poll(self, timeout_s: float, wake_fds: Sequence[int]) -> bool:
        poller, threads = select.poll(), {}
        for each in self._rotation.sampled:
            if not each.has_ended:
                threads[each.ring.event.fd] = each
                if each.task_ring and self._forks_left > 0:
                    threads[each.task_ring.event.fd] = each
        for fd in (*threads, *wake_fds):
            poller.register(fd, select.POLLIN)
        is_woken = False
        for fd, flags in poller.poll(timeout_s * 1000):
            if fd not in threads:
                is_woken = True
            elif flags & select.POLLHUP:
                threads[fd].has_ended = True
        return is_woken

    def _collect(self) -> None:
        sampled = self._rotation.sampled
        records = [(record.time_s, record, each) for each in sampled for record in each.take()]
        records.sort(key=itemgetter(0))
        execs_s = {each.thread.pid: time_s for time_s, record, each in records if type(record) is ExecRecord}
        started: list[JobThread] = []
        for time_s, record, each in records:
            if each.thread.pid in execs_s:
                self._stacks.space(each.thread.pid).is_current = time_s > execs_s[each.thread.pid]
            if type(record) is SampleRecord:
                self._handle_sample(record, each)
            else:
                self._handle(record, each, started)
        for each in sampled:
            each.retired_probes.clear()
        for thread in started:
            self._rotation.add(thread)
            if thread.is_main:  # There is no record of what it mapped before.
                self._stacks.space(thread.pid).reload()

    def _handle(self, record: RingRecord, each: ThreadEvents, started: list[JobThread]) -> None:
        pid = each.thread.pid
        match record:
            case MappingRecord():
                self._stacks.space(pid).add(record.mapping)
            case ExecRecord():
                each.arm(())
                each.retired_probes.clear()
                self._stacks.forget(pid)
                self._events.append(Exec(record.time_s, pid))
            case ForkRecord():
                if record.pid == record.tid:  # An ended process may have had this id.
                    self._stacks.forget(record.pid)
                self._forks_left -= 1
                if self._forks_left >= 0:
                    started.append(self._threads.add(record.pid, record.tid))
            case LostRecord():
                for armed in each.probes.values():
                    armed.is_spent = True  # Its last hits may be among the lost records.
                self._stacks.space(pid).reload()

    def _handle_sample(self, record: SampleRecord, each: ThreadEvents) -> None:
        time_s, event_id, registers, stack, total_calls = record
        pid, tid = each.thread.pid, each.thread.tid
        if armed := each.probes.get(event_id) or each.retired_probes.get(event_id):
            probe, calls = armed.probe, armed.count_record(time_s, total_calls)
            frames, complete = self._stacks.read(pid, registers, stack) if probe.urgent else ((), True)
            self._events.append(Hit(time_s, tid, probe.address, frames, complete, calls))
            if probe.urgent:
                self._is_urgent = True
        elif event_id in each.clock_ids:
            frames, complete = self._stacks.read(pid, registers, stack)
            address = self._stacks.address(registers)
            weight_s = each.count_sample(complete)
            self._events.append(Sample(time_s, pid, tid, weight_s, frames, complete, address))
            if self._rotation.wakes_on_samples:
                self._is_urgent = True

    def _scan_threads(self, now_s: float) -> None:
        self._scanned_s, self._forks_left = now_s, _PROMPT_FORKS_PER_SCAN
        self._stacks.refresh_every(max(_REFRESH_S, 2 * self._scan_gap_s))
        reported = {
            each.thread.tid for each in self._rotation.sampled if each.task_ring and not each.has_ended
        }
        for pid in set(self._threads.scan()) - reported:
            self._stacks.forget(pid)
            self._events.append(Exec(now_s, pid))
        for each in self._rotation.sampled:
            if each.thread.pid in self._threads.left_out:
                each.has_ended = True
        self._rotation.review(self._threads.threads.values(), now_s)


def _refusal(error: OSError, pid: int) -> str:
    if error.errno == errno.ESRCH:
        return f"process {pid} cannot be sampled, since it has ended."
    if error.errno == errno.EACCES:
        fix = "an administrator can allow them with kernel.perf_event_paranoid=2"
    elif error.errno in (errno.EPERM, errno.ENOSYS):
        fix = "allow perf_event_open in the container, or raise the locked-memory limit (ulimit -l)"
    else:
        fix = "they need Linux 4.1 or later and a few free descriptors"
    return f"perf events are not available ({error.strerror}): {fix}."
