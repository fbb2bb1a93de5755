"""Keeps every CPU of this process busy with one load."""

import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from hpctune.doctor import worker
from hpctune.model.errors import HpctuneError

# Together the workers' buffers must be several times the last-level cache.
NODE_BUFFER_BYTES, MIN_BUFFER_BYTES = 512 << 20, 32 << 20
COUNT_STRIDE = 16  # This keeps each worker's 8-byte count on a cache line of its own.


@contextmanager
def running(load: str) -> Iterator[Callable[[], float | None]]:
    """Gives a function for the work done so far, which is None until every worker has begun."""
    cpus = sorted(os.sched_getaffinity(0))
    buffer_bytes = max(NODE_BUFFER_BYTES // len(cpus), MIN_BUFFER_BYTES)
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryFile() as shared, ExitStack() as stack:
        shared.truncate(len(cpus) * COUNT_STRIDE * 8)
        counts = memoryview(mmap.mmap(shared.fileno(), 0)).cast("q")
        for index, cpu in enumerate(cpus):
            arguments = map(str, (load, cpu, buffer_bytes, index * COUNT_STRIDE, os.getpid()))
            command = [sys.executable, "-I", "-S", worker.__file__, *arguments]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=shared, process_group=0)))
            stack.callback(workers[-1].kill)

        def work_done() -> float | None:
            if any(process.poll() is not None for process in workers):
                raise HpctuneError("a load process died: give the job about 64 MB of memory for each CPU.")
            done = counts[::COUNT_STRIDE].tolist()
            return sum(done) if all(done) else None

        yield work_done
