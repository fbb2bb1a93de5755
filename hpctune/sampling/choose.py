"""Opens the sampler that was asked for, or the best one that leaves the job's threads alone."""

from typing import Literal

from hpctune.model.errors import HpctuneError
from hpctune.sampling.modules import Modules
from hpctune.sampling.perf.sampler import PerfSampler
from hpctune.sampling.proc import ProcSampler
from hpctune.sampling.sampler import Sampler


def open_sampler(
    kind: Literal["auto", "perf", "proc", "ptrace"],
    pid: int,
    rate_hz: float,
    modules: Modules | None = None,
    *,
    is_held: bool = True,
) -> Sampler:
    """`pid` is held before its exec, or else is any running process of this user, which Yama allows to perf
    events only. Samplers that share `modules` read each file once."""
    modules = modules or Modules()
    if kind == "proc":
        return ProcSampler(pid, rate_hz, modules)
    if kind == "ptrace":
        from hpctune.sampling.ptrace import PtraceSampler  # Most jobs never pay for this import.

        return PtraceSampler(pid, rate_hz, modules)
    try:
        return PerfSampler(pid, rate_hz, modules, is_held=is_held)
    except HpctuneError as refusal:
        if kind == "perf":
            raise
        loss = (
            "only Python functions and marks can be profiled, and other programs are tuned only with "
            f"--progress, since {refusal}"
        )
        return ProcSampler(pid, rate_hz, modules, loss)
