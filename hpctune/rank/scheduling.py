"""What the scheduler shows of a rank's threads: how long they waited, and where they run."""

import contextlib
import os
from collections.abc import Iterable

from hpctune.sampling.threads import scheduled_s

MAX_THREADS = 4096


class QueuedTime:
    """The time that threads were ready to run and had no CPU. hpctune can have taken no more from them."""

    def __init__(self) -> None:
        self._totals_s: dict[int, float] = {}

    def take_s(self, pid: int, tids: set[int]) -> float | None:
        """Since this was last asked. None if none of the threads is left."""
        schedules = {tid: scheduled_s(pid, tid) for tid in tids}
        totals_s = {tid: queued_s for tid, (ran_s, queued_s) in schedules.items() if ran_s}
        if not totals_s:
            return None
        queued_s = sum(total_s - self._totals_s.get(tid, 0.0) for tid, total_s in totals_s.items())
        self._totals_s = totals_s if len(self._totals_s) > MAX_THREADS else self._totals_s | totals_s
        return queued_s


def bound_cpus(tids: Iterable[int]) -> frozenset[int]:
    """Those on which any of the threads may run. Threads that have ended are passed over."""
    cpus: set[int] = set()
    for tid in tids:
        with contextlib.suppress(OSError):
            cpus |= os.sched_getaffinity(tid)
    return frozenset(cpus)
