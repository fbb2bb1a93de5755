"""The tracer: a small process, forked from the watcher, that makes every ptrace call.

It exists so that the watcher may hang or be killed at any moment. It answers each stop at once, never
waits for the watcher, and when the watcher's end of their socket closes, it lets the job go unharmed.
It only copies registers and stacks. The watcher unwinds them, while the job runs on.
"""

import ctypes
import marshal
import os
import random
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from typing import Any

from hpctune.sampling.machine import Machine
from hpctune.sampling.memory import libc, read_memory
from hpctune.sampling.ptrace.tracee import Tracee, TraceeStop, next_change
from hpctune.sampling.sampler import Probe
from hpctune.sampling.threads import TICK_S, JobThread, ThreadList, read_status

STACK_BYTES = 32 << 10
QUIET_HIT = struct.Struct("<dQQQ")  # time, thread, address and calls: sent through a pipe that wakes nobody
_MAIN_THREADS_PER_TICK, _OTHER_THREADS_PER_TICK = 2, 1
_SHORTEST_SCAN_GAP_S, _LONGEST_SCAN_GAP_S = 0.02, 0.5


def send(link: socket.socket, *message: Any) -> bool:
    """Never blocks: False if the other side is behind or gone."""
    try:
        link.send(marshal.dumps(message), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def receive(link: socket.socket, flags: int = socket.MSG_DONTWAIT) -> Any:
    """The next message, or None if there is none yet. Raises EOFError when the other side is gone."""
    try:
        return marshal.loads(link.recv(2 * STACK_BYTES, flags))
    except BlockingIOError:
        return None
    except ConnectionError as error:
        raise EOFError from error


class Tracer:
    def __init__(self, machine: Machine, pid: int, rate_hz: float, link: socket.socket, hits_fd: int) -> None:
        self._machine, self._rate_hz, self._link, self._hits_fd = machine, rate_hz, link, hits_fd
        self._threads = ThreadList(pid)
        self._threads.scan()
        self._tracees: dict[int, Tracee] = {}
        self._due_ticks: dict[int, int] = {}  # the CPU time of threads that have yet to stop for a sample
        self._counted_ticks: dict[int, int] = {}  # the CPU time that samples have stood for
        self._last_turns_s: dict[int, float] = {}
        self._probed: JobThread | None = None
        self._probes: dict[int, Probe] = {}  # by address; the limit counts down
        self._unreported: dict[int, int] = {}  # hits by address, of probes that have reported before
        self._batched: dict[int, int] = {}  # hits of a batch that is not full yet
        self._unsent_execs: dict[int, float] = {}

    def run(self) -> None:
        """Every signal must be blocked."""
        stops_fd = libc.signalfd(
            -1, ctypes.byref((ctypes.c_uint64 * 16)(1 << signal.SIGCHLD - 1)), os.O_NONBLOCK
        )
        try:
            self._serve(stops_fd)
        finally:
            self._let_go(stops_fd)

    def _serve(self, stops_fd: int) -> None:
        started_s = next_tick_s = next_scan_s = time.monotonic()
        while True:
            ready, _, _ = select.select(
                [stops_fd, self._link.fileno()], [], [], max(next_tick_s - time.monotonic(), 0)
            )
            if stops_fd in ready:
                self._answer_stops(stops_fd)
            if self._link.fileno() in ready:
                self._obey()
                next_tick_s = min(next_tick_s, time.monotonic() + 1.5 / self._rate_hz)
            if (now_s := time.monotonic()) < next_tick_s:
                continue
            # Uneven gaps cannot stay in step with the program's own period.
            next_tick_s = now_s + random.uniform(0.5, 1.5) / self._rate_hz
            if now_s >= next_scan_s:  # often at first, when launcher scripts start the real program
                next_scan_s = now_s + min(
                    max((now_s - started_s) / 4, _SHORTEST_SCAN_GAP_S), _LONGEST_SCAN_GAP_S
                )
                self._scan_threads()
            self._tick(now_s)

    def _let_go(self, stops_fd: int) -> None:
        self._probes.clear()
        while self._tracees:
            for tracee in self._tracees.values():
                tracee.interrupt()
            select.select([stops_fd], [], [], _LONGEST_SCAN_GAP_S)
            self._answer_stops(stops_fd)
            self._forget_vanished()

    def _obey(self) -> None:
        while message := receive(self._link):
            match message:
                case ("rate", rate_hz):
                    self._rate_hz = rate_hz
                case ("arm", pid, tid, probes):
                    self._arm(self._threads.add(pid, tid), [Probe(*fields) for fields in probes])
        self._apply_probes()

    def _arm(self, thread: JobThread, probes: list[Probe]) -> None:
        counting = {probe[2:] + probe[:1] for probe in self._probes.values() if probe.limit > 0}
        for probe in probes:
            if thread is not self._probed or probe[2:] + probe[:1] not in counting:
                self._unreported.pop(probe.address, None)
                self._batched.pop(probe.address, None)
        self._probed, self._probes = thread, {probe.address: probe for probe in probes}

    def _scan_threads(self) -> None:
        for pid in self._threads.scan():
            self._note_exec(pid)
        threads = self._threads.threads
        for tid in self._last_turns_s.keys() - threads.keys():
            del self._last_turns_s[tid]
            self._counted_ticks.pop(tid, None)
        if self._probed and self._probed.tid not in threads:
            self._probes.clear()
        self._forget_vanished()

    def _forget_vanished(self) -> None:
        """A main thread goes without a report when another thread of its process makes an exec."""
        for tid in [tid for tid, tracee in self._tracees.items() if not tracee.is_attached()]:
            self._forget(tid)

    def _forget(self, tid: int) -> None:
        self._tracees.pop(tid, None)
        self._due_ticks.pop(tid, None)

    def _tick(self, now_s: float) -> None:
        """Samples the busy threads that have waited longest. Each sample stands for all the CPU time
        since the thread's last, so the rate need not grow with their number."""
        busy = [thread for thread in self._threads.threads.values() if thread.is_busy]
        busy.sort(key=lambda thread: self._last_turns_s.get(thread.tid, 0))
        mains = [thread for thread in busy if thread.is_main][:_MAIN_THREADS_PER_TICK]
        others = [thread for thread in busy if not thread.is_main][:_OTHER_THREADS_PER_TICK]
        for thread in mains + others:
            self._request_sample(thread, now_s)
        self._apply_probes()
        self._send_execs()

    def _request_sample(self, thread: JobThread, now_s: float) -> None:
        pid, tid = thread.pid, thread.tid
        self._last_turns_s[tid] = now_s
        status = read_status(pid, tid)
        if status and thread.has_made_exec(status):
            self._note_exec(pid)
        # A stop can make a sleeping thread's system call fail.
        if status and status.state == b"R" and status.cpu_ticks > self._counted_ticks.get(tid, 0):
            try:
                self._interrupt(thread)
                self._due_ticks[tid] = status.cpu_ticks
            except PermissionError:
                self._send_sample("refused", now_s, pid, tid, status.cpu_ticks)
            except ProcessLookupError:
                pass

    def _send_sample(self, kind: str, time_s: float, pid: int, tid: int, ticks: int, *copied: object) -> None:
        """If it cannot go, the thread's next sample stands for its time too."""
        weight_s = (ticks - self._counted_ticks.get(tid, 0)) * TICK_S
        if self._send_execs() and send(self._link, kind, time_s, pid, tid, weight_s, *copied):
            self._counted_ticks[tid] = ticks

    def _wanted_breakpoints(self, tid: int) -> list[int]:
        is_probed = self._probed and self._probed.tid == tid
        return [probe.address for probe in self._probes.values() if is_probed and probe.limit > 0]

    def _apply_probes(self) -> None:
        """A sleeping thread's breakpoints change once it is seen to run, or stops anyway."""
        armed = {tid: set(tracee.breakpoints) for tid, tracee in self._tracees.items()}
        for tid in {*armed, *([self._probed.tid] if self._probed else [])}:
            thread = self._threads.threads.get(tid)
            if thread and armed.get(tid, set()) != set(self._wanted_breakpoints(tid)):
                status = read_status(thread.pid, tid)
                if status and status.state == b"R":
                    with suppress(OSError):
                        self._interrupt(thread)

    def _interrupt(self, thread: JobThread) -> None:
        tracee = self._tracees.get(thread.tid)
        if tracee is None:
            tracee = Tracee(self._machine, thread.pid, thread.tid)
            tracee.attach()
            self._tracees[thread.tid] = tracee
        tracee.interrupt()

    def _answer_stops(self, stops_fd: int) -> None:
        with suppress(BlockingIOError):
            os.read(stops_fd, 4096)
        # One signal may stand for several stops, and a hot probe must not keep the loop here for ever.
        for _ in range(len(self._tracees) + 1):
            if (change := next_change()) is None:
                return
            tid, status = change
            if status is None:
                self._forget(tid)
            else:
                with suppress(ProcessLookupError):  # it was killed while stopped
                    # A thread that makes an exec takes over the id of its process.
                    self._answer(self._tracees.get(tid) or Tracee(self._machine, tid, tid), status)
        signal.raise_signal(signal.SIGCHLD)

    def _answer(self, tracee: Tracee, status: int) -> None:
        now_s, pid, tid = time.monotonic(), tracee.pid, tracee.tid
        stop = tracee.examine(status)
        probe = self._count_hit(tid, stop)
        ticks = self._due_ticks.pop(tid, 0)
        if stop.must_let_go or (stop.registers and stop.registers[self._machine.pc] in self._probes):
            ticks = 0  # the stops for hits would draw samples to the probes
        is_urgent = probe is not None and probe.urgent
        stack = b""
        try:
            if stop.registers and (ticks or is_urgent):
                stack = read_memory(pid, stop.registers[self._machine.sp], STACK_BYTES)
            if stop.is_exec:
                self._note_exec(pid)
        finally:
            if not tracee.resume(stop, self._wanted_breakpoints(tid)):
                self._forget(tid)
        if ticks:
            self._send_sample("sample", now_s, pid, tid, ticks, stop.registers, stack)
        if is_urgent:
            send(self._link, "hit", now_s, pid, tid, stop.hit, stop.registers, stack)
        elif probe:
            self._report_count(now_s, tid, probe)

    def _report_count(self, time_s: float, tid: int, probe: Probe) -> None:
        """If a report cannot go, the next one stands for its hits too."""
        address = probe.address
        if address in self._unreported:
            self._unreported[address] += 1
        self._batched[address] = (self._batched.get(address, 0) + 1) % (probe.batch or 1)
        if self._batched[address]:
            return
        calls = self._unreported.get(address, 0)
        with suppress(OSError):
            os.write(self._hits_fd, QUIET_HIT.pack(time_s, tid, address, calls))
            self._unreported[address] = 0

    def _count_hit(self, tid: int, stop: TraceeStop) -> Probe | None:
        if stop.hit not in self._wanted_breakpoints(tid):
            return None
        probe = self._probes[stop.hit]
        self._probes[stop.hit] = probe._replace(limit=probe.limit - 1)
        return probe

    def _note_exec(self, pid: int) -> None:
        if (thread := self._threads.threads.get(pid)) and (status := read_status(pid, pid)):
            thread.has_made_exec(status)  # so that a scan does not find it again
        if self._probed and self._probed.pid == pid:
            self._probes.clear()
        self._unsent_execs.setdefault(pid, time.monotonic())

    def _send_execs(self) -> bool:
        """No sample may overtake one: it would be read against the old program."""
        for pid, time_s in list(self._unsent_execs.items()):
            if send(self._link, "exec", time_s, pid):
                del self._unsent_execs[pid]
        return not self._unsent_execs
