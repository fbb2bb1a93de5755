"""Small pieces of learning, for the tests of how they are merged and stored."""

from hpctune.model.settings import Setting
from hpctune.store.learned.records import Case, RegionMemory, StoredEvidence


def memory(mhz=1800, log_time=-3.0, log_watts=5.0, path=("main",), unit="visit", **more):
    """One setting, with a precision of 100."""
    setting, evidence = Setting(core=mhz), StoredEvidence([100.0], [2.0])
    return RegionMemory(path, setting, (log_time, log_watts), unit, [setting], evidence, evidence, **more)


def run_of(*memories, name="input 1", runs=1, **more):
    return Case(name, memories=list(memories), runs=runs, **more)
