"""Opens the sampler that was asked for, or the best that the kernel allows."""

from typing import Literal

from hpctune.model.errors import HpctuneError
from hpctune.sampling.modules import Modules
from hpctune.sampling.perf.sampler import PerfSampler
from hpctune.sampling.sampler import Sampler


def open_sampler(
    kind: Literal["auto", "perf", "ptrace"],
    pid: int,
    rate_hz: float,
    modules: Modules | None = None,
    *,
    is_held: bool = True,
    ptrace_probes: bool = False,
) -> Sampler:
    """`pid` is held before its exec, or else is any running process of this user, which Yama allows to perf
    events only. Samplers that share `modules` read each file once."""
    modules = modules or Modules()
    if kind != "ptrace":
        try:
            return PerfSampler(pid, rate_hz, modules, is_held=is_held)
        except HpctuneError:
            if kind == "perf":
                raise
    from hpctune.sampling.ptrace.sampler import PtraceSampler  # most jobs never pay for this import

    return PtraceSampler(pid, rate_hz, modules, uses_probes=ptrace_probes)
