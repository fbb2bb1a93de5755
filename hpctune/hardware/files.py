"""Reads and writes of kernel files: one value, one call, no buffer.

A file is opened anew each time. That costs microseconds, and lets a change of owner take effect at once.
"""

import os
from pathlib import Path

MSR_BYTES = 8


def _read(path: Path, size: int, offset: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _write(path: Path, data: bytes, offset: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
    try:
        os.pwrite(descriptor, data, offset)
    finally:
        os.close(descriptor)


def read_line(path: Path) -> str:
    return _read(path, 4096, 0).partition(b"\n")[0].decode(errors="replace").strip()


def read_bytes(path: Path) -> bytes:
    return _read(path, 4096, 0)


def read_text(path: Path) -> str:
    return read_bytes(path).decode(errors="replace")


def write_line(path: Path, line: str) -> None:
    _write(path, f"{line}\n".encode(), 0)


def read_number(path: Path, register: int | None = None) -> int:
    """The number in a sysfs file, or in one register of an MSR device. Raises OSError or ValueError."""
    if register is None:
        return int(read_line(path))
    data = _read(path, MSR_BYTES, register)
    if not data:
        raise ValueError(f"no register {register:#x}")
    return int.from_bytes(data, "little")


def write_number(path: Path, value: int, register: int | None = None) -> None:
    if register is None:
        _write(path, b"%d\n" % value, 0)
    else:
        _write(path, value.to_bytes(MSR_BYTES, "little"), register)


def optional_line(path: Path) -> str:
    """Empty for a file that this kernel lacks or withholds."""
    try:
        return read_line(path)
    except OSError:
        return ""


def optional_number(path: Path, register: int | None = None) -> int | None:
    try:
        return read_number(path, register)
    except (OSError, ValueError):
        return None


def opens(path: Path, flags: int) -> bool:
    """Only opening tells: an MSR device wants a capability, whatever its mode."""
    try:
        os.close(os.open(path, flags | os.O_NOFOLLOW))
    except OSError:
        return False
    return True


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
