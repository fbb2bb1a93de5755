import struct

from hypothesis import given
from hypothesis import strategies as st

from hpctune.sampling.machine import AARCH64, X86_64
from hpctune.sampling.memory import Mapping
from hpctune.sampling.perf.records import (
    ExecRecord,
    ForkRecord,
    LostRecord,
    MappingRecord,
    SampleRecord,
    parse_records,
)

TRAILER = struct.pack("<QQ", 2_000_000_000, 5)


def record(type, body, misc=0):
    return struct.pack("<IHH", type, misc, 8 + len(body)) + body


def sample(registers, room, filled):
    head = struct.pack(f"<3Q{len(registers)}QQ", 5, 1_500_000_000, 2, *registers, len(room))
    return record(9, head + room + struct.pack("<Q", filled))


STREAM = [
    sample(range(17), b"12345678stale...", 8),
    record(9, struct.pack("<QQ", 6, 1_000_000_000)),
    record(9, struct.pack("<4Q", 5, 1_000_000_000, 0, 0)),
    record(
        10, struct.pack("<IIQQQIIQQII", 1, 1, 4096, 8192, 512, 8, 1, 77, 0, 5, 2) + b"/a b\0\0\0\0" + TRAILER
    ),
    record(7, struct.pack("<IIIIQ", 10, 1, 11, 1, 0) + TRAILER),
    record(3, bytes(16) + TRAILER),
    record(3, bytes(16) + TRAILER, misc=1 << 13),
    record(5, bytes(24) + TRAILER),
    record(2, struct.pack("<QQ", 5, 3) + TRAILER),
]


def test_each_kind_of_record():
    assert list(parse_records(b"".join(STREAM), X86_64)) == [
        SampleRecord(
            1.5, 5, (0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 8), memoryview(b"12345678")
        ),
        SampleRecord(1.0, 6),
        SampleRecord(1.0, 5),
        MappingRecord(2.0, Mapping(4096, 12288, 512, 77, "/a b")),
        ForkRecord(2.0, 10, 11),
        ExecRecord(2.0),
        LostRecord(2.0),
    ]


def test_aarch64_registers():
    (found,) = parse_records(sample(range(33), bytes(8), 8), AARCH64)

    assert (found.registers[AARCH64.sp], found.registers[AARCH64.pc], len(found.stack)) == (31, 32, 8)


@given(
    st.sampled_from(STREAM),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255))),
    st.integers(0, 400),
)
def test_damage_never_raises_and_spares_the_records_before_it(victim, changes, length):
    damaged = bytearray(victim)
    for at, value in changes:
        damaged[at % len(damaged)] = value

    found = list(parse_records(STREAM[1] + bytes(damaged[:length]), X86_64))

    assert found[0] == SampleRecord(1.0, 6)
