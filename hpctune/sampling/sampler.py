"""What a sampler hands to the watcher, and what the watcher may ask of it."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from hpctune.sampling.modules import Modules

_C_LIBRARY = re.compile(r"(libc|libpthread|ld)([.\-].*)?\.so|\[vdso\]")


class Frame(NamedTuple):
    """One call on a stack."""

    name: str  # as its author wrote it, without arguments; stripped code: "file@buildid+0xoffset"
    module: str = ""  # base name of the file that holds the code
    entry: int = 0  # run-time address of the function's first instruction; 0 where none is known
    return_address: int = 0  # where the caller goes on when this call returns; 0 where none is known
    kind: Literal["native", "python", "mark", "process"] = "native"  # "process": all its compiled code
    is_library: bool = False  # Python code of an installed package, or of the standard library

    @property
    def is_in_libc(self) -> bool:
        """The loader and the vDSO count as parts of it."""
        return _C_LIBRARY.match(self.module) is not None


class Sample(NamedTuple):
    """Where a thread was while it ran."""

    time_s: float  # on the clock of time.monotonic()
    pid: int
    tid: int
    weight_s: float  # the CPU time that this sample stands for
    frames: tuple[Frame, ...]  # outermost first
    complete: bool = True  # False when the outer callers were cut off
    address: int = 0  # of the instruction; 0 where it is not known


class Probe(NamedTuple):
    """A hardware breakpoint on an instruction of one thread."""

    address: int
    limit: int  # it goes quiet after this many hits, so that hot code cannot stall the job
    urgent: bool = False  # a hit ends `wait` at once, and carries the stack
    batch: int = 0  # if set, only the last of so many hits is reported


class Hit(NamedTuple):
    """A thread reached a probe."""

    time_s: float
    tid: int
    address: int
    frames: tuple[Frame, ...] = ()  # for urgent probes only
    complete: bool = True
    calls: int = 1  # since the probe's previous Hit; 0 where it is new, or was quiet meanwhile


class Exec(NamedTuple):
    """A process replaced its program: its addresses and probes are void."""

    time_s: float
    pid: int


class SamplingNotice(NamedTuple):
    """Something that the user should know of, since it costs names, regions or their tuning."""

    time_s: float
    kind: Literal["few samples", "cut-off stacks", "unknown python", "memory refused", "no perf", "progress"]
    line: str


class CounterReading(NamedTuple):
    """Totals of a hardware counter, which the kernel may have lent to others for part of the time."""

    events: int
    enabled_s: float  # the thread's CPU time,
    running_s: float  # and the part of it that was counted


Event = Sample | Hit | Exec | SamplingNotice


class Sampler(Protocol):
    """Follows one process with its threads and descendants. Raises HpctuneError, with the fix, where the
    kernel refuses."""

    name: str
    pid: int
    modules: "Modules"  # for other samplers of this watcher to share

    @property
    def probe_slots(self) -> int:
        """0 where there are no hardware breakpoints, or they are not to be used."""

    @property
    def hit_cost_s(self) -> float:
        """Roughly what one hit of a probe takes from the thread."""

    @property
    def counts_instructions(self) -> bool: ...

    def wait(self, timeout_s: float, wake_fds: Sequence[int]) -> list[Event]:
        """Block until the timeout, an urgent hit or a readable descriptor; give events in time order."""

    def arm(self, pid: int, tid: int, probes: Sequence[Probe]) -> None:
        """Make these the only probes. One that is armed already stays in place with no hit lost, and
        its allowance is topped up. Does nothing for a thread that has ended."""

    def leave_out(self, pids: set[int]) -> None:
        """Sample these processes of the job no longer, nor any that they start."""

    def set_rate(self, rate_hz: float) -> None:
        """Change the number of samples per CPU second of a thread."""

    def wake_on_samples(self, enabled: bool) -> None:
        """Whether `wait` also ends as soon as there is a sample. Off at first."""

    def instructions(self, tid: int) -> CounterReading | None:
        """Those that the thread has retired since it was first asked about. One thread at a time."""

    def close(self) -> None:
        """Let go of the job, leaving it as it would be unwatched."""
