"""Notes when each message from another node arrives, although the agent collects them only once a beat."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from typing import NamedTuple

import zmq

Socket = zmq.Socket[bytes]


class Arrival(NamedTuple):
    received_s: float
    route: list[bytes]  # for a reply; empty unless a listening socket received it
    payload: bytes


class Arrivals:
    """A thread that sleeps until a watched socket has a message.

    ZeroMQ's sockets are not thread-safe, so whoever uses a watched one holds `lock`. Nobody waits with it.
    """

    def __init__(self, capacity: int) -> None:
        self.lock = threading.Lock()
        self._waiting: deque[Arrival] = deque(maxlen=capacity)  # When it is full, the oldest is dropped.
        self._sockets: dict[int, Socket] = {}  # by the descriptor that signals their events
        self._poller = select.epoll()
        self._closed, self._closer = (os.fdopen(end, "rb", 0) for end in os.pipe())
        self._poller.register(self._closed, select.EPOLLIN)
        threading.Thread(target=self._run, name="hpctune-arrivals", daemon=True).start()

    def watch(self, source: Socket) -> None:
        descriptor = source.fileno()
        with self.lock:
            self._sockets[descriptor] = source
            self._poller.register(descriptor, select.EPOLLIN)
            self.drain(source)

    def drain(self, source: Socket) -> None:
        """Call this with the lock, and after every send: a send can swallow the signal of an arrival."""
        with contextlib.suppress(zmq.ZMQError):
            while int(source.get(zmq.EVENTS)) & zmq.POLLIN:
                *route, payload = source.recv_multipart(zmq.NOBLOCK)
                self._waiting.append(Arrival(time.monotonic(), route, payload))

    def take(self) -> list[Arrival]:
        with self.lock:
            taken = list(self._waiting)
            self._waiting.clear()
        return taken

    def close(self) -> None:
        """The thread touches no socket once this has returned."""
        with self.lock:
            self._sockets.clear()
        self._closer.close()

    def _run(self) -> None:
        with self._poller, self._closed:
            while True:
                for descriptor, _ in self._poller.poll():
                    with self.lock:
                        if descriptor not in self._sockets:
                            return
                        self.drain(self._sockets[descriptor])
