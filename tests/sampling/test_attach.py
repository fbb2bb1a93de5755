"""Sampling a process that runs already, and is nobody's child here."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.proc_stat import read_status
from hpctune.rank.spot_check import SpotCheck
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Hit, Probe, Sample
from tests.support.sampled import HeldJob, build, names, usual_sample

pytestmark = pytest.mark.needs("gcc")


def user_ticks(pid):
    return read_status(pid).user_ticks


def wait_for(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


@contextmanager
def stranger(*command):
    """Its parent has ended, and it has run for a while."""
    words = ["sh", "-c", 'BURN_S=100 "$@" >/dev/null & echo $!', "sh", *map(str, command)]
    pid = int(subprocess.check_output(words))
    try:
        wait_for(lambda: user_ticks(pid) > 3)
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)


def gather(sampler, kind, count):
    found = []
    wait_for(
        lambda: found.extend(e for e in sampler.wait(0, ()) if isinstance(e, kind)) or len(found) >= count
    )
    return found


def test_a_running_process_is_sampled_and_let_go_again_and_again():
    modules = Modules()
    with stranger(build("spin.c")) as pid:
        for _ in range(3):
            with closing(open_sampler("perf", pid, 200, modules, is_held=False)) as sampler:
                assert names(usual_sample(gather(sampler, Sample, 5)).frames) == ["main", "outer", "hot_a"]
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if "perf_event" in os.path.realpath(fd)]


def test_its_threads_are_found_and_can_be_probed():
    with (
        stranger(build("threads.c", "-pthread"), "orphan", 2) as pid,
        closing(open_sampler("perf", pid, 200, is_held=False)) as sampler,
    ):
        sample = usual_sample(gather(sampler, Sample, 20))
        assert names(sample.frames, "worker") == ["worker", "kernel"]
        if sampler.probe_slots:
            sampler.arm(pid, sample.tid, [Probe(sample.frames[-1].entry, 3)])
            assert {hit.tid for hit in gather(sampler, Hit, 3)} == {sample.tid}


def test_a_process_that_has_ended_gets_one_line():
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    with pytest.raises(HpctuneError, match="has ended"):
        open_sampler("perf", ended.pid, 50, is_held=False)


@pytest.mark.parametrize(("name", "wait_share"), [("hot_a", 0), ("MPI_Barrier", 1)])
def test_a_spot_check_tells_a_rank_that_waits_from_one_that_works(name, wait_share):
    with stranger(build("spin.c", f"-DHOT={name}")) as pid:
        check, until = SpotCheck(pid, Modules(), rate_hz=100), user_ticks(pid) + 15
        wait_for(lambda: check.collect() or user_ticks(pid) > until)
        profile = check.finish()
    busiest, _ = max(profile.stacks, key=lambda stack: stack[1])
    assert busiest == ("main", "outer", "[wait]" if wait_share else name)
    assert profile.wait_share == pytest.approx(wait_share, abs=0.2)


def test_a_visit_knows_an_interpreter_of_any_name(tmp_path):
    python = shutil.copy(sys.executable, tmp_path / "solver")
    with HeldJob(
        [python, "-c", "print(flush=True)\nwhile True: pass"], {"PYTHONHOME": sys.base_prefix}
    ) as job:
        job.release()
        job.hear()
        check, ticks = SpotCheck(job.pid, Modules()), read_status(job.pid).user_ticks
        job.until(lambda: read_status(job.pid).user_ticks > ticks + 20)
        assert check.finish().runs_python
