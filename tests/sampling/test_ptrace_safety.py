"""The job survives whatever happens to the ptrace sampler."""

import ctypes
import os
import random
import signal
import time

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.sampler import Sample
from tests.support.sampled import HeldJob, SampledJob, build, names, samples_of, usual_sample

pytestmark = pytest.mark.needs("gcc")


@pytest.fixture
def job():
    with SampledJob("ptrace", [build("steps.c")], rate_hz=1000) as job:
        job.hear()
        job.until(lambda: job.found(Sample))
        yield job


def test_no_queued_signal_is_lost(job):
    for _ in range(200):
        os.kill(job.pid, signal.SIGRTMIN)
        job.pause(0.001)

    assert job.ask(0) == "200"


def test_the_jobs_own_sigtrap_reaches_it(job):
    assert job.ask("trap") == "1"


def test_a_fatal_signal_gives_its_usual_status(job):
    os.kill(job.pid, signal.SIGTERM)

    assert job.finish() == -signal.SIGTERM


def test_a_stopped_job_stays_stopped_until_it_is_continued(job):
    os.kill(job.pid, signal.SIGSTOP)
    job.until(lambda: job.task_status("State") == "T")
    job.events.clear()

    job.pause(0.2)
    assert (job.task_status("State"), job.events) == ("T", [])

    os.kill(job.pid, signal.SIGCONT)
    job.until(lambda: job.found(Sample))
    assert job.finish() == 0


def test_sigkill_of_the_watcher_at_random_moments_leaves_the_job_running_free():
    chance = random.Random(2)
    with HeldJob([build("steps.c")]) as job:
        job.release()
        job.hear()
        for _ in range(20):
            began, tell_began = os.pipe()
            if (watcher := os.fork()) == 0:
                try:
                    os.write(tell_began, b"x")
                    while True:  # each of these stops the job once
                        open_sampler("ptrace", job.pid, 100).close()
                finally:
                    os._exit(1)
            os.close(tell_began)
            assert os.read(began, 1)
            time.sleep(chance.uniform(0, 0.01))
            os.kill(watcher, signal.SIGKILL)
            assert os.waitpid(watcher, 0)[1] == signal.SIGKILL
            os.close(began)

        assert job.task_status("TracerPid") == "0"
        assert (job.ask(100), job.finish()) == ("0", 0)


def test_a_sleeping_thread_is_not_woken(job):
    sampler, job.sampler = job.sampler, None  # a stop just as it enters the call is another matter
    job.ask("epoll")
    job.until(lambda: job.task_status("State") == "S")
    job.pause(0.02)
    sleeps = job.task_status("voluntary_ctxt_switches")

    job.sampler = sampler
    job.pause(0.1)

    assert job.task_status("voluntary_ctxt_switches") == sleeps
    assert (job.ask(5), job.finish()) == ("0", 0)


def test_processes_that_end_around_their_samples_are_left_to_their_parent():
    script = f"for i in $(seq 30); do BURN_S=0.025 {build('spin.c')} || exit 1; done; exit 7"
    with SampledJob("ptrace", ["sh", "-c", script], rate_hz=1000) as job:
        assert job.finish() == 7


def test_a_job_that_is_being_debugged_gets_one_line():
    seize = 0x4206
    with HeldJob(["true"]) as job:
        assert ctypes.CDLL(None).ptrace(seize, job.pid, None, None) == 0
        with pytest.raises(HpctuneError, match=r"^ptrace is not available .*debugger"):
            open_sampler("ptrace", job.pid, 100, None)


def test_time_in_a_process_that_cannot_be_traced_is_shown_as_such():
    samples = samples_of("ptrace", [build("spin.c")], env={"TRACE_ME": "1"})

    assert names(usual_sample(samples).frames) == ["[spin: ptrace refused]"]
