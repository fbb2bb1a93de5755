"""The agent's process: it serves the node's watchers until the last has gone."""

import concurrent.futures
import contextlib
import os
import selectors
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from hpctune.agent.closing import Summarise, closing_lines
from hpctune.agent.errands import in_background
from hpctune.agent.node import Node
from hpctune.agent.ranks import RankState
from hpctune.protocol import messages
from hpctune.protocol.messages import Channel, FromWatcher
from hpctune.protocol.rendezvous import Meeting
from hpctune.protocol.stderr import describe
from hpctune.rank.children import rename

TICK_S = 0.1
FIRST_FLUSH_S = 1.0
FLUSH_S = 5.0
SAVE_S = 300.0
LATECOMER_S = 1.0  # how long a run that has ended waits for ranks that have yet to start
FIRST_RANK_S = 30.0
WRITE_LIMIT_S = 20.0


@dataclass
class _Chore:
    """Aims at fixed deadlines, so that its own work adds no drift."""

    action: Callable[[], object]
    period_s: float
    due_s: float

    def run_if_due(self, now_s: float) -> None:
        if now_s >= self.due_s:
            self.due_s += self.period_s * (1 + (now_s - self.due_s) // self.period_s)
            self.action()


class Server:
    def __init__(self, listener: socket.socket, summarise: Summarise) -> None:
        self._listener = listener
        self._summarise = summarise
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._decoder: msgspec.json.Decoder[FromWatcher] = msgspec.json.Decoder(FromWatcher)
        self._ranks: dict[Channel[FromWatcher], RankState | None] = {}
        self._last: Channel[FromWatcher] | None = None  # kept waiting for the final flush
        self._chores: list[_Chore] = []
        self._ends_s = time.monotonic() + FIRST_RANK_S  # if no watcher is connected by then
        self._node: Node | None = None

    def run(self) -> None:
        try:
            while self._ranks or time.monotonic() < self._ends_s:
                self._turn()
            if self._node:
                self._finish(self._node)
        except Exception as error:
            if self._node:
                self._node.release()
            for channel in [*self._ranks, self._last]:
                _dismiss(channel, [f"the agent failed ({describe(error)})"])

    def _turn(self) -> None:
        due_s = min((chore.due_s for chore in self._chores), default=time.monotonic() + TICK_S)
        for key, _ in self._selector.select(due_s - time.monotonic()):
            if key.data is None:
                channel = Channel(self._listener.accept()[0], self._decoder)
                self._selector.register(channel, selectors.EVENT_READ, channel)
                self._ranks[channel] = None
            else:
                self._hear(key.data)
        if self._node:
            self._node.settle()
            for chore in self._chores:
                chore.run_if_due(time.monotonic())
            self._node.settle()

    def _hear(self, channel: Channel[FromWatcher]) -> None:
        try:
            heard = channel.receive()
        except OSError:
            heard = [messages.Goodbye(None)]
        for message in heard:
            if isinstance(message, messages.Hello):
                self._ranks[channel] = (self._node or self._begin(message)).join(message)
            elif isinstance(message, messages.Goodbye):
                self._part(channel, message.exit_status)
            elif self._node and (rank := self._ranks[channel]):
                self._node.take(rank, message)

    def _begin(self, hello: messages.Hello) -> Node:
        self._meeting = Meeting(hello.placement)
        self._meeting.occupy()
        node = self._node = Node(hello, self._meeting)
        now_s, power_s = time.monotonic(), 1 / hello.options.power_rate
        self._chores = [
            _Chore(node.sample_power, power_s, now_s + power_s),
            _Chore(node.tick, TICK_S, now_s + TICK_S),
            _Chore(node.flush, FLUSH_S, now_s + FIRST_FLUSH_S),
            _Chore(node.save_learned, SAVE_S, now_s + SAVE_S),
        ]
        return node

    def _part(self, channel: Channel[FromWatcher], exit_status: int | None) -> None:
        self._selector.unregister(channel)
        rank, node = self._ranks.pop(channel), self._node
        if node and rank:
            node.leave(rank, exit_status)
        _dismiss(self._last, [])
        self._last = None if self._ranks else channel
        if self._ranks:
            _dismiss(channel, [])
        all_came = node is None or len(node.ranks) >= (node.placement.local_size or 1)
        self._ends_s = time.monotonic() + (0 if all_came else LATECOMER_S)

    def _finish(self, node: Node) -> None:
        record, writes = node.finish()
        with self._meeting.turn():
            self._listener.close()
            self._meeting.remove()
        done, late = concurrent.futures.wait(writes, WRITE_LIMIT_S)
        if late:
            node.notify(f"{node.folder} does not answer, so the last records may be missing.")
        for error in filter(None, (write.exception() for write in done)):
            node.notify(f"the run was not recorded: {describe(error)}.")
        lines = [line for line in node.notices if line not in record.notices]  # no record holds these
        if 0 in record.ranks and not late:
            with contextlib.suppress(TimeoutError):
                closing = in_background(
                    lambda: closing_lines(record, node.notices, node.folder, self._summarise)
                )
                lines = closing.result(WRITE_LIMIT_S / 4)
        _dismiss(self._last, lines)


def _dismiss(channel: Channel[FromWatcher] | None, lines: list[str]) -> None:
    if channel:
        with contextlib.suppress(OSError), channel.connection:
            channel.queue(messages.Farewell([line.encode(errors="replace").decode() for line in lines]))
            channel.flush()


def serve(summarise: Summarise) -> NoReturn:
    """Standard input is the listening socket."""
    rename("hpctune-agent")
    with contextlib.suppress(OSError):  # all that the job may use, not just the first rank's CPUs
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    sys.setswitchinterval(0.001)  # the writing thread must not hold up a change of setting
    Server(socket.socket(fileno=0), summarise).run()
    os._exit(0)
