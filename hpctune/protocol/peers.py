"""Carries letters between the agents of one job, and never blocks.

A node with children in the tree listens, and leaves its address and a fresh CurveZMQ key in a file that
only its user can read. That key is the job's secret: without it the handshake fails, so a stranger's
message is never decoded. Files and name look-ups are left to a thread of their own.
"""

import contextlib
import os
import queue
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import zmq

from hpctune.config.site import Site
from hpctune.model.tree import has_children
from hpctune.policies.policy import Letter

MAX_LETTER_BYTES = 4 << 20
MAX_LETTERS_PER_POLL = 512
QUEUE_LENGTH = 8  # for each peer; a plan that has waited longer is of no use
LOOK_UP_PERIOD_S = 0.5

_Socket = zmq.Socket[bytes]


class _Card(msgspec.Struct):
    """How to reach a listening node."""

    endpoint: str
    key: str


class _Envelope(msgspec.Struct, array_like=True):
    sender: int
    body: dict[str, Any]


def listening_address(site: Site, environ: Mapping[str, str]) -> str:
    """The site's interface, else this node's address on the way to the node that launched the job."""
    if site.peer_interface:
        return site.peer_interface
    towards = socket.gethostbyname(environ.get("SLURM_LAUNCH_NODE_IPADDR") or socket.gethostname())
    if towards.startswith("127."):
        return "127.0.0.1"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 9))  # only asks the routing table; nothing is sent
        return str(probe.getsockname()[0])


class Peers:
    """One agent's end. Use it from one thread. `problem` says what went wrong, if anything did."""

    def __init__(self, run_folder: Path, run_id: str, node_index: int, node_count: int, site: Site) -> None:
        self.problem: str | None = None
        self._cards = run_folder / ".peers" / run_id
        self._index = node_index
        self._context = zmq.Context()
        self._listener: _Socket | None = None
        self._routes: dict[int, bytes] = {}  # to the nodes that have called this one
        self._calls: dict[int, _Socket] = {}  # to the nodes that this one has called
        self._next_look_up_s: dict[int, float] = {}
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sequels: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._runner = threading.Thread(target=self._run_errands, name="hpctune-peers", daemon=True)
        self._runner.start()
        if has_children(node_index, node_count):
            self._errands.put(partial(self._find_address, site))

    def send(self, letters: Iterable[Letter]) -> None:
        """A letter for a node that is unknown as yet, gone or slow is dropped."""
        for letter in letters:
            payload = msgspec.msgpack.encode(_Envelope(self._index, dict(letter.body)))
            with contextlib.suppress(zmq.ZMQError):
                if self._listener is not None and letter.node in self._routes:
                    self._listener.send(self._routes[letter.node], zmq.NOBLOCK | zmq.SNDMORE)
                    self._listener.send(payload, zmq.NOBLOCK)
                elif letter.node in self._calls:
                    self._calls[letter.node].send(payload, zmq.NOBLOCK)
                elif self._next_look_up_s.get(letter.node, 0.0) <= time.monotonic():
                    self._next_look_up_s[letter.node] = float("inf")
                    self._errands.put(partial(self._read_card, letter.node))

    def receive(self) -> list[Letter]:
        """The letters that have arrived. Call it about ten times a second."""
        while not self._sequels.empty():
            self._attempt(self._sequels.get())
        letters: list[Letter] = []
        for source in filter(None, (*self._calls.values(), self._listener)):
            with contextlib.suppress(zmq.ZMQError):
                for _ in range(MAX_LETTERS_PER_POLL):
                    *route, payload = source.recv_multipart(zmq.NOBLOCK)
                    with contextlib.suppress(msgspec.DecodeError, RecursionError):
                        envelope = msgspec.msgpack.decode(payload, type=_Envelope)
                        letters.append(Letter(envelope.sender, envelope.body))
                        if source is self._listener:
                            self._routes[envelope.sender] = route[0]
        return letters

    def close(self) -> None:
        self._context.destroy(linger=0)
        if self._listener is not None:
            self._errands.put(self._remove_card)
        self._errands.put(None)
        self._runner.join(timeout=0.5)

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (OSError, zmq.ZMQBaseError) as error:
            self.problem = (
                f"this node cannot talk to the job's other nodes ({error}), so some stay at their defaults: "
                "check peer_interface and peer_ports in the [site] table."
            )

    def _new_socket(self, kind: int) -> _Socket:
        made = self._context.socket(kind)
        made.linger, made.maxmsgsize = 0, MAX_LETTER_BYTES
        made.sndhwm = made.rcvhwm = QUEUE_LENGTH
        return made

    def _listen(self, address: str, site: Site) -> None:
        listener = self._new_socket(zmq.ROUTER)
        key, listener.curve_secretkey = zmq.curve_keypair()
        listener.curve_server = True
        if site.peer_ports is None:
            listener.bind(f"tcp://{address}:*")
        else:
            first, last = sorted(site.peer_ports)
            listener.bind_to_random_port(f"tcp://{address}", first, last + 1, max_tries=1000)
        self._listener = listener
        card = _Card(listener.getsockopt_string(zmq.LAST_ENDPOINT), key.decode())
        self._errands.put(partial(self._write_card, card))

    def _call(self, node: int, card: _Card) -> None:
        call = self._new_socket(zmq.DEALER)
        call.curve_publickey, call.curve_secretkey = zmq.curve_keypair()
        call.curve_serverkey = card.key.encode()
        call.reconnect_ivl_max = 10_000  # milliseconds; a dead peer must not cost CPU time
        call.connect(card.endpoint)
        self._calls[node] = call

    # The rest runs in the errand thread, and touches no socket of the messaging library.

    def _run_errands(self) -> None:
        for errand in iter(self._errands.get, None):
            self._attempt(errand)

    def _find_address(self, site: Site) -> None:
        self._sequels.put(partial(self._listen, listening_address(site, os.environ), site))

    def _write_card(self, card: _Card) -> None:
        self._cards.parent.mkdir(parents=True, exist_ok=True)
        self._cards.mkdir(mode=0o700, exist_ok=True)
        draft = self._cards / f"{self._index}.{os.getpid()}"
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(msgspec.json.encode(card))
        draft.replace(self._cards / str(self._index))

    def _read_card(self, node: int) -> None:
        with (
            contextlib.suppress(OSError, msgspec.DecodeError),
            open(self._cards / str(node), "rb") as file,
        ):
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not stat.S_IMODE(status.st_mode) & 0o077:
                self._sequels.put(partial(self._call, node, msgspec.json.decode(file.read(4096), type=_Card)))
                return
            self.problem = f"{file.name} is open to other users, so this node stays at its defaults."
        self._next_look_up_s[node] = time.monotonic() + LOOK_UP_PERIOD_S

    def _remove_card(self) -> None:
        with contextlib.suppress(OSError):
            (self._cards / str(self._index)).unlink()
            self._cards.rmdir()
            self._cards.parent.rmdir()
