"""The perf events on one thread: its clock, its probes and, for a main thread, its forks and execs."""

import errno
import math
import mmap
import resource
import time
from collections.abc import Sequence
from contextlib import suppress

from hpctune.sampling.machine import Machine
from hpctune.sampling.perf import events
from hpctune.sampling.perf.records import RingRecord, parse_records
from hpctune.sampling.sampler import Probe
from hpctune.sampling.threads import JobThread

_LARGEST_RING_BYTES = 512 << 10
_SMALLEST_RING_BYTES = 16 << 10
_SAMPLES_PER_RING = 16, 8  # at first, and once stacks prove deep
_RECORD_HEAD_BYTES = 512
_KERNEL_ALLOWANCE_BYTES = 512 << 10  # perf_event_mlock_kb, for each CPU and so at least for each rank


def ring_size(rings: int) -> int:
    """The largest for which a rank keeps to its own share of the user's locked memory."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    size = _LARGEST_RING_BYTES
    while limit >= 0 and size > _SMALLEST_RING_BYTES:
        if rings * (size + 3 * mmap.PAGESIZE) <= _KERNEL_ALLOWANCE_BYTES + limit:
            break
        size //= 2
    return size


class ArmedProbe:
    """Hits are counted from the ring, because asking the kernel interrupts the thread."""

    def __init__(self, probe: Probe, event: events.PerfEvent) -> None:
        self.probe, self.event = probe, event
        self.is_spent = False  # A spent event must be opened anew, since Linux 6.18 never wakes it again.
        self._calls = 0
        self._seen = self._allowed = self._allowed_before = 0  # in records, of which a batch gives one
        self._topped_up_s = 0.0

    def count_record(self, time_s: float, total_calls: int) -> int:
        """The calls since the record before, lost records included; 0 for the first."""
        before, self._calls = self._calls, total_calls or self._calls + 1
        self._seen = self._calls // (self.probe.batch or 1)
        top_up_was_late = self._seen == self._allowed_before and time_s <= self._topped_up_s
        if self._seen >= self._allowed or top_up_was_late:
            self.is_spent = True
        return self._calls - before if before else 0

    def top_up(self) -> None:
        """That interrupts the thread too, so a batch waits until half of its allowance is gone."""
        limit, batch = min(self.probe.limit, 1 << 30), self.probe.batch
        wanted = math.ceil(limit / (batch or 1))
        if (missing := wanted - (self._allowed - self._seen)) > (wanted // 2 if batch else 0):
            self.event.allow(missing)
            self._allowed_before, self._topped_up_s = self._allowed, time.monotonic()
            self._allowed += missing


class ThreadEvents:
    def __init__(self, machine: Machine, thread: JobThread, ring_bytes: int) -> None:
        self.thread, self._machine = thread, machine
        self.probes: dict[int, ArmedProbe] = {}  # by event id
        self.retired_probes: dict[int, ArmedProbe] = {}  # their last hits may still be in the ring
        self.has_ended = False
        self.samples = self.cut_samples = 0  # since the clock was started
        self.clock_ids: tuple[int, ...] = ()  # the latest, and the one before
        self.task_ring: events.Ring | None = None
        self._clock: events.PerfEvent | None = None
        self._weight_s = self._carried_s = 0.0
        while True:
            try:
                self.ring = events.Ring(events.mapping_event(machine, thread.tid), ring_bytes)
                break
            except PermissionError as error:
                ring_bytes //= 2
                # EPERM means that locked memory is short.
                if error.errno != errno.EPERM or ring_bytes < _SMALLEST_RING_BYTES:
                    raise
        self._stack_bytes, self._deep_stack_bytes = (
            max(ring_bytes // samples, 8192) - _RECORD_HEAD_BYTES for samples in _SAMPLES_PER_RING
        )
        if thread.is_main:
            with suppress(OSError):  # A scan finds forks and execs too, only later.
                self.task_ring = events.Ring(events.task_event(machine, thread.tid), mmap.PAGESIZE)

    def start_clock(
        self, period_s: float, wakes: bool, *, from_exec: bool = False, threads: float = 1, most: int = 0
    ) -> None:
        """In place of any earlier one. With `wakes`, each sample wakes the ring's reader. A sample stands
        for this many `threads`, and the clock stops after `most` of them."""
        if self.needs_deeper_copies:
            self._stack_bytes = self._deep_stack_bytes
        clock = events.clock_event(
            self._machine, self.thread.tid, period_s, self._stack_bytes, wakes, from_exec, is_limited=most > 0
        )
        if self._clock:
            self._clock.close()
        # The period that is under way when a clock stops gives no sample: half of one, on average.
        self._clock, self._weight_s, self._carried_s = clock, threads * period_s, threads * period_s / 2
        self.samples = self.cut_samples = 0
        self.clock_ids = (clock.id, *self.clock_ids[:1])
        clock.write_to(self.ring.event)
        if most:
            clock.allow(most)

    @property
    def needs_deeper_copies(self) -> bool:
        return self._stack_bytes < self._deep_stack_bytes and self.cut_samples > 3 + self.samples // 20

    def count_sample(self, is_complete: bool) -> float:
        """The CPU time that it stands for."""
        self.samples += 1
        if not is_complete:
            self.cut_samples += 1
        weight_s, self._carried_s = self._weight_s + self._carried_s, 0
        return weight_s

    def take(self) -> list[RingRecord]:
        records = parse_records(self.ring.take(), self._machine)
        if self.task_ring and (data := self.task_ring.take()):
            records += parse_records(data, self._machine)
        return records

    def arm(self, probes: Sequence[Probe]) -> None:
        wanted = {probe._replace(limit=0): probe for probe in probes if probe.limit > 0}
        for event_id, armed in list(self.probes.items()):
            key = armed.probe._replace(limit=0)
            if key in wanted and not armed.is_spent:
                armed.probe = wanted.pop(key)
            else:
                armed.event.close()
                self.retired_probes[event_id] = self.probes.pop(event_id)
        for probe in wanted.values():
            with suppress(OSError):  # The thread has ended, or a debugger holds the registers.
                self._open_probe(probe)
        for armed in self.probes.values():
            with suppress(OSError):
                armed.top_up()

    def _open_probe(self, probe: Probe) -> None:
        stack_bytes = self._stack_bytes if probe.urgent else 0
        event = events.breakpoint_event(
            self._machine, self.thread.tid, probe.address, stack_bytes, probe.batch
        )
        self.probes[event.id] = ArmedProbe(probe, event)
        event.write_to(self.ring.event)

    def close(self) -> None:
        self.arm(())
        if self._clock:
            self._clock.close()
        for ring in filter(None, (self.ring, self.task_ring)):
            ring.close()
