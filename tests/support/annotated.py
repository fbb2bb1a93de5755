"""Runs a real program under the annotated sampler."""

from collections import Counter

from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.python.interpreter import find_interpreter, mapped_interpreter
from hpctune.sampling.sampler import Sample
from tests.support.sampled import SampledJob, names

RATE_HZ = 250


class AnnotatedJob(SampledJob):
    def __init__(self, *command, kind="auto"):
        super().__init__(kind, [str(word) for word in command], rate_hz=RATE_HZ)
        self.sampler = AnnotatingSampler(self.sampler)


def samples_of(*command, kind="auto"):
    """All the samples of a program that ends by itself."""
    with AnnotatedJob(*command, kind=kind) as job:
        assert job.finish() == 0
        return job.found(Sample)


def paths_to(samples, name):
    """How often each chain of names leads to a function, from `main` on where there is one."""
    chains = (names(sample.frames) for sample in samples)
    return Counter(tuple(chain[: chain.index(name) + 1]) for chain in chains if name in chain)


def interpreter_of(pid):
    modules = Modules()
    return find_interpreter(pid, mapped_interpreter(pid, modules, set()), modules)
