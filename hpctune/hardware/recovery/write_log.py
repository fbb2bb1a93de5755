"""The values that a run has lately written, so that a repair can tell them from an administrator's."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from hpctune.store.journal import Saved

# One for each value of the journal: the one before the latest write, which may never have landed, and that.
_SLOT = struct.Struct("<QQ")

Written = dict[Saved, tuple[int, ...]]  # For each value that a run has changed, its last two writes.


def write_log_path(journal: Path) -> Path:
    return journal.with_suffix(".trail")


class WriteLog:
    def __init__(self, journal: Path, values: Sequence[Saved]) -> None:
        self.latest: dict[str, int] = {}
        self._slots = {saved.path: (index * _SLOT.size, saved.value) for index, saved in enumerate(values)}
        self._descriptor = os.open(write_log_path(journal), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            # The space is taken now, since the disk may fill later.
            os.write(self._descriptor, bytes(len(values) * _SLOT.size))
        except OSError:
            self.close()
            raise

    def note(self, path: Path, value: int) -> None:
        offset, own = self._slots[name := str(path)]
        os.pwrite(self._descriptor, _SLOT.pack(self.latest.get(name, own), value), offset)
        self.latest[name] = value

    def close(self) -> None:
        os.close(self._descriptor)


def read_write_log(journal: Path, values: Sequence[Saved]) -> Written | None:
    """None where the run kept no write log."""
    try:
        return parse_write_log(write_log_path(journal).read_bytes(), values)
    except OSError:
        return None


def parse_write_log(data: bytes, values: Sequence[Saved]) -> Written | None:
    if len(data) != len(values) * _SLOT.size:
        return None
    return {saved: slot for saved, slot in zip(values, _SLOT.iter_unpack(data), strict=True) if any(slot)}
