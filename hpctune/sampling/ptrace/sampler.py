"""The ptrace sampler: the watcher's side of the tracer."""

import gc
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hpctune.model.errors import HpctuneError
from hpctune.sampling.modules import Modules
from hpctune.sampling.ptrace.tracee import stop_once
from hpctune.sampling.ptrace.tracer import QUIET_HIT, Tracer, receive, send
from hpctune.sampling.sampler import CounterReading, Event, Exec, Frame, Hit, Probe, Sample
from hpctune.sampling.stacks import StackReader
from hpctune.sampling.threads import read_task_file

_REFRESH_S, _REFRESH_SAMPLES = 2.0, 40
_LET_GO_S = 0.5
_QUEUED_BYTES = 1 << 20  # the kernel grants at most twice net.core.wmem_max


class PtraceSampler:
    name = "ptrace"
    hit_cost_s = 250e-6  # an estimate, the tracer's CPU time included
    counts_instructions = False

    def __init__(self, pid: int, rate_hz: float, modules: Modules, *, uses_probes: bool) -> None:
        """With probes, a SIGKILL to both this process and its tracer kills the job."""
        self.pid, self.modules, self._machine = pid, modules, modules.machine
        self._stacks = StackReader(modules)
        self._rate_hz = rate_hz
        self._wakes_on_samples = False
        self._tracer_cpu_s = 0.0
        self._sent_probes: object = None  # None when they need a top-up
        self._probed: dict[int, int] = {}  # process by thread id
        self._link, far_link = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        far_link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUED_BYTES)
        self._hits_fd, far_hits_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._tracer_pid = os.fork()
            if self._tracer_pid == 0:
                self._become_tracer(pid, rate_hz, far_link, far_hits_fd)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            far_link.close()
            os.close(far_hits_fd)
        answer: Any = ("refused", "the tracer ended")
        with suppress(EOFError):
            answer = receive(self._link, flags=0)
        if answer[0] == "refused":
            self.close()
            raise HpctuneError(
                f"ptrace is not available ({answer[1]}): run without a debugger, and ask the administrator "
                "for kernel.perf_event_paranoid=2 or kernel.yama.ptrace_scope=1."
            )
        self.probe_slots: int = answer[1] if uses_probes else 0

    def _become_tracer(self, pid: int, rate_hz: float, link: socket.socket, hits_fd: int) -> NoReturn:
        try:
            gc.disable()  # it would copy the pages shared with the watcher, and close descriptors twice
            os.setsid()  # a SIGKILL meant for the watcher's process group must not reach it
            with suppress(OSError):  # nor one that is sent to hpctune's processes by name
                Path("/proc/self/comm").write_text("ptrace-guard")
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            low, high = sorted((link.fileno(), hits_fd))
            for first, last in ((0, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX"))):
                if first < last:
                    os.closerange(first, last)
            try:
                slots = stop_once(self._machine, pid, pid)
            except OSError as error:
                send(link, "refused", error.strerror)
            else:
                tracer = Tracer(self._machine, pid, rate_hz, link, hits_fd)
                send(link, "ready", slots)
                tracer.run()
        finally:
            os._exit(0)

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        deadline_s = time.monotonic() + timeout_s
        poller = select.poll()
        for fd in (self._link.fileno(), *wake_fds):
            poller.register(fd, select.POLLIN)
        found: list[Event] = []
        while True:
            ready = poller.poll(max(deadline_s - time.monotonic(), 0) * 1000)
            new = self._take_messages()
            found += new
            is_urgent = any(type(e) is Hit or (type(e) is Sample and self._wakes_on_samples) for e in new)
            if is_urgent or any(fd in wake_fds for fd, _ in ready) or time.monotonic() >= deadline_s:
                break
        with suppress(BlockingIOError):
            hits = QUIET_HIT.iter_unpack(os.read(self._hits_fd, QUIET_HIT.size << 12))
            found += [Hit(time_s, tid, address, calls=calls) for time_s, tid, address, calls in hits]
        if any(type(event) is not Sample for event in found):
            self._sent_probes = None
        self._stacks.refresh_every(max(_REFRESH_S, _REFRESH_SAMPLES / self._rate_hz))
        return sorted(found, key=lambda event: event.time_s)

    def _take_messages(self) -> list[Event]:
        messages = []
        try:
            while message := receive(self._link):
                messages.append(message)
        except EOFError:
            self._rescue()
            raise HpctuneError("The ptrace tracer was killed, so the job runs on unwatched.") from None
        return [self._event(*message) for message in messages]

    def _event(self, kind: str, time_s: float, pid: int, *details: Any) -> Event:
        if kind == "exec":
            self._stacks.forget(pid)
            return Exec(time_s, pid)
        tid, weight_or_address, *copied = details
        if kind == "refused":
            program = read_task_file(pid, pid, "comm").decode(errors="replace").strip()
            return Sample(
                time_s, pid, tid, weight_or_address, (Frame(f"[{program}: ptrace refused]"),), False
            )
        stack = self._stacks.read(pid, *copied)
        if kind == "hit":
            return Hit(time_s, tid, weight_or_address, *stack)
        return Sample(time_s, pid, tid, weight_or_address, *stack, self._stacks.address(copied[0]))

    def _rescue(self) -> None:
        """Clear what a dead tracer left armed. This races with the job's next hit."""
        self._reap_tracer()  # its descriptors close before the kernel detaches its threads
        while self._probed:
            tid, pid = self._probed.popitem()
            with suppress(OSError):
                stop_once(self._machine, pid, tid)

    def _reap_tracer(self) -> None:
        tracer_pid, self._tracer_pid = self._tracer_pid, 0
        with suppress(ChildProcessError):
            if tracer_pid:
                os.waitpid(tracer_pid, 0)

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        if not self.probe_slots:
            return
        message = (pid, tid, [tuple(probe) for probe in probes[: self.probe_slots] if probe.limit > 0])
        stamped = message, int(time.monotonic())  # sent each second at least, as a hit can go missing
        if stamped != self._sent_probes and send(self._link, "arm", *message):
            self._sent_probes = stamped
            if probes:  # the one before may not have been cleared yet
                earlier = [item for item in self._probed.items() if item[0] != tid]
                self._probed = dict([*earlier[-1:], (tid, pid)])

    def set_rate(self, rate_hz: float) -> None:
        self._rate_hz = rate_hz
        send(self._link, "rate", rate_hz)

    def wake_on_samples(self, enabled: bool) -> None:
        self._wakes_on_samples = enabled

    def instructions(self, tid: int) -> CounterReading | None:
        return None

    def helper_cpu_s(self) -> float:
        if self._tracer_pid:
            with suppress(OSError):
                self._tracer_cpu_s = time.clock_gettime(~self._tracer_pid << 3 | 2)  # as clock_getcpuclockid
        return self._tracer_cpu_s

    def close(self) -> None:
        if self._link.fileno() < 0:
            return
        self._link.close()
        self._stacks.close()
        self.modules.release()
        # The pipe hangs up when the tracer ends. A thread in an uninterruptible wait can delay that,
        # and then the tracer finishes alone.
        poller = select.poll()
        poller.register(self._hits_fd, 0)
        if poller.poll(_LET_GO_S * 1000):
            self._reap_tracer()
        os.close(self._hits_fd)
