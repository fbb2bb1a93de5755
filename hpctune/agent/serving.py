"""The agent's process: it serves the node's watchers until the last has gone."""

import concurrent.futures
import contextlib
import os
import selectors
import socket
import sys
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from hpctune.agent.closing import Summarise, closing_lines
from hpctune.agent.node import NodeRun, StartStandIn
from hpctune.agent.recorder import in_background
from hpctune.model.notices import Notice
from hpctune.model.plan import BEAT_S, SLOT_S, beat_s
from hpctune.protocol import messages
from hpctune.protocol.messages import Channel, FromWatcher
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe

EARLY_S = 0.025
SETTLED_S = 60.0
FIRST_POWER_RATE_HZ, SETTLED_POWER_RATE_HZ = 10.0, 2.0
TUNED_POWER_RATE_HZ = 1.0  # The meters are also read at every switch.
FIRST_FLUSH_PERIOD_S, SETTLED_FLUSH_PERIOD_S = 5.0, 30.0  # SIGTERM brings one at once
SAVE_S = 300.0
LATECOMER_S = 1.0  # how long a run that has ended as soon as this waits for ranks that have yet to start
FIRST_RANK_S = 30.0
WRITE_LIMIT_S = 20.0
SUSPENDED_AFTER_S = 1.5  # a wake-up that comes this late


class Server:
    def __init__(self, listener: socket.socket, summarise: Summarise, start_stand_in: StartStandIn) -> None:
        self._listener = listener
        self._summarise, self._start_stand_in = summarise, start_stand_in
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._decoder: msgspec.json.Decoder[FromWatcher] = msgspec.json.Decoder(FromWatcher)
        self._ranks: dict[Channel[FromWatcher], int | None] = {}
        self._last: Channel[FromWatcher] | None = None  # kept waiting for the final flush
        self._held: list[Channel[FromWatcher]] = []  # their programs wait for the clocks
        self._ends_s = time.monotonic() + FIRST_RANK_S  # if no watcher is connected by then
        self._node: NodeRun | None = None
        self._start_s = self._awake_s = self._saved_s = 0.0
        self._beat_s = self._sample_s = self._flush_s = 0.0  # when each is next due
        self._pid = self._times_seen_stopped = 0

    def run(self) -> None:
        try:
            while self._ranks or time.monotonic() < self._ends_s:
                self._turn()
            if self._node:
                self._finish(self._node)
        except Exception as error:
            if self._node:
                self._node.driver.restore()
            for channel in [*self._ranks, self._last]:
                _dismiss(channel, [f"the agent failed ({describe(error)})"])

    def _turn(self) -> None:
        node, due_s = self._node, time.monotonic() + SLOT_S
        if node:
            due_s = min(self._beat_s, node.driver.next_switch_s, self._sample_s)
            if node.driver.is_starting or not self._ranks:  # a policy or the end is near
                due_s = min(due_s, time.monotonic() + SLOT_S)
        for key, _ in self._selector.select(due_s - time.monotonic()):
            if key.data is None:
                channel = Channel(self._listener.accept()[0], self._decoder)
                self._selector.register(channel, selectors.EVENT_READ, channel)
                self._ranks[channel] = None
                _dismiss(self._last, [])  # it is no longer the last, and must not wait for this one's end
                self._last = None
            else:
                self._hear(key.data)
        if self._node:
            self._act(self._node, due_s, time.monotonic())

    def _act(self, node: NodeRun, due_s: float, now_s: float) -> None:
        age_s = now_s - self._start_s
        # A lone watcher's batch comes just before the beat, and then one wake-up serves for both.
        soon_s = now_s + EARLY_S if len(self._ranks) == 1 else now_s
        due_beat_s = None
        if soon_s >= self._beat_s:
            due_beat_s = max(self._beat_s, _aligned_s(node, soon_s, BEAT_S) - BEAT_S)
            self._beat_s = _aligned_s(node, soon_s, beat_s(age_s))
        rate_hz = _power_rate_hz(node, age_s)
        are_samples_sparse = rate_hz * BEAT_S <= 1
        sampled_s = soon_s if are_samples_sparse else now_s
        is_sample_due = sampled_s >= self._sample_s
        if due_beat_s or (is_sample_due and are_samples_sparse):
            self._times_seen_stopped = self._times_seen_stopped + 1 if _is_stopped(self._pid) else 0
        # Slurm stops the agent with the job. Ctrl-Z stops the job alone.
        if now_s - max(due_s, self._awake_s) > SUSPENDED_AFTER_S or self._times_seen_stopped > 1:
            node.suspend(self._awake_s)
        self._awake_s = now_s
        if is_sample_due:
            self._sample_s = _aligned_s(node, sampled_s, 1 / rate_hz)
            node.sample_power()
        node.settle(due_beat_s)
        while node.alerts and self._ranks:
            _send(next(iter(self._ranks)), messages.Alert(node.alerts.pop(0)))
        if self._held and not node.driver.is_starting:
            node.driver.settle(now_s)
        while self._held and not node.driver.is_starting:
            _send(self._held.pop(), messages.ClocksSet())
        if due_beat_s and due_beat_s + SLOT_S > self._flush_s:
            period_s = SETTLED_FLUSH_PERIOD_S if age_s > SETTLED_S else FIRST_FLUSH_PERIOD_S
            self._flush_s = _aligned_s(node, due_beat_s + SLOT_S, period_s)
            node.flush()
            if now_s - self._saved_s > SAVE_S:
                self._saved_s = now_s
                node.save_learned()

    def _hear(self, channel: Channel[FromWatcher]) -> None:
        try:
            heard = channel.receive()
        except OSError:
            heard = [messages.Goodbye(None)]
        for message in heard:
            if isinstance(message, messages.Hello):
                (self._node or self._begin(message)).join(message)
                self._ranks[channel] = message.placement.rank
                self._held += [channel] * (message.has_wrapper and message.options.sets_clocks_at_once)
            elif isinstance(message, messages.Goodbye):
                self._part(channel, message.exit_status)
            elif self._node and (rank := self._ranks[channel]) is not None:
                if isinstance(message, messages.WrapperLeaves):
                    _answer(channel, self._node.lose_wrapper(rank, message.exit_status))
                else:
                    self._node.take(rank, message)

    def _begin(self, hello: messages.Hello) -> NodeRun:
        self._rendezvous = Rendezvous(hello.placement)
        self._rendezvous.occupy()
        node = self._node = NodeRun(hello, self._rendezvous, self._start_stand_in)
        now_s = self._start_s = self._awake_s = self._saved_s = time.monotonic()
        self._pid, self._beat_s = hello.pid, _aligned_s(node, now_s, BEAT_S)
        self._sample_s = _aligned_s(node, now_s, 1 / _power_rate_hz(node, 0.0))
        self._flush_s = self._beat_s + BEAT_S
        return node

    def _part(self, channel: Channel[FromWatcher], exit_status: int | None) -> None:
        self._selector.unregister(channel)
        rank, node = self._ranks.pop(channel), self._node
        self._held = [other for other in self._held if other is not channel]
        if node and rank is not None:
            node.leave(rank, exit_status)
        _dismiss(self._last, [])
        self._last = None if self._ranks else channel
        if self._ranks:
            _dismiss(channel, [])
        all_came = node is None or len(node.joined_s) >= (node.placement.local_size or 1)
        self._ends_s = (
            time.monotonic() if all_came else min(time.monotonic(), self._start_s + LATECOMER_S) + LATECOMER_S
        )

    def _finish(self, node: NodeRun) -> None:
        record, writes = node.finish()
        is_brief = record.runtime_s < node.options.min_runtime
        with self._rendezvous.turn():
            self._listener.close()
            self._rendezvous.remove()
        done, late = concurrent.futures.wait(writes, WRITE_LIMIT_S)
        if late:
            node.notify(
                Notice("storage", f"{node.folder} does not answer, so the last records may be missing.")
            )
        for error in filter(None, (write.exception() for write in done)):
            node.notify(Notice("storage", f"the run was not recorded: {describe(error)}."))
        lines = [line for _, line in node.notices if line not in record.notices]  # no record holds these
        is_silent = node.options.quiet or is_brief
        if 0 in record.ranks and not late and not is_brief and (node.options.slurm_comment or not is_silent):
            with contextlib.suppress(TimeoutError):
                closing = in_background(lambda: closing_lines(record, node, self._summarise))
                lines = closing.result(WRITE_LIMIT_S / 4)
        if is_silent:  # but never about a node that is left changed
            lines = [line for kind, line in node.notices if kind == "restore"]
        _dismiss(self._last, lines)


