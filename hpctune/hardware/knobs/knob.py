"""A knob is one upper frequency limit, with the lower limit that has to give way to it."""

import errno
import math
import os
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hpctune.hardware import files
from hpctune.store.journal import Saved

STEP_KHZ = 100_000


def even_steps_khz(lowest_khz: int, highest_khz: int) -> tuple[int, ...]:
    return tuple(range(max(math.ceil(lowest_khz / STEP_KHZ), 1) * STEP_KHZ, highest_khz + 1, STEP_KHZ))


@dataclass(kw_only=True, eq=False)
class Knob:
    """The usual kind: a pair of sysfs files, in kHz."""

    name: str
    driver: str
    max_path: Path
    min_path: Path
    own_max_khz: int  # the node's own limits, as found
    own_min_khz: int
    steps_khz: tuple[int, ...]  # what the hardware offers, ascending
    merged_khz: tuple[int, ...] = ()  # of those, what it has been found to round up to the top
    cpus: frozenset[int] = frozenset()  # that it serves; none stands for all
    speed_path: Path | None = None  # shows the frequency delivered
    base_khz: int | None = None  # what it may show instead, for a CPU that is idle or has no tick
    hidden_paths: tuple[Path, ...] = ()  # that its user needs to read, and only root may
    may_refuse_min: bool = False  # a bound that no file shows may hold the lower limit up
    switch_s: float = 0.0  # how late it follows a write, where that is later than its axis says
    caveat: str = ""  # one line, with the fix
    usable: bool = True  # if not, the caveat says why
    cap_khz: int = field(init=False)
    before_write: Callable[[Path, int], None] = field(init=False, default=lambda path, value: None)

    def __post_init__(self) -> None:
        self.cap_khz = self.own_max_khz

    def saved(self) -> list[Saved]:
        """The maximum comes first: it only ever rises on the way back, which makes room for the minimum."""
        return [Saved(str(self.max_path), self.own_max_khz), Saved(str(self.min_path), self.own_min_khz)]

    def granted_paths(self) -> list[Path]:
        return [Path(saved.path) for saved in self.saved()]

    def is_writable(self) -> bool:
        return files.opens(self.max_path, os.O_WRONLY)

    def prepare(self) -> None:
        """Once the journal is written: drop the steps that cannot be reached."""
        lowest_khz = self.own_min_khz
        if files.opens(self.min_path, os.O_WRONLY):  # A site may open only the upper limit to users.
            lowest_khz = self._lowest_min_khz() if self.may_refuse_min else 0
        self.steps_khz = tuple(khz for khz in self.steps_khz if khz >= lowest_khz)

    def _lowest_min_khz(self) -> int:
        for khz in (khz for khz in self.steps_khz if khz < self.own_min_khz):
            try:
                self.write(self.min_path, khz)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            else:
                self.write(self.min_path, self.own_min_khz)
                return khz
        return self.own_min_khz

    def nearest_khz(self, khz: int) -> int:
        """The step at or below `khz`, within the hardware's range and the node's own limit."""
        if khz >= self.own_max_khz or not self.steps_khz:
            return self.own_max_khz
        return min(self.steps_khz[max(bisect_right(self.steps_khz, khz) - 1, 0)], self.own_max_khz)

    def move(self, cap_khz: int) -> None:
        """Keeps min <= max at every moment: old kernels insist on it, and the uncore driver never checks."""
        writes = [(self.max_path, cap_khz)]
        if min(cap_khz, self.cap_khz) < self.own_min_khz:
            minimum = (self.min_path, min(cap_khz, self.own_min_khz))
            writes = [*writes, minimum] if cap_khz > self.cap_khz else [minimum, *writes]
        for path, khz in writes:
            self.write(path, khz)
        self.cap_khz = cap_khz

    def write(self, path: Path, value: int, register: int | None = None) -> None:
        self.before_write(path, value)
        try:
            files.write_number(path, value, register)
        except OSError as error:
            error.filename = path
            raise

    def settle(self) -> None:
        """Wait until the last move has been made, where `move` does not."""

    def let_go(self) -> list[str]:
        """Undo what no journal holds. Returns the failures."""
        return []

    def read_cap_khz(self) -> int | None:
        """The limit in force, which may lag behind a write."""
        return files.optional_number(self.max_path)

    def read_speed_khz(self) -> int | None:
        khz = files.optional_number(self.speed_path) if self.speed_path else None
        return None if khz and self.base_khz and abs(khz / self.base_khz - 1) < 0.005 else khz
