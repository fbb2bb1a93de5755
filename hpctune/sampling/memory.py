"""The memory of another process: what is mapped where, and its bytes. Nothing here stops the process."""

import ctypes
import errno
import os
import re
from contextlib import suppress
from typing import NamedTuple

from hpctune.sampling.threads import thread_ids

PAGE_BYTES = 4096

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

_Span = ctypes.c_uint64 * 2  # struct iovec
_read_spans = libc.process_vm_readv
_read_spans.argtypes = [ctypes.c_int, _Span, ctypes.c_ulong, _Span, ctypes.c_ulong, ctypes.c_ulong]
_read_spans.restype = ctypes.c_ssize_t


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int  # in the file
    inode: int  # 0 for anonymous memory
    path: str

    @property
    def file_name(self) -> str:
        return os.path.basename(self.path.removesuffix(" (deleted)"))


def last_error() -> OSError:
    """Why the latest call into `libc` failed."""
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def live_id(pid: int) -> int:
    """The id under which /proc shows a process's memory: another thread's once the main one has ended."""
    with suppress(OSError):
        os.readlink(f"/proc/{pid}/exe")
        return pid
    return next((tid for tid in thread_ids(pid) if tid != pid), pid)


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Up to `size` bytes: fewer where the mapping ends, none where the kernel refuses."""
    buffer = bytearray(size)
    local = _Span(ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if size else 0, size)
    count = _read_spans(pid, local, 1, _Span(address, size), 1, 0)
    if count < 0 and ctypes.get_errno() == errno.ESRCH:
        count = _read_spans(live_id(pid), local, 1, _Span(address, size), 1, 0)
    return bytes(memoryview(buffer)[: max(count, 0)])


class PageReader:
    """Reads single pages at half the cost of `read_memory`, by reusing its buffer. For one thread only."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._buffer = ctypes.create_string_buffer(PAGE_BYTES)
        self._local, self._remote = _Span(ctypes.addressof(self._buffer), PAGE_BYTES), _Span(0, PAGE_BYTES)

    def read(self, address: int) -> bytes:
        self._remote[0] = address
        if _read_spans(self._pid, self._local, 1, self._remote, 1, 0) == PAGE_BYTES:
            return self._buffer.raw
        return read_memory(self._pid, address, PAGE_BYTES) if ctypes.get_errno() == errno.ESRCH else b""


def is_memory_refused(pid: int) -> bool:
    """As by Yama, for a process that is not our descendant."""
    return not read_memory(pid, 0, 1) and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS)


def read_mappings(pid: int, only_code: bool = False, named: bytes = b"") -> list[Mapping]:
    """In address order; empty once the process has ended. `named` is a part of the wanted ones' path."""
    try:
        with open(f"/proc/{live_id(pid)}/maps", "rb", buffering=0) as file:
            maps = file.read()
    except OSError:
        return []
    if named not in maps:
        return []
    lines = re.findall(rb"(?m)^\S+ ..x.*", maps) if only_code else maps.split(b"\n")
    return [_parse_mapping(line) for line in lines if line and named in line]


def mapped_path(pid: int, mapping: Mapping) -> str:
    """Of the file that is mapped at just these addresses now; empty if none is. Far cheaper than the list."""
    with suppress(OSError):
        return os.readlink(f"/proc/{live_id(pid)}/map_files/{mapping.start:x}-{mapping.end:x}")
    return ""


def _parse_mapping(line: bytes) -> Mapping:
    span, _rights, offset, _device, inode, *path = line.split(None, 5)
    start, _, end = span.partition(b"-")
    return Mapping(int(start, 16), int(end, 16), int(offset, 16), int(inode), os.fsdecode(b"".join(path)))
