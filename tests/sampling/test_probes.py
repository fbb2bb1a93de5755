"""Probes count exactly, keep to their limit, and wake the watcher only when urgent."""

import select
import time

import pytest

from hpctune.sampling.sampler import Exec, Hit, Probe, Sample
from tests.support.sampled import SampledJob, build, names

pytestmark = pytest.mark.needs("gcc")


class Steps(SampledJob):
    def __init__(self):
        super().__init__("perf", [build("steps.c")], rate_hz=100)
        self.region, self.step = (int(word, 16) for word in self.hear().split())
        self.settle()

    def settle(self):
        """All earlier hits have been read once two later samples have."""
        now_s = time.monotonic()
        self.until(lambda: sum(sample.time_s > now_s for sample in self.found(Sample)) >= 2)

    def arm(self, *probes):
        self.sampler.arm(self.pid, self.pid, probes)
        self.settle()

    def hits_during(self, steps):
        self.events.clear()
        self.ask(steps)
        self.settle()
        return self.found(Hit)


@pytest.fixture
def job():
    with Steps() as job:
        if not job.sampler.probe_slots:
            pytest.skip("no hardware breakpoints")
        yield job


def test_every_entry_is_counted_and_timed(job):
    job.arm(Probe(job.step, 1000), Probe(job.region, 1000))
    before_s = time.monotonic()

    hits = job.hits_during(200)

    assert [hit.address for hit in hits] == [job.region] + [job.step] * 200
    assert all(before_s < hit.time_s < time.monotonic() and hit.tid == job.pid for hit in hits)


def test_a_batch_reports_only_its_last_hit_and_wakes_nobody(job):
    job.arm(Probe(job.step, 1000, batch=10))
    assert [hit.calls for hit in job.hits_during(45)] == [0, 10, 10, 10]

    job.tell(20)
    started_s = time.monotonic()
    job.sampler.wait(0.15, [])
    assert time.monotonic() - started_s >= 0.15


def test_a_sample_holds_an_address_in_its_innermost_function(job):
    placed = [sample for sample in job.found(Sample) if sample.frames and sample.frames[-1].entry]

    assert placed
    assert all(0 <= sample.address - sample.frames[-1].entry < 1 << 16 for sample in placed)


def test_a_hit_has_a_cost(job):
    assert 1e-7 < job.sampler.hit_cost_s < 0.01


def test_a_probe_goes_quiet_at_its_limit_until_it_is_topped_up(job):
    for _ in range(3):
        job.arm(Probe(job.step, 10))
        assert len(job.hits_during(50)) == 10
    assert job.hits_during(50) == []


def test_a_top_up_restores_the_limit_and_no_more(job):
    job.arm(Probe(job.step, 10))
    assert len(job.hits_during(4)) == 4

    job.arm(Probe(job.step, 10))
    job.arm(Probe(job.step, 10))

    assert len(job.hits_during(50)) == 10


def test_a_top_up_that_comes_too_late_does_not_leave_the_probe_dead(job):
    job.arm(Probe(job.step, 10))
    job.hits_during(4)
    job.tell(50)
    assert job.stdout in select.select([job.stdout], [], [], 60)[0]
    job.arm(Probe(job.step, 10))  # before the sampler has seen that the allowance ran out
    job.hear()

    job.arm(Probe(job.step, 10))

    assert len(job.hits_during(50)) == 10


def test_no_hit_is_lost_while_other_probes_come_and_go(job):
    counter = Probe(job.step, 5000)
    job.arm(counter)
    job.events.clear()

    for round in range(20):
        job.tell(30)
        job.sampler.arm(job.pid, job.pid, [Probe(job.region, 5), counter][round % 2 :])
        job.hear()
    job.settle()

    assert sum(hit.address == job.step for hit in job.found(Hit)) == 600


def test_an_urgent_hit_ends_the_wait_and_its_frame_shows_where_the_call_returns(job):
    job.arm(Probe(job.region, 1, urgent=True))
    job.tell(1)
    started_s = time.monotonic()

    (entered,) = [event for event in job.sampler.wait(60, []) if isinstance(event, Hit)]
    assert time.monotonic() - started_s < 30
    assert (names(entered.frames), entered.complete) == (["main", "region"], True)
    assert entered.frames[-1].entry == job.region

    job.hear()
    job.arm(Probe(entered.frames[-1].return_address, 5, urgent=True))
    assert [names(hit.frames) for hit in job.hits_during(3)] == [["main"]]


def test_other_hits_and_samples_do_not_end_the_wait(job):
    job.arm(Probe(job.step, 100))
    job.tell(20)
    started_s = time.monotonic()

    job.sampler.wait(0.15, [])

    assert time.monotonic() - started_s >= 0.15


def test_samples_end_the_wait_on_request(job):
    job.sampler.set_rate(50)
    job.sampler.wake_on_samples(True)
    job.pause(0)

    assert min(len(job.sampler.wait(60, [])) for _ in range(8)) == 1


def test_an_exec_is_reported_and_voids_the_probes(job):
    job.arm(Probe(job.step, 1000))
    job.events.clear()

    _, job.step = (int(word, 16) for word in job.ask("exec").split())
    job.settle()

    assert [event.pid for event in job.found(Exec)] == [job.pid]
    assert job.hits_during(5) == []
    job.arm(Probe(job.step, 1000))
    assert len(job.hits_during(5)) == 5


def test_bad_probes_and_ended_threads_harm_nothing(job):
    job.arm(Probe(2**64 - 4096, 5))
    job.arm(*[Probe(job.step + 4096 * slot, 5) for slot in range(20)])
    assert len(job.hits_during(3)) == 3
    assert job.finish() == 0

    job.sampler.arm(job.pid, job.pid, [Probe(job.region, 5)])

    assert job.sampler.wait(0.02, []) == []
