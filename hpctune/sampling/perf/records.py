"""The records in a perf ring buffer, for the events of events.py."""

import os
import struct
from typing import NamedTuple

from hpctune.sampling.machine import Machine
from hpctune.sampling.memory import Mapping

_LOST, _COMM, _FORK, _SAMPLE, _MMAP2 = 2, 3, 7, 9, 10
_COMM_IS_EXEC = 1 << 13
_ABI_64 = 2
_HEADER = struct.Struct("<IHH")
_TRAILER_BYTES = 16  # time and event id, after every record but a sample


class SampleRecord(NamedTuple):
    """A tick of the clock, or a hit of a breakpoint."""

    time_s: float
    event_id: int
    registers: tuple[int, ...] = ()  # in DWARF order; none for a 32-bit program
    stack: memoryview = memoryview(b"")
    total_calls: int = 0  # all hits so far, from a breakpoint that copies no stack


class MappingRecord(NamedTuple):
    time_s: float
    mapping: Mapping


class ForkRecord(NamedTuple):
    time_s: float
    pid: int
    tid: int


class ExecRecord(NamedTuple):
    time_s: float


class LostRecord(NamedTuple):
    time_s: float


RingRecord = SampleRecord | MappingRecord | ForkRecord | ExecRecord | LostRecord


def parse_records(data: bytes, machine: Machine) -> list[RingRecord]:
    """Skips kinds that are of no use here, and stops at a record that is cut short."""
    view, at, records = memoryview(data), 0, []
    try:
        while at < len(data):
            type, misc, size = _HEADER.unpack_from(data, at)
            if size < _HEADER.size + _TRAILER_BYTES or at + size > len(data):
                break
            body = view[at + _HEADER.size : at + size]
            at += size
            if record := _sample(body, machine) if type == _SAMPLE else _side_record(type, misc, body):
                records.append(record)
    except struct.error:
        pass
    return records


def _sample(body: memoryview, machine: Machine) -> SampleRecord:
    event_id, time_ns = struct.unpack_from("<QQ", body)
    if len(body) == 24:
        return SampleRecord(time_ns / 1e9, event_id, total_calls=struct.unpack_from("<Q", body, 16)[0])
    if len(body) == 16 or struct.unpack_from("<Q", body, 16)[0] != _ABI_64:
        return SampleRecord(time_ns / 1e9, event_id)
    order = machine.perf_register_order
    *values, room = struct.unpack_from(f"<{len(order) + 1}Q", body, 24)
    stack_at = 32 + 8 * len(order)
    filled = struct.unpack_from("<Q", body, min(stack_at + room, len(body)))[0] if room else 0
    registers = tuple([values[index] for index in order])
    return SampleRecord(time_ns / 1e9, event_id, registers, body[stack_at : stack_at + min(filled, room)])


def _side_record(type: int, misc: int, body: memoryview) -> RingRecord | None:
    time_s = struct.unpack_from("<Q", body, len(body) - _TRAILER_BYTES)[0] / 1e9
    if type == _MMAP2:
        start, size, offset, inode = struct.unpack_from("<8xQQQ8xQ", body)
        path = os.fsdecode(bytes(body[64:-_TRAILER_BYTES]).partition(b"\0")[0])
        return MappingRecord(time_s, Mapping(start, start + size, offset, inode, path))
    if type == _FORK:
        return ForkRecord(time_s, *struct.unpack_from("<I4xI", body))
    if type == _COMM and misc & _COMM_IS_EXEC:
        return ExecRecord(time_s)
    if type == _LOST:
        return LostRecord(time_s)
    return None
