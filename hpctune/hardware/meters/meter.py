"""What every back end returns."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple


class Scope(Enum):
    """What a meter covers, which decides whether it counts in the total."""

    NODE = auto()  # everything, and quick enough to tune by
    PLATFORM = auto()  # everything, but slow, or as firmware sees fit
    MODULE = auto()  # a package with its memory and its GPU
    PACKAGE = auto()
    DRAM = auto()
    GPU = auto()
    PART = auto()  # lies inside another meter


class Reading(NamedTuple):
    """A counter's value, a power, or both. A counter that moves only now and then gives both."""

    joules: float | None = None
    watts: float | None = None
    throttled_at_s: float | None = None  # the monotonic time when heat or firmware last held the part back


@dataclass(frozen=True)
class Meter:
    name: str
    source: str
    scope: Scope
    read: Callable[[], Reading]  # raises OSError or ValueError
    range_j: float | None = None  # where the counter wraps
    period_s: float = 0.0  # between its updates
    blocks: bool = False  # a read can take milliseconds or more
    path: Path | None = None  # the file that a job needs access to
    close: Callable[[], None] | None = None
    rated_w: float = 0.0  # the part's thermal design power, where it is known
    pci_addresses: tuple[str, ...] = ()  # of the GPUs that it covers
    uuid: str = ""  # of an NVIDIA GPU
    may_hold_still: bool = False  # its power is so coarse that it can be the same for minutes
    restarts: bool = False  # its counter starts again whenever no process has the device open
    fix: str = ""  # what to do if it cannot be read, unless that is to grant access
