"""Threads and processes by the dozen, at a bounded cost."""

import os
import resource
import shutil
import time
from pathlib import Path

import pytest

from hpctune.proc_stat import read_status
from hpctune.sampling.checks import SampleChecks
from hpctune.sampling.perf.thread_events import ring_size
from hpctune.sampling.sampler import Frame, Sample
from tests.support.jobs import as_json, run, wrap
from tests.support.sampled import SampledJob, build, names, samples_of, time_in, usual_sample

pytestmark = pytest.mark.needs("gcc")
both_samplers = pytest.mark.parametrize("kind", ["perf", "ptrace"])


@both_samplers
def test_openmp_stacks_of_the_main_thread_and_a_worker(kind):
    samples = samples_of(kind, [build("team.c", "-fopenmp")], env={"OMP_NUM_THREADS": "2"})

    working = [sample for sample in samples if "share" in names(sample.frames)]
    main = usual_sample([sample for sample in working if sample.tid == sample.pid])
    worker = usual_sample([sample for sample in working if sample.tid != sample.pid])
    assert names(main.frames) == ["main", "solve", "GOMP_parallel", "solve._omp_fn.0", "share"]
    assert names(worker.frames)[-2:] == ["solve._omp_fn.0", "share"]
    assert worker.complete


@both_samplers
def test_many_threads_are_weighted_in_full_from_few_samples_and_descriptors(kind):
    def cpu_s():
        return sum(map(int, Path(f"/proc/{job.pid}/stat").read_text().split()[13:15])) / os.sysconf(
            "SC_CLK_TCK"
        )

    command, descriptors = [build("team.c", "-fopenmp")], len(os.listdir("/proc/self/fd"))
    with SampledJob(kind, command, env={"OMP_NUM_THREADS": "16", "BURN_S": "1000"}, rate_hz=100) as job:
        job.until(lambda: len({sample.tid for sample in job.found(Sample)}) > 4)
        job.events.clear()
        before_s = cpu_s()
        job.until(lambda: cpu_s() > before_s + 2 and len(job.found(Sample)) > 40)
        used_s, samples = cpu_s() - before_s, job.found(Sample)

        assert len(os.listdir("/proc/self/fd")) - descriptors < 30
    assert 0.5 < time_in(samples, "share") / used_s < 2
    assert len(samples) < 1.5 * 2 * 100 * (samples[-1].time_s - samples[0].time_s)


@both_samplers
@pytest.mark.parametrize(("shape", "threads"), [("spin", 256), ("bursts", 16), ("bursts", 256)])
def test_hundreds_of_threads_or_short_bursts_give_samples_or_the_cause(kind, shape, threads):
    def has_samples_or_cause():
        notices.extend(checks.notices(time.monotonic(), 50))
        return time_in(job.found(Sample), "kernel") > 0 or (kind == "ptrace" and notices)

    command = ["nice", "-n", "19", build("threads.c", "-pthread"), shape, str(threads)]
    with SampledJob(kind, command, rate_hz=50) as job:
        checks, notices = SampleChecks(job.pid, kind, time.monotonic()), []
        job.hear()
        job.until(has_samples_or_cause)
    assert time_in(job.found(Sample), "kernel") > 0 or "threads that are running" in notices[0].line


def test_too_few_samples_and_stacks_without_callers_are_explained():
    with SampledJob("perf", [build("threads.c", "-pthread"), "spin", "9"]) as job:
        job.until(lambda: read_status(job.pid).user_ticks > 30)
        starved, served = (SampleChecks(job.pid, "perf", 0) for _ in range(2))
        for _ in range(50):
            served.add(Sample(0, job.pid, job.pid, 0.02, (Frame("f", "libbare.so"),), complete=False))
        (few,), (cut_off,) = starved.notices(1, 50), served.notices(1, 50)
    assert "spread over 10 threads" in few.line
    assert "above libbare.so" in cut_off.line


def test_a_watcher_that_got_no_cpu_says_so_even_after_the_job(monkeypatch):
    monkeypatch.setattr("hpctune.sampling.threads.read_task_file", lambda *_: b"90000000 4900000000 7")
    (notice,) = SampleChecks(2**22 + 1, "perf", 0).notices(5, 50)
    assert "no CPU time" in notice.line


@both_samplers
def test_more_processes_than_lasting_seats_are_all_sampled(kind):
    script = f"for i in 1 2 3 4 5 6; do {build('steps.c')} <&3 >/dev/null & done 3<&0; wait"
    with SampledJob(kind, ["sh", "-c", script]) as job:
        job.until(lambda: len({s.pid for s in job.found(Sample) if names(s.frames) == ["main"]}) == 6)

        assert job.finish() == 0


@both_samplers
def test_closing_gives_back_every_descriptor(kind):
    program, before = build("spin.c"), set(os.listdir("/proc/self/fd"))

    samples_of(kind, ["sh", "-c", f"{program}; true"])

    assert set(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("limit_kib", [0, 64, 8192])
def test_a_ranks_rings_fit_its_share_of_locked_memory(limit_kib, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit_kib << 10, limit_kib << 10))
    monkeypatch.setattr("mmap.PAGESIZE", 4096)

    assert ring_size(7) >= 32 << 10
    assert 7 * (ring_size(7) + 3 * 4096) <= 516 + limit_kib << 10


@pytest.mark.parametrize("kind", ["perf", "proc"])
@pytest.mark.parametrize("detach", ["", "setsid"])
def test_a_worker_that_has_lost_its_parent_is_sampled_but_not_another_ranks(kind, detach):
    start = f"{detach} {build('steps.c')} <&3 >/dev/null &"
    script = f"exec 3<&0; read line; (PMIX_RANK=1 {start}); ({start} echo $!); read line"
    with SampledJob(kind, ["sh", "-c", script], {"PMIX_RANK": "0"}) as job:
        sampler, job.sampler = job.sampler, None  # so that the worker's parent is gone before it is seen
        worker = int(job.ask(""))
        job.sampler = sampler
        job.until(lambda: sum(sample.pid == worker for sample in job.found(Sample)) > 10)

        assert {sample.pid for sample in job.found(Sample)} <= {job.pid, worker}
        job.finish()


@pytest.mark.needs("setpriv")
def test_a_program_that_its_user_may_not_read_is_named_as_the_cause(tmp_path):
    program = shutil.copy(build("spin.c"), tmp_path / "licensed")
    program.chmod(0o111)
    without_rights = ["setpriv", "--bounding-set", "-all", "--inh-caps", "-all"] if os.geteuid() == 0 else []

    run(
        *without_rights,
        *wrap(tmp_path / "r", "--policy", "monitor"),
        program,
        env=os.environ | {"BURN_S": "2.2"},
    )

    (line,) = [line for line in as_json("report", tmp_path / "r")["notices"] if "samples" in line]
    assert "the kernel refuses to sample licensed" in line
