"""The program that `hpctune demo` tunes. It runs for the given seconds, and prints where it is."""

import hashlib
import sys
import time

from hpctune import marks

STEPS_PER_VISIT = 200
BUFFER_BYTES = 32 << 20
BLOCK_BYTES = 64 << 10


def compute_bound() -> None:
    """MD5 is one long chain of arithmetic, so a busy machine disturbs it less than Python's own loops."""
    state, block = hashlib.md5(usedforsecurity=False), bytes(BLOCK_BYTES)
    for _ in range(STEPS_PER_VISIT):
        for _ in range(100):
            state.update(block)
        marks.progress()


def memory_bound(source: bytes, target: memoryview) -> None:
    for _ in range(STEPS_PER_VISIT):
        for _ in range(4):
            target[:] = source
        marks.progress()


def train_memory_bound(seconds: float) -> None:
    """Stands for a host that spins while its GPUs work. The virtual node decides for how long."""
    state, block = hashlib.md5(usedforsecurity=False), bytes(BLOCK_BYTES)
    for _ in range(round(seconds)):
        print("training", flush=True)
        for _ in range(50):
            until_s = time.thread_time() + 0.02
            while time.thread_time() < until_s:
                state.update(block)
            marks.progress()


def main(seconds: float) -> None:
    source, target = b"x" * BUFFER_BYTES, memoryview(bytearray(BUFFER_BYTES))
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        print("compute-bound", flush=True)
        compute_bound()
        print("memory-bound", flush=True)
        memory_bound(source, target)


if __name__ == "__main__":
    (train_memory_bound if sys.argv[2:] else main)(float(sys.argv[1]))
