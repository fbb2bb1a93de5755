"""What this machine's hardware breakpoints can do, found by trying them."""

import ctypes
import os
import time
from contextlib import ExitStack, closing, suppress

from hpctune.sampling.machine import Machine
from hpctune.sampling.memory import libc
from hpctune.sampling.perf.events import breakpoint_event

_MOST_SLOTS = 16
_TRIAL_HITS = 15
_USUAL_HIT_COST_S = 20e-6


def count_slots(machine: Machine) -> int:
    """On the caller's own thread, so that the job is not interrupted."""
    slots = 0
    with ExitStack() as opened, suppress(OSError):
        while slots < _MOST_SLOTS:
            opened.enter_context(closing(breakpoint_event(machine, 0, slots + 1 << 12)))
            slots += 1
    return slots


def measure_hit_cost_s(machine: Machine) -> float:
    """On the caller's own thread. A virtual machine makes a hit many times as costly."""
    address = ctypes.cast(libc.getppid, ctypes.c_void_p).value or 0
    with suppress(OSError), closing(breakpoint_event(machine, 0, address)) as event:
        event.allow(_TRIAL_HITS)
        times_s = []
        for _ in range(_TRIAL_HITS):
            started_s = time.perf_counter()
            os.getppid()
            times_s.append(time.perf_counter() - started_s)
        return sorted(times_s)[_TRIAL_HITS // 2]
    return _USUAL_HIT_COST_S
