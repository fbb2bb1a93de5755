"""Decides which threads are sampled.

A ring buffer serves one thread, and locks memory. So only a few threads have one at a time: main threads
keep theirs, and the other busy threads take turns, with their samples weighted to stand for all.
"""

import os
import random
from collections.abc import Iterable
from contextlib import suppress

from hpctune.sampling.machine import Machine
from hpctune.sampling.perf.thread_events import ThreadEvents, ring_size
from hpctune.sampling.threads import JobThread

_PERMANENT_THREADS = 4
_ROTATING_THREADS = 3
_SAMPLES_PER_TURN = 4
_LONGEST_TURN_S = 5.0
_SHORTEST_PERIOD_S = 0.0002
_JITTER = 0.1  # of the period, so that it cannot stay in step with the program's own
_JITTER_SAMPLES = 128


class ThreadRotation:
    def __init__(self, machine: Machine, first: JobThread, period_s: float, is_held: bool) -> None:
        """Raises OSError where the kernel refuses the first thread. A held one starts at its exec."""
        self.period_s, self.wakes_on_samples = period_s, False
        self._machine = machine
        self._ring_bytes = ring_size(_PERMANENT_THREADS + _ROTATING_THREADS)
        self.permanent = {first.tid: ThreadEvents(machine, first, self._ring_bytes)}
        self._rotating: dict[int, ThreadEvents] = {}
        self._threads_per_sample = 1.0
        self._rotating_cpus = 1.0  # that the threads which take turns use together; at least one
        self._turns_s: dict[JobThread, float] = {}  # when each one's last turn began
        try:
            self.permanent[first.tid].start_clock(period_s, wakes=False, from_exec=is_held)
        except OSError:
            self.close()
            raise

    @property
    def sampled(self) -> list[ThreadEvents]:
        return [*self.permanent.values(), *self._rotating.values()]

    def add(self, thread: JobThread) -> None:
        if thread.is_main:
            self.keep(thread)
        elif len(self._rotating) < _ROTATING_THREADS:
            self._open(thread, self._rotating)

    def keep(self, thread: JobThread, by_force: bool = False) -> None:
        """Sample a thread from now on, if need be in place of one that has less need of it."""
        if thread.tid in self.permanent:
            return
        if len(self.permanent) >= _PERMANENT_THREADS:
            unprobed = (other for other in self.permanent.values() if not other.probes)
            other = max(unprobed, key=lambda other: (other.has_ended, other.thread.idle_scans))
            if not (by_force or other.has_ended or other.thread.idle_scans > thread.idle_scans):
                return
            self._close(other)
        if thread.tid in self._rotating:
            self._close(self._rotating[thread.tid])
        self._open(thread, self.permanent)

    def review(self, threads: Iterable[JobThread], now_s: float) -> None:
        for each in self.sampled:
            if each.has_ended:
                self._close(each)
            elif each.samples >= _JITTER_SAMPLES or each.needs_deeper_copies:
                self.start_clock(each)
        busy = [thread for thread in threads if thread.is_busy]
        for thread in busy:
            if thread.is_main:
                self.keep(thread)
        self._take_turns([thread for thread in busy if thread.tid not in self.permanent], now_s)

    def start_clock(self, each: ThreadEvents) -> None:
        period_s, threads, most = self.period_s * random.uniform(1 - _JITTER, 1 + _JITTER), 1.0, 0
        if each.thread.tid in self._rotating:
            # Together they give the samples of one thread, however little CPU time each of them gets.
            threads = self._threads_per_sample
            period_s = max(period_s * self._rotating_cpus / threads, _SHORTEST_PERIOD_S)
            if period_s < self.period_s / 2:  # Samples would flood in if the thread turned busy.
                most = 32 + round(1 / self.period_s)
        with suppress(OSError):
            each.start_clock(period_s, self.wakes_on_samples, threads=threads, most=most)

    def close(self) -> None:
        for each in self.sampled:
            self._close(each)

    def _take_turns(self, waiting: list[JobThread], now_s: float) -> None:
        turns_s = self._turns_s = {thread: self._turns_s.get(thread, 0) for thread in waiting}
        before = self._rotating_cpus, self._threads_per_sample
        # Threads that have not been scanned yet are taken to be like the others.
        shares = [thread.cpu_share for thread in waiting if thread.started is not None] or [1.0]
        self._rotating_cpus = min(max(1, sum(shares) * len(waiting) / len(shares)), os.cpu_count() or 1)
        self._threads_per_sample = max(1, len(waiting) / _ROTATING_THREADS)
        is_similar = (
            0.6 < self._rotating_cpus / before[0] < 1.6 and 0.8 < self._threads_per_sample / before[1] < 1.25
        )
        has_room_for_all = len(waiting) <= _ROTATING_THREADS
        staying = {
            each.thread
            for each in self._rotating.values()
            if is_similar and (has_room_for_all or not self._has_had_its_turn(each, now_s))
        }
        queue = sorted(waiting, key=lambda thread: (thread not in staying, turns_s[thread]))
        chosen = queue[:_ROTATING_THREADS]
        for each in list(self._rotating.values()):
            if each.thread not in chosen:
                self._close(each)
        for thread in set(chosen) - staying:
            turns_s[thread] = now_s
            if thread.tid in self._rotating:
                self.start_clock(self._rotating[thread.tid])
            self._open(thread, self._rotating)

    def _has_had_its_turn(self, each: ThreadEvents, now_s: float) -> bool:
        turn_s = now_s - self._turns_s.get(each.thread, 0)
        return each.samples >= _SAMPLES_PER_TURN or turn_s >= _LONGEST_TURN_S

    def _open(self, thread: JobThread, group: dict[int, ThreadEvents]) -> None:
        if thread.tid not in self.permanent and thread.tid not in self._rotating:
            with suppress(OSError):  # It has ended, or has become another user's.
                group[thread.tid] = ThreadEvents(self._machine, thread, self._ring_bytes)
                self.start_clock(group[thread.tid])

    def _close(self, each: ThreadEvents) -> None:
        (self.permanent if each.thread.tid in self.permanent else self._rotating).pop(each.thread.tid).close()
