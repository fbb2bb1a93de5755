"""Carries messages between the agents of one job, and never blocks.

A node with children in the tree listens, and leaves its address and a fresh CurveZMQ key in a file that
only its user can read. That key is the job's secret: without it the handshake fails, so a stranger's
message is never decoded. Files and name look-ups are left to a thread of their own.
"""

import contextlib
import math
import os
import queue
import socket
import stat
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import zmq

from hpctune.config.site import Site
from hpctune.model.events import NodesFound
from hpctune.model.plan import FAN_OUT, Down, Message, Up, parent_of
from hpctune.model.settings import Setting
from hpctune.protocol.arrivals import Arrivals, Socket
from hpctune.protocol.roster import Roster
from hpctune.slurm.placement import Placement

MAX_MESSAGE_BYTES = 4 << 20
QUEUE_LENGTH = 8  # for each peer; a plan that has waited longer is of no use
LOOK_UP_PERIOD_S = 0.4


class _Card(msgspec.Struct):
    """How to reach a listening node."""

    endpoint: str
    key: str


class _Envelope(msgspec.Struct, array_like=True):
    sender: int
    body: Down | Up
    sent_s: float


def _to_plain(value: Any) -> object:
    """A message may hold settings and numpy's numbers."""
    return list(value.items()) if isinstance(value, Setting) else value.tolist()


def _to_setting(kind: type, pairs: object) -> Setting:
    return Setting(dict(msgspec.convert(pairs, list[tuple[str, int]])))


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_to_plain)
_DECODER = msgspec.msgpack.Decoder(_Envelope, dec_hook=_to_setting)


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

    def __init__(self, run_folder: Path, placement: Placement, number: int, site: Site) -> None:
        self.problem: str | None = None
        self.numbers: list[int] = []  # of the job's nodes, once they are found
        self._cards = run_folder / ".peers" / placement.run_id
        self._number, self._site = number, site
        self._roster = Roster(self._cards, placement, number)
        self._context = zmq.Context()
        self._arrivals = Arrivals(QUEUE_LENGTH * (FAN_OUT + 1))
        self._listener: Socket | None = None
        self._has_children = False
        self._routes: dict[int, bytes] = {}  # to the nodes that have called this one
        self._calls: dict[int, Socket] = {}  # to the nodes that this one has called
        self._next_look_up_s: dict[int, float] = {}
        self._next_count_s = 0.0
        self._slow_tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._sequels: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._runner = threading.Thread(target=self._run_slow_tasks, name="hpctune-peers", daemon=True)
        self._runner.start()

    def advance(self) -> list[NodesFound]:
        """Go on with finding and calling the other nodes. This costs nothing once they are found."""
        if time.monotonic() >= self._next_count_s:
            self._next_count_s = math.inf
            self._slow_tasks.put(self._count_nodes)
        known = self.numbers
        while not self._sequels.empty():
            self._attempt(self._sequels.get())
        return [NodesFound(self.numbers, self._number)] if self.numbers != known else []

    def send(self, message: Message) -> None:
        """A message for a node that is unknown as yet, gone or slow is dropped."""
        node = message.node
        if self._listener is not None and node in self._routes:
            self._hand_over(self._listener, [self._routes[node]], message.body)
        elif node in self._calls:
            self._hand_over(self._calls[node], [], message.body)
        elif self._next_look_up_s.get(node, 0.0) <= time.monotonic():
            self._next_look_up_s[node] = math.inf
            self._slow_tasks.put(partial(self._read_card, node))

    def receive(self) -> list[Message]:
        """What has arrived since the last call. A message that does not decode is another release's."""
        messages: list[Message] = []
        for received_s, route, payload in self._arrivals.take():
            try:
                envelope = _DECODER.decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue
            messages.append(Message(envelope.sender, envelope.body, envelope.sent_s, received_s))
            if route:
                self._routes[envelope.sender] = route[0]
        return messages

    def close(self) -> None:
        self._arrivals.close()
        self._context.destroy(linger=0)
        self._slow_tasks.put(self._tidy)
        self._slow_tasks.put(None)
        self._runner.join(timeout=0.5)

    def _hand_over(self, outlet: Socket, route: list[bytes], body: Down | Up) -> None:
        # The body is encoded first, so that the time which that takes is not mistaken for the network's.
        encoded = msgspec.Raw(_ENCODER.encode(body))
        with self._arrivals.lock:
            payload = _ENCODER.encode((self._number, encoded, time.monotonic()))
            with contextlib.suppress(zmq.ZMQError):
                outlet.send_multipart([*route, payload], zmq.NOBLOCK)
            self._arrivals.drain(outlet)

    def _take_place(self, numbers: list[int]) -> None:
        self.numbers = numbers
        if not self._has_children and numbers.index(self._number) <= parent_of(len(numbers) - 1):
            self._has_children = True
            self._slow_tasks.put(self._find_address)

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (OSError, zmq.ZMQBaseError) as error:
            self.problem = (
                f"this node cannot talk to the job's other nodes ({error}), so some stay at their defaults: "
                "check peer_interface and peer_ports in the [site] table."
            )

    def _new_socket(self, kind: int) -> Socket:
        made = self._context.socket(kind)
        made.linger, made.maxmsgsize = 0, MAX_MESSAGE_BYTES
        made.sndhwm = made.rcvhwm = QUEUE_LENGTH
        return made

    def _listen(self, address: str) -> None:
        site, listener = self._site, self._new_socket(zmq.ROUTER)
        key, listener.curve_secretkey = zmq.curve_keypair()
        listener.curve_server = True
        if site.peer_ports is None:
            listener.bind(f"tcp://{address}:*")
        else:
            first, last = sorted(site.peer_ports)
            listener.bind_to_random_port(f"tcp://{address}", first, last + 1, max_tries=1000)
        self._listener = listener
        card = _Card(listener.getsockopt_string(zmq.LAST_ENDPOINT), key.decode())
        self._arrivals.watch(listener)
        self._slow_tasks.put(partial(self._write_card, card))

    def _call(self, node: int, card: _Card) -> None:
        call = self._new_socket(zmq.DEALER)
        call.curve_publickey, call.curve_secretkey = zmq.curve_keypair()
        call.curve_serverkey = card.key.encode()
        call.reconnect_ivl_max = 10_000  # milliseconds; a dead peer must not cost CPU time
        call.connect(card.endpoint)
        self._calls[node] = call
        self._arrivals.watch(call)

    # The rest runs in the thread of slow tasks, and touches no socket of the messaging library.

    def _run_slow_tasks(self) -> None:
        for task in iter(self._slow_tasks.get, None):
            self._attempt(task)

    def _count_nodes(self) -> None:
        numbers, wait_s = self._roster.look(time.monotonic())
        if numbers:
            self._sequels.put(partial(self._take_place, numbers))
        self._next_count_s = time.monotonic() + wait_s

    def _find_address(self) -> None:
        self._sequels.put(partial(self._listen, listening_address(self._site, os.environ)))

    def _write_card(self, card: _Card) -> None:
        self._roster.make_folder()
        draft = self._cards / f"{self._number}.{os.getpid()}"
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(msgspec.json.encode(card))
        draft.replace(self._cards / str(self._number))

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

    def _tidy(self) -> None:
        with contextlib.suppress(OSError):
            self._roster.withdraw()
            if self._has_children:
                (self._cards / str(self._number)).unlink(missing_ok=True)
            self._cards.rmdir()
            self._cards.parent.rmdir()
