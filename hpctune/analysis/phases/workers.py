"""Spreads work on nodes over as many processes as there are cores and memory for."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from hpctune.model.errors import HpctuneError

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_ITEMS_FOR_WORKERS = 16  # Fewer are done before the workers have started.
ITEMS_AT_ONCE = 4
WORKER_BYTES = 400 << 20  # the most that a node of any length takes
MEMORY_SHARE = 0.5  # of what is free: a login node has other users

_work: Callable[[Any], Any]


def map_in_workers(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    workers = worker_count(len(items), len(os.sched_getaffinity(0)), free_bytes())
    if workers < 2:
        with threadpool_limits(1):
            return list(map(work, items))
    try:
        with ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (work,)) as pool:
            return list(pool.map(_do_work, items, chunksize=ITEMS_AT_ONCE))
    except BrokenProcessPool as error:
        raise HpctuneError(
            "a worker process was killed, perhaps for lack of memory: "
            "give --node, or use one core with `taskset -c 0`."
        ) from error


def worker_count(items: int, cores: int, free: int) -> int:
    if items < MIN_ITEMS_FOR_WORKERS:
        return 1
    return max(1, min(cores, items // ITEMS_AT_ONCE, int(MEMORY_SHARE * free) // WORKER_BYTES))


def free_bytes(root: Path = Path("/")) -> int:
    """The machine's available memory, or the limit of a control group around this process if that is less."""
    limits = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/meminfo").read_text().splitlines()
        limits += [int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:")]
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controller else "memory.max"
            for folder in (own, *own.parents) if controller in ("", "memory") else ():
                with contextlib.suppress(OSError, ValueError):  # With no limit, the file holds "max".
                    limits.append(int((root / "sys/fs/cgroup" / controller / folder / name).read_text()))
    return min(limits, default=0)


def _start_worker(work: Callable[[Any], Any]) -> None:
    """The work may hold a model of several megabytes, so it is sent once and not with each item."""
    global _work
    _work = work
    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Only the parent reports an interruption.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _do_work(item: Any) -> Any:
    return _work(item)
