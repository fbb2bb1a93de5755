"""The job survives whatever happens to the ptrace sampler."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.sampler import Hit, Probe, Sample
from hpctune.sampling.threads import child_ids
from tests.support import deny_perf
from tests.support.sampled import HeldJob, SampledJob, build, names, samples_of, usual_sample

pytestmark = pytest.mark.needs("gcc")
ENDLESS = 10**9


def step_address(job):
    return int(job.hear().split()[1], 16)


def arm_and_await_hits(job, address):
    if not job.sampler.probe_slots:
        pytest.skip("no hardware breakpoints")
    job.events.clear()
    job.until(lambda: job.sampler.arm(job.pid, job.pid, [Probe(address, ENDLESS)]) or job.found(Hit))


@contextmanager
def stepping_job():
    with HeldJob([build("steps.c")]) as job:
        job.release()
        address = step_address(job)
        job.ask("forever")
        yield job, address


@pytest.fixture
def armed_job():
    with SampledJob("ptrace", [build("steps.c")]) as job:
        job.step = step_address(job)
        job.ask("forever")
        arm_and_await_hits(job, job.step)
        yield job


@pytest.mark.parametrize("is_armed", [False, True])
def test_no_queued_signal_is_lost(armed_job, is_armed):
    job = armed_job
    if not is_armed:
        job.sampler.arm(job.pid, job.pid, [])

    for _ in range(200):
        os.kill(job.pid, signal.SIGRTMIN)
        job.pause(0.001)

    assert job.ask(0) == "200"


def test_the_tracers_cpu_time_is_told(armed_job):
    before_s = armed_job.sampler.helper_cpu_s()

    armed_job.ask(100)

    assert 0 < before_s < armed_job.sampler.helper_cpu_s()


def test_the_jobs_own_sigtrap_reaches_it(armed_job):
    assert armed_job.ask("trap") == "1"


def test_a_fatal_signal_gives_its_usual_status(armed_job):
    os.kill(armed_job.pid, signal.SIGTERM)

    assert armed_job.finish() == -signal.SIGTERM


def test_a_stopped_job_stays_stopped_until_it_is_continued(armed_job):
    job = armed_job
    os.kill(job.pid, signal.SIGSTOP)
    job.until(lambda: job.task_status("State") == "T")
    job.pause(0.05)
    job.events.clear()

    job.pause(0.2)
    assert (job.task_status("State"), job.events) == ("T", [])

    os.kill(job.pid, signal.SIGCONT)
    job.until(lambda: job.found(Hit))
    # A sample at a probe is dropped, and this job is nearly always there.
    job.sampler.arm(job.pid, job.pid, [])
    job.until(lambda: job.found(Sample))
    assert job.finish() == 0


def test_ending_at_random_moments_leaves_the_job_running_free():
    chance = random.Random(1)
    with stepping_job() as (job, address):
        for _ in range(50):
            sampler = open_sampler("ptrace", job.pid, 500, None, ptrace_probes=True)
            sampler.arm(job.pid, job.pid, [Probe(address, chance.choice([3, ENDLESS]))])
            sampler.wait(chance.uniform(0, 0.01), [])
            sampler.close()
            job.until(lambda: job.task_status("TracerPid") == "0")

            assert job.task_status("State") not in "TtZ"
        assert (job.ask(100), job.finish()) == ("0", 0)


def test_sigkill_of_the_watchers_process_group_leaves_the_job_unharmed():
    chance = random.Random(2)
    with stepping_job() as (job, address):
        for _ in range(10):
            armed, tell_armed = os.pipe()
            if (watcher := os.fork()) == 0:
                try:
                    os.setpgid(0, 0)
                    sampler = open_sampler("ptrace", job.pid, 100, None, ptrace_probes=True)
                    sampler.arm(job.pid, job.pid, [Probe(address, ENDLESS)])
                    while True:
                        if (
                            any(isinstance(event, Hit) for event in sampler.wait(0.002, []))
                            or not sampler.probe_slots
                        ):
                            os.write(tell_armed, b"x")
                finally:
                    os._exit(1)
            os.close(tell_armed)
            assert os.read(armed, 1)
            time.sleep(chance.uniform(0, 0.005))
            os.killpg(watcher, signal.SIGKILL)
            os.waitpid(watcher, 0)
            os.close(armed)
            job.until(lambda: job.task_status("TracerPid") == "0")

        assert (job.ask(100), job.finish()) == ("0", 0)


def test_by_default_no_probe_is_armed_and_the_job_outlives_a_killed_tracer():
    with stepping_job() as (job, address):
        before = set(child_ids(os.getpid(), os.getpid()))
        sampler = open_sampler("ptrace", job.pid, 100)
        (tracer,) = set(child_ids(os.getpid(), os.getpid())) - before
        sampler.arm(job.pid, job.pid, [Probe(address, ENDLESS, urgent=True)])
        events = []
        job.until(lambda: events.extend(sampler.wait(0.02, [])) or len(events) > 5)

        os.kill(tracer, signal.SIGKILL)  # and nobody clears up after it
        os.waitpid(tracer, 0)

        assert (job.ask(100), job.finish()) == ("0", 0)
        assert {type(event) for event in events} == {Sample}
        sampler.close()


def test_the_watcher_clears_the_breakpoints_of_a_killed_tracer(armed_job):
    job = armed_job
    tracer = 0

    def is_armed_and_idle():
        """The tracer lets go of a job whenever it has no breakpoint in it."""
        nonlocal tracer
        job.ask("forever")
        arm_and_await_hits(job, job.step)
        job.ask(0)  # so that no hit comes before the watcher can act
        tracer = int(job.task_status("TracerPid"))
        return tracer > 0  # a kill of 0 would end the test run's own process group

    job.until(is_armed_and_idle)
    os.kill(tracer, signal.SIGKILL)
    with pytest.raises(HpctuneError, match="tracer was killed"):
        job.sampler.wait(60, [])
    job.stop_sampling()

    assert (job.ask(100), job.finish()) == ("0", 0)


def test_a_watcher_that_hangs_does_not_hold_up_the_job(armed_job):
    job, sampler = armed_job, armed_job.sampler
    sampler.arm(job.pid, job.pid, [Probe(job.step, ENDLESS, urgent=True)])
    job.sampler = None  # nobody reads what the tracer sends
    try:
        assert job.ask(150) == "0"
    finally:
        sampler.close()


def test_a_sleeping_thread_is_not_woken(armed_job):
    job = armed_job
    job.sampler.set_rate(0.01)  # a stop just as it enters the call is another matter
    job.ask(20)
    job.pause(0.05)
    job.ask("epoll")
    job.until(lambda: job.task_status("State") == "S")
    job.pause(0.02)
    sleeps = job.task_status("voluntary_ctxt_switches")

    job.sampler.set_rate(100)
    job.sampler.arm(job.pid, job.pid, [])
    job.pause(0.1)

    assert job.task_status("voluntary_ctxt_switches") == sleeps
    assert (job.ask(5), job.finish()) == ("0", 0)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 can have the call repeated")
def test_neither_an_ignored_signal_nor_letting_go_makes_epoll_wait_fail(armed_job):
    job = armed_job
    job.ask("epoll")
    job.until(lambda: job.task_status("State") == "S")

    os.kill(job.pid, signal.SIGWINCH)
    job.pause(0.05)
    job.stop_sampling()

    assert (job.ask(5), job.finish()) == ("0", 0)


def test_a_job_that_ignores_sigtrap_is_never_armed():
    with SampledJob("ptrace", ["sh", "-c", f"trap '' TRAP; exec {build('steps.c')}"]) as job:
        address = step_address(job)
        job.ask("forever")
        job.events.clear()
        job.until(
            lambda: job.sampler.arm(job.pid, job.pid, [Probe(address, 5)]) or len(job.found(Sample)) > 5
        )

        assert job.found(Hit) == []
        assert int(job.task_status("SigIgn"), 16) >> signal.SIGTRAP - 1 & 1


def test_a_job_that_is_being_debugged_gets_one_line():
    seize = 0x4206
    with HeldJob(["true"]) as job:
        assert ctypes.CDLL(None).ptrace(seize, job.pid, None, None) == 0
        with pytest.raises(HpctuneError, match=r"^ptrace is not available .*debugger"):
            open_sampler("ptrace", job.pid, 100, None)


def test_time_in_a_process_that_cannot_be_traced_is_shown_as_such():
    samples = samples_of("ptrace", [build("spin.c")], env={"TRACE_ME": "1"})

    assert names(usual_sample(samples).frames) == ["[spin: ptrace refused]"]


CHOOSE = """
import sys
sys.path.insert(0, sys.argv[1])
from hpctune.model.errors import HpctuneError
from tests.support.sampled import *
with SampledJob("auto", [sys.argv[2]]) as job:
    print(job.finish(), job.sampler.name, *names(usual_sample(job.found(Sample)).frames))
try:
    SampledJob("perf", ["true"])
except HpctuneError as error:
    print(error)
print(sorted({"numpy", "pyarrow", "rich", "typer", "elftools"} & set(sys.modules)))
"""


def test_ptrace_is_chosen_where_perf_events_are_denied():
    command = [*deny_perf.PREFIX, sys.executable, "-c", CHOOSE, Path(__file__).parents[2], build("spin.c")]

    chosen, refusal, heavy_imports = subprocess.check_output(command, text=True).splitlines()

    assert chosen == "0 ptrace main outer hot_a"
    assert "perf_event_paranoid=2" in refusal
    assert heavy_imports == "[]"
