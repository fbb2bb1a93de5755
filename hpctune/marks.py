"""Optional marks for Python programs. This file needs only Python 3.9, and may be copied anywhere.

    marks.parameter("grid", "fine")    # what follows is tuned apart from other values of "grid"
    with marks.region("solve"):        # a region that is not a function of its own
        ...
        marks.progress()               # one more unit of work is done

A mark only writes to a page of this process's memory, which hpctune reads if it is watching.
Marks count on the main thread and are ignored on others.
`python -m hpctune.marks` prints the folder that holds the C header and the Fortran module.

SPDX-License-Identifier: MIT
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
import threading
import time

__all__ = ["parameter", "progress", "region"]

# Version 1 of the block.
_SLOTS, _TEXT_BYTES, _REGION, _PARAMETER = 16, 56, 1, 2
_COUNT = struct.Struct("q")
_BODY = struct.Struct("qqdd")  # depth, unused here, progress, the time of the latest progress
_MARK = struct.Struct(f"Qq{_TEXT_BYTES}s{_TEXT_BYTES}s")
_CHANGES_DONE, _BODY_START, _MARKS_START = 8, 16, 48
_CHANGES_BEGUN = _MARKS_START + _SLOTS * _MARK.size


def parameter(name: str, value: object) -> None:
    """Set a user parameter; "" or None clears it.

    It holds until it is set again, or the region in which it was first set ends.
    """
    if not _on_main_thread():
        return
    key, text, marks = _encode(name), b"" if value is None else _encode(value), _block.marks
    slot = next((slot for slot, mark in enumerate(marks) if mark[1:3] == (_PARAMETER, key)), len(marks))
    if slot >= _SLOTS:  # Nobody would read it, and endless names would slow every later call.
        return
    caller = marks[slot][0] if slot < len(marks) else id(sys._getframe(1).f_code)
    marks[slot : slot + 1] = [(caller, _PARAMETER, key, text)]
    _block.publish(slot)


def region(name: str) -> _Region:
    """For a `with` statement, whose body becomes a node of the call tree."""
    return _Region(_encode(name), id(sys._getframe(1).f_code))


def progress(amount: float = 1) -> None:
    """Say that `amount` more units of work are done: time steps, cells, iterations."""
    amount = float(amount)
    if 0 < amount < 1e300 and _on_main_thread():
        _block.progress += amount
        _block.progress_time_s = time.monotonic()
        _block.publish()


class _Region:
    def __init__(self, name: bytes, caller: int) -> None:
        self._mark = (caller, _REGION, name, b"")
        self._slots: list[int] = []

    def __enter__(self) -> None:
        if _on_main_thread():
            self._slots.append(len(_block.marks))
            _block.marks.append(self._mark)
            _block.publish(self._slots[-1])

    def __exit__(self, *exception: object) -> None:
        if self._slots and _on_main_thread():
            del _block.marks[self._slots.pop() :]
            _block.publish()


class _Block:
    def __init__(self) -> None:
        self.marks: list[tuple[int, int, bytes, bytes]] = []
        self.progress = self.progress_time_s = 0.0
        self._changes = 0
        self._memory: mmap.mmap | bytearray = bytearray()

    def publish(self, changed_slot: int = _SLOTS) -> None:
        memory = self._memory = self._memory or _map()
        self._changes += 1
        _COUNT.pack_into(memory, _CHANGES_BEGUN, self._changes)
        if changed_slot < _SLOTS:
            _MARK.pack_into(memory, _MARKS_START + changed_slot * _MARK.size, *self.marks[changed_slot])
        _BODY.pack_into(
            memory, _BODY_START, min(len(self.marks), _SLOTS), 0, self.progress, self.progress_time_s
        )
        _COUNT.pack_into(memory, _CHANGES_DONE, self._changes)


def _map() -> mmap.mmap | bytearray:
    """hpctune finds the mapping by its name. It is private, so a forked child gets its own copy."""
    size = _CHANGES_BEGUN + _COUNT.size
    try:
        with open(_memfd_create("hpctune-marks"), "wb") as file:
            file.truncate(size)
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
    except (AttributeError, ImportError, OSError, ValueError):  # This is not Linux, or no descriptor is left.
        return bytearray(size)
    _COUNT.pack_into(memory, 0, 1)
    return memory


def _memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # Conda's Python lacks the call, since it is built against an old C library.

    return int(ctypes.CDLL(None).memfd_create(name.encode(), 1))  # 1 is MFD_CLOEXEC.


def _encode(text: object) -> bytes:
    return str(text).encode(errors="replace")[:_TEXT_BYTES]


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


_block = _Block()

if __name__ == "__main__":
    print(os.path.join(os.path.dirname(os.path.abspath(__file__)), "include"))
