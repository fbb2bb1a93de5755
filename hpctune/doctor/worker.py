"""The two loads with which a node is probed: one waits for the cores, the other for memory.

It runs as a script, once for each CPU, and so imports nothing of hpctune's.
"""

import mmap
import os
import sys
from collections.abc import Callable
from itertools import cycle

Step = Callable[[], object]  # A step is a fixed piece of work, some tens of microseconds long.

SLICE_BYTES = 256 << 10


def compute_step(buffer_bytes: int) -> Step:
    return lambda: sum(range(2000))


def memory_step(buffer_bytes: int) -> Step:
    buffer = memoryview(bytearray(b"\1") * buffer_bytes)
    half = buffer_bytes // 2
    starts = cycle(range(0, half - SLICE_BYTES + 1, SLICE_BYTES))

    def step() -> None:
        start = next(starts)
        buffer[start : start + SLICE_BYTES] = buffer[half + start : half + start + SLICE_BYTES]

    return step


LOADS: dict[str, Callable[[int], Step]] = {"compute": compute_step, "memory": memory_step}


def work(load: str, cpu: int, buffer_bytes: int, slot: int, parent: int) -> None:
    """Counts its work in the file on standard input, for as long as its parent lives."""
    os.sched_setaffinity(0, {cpu})
    counts, step = memoryview(mmap.mmap(0, 0)).cast("q"), LOADS[load](buffer_bytes)
    while os.getppid() == parent:
        for _ in range(16):
            step()
        counts[slot] += 1


if __name__ == "__main__":
    work(sys.argv[1], *map(int, sys.argv[2:]))
