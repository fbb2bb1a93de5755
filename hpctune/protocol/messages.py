"""What watchers and their agent tell each other: a line of JSON each, timed by time.monotonic().

Beside these, watchers send the control core's own events, which the agent hands on as they are.
"""

import socket
from typing import Generic, NamedTuple, TypeVar

import msgspec

from hpctune.config.run_options import RunOptions
from hpctune.model.activity import ActivityChange
from hpctune.model.events import FromRank
from hpctune.model.notices import Notice
from hpctune.model.settings import CallPath
from hpctune.slurm.placement import Placement

MAX_BACKLOG_BYTES = 16 << 20


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    time_s: float
    pid: int  # of the program
    placement: Placement
    command: list[str]
    options: RunOptions
    folder: bytes  # A path need not be valid text.
    sampler: str | None
    cpus: frozenset[int]
    has_wrapper: bool = True  # Only a wrapper can keep the step alive until the node is restored.
    is_central: bool = False  # The folder lies under `runs_dir`, in a user's folder that may not exist yet.


class Program(_Message):
    """What the job is filed under. A script's name follows its first program's if it goes on to a second."""

    build_id: str
    name: str
    command: str = ""  # a digest of the command line, its folder and the number of ranks
    script_ids: list[str] = []  # the build ids of the scripts that started this program


class Costs(NamedTuple):
    job_cpu_s: float  # This and the next two are totals since the start.
    watcher_cpu_s: float
    interrupted_s: float  # by probes; an estimate, unlike the others
    queued_s: float | None  # ready but not running, since the last report; None if no thread could be read


class Sampled(_Message):
    """The stacks since the last such message, and the regions as they are now."""

    stacks: list[tuple[CallPath, float]]
    regions: list[CallPath]
    costs: Costs
    activity: list[ActivityChange] = []  # of the leading thread
    python_functions: dict[str, bool] = {}  # those newly seen, with marks: whether each belongs to a library
    work_totals: dict[str, float] = {}  # by unit: all the work that the rank has counted since it started
    loop_units: list[str] = []  # those of `work_totals` that a Python loop counts


class Followed(_Message):
    """About the ranks that this watcher's rank stands for, since the last such message."""

    joined: list[tuple[int, int]] = []  # each one's rank, and its local rank
    queued_s: float = 0.0  # summed over them
    visited: int | None = None
    stacks: list[tuple[CallPath, float]] = []  # of the one visited


class FollowersEnded(_Message):
    exit_statuses: list[int | None]  # None for one that vanished early, and so may well have failed
    without_status: int  # the others, whose status the kernel did not keep


class Noticed(_Message):
    notice: Notice
    was_said: bool = False  # The watcher has printed it.


class LaunchesByItself(_Message):
    """The program starts ranks of its own, which may run on nodes that have no agent."""


class Stopping(_Message):
    """The job got SIGTERM, so SIGKILL may follow at any moment."""


class Cancelled(_Message):
    """The job got SIGINT."""


class WrapperLeaves(_Message):
    """Its program has ended before its followers. The agent answers once the node can do without it."""

    exit_status: int | None


class Goodbye(_Message):
    exit_status: int | None


class ClocksSet(_Message):
    """Or known not to be. A program that was held for them may start."""


class Alert(_Message):
    """A line for the job's standard error that cannot wait until the job ends."""

    line: str


class Farewell(_Message):
    """The wrapper may end, once it has printed these lines."""

    lines: list[str]


_OfTheEnd = FollowersEnded | Stopping | Cancelled | WrapperLeaves | Goodbye
FromWatcher = FromRank | Hello | Program | Sampled | Followed | Noticed | LaunchesByItself | _OfTheEnd
FromAgent = ClocksSet | Alert | Farewell
Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Never blocks. Raises OSError when the other end has gone, or has long stopped reading."""

    def __init__(self, connection: socket.socket, decoder: msgspec.json.Decoder[Incoming]) -> None:
        self.connection = connection
        connection.setblocking(False)
        self._decoder = decoder
        self._unsent = bytearray()
        self._unread = b""

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def fileno(self) -> int:
        return self.connection.fileno()

    def queue(self, message: FromWatcher | FromAgent) -> None:
        self._unsent += msgspec.json.encode(message) + b"\n"

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self.connection.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            if len(self._unsent) > MAX_BACKLOG_BYTES:
                raise

    def receive(self) -> list[Incoming]:
        try:
            received = self.connection.recv(1 << 16)
        except BlockingIOError:
            return []
        if not received:
            raise ConnectionResetError
        lines, _, self._unread = (self._unread + received).rpartition(b"\n")
        return self._decoder.decode_lines(lines)
