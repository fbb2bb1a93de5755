"""Decides which threads are sampled.

A ring buffer serves one thread, and locks memory. So only a few threads have a seat at a time: main
threads keep theirs, and the other busy threads take turns, with their samples weighted to stand for all.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress

from hpctune.sampling.machine import Machine
from hpctune.sampling.perf.thread_events import ThreadEvents, ring_size
from hpctune.sampling.threads import JobThread

_KEPT_SEATS = 4
_SHARED_SEATS = 3
_LONGEST_TURN_S = 5.0
_JITTER = 0.1  # of the period, so that it cannot stay in step with the program's own
_JITTER_SAMPLES = 128


class ThreadRotation:
    def __init__(self, machine: Machine, first: JobThread, period_s: float) -> None:
        """Raises OSError where the kernel refuses the first thread, whose clock starts at its exec."""
        self.period_s, self.wakes_on_samples = period_s, False
        self._machine = machine
        self._ring_bytes = ring_size(_KEPT_SEATS + _SHARED_SEATS)
        self.kept = {first.tid: ThreadEvents(machine, first, self._ring_bytes)}
        self._shared: dict[int, ThreadEvents] = {}
        self._shared_weight = 1.0
        self._last_turns_s: dict[JobThread, float] = {}
        try:
            self.kept[first.tid].start_clock(period_s, wakes=False, from_exec=True)
        except OSError:
            self.close()
            raise

    def __iter__(self) -> Iterator[ThreadEvents]:
        return iter([*self.kept.values(), *self._shared.values()])

    def threads_stood_for(self, seat: ThreadEvents) -> float:
        return self._shared_weight if seat.thread.tid in self._shared else 1

    def welcome(self, thread: JobThread) -> None:
        if thread.is_main:
            self.keep(thread)
        elif len(self._shared) < _SHARED_SEATS:
            self._seat(thread, self._shared)

    def keep(self, thread: JobThread, by_force: bool = False) -> None:
        """Give a thread a lasting seat: a free one, or that of a thread that has less need of it."""
        if thread.tid in self.kept:
            return
        if len(self.kept) >= _KEPT_SEATS:
            unprobed = (seat for seat in self.kept.values() if not seat.probes)
            seat = max(unprobed, key=lambda seat: (seat.has_ended, seat.thread.idle_scans))
            if not (by_force or seat.has_ended or seat.thread.idle_scans > thread.idle_scans):
                return
            self._unseat(seat)
        if thread.tid in self._shared:
            self._unseat(self._shared[thread.tid])
        self._seat(thread, self.kept)

    def review(self, threads: Iterable[JobThread], now_s: float) -> None:
        for seat in self:
            if seat.has_ended:
                self._unseat(seat)
            elif seat.samples >= _JITTER_SAMPLES or seat.needs_deeper_copies:
                self.start_clock(seat)
        busy = [thread for thread in threads if thread.is_busy]
        for thread in busy:
            if thread.is_main:
                self.keep(thread)
        self._take_turns([thread for thread in busy if thread.tid not in self.kept], now_s)

    def start_clock(self, seat: ThreadEvents) -> None:
        sharers = _SHARED_SEATS if seat.thread.tid in self._shared else 1
        period_s = sharers * self.period_s * random.uniform(1 - _JITTER, 1 + _JITTER)
        with suppress(OSError):
            seat.start_clock(period_s, self.wakes_on_samples)

    def close(self) -> None:
        for seat in self:
            self._unseat(seat)

    def _take_turns(self, waiting: list[JobThread], now_s: float) -> None:
        turns_s = self._last_turns_s = {thread: self._last_turns_s.get(thread, 0) for thread in waiting}
        # A thread that gets little CPU time keeps its seat until it has given a sample.
        staying = {
            seat.thread
            for seat in self._shared.values()
            if not seat.samples and now_s - turns_s.get(seat.thread, 0) < _LONGEST_TURN_S
        }
        chosen = sorted(waiting, key=lambda thread: (thread not in staying, turns_s[thread]))[:_SHARED_SEATS]
        for seat in list(self._shared.values()):
            if seat.thread not in chosen:
                self._unseat(seat)
        for thread in set(chosen) - staying:
            turns_s[thread] = now_s
            self._seat(thread, self._shared)
        self._shared_weight = max(1, len(waiting) / _SHARED_SEATS)

    def _seat(self, thread: JobThread, seats: dict[int, ThreadEvents]) -> None:
        if thread.tid not in self.kept and thread.tid not in self._shared:
            with suppress(OSError):  # it has ended, or has become another user's
                seats[thread.tid] = ThreadEvents(self._machine, thread, self._ring_bytes)
                self.start_clock(seats[thread.tid])

    def _unseat(self, seat: ThreadEvents) -> None:
        (self.kept if seat.thread.tid in self.kept else self._shared).pop(seat.thread.tid).close()
