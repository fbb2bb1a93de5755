"""Reads the blocks in which a program keeps its marks, and puts the marks into its stacks."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from hpctune.sampling.memory import live_id, read_mappings, read_memory
from hpctune.sampling.sampler import Frame
from hpctune.sampling.threads import read_proc_file

MAX_VALUES = 32  # of one parameter; a step number would otherwise grow the call tree without end
MAX_NAMES = 256
OTHER = "(other)"

_MAPPING_NAME = b"/memfd:hpctune-marks"
_SHORTEST_SEARCH_GAP_S, _LONGEST_SEARCH_GAP_S = 0.05, 5.0
_VERSION, _SLOTS, _PARAMETER = 1, 16, 2
_HEAD = struct.Struct("qqqqdd")
_MARK = struct.Struct("Qq56s56s")
_CHANGES_BEGUN = _HEAD.size + _SLOTS * _MARK.size
BLOCK_BYTES = _CHANGES_BEGUN + 8


class ProgressTotal(NamedTuple):
    total: float
    time_s: float  # of the latest progress mark, on the clock of time.monotonic()


class Mark(NamedTuple):
    name: str
    value: str | None  # None for a region
    caller: int  # the return address of the function that made it; in Python, that function's code object


class MarksBlock(NamedTuple):
    marks: tuple[Mark, ...]  # outermost first
    progress: ProgressTotal | None


def parse_block(data: bytes) -> MarksBlock | None:
    """None for a block that was being changed, is damaged, or has another version."""
    if len(data) < BLOCK_BYTES:
        return None
    version, changes_done, depth, _, total, time_s = _HEAD.unpack_from(data)
    if version != _VERSION or not 0 <= depth <= _SLOTS or not math.isfinite(total + time_s):
        return None
    if (changes_done,) != struct.unpack_from("q", data, _CHANGES_BEGUN):
        return None
    slots = _MARK.iter_unpack(data[_HEAD.size : _HEAD.size + depth * _MARK.size])
    marks = tuple(
        Mark(_text(name), _text(value) if kind == _PARAMETER else None, caller)
        for caller, kind, name, value in slots
        if name[0] and (value[0] or kind != _PARAMETER)
    )
    return MarksBlock(marks, ProgressTotal(total, time_s) if total > 0 else None)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def has_marks(pid: int) -> bool:
    """Whether a process has made a mark yet. Needs no right to read its memory."""
    return bool(read_mappings(pid, named=_MAPPING_NAME))


class Marks:
    """The marks of one process, which has a block for each language that makes any."""

    def __init__(self, pid: int, now_s: float) -> None:
        self._pid = pid
        self._since_s = self._next_search_s = now_s
        self._size: list[bytes] = []
        self._blocks: dict[int, MarksBlock] = {}
        self._values: dict[str, set[str]] = {}

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def search(self, now_s: float) -> None:
        """Look for new blocks if it is time: ever more rarely, since most programs never make one."""
        if now_s < self._next_search_s:
            return
        gap_s = max((now_s - self._since_s) / 5, _SHORTEST_SEARCH_GAP_S)
        self._next_search_s = now_s + min(gap_s, _LONGEST_SEARCH_GAP_S)
        # Listing the mappings of an MPI program takes a millisecond, in which it can map nothing.
        size = read_proc_file(f"{live_id(self._pid)}/statm").split()[:1]
        if size != self._size and size not in ([], [b"0"]):
            self._size = size
            starts = (mapping.start for mapping in read_mappings(self._pid, named=_MAPPING_NAME))
            if found := {start: self._blocks.get(start, MarksBlock((), None)) for start in starts}:
                self._blocks = found

    def progress(self) -> ProgressTotal | None:
        parts = [block.progress for block in self._read() if block.progress]
        if not parts:
            return None
        return ProgressTotal(sum(part.total for part in parts), max(part.time_s for part in parts))

    def splice(self, frames: tuple[Frame, ...], callers: Sequence[int], root: int) -> tuple[Frame, ...]:
        """Put each mark under the function that made it, known by its entry in `callers`.

        Where that function has returned, the mark goes under the one before it, or at index `root`.
        """
        placed = []
        for block in self._read():
            place = root
            for mark in block.marks:
                start = max(place - 1, 0)
                if mark.caller and mark.caller in callers[start:]:
                    place = callers.index(mark.caller, start) + 1
                placed.append((place, Frame(self._label(mark), kind="mark")))
        if not placed:
            return frames
        spliced = list(frames)
        for earlier, (place, frame) in enumerate(sorted(placed, key=lambda pair: pair[0])):
            spliced.insert(place + earlier, frame)
        return tuple(spliced)

    def _label(self, mark: Mark) -> str:
        if mark.name not in self._values and len(self._values) >= MAX_NAMES:
            return OTHER
        values = self._values.setdefault(mark.name, set())
        if mark.value is None:
            return mark.name
        if len(values) < MAX_VALUES:
            values.add(mark.value)
        return f"{mark.name}={mark.value if mark.value in values else OTHER}"

    def _read(self) -> list[MarksBlock]:
        """A block that cannot be read just now stays as it last was."""
        for address, last in self._blocks.items():
            self._blocks[address] = parse_block(read_memory(self._pid, address, BLOCK_BYTES)) or last
        return list(self._blocks.values())
