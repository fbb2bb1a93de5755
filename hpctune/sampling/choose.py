"""Opens the sampler that was asked for, or the best that the kernel allows."""

from pathlib import Path
from typing import Literal

from hpctune.model.errors import HpctuneError
from hpctune.sampling.perf.sampler import PerfSampler
from hpctune.sampling.sampler import Sampler


def open_sampler(
    kind: Literal["auto", "perf", "ptrace"], pid: int, rate_hz: float, cache_dir: Path | None
) -> Sampler:
    """`pid` is held before its exec. `cache_dir` is private to the user, and shared by a node's ranks."""
    if kind != "ptrace":
        try:
            return PerfSampler(pid, rate_hz, cache_dir)
        except HpctuneError:
            if kind == "perf":
                raise
    from hpctune.sampling.ptrace.sampler import PtraceSampler  # most jobs never pay for this import

    return PtraceSampler(pid, rate_hz, cache_dir)