def _power_rate_hz(node: NodeRun, age_s: float) -> float:
    if node.options.power_rate:
        return node.options.power_rate
    if age_s < SETTLED_S:
        return FIRST_POWER_RATE_HZ
    return TUNED_POWER_RATE_HZ if node.driver.core.holds_knobs else SETTLED_POWER_RATE_HZ


def _aligned_s(node: NodeRun, now_s: float, period_s: float) -> float:
    """All nodes wake at the same instants, so that the job loses one interruption, not one for each."""
    return now_s + period_s - (now_s + 1e-4 + node.wall_offset_s) % period_s + 1e-4


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as status:
            return status.read(128).rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False


def _dismiss(channel: Channel[FromWatcher] | None, lines: list[str]) -> None:
    if channel:
        with channel.connection:
            _answer(channel, lines)


def _answer(channel: Channel[FromWatcher], lines: list[str]) -> None:
    _send(channel, messages.Farewell([line.encode(errors="replace").decode() for line in lines]))


def _send(channel: Channel[FromWatcher], message: messages.FromAgent) -> None:
    with contextlib.suppress(OSError):
        channel.queue(message)
        channel.flush()


def serve(summarise: Summarise, start_stand_in: StartStandIn) -> NoReturn:
    """Standard input is the listening socket."""
    Path("/proc/self/comm").write_text("hpctune-agent")
    with contextlib.suppress(OSError):  # all that the job may use, not just the first rank's CPUs
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    sys.setswitchinterval(0.001)  # the writing thread must not hold up a change of setting
    Server(socket.socket(fileno=0), summarise, start_stand_in).run()
    os._exit(0)
