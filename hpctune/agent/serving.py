"""The agent's process: it serves the node's watchers until the last has gone."""

import concurrent.futures
import contextlib
import math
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
from hpctune.agent.schedule import Schedule
from hpctune.model.notices import Notice
from hpctune.model.plan import SLOT_S
from hpctune.protocol import messages
from hpctune.protocol.messages import Channel, FromWatcher
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe

LATECOMER_S = 1.0  # A very short run waits this long for ranks that have yet to start.
FIRST_RANK_S = 30.0
WRITE_LIMIT_S = 20.0
# pyarrow works without these, and loading them would take a tenth of the agent's start.
CLOUD_STORES = "pyarrow._azurefs", "pyarrow._gcsfs", "pyarrow._s3fs"


class Server:
    def __init__(self, listener: socket.socket, summarise: Summarise, start_stand_in: StartStandIn) -> None:
        self._listener = listener
        self._summarise, self._start_stand_in = summarise, start_stand_in
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._decoder: msgspec.json.Decoder[FromWatcher] = msgspec.json.Decoder(FromWatcher)
        self._ranks: dict[Channel[FromWatcher], int | None] = {}
        self._last: Channel[FromWatcher] | None = None  # It left last, and waits for the final flush.
        self._held: list[Channel[FromWatcher]] = []  # Their programs wait until the clocks are set.
        self._ends_s = time.monotonic() + FIRST_RANK_S  # The agent ends then if no watcher is connected.
        self._node: NodeRun | None = None
        self._schedule: Schedule | None = None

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
        due_s = self._schedule.due_s if self._schedule else math.inf
        if not self._node or self._node.driver.is_starting or not self._ranks:
            due_s = min(due_s, time.monotonic() + SLOT_S)  # The policy's start or the run's end is near.
        for key, _ in self._selector.select(due_s - time.monotonic()):
            if key.data is None:
                self._accept()
            else:
                self._hear(key.data)
        if self._node and self._schedule:
            self._schedule.act(due_s, has_one_watcher=len(self._ranks) == 1)
            self._tell_watchers(self._node)

    def _accept(self) -> None:
        channel = Channel(self._listener.accept()[0], self._decoder)
        self._selector.register(channel, selectors.EVENT_READ, channel)
        self._ranks[channel] = None
        # The watcher that left last must not be kept waiting until this one ends.
        _dismiss(self._last, [])
        self._last = None

    def _tell_watchers(self, node: NodeRun) -> None:
        while node.log.alerts and self._ranks:
            _send(next(iter(self._ranks)), messages.Alert(node.log.alerts.pop(0)))
        if self._held and not node.driver.is_starting:
            node.driver.settle(time.monotonic())
            while self._held:
                _send(self._held.pop(), messages.ClocksSet())

    def _hear(self, channel: Channel[FromWatcher]) -> None:
        try:
            heard = channel.receive()
        except OSError:
            heard = [messages.Goodbye(None)]
        for message in heard:
            if isinstance(message, messages.Hello):
                (self._node or self._begin(message)).join(message)
                self._ranks[channel] = message.placement.rank
                if message.has_wrapper and message.options.sets_clocks_at_once:
                    self._held.append(channel)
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
        self._schedule = Schedule(node, hello.pid)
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
        self._ends_s = time.monotonic()
        if node and self._schedule and len(node.ranks.joined_s) < (node.placement.local_size or 1):
            self._ends_s = min(self._ends_s, self._schedule.start_s + LATECOMER_S) + LATECOMER_S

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
        lines = [line for _, line in node.log.notices if line not in record.notices]  # No record has them.
        is_silent = node.options.quiet or is_brief
        if 0 in record.ranks and not late and not is_brief and (node.options.slurm_comment or not is_silent):
            with contextlib.suppress(TimeoutError):
                closing = in_background(lambda: closing_lines(record, node, self._summarise))
                lines = closing.result(WRITE_LIMIT_S / 4)
        if is_silent:  # Even a quiet run must say that it has left the node changed.
            lines = [line for kind, line in node.log.notices if kind == "restore"]
        _dismiss(self._last, lines)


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
    with contextlib.suppress(OSError):  # It may use all of the job's CPUs, and not just the first rank's.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    sys.setswitchinterval(0.001)  # The writing thread must not hold up a change of setting.
    sys.modules.update(dict.fromkeys(CLOUD_STORES))  # type: ignore[arg-type]
    Server(socket.socket(fileno=0), summarise, start_stand_in).run()
    os._exit(0)
