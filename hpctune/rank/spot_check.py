"""A look of a second or two at a rank that nobody observes: its profile and its share of waiting."""

from collections import defaultdict
from typing import NamedTuple

from hpctune.model.settings import CallPath
from hpctune.regions.tree import CallTree
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.python.merge import interpreter_module, merge
from hpctune.sampling.sampler import Sample

RATE_HZ = 20.0  # A ring holds 16 samples, so `collect` is due twice a second.


class RankProfile(NamedTuple):
    stacks: list[tuple[CallPath, float]]  # CPU time by call path; none from a rank that sleeps
    wait_share: float
    runs_python: bool  # then its stacks lack the Python functions, which can be read only at the instant


class SpotCheck:
    """Sets no probes, and never wakes its owner. Raises HpctuneError where the process cannot be sampled."""

    def __init__(self, pid: int, modules: Modules, rate_hz: float = RATE_HZ) -> None:
        self._sampler = open_sampler("perf", pid, rate_hz, modules, is_held=False)
        self._tree = CallTree()
        self._times_s: dict[CallPath, float] = defaultdict(float)
        self._waited_s = 0.0
        self._runs_python = False

    def collect(self) -> None:
        for sample in self._sampler.wait(0, ()):
            if isinstance(sample, Sample):
                frames, complete = sample.frames, sample.complete
                if interpreter_module(frames):
                    self._runs_python = True
                    frames, complete = merge(frames, complete, [[]]).frames, True
                stack = self._tree.locate(frames, complete)
                self._times_s[stack.calls[-1].path] += sample.weight_s
                if stack.waiting:
                    self._waited_s += sample.weight_s

    def finish(self) -> RankProfile:
        try:
            self.collect()
        finally:
            self._sampler.close()
        wait_share = self._waited_s / (sum(self._times_s.values()) or 1)
        return RankProfile(list(self._times_s.items()), wait_share, self._runs_python)
