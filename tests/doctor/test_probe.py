"""Probe and sweep on a node whose speed and power follow the strict kernel's limits, in simulated time."""

import csv
import os
from contextlib import contextmanager

import pytest
from pytest import approx

from hpctune.doctor.bench import Bench
from hpctune.doctor.probe import probe_checks, probe_node
from hpctune.doctor.sweep import sweep_node
from hpctune.hardware.meters import open_meters
from hpctune.hardware.session.acquisition import take_knobs
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_node import FakeNode

CPU = min(os.sched_getaffinity(0))


class World:
    def __init__(self, folder, monkeypatch):
        self.now_s, self.work, self.load = 0.0, 1.0, "compute"
        self.node = FakeNode(folder).cpus(CPU + 1).policy(list(range(CPU + 1)), 1000000, 3000000)
        self.node.uncore(lowest=1200000, highest=2400000).rapl("0", "package-0", self.watts).rapl(
            "0:0", "dram", 10
        )
        self.kernel = FakeKernel(self.node, monkeypatch, delay_s=0.003, clock=lambda: self.now_s)
        self.meter_follows = True

    def ghz(self):
        policy = self.kernel.policies[0]
        if policy.due_s is not None and self.now_s >= policy.due_s:
            policy.apply()
        return policy.limit["max"] / 1e6 if policy.obeys else 3.0

    def watts(self):
        return 20 * self.ghz() + 10 * self.node.uncore_cap() / 1e6 if self.meter_follows else 80

    def speed(self):
        return self.ghz() if self.load == "compute" else self.node.uncore_cap() / 1e6

    def sleep(self, seconds):
        self.now_s += seconds
        self.work += seconds * self.speed()
        self.node.advance(seconds)

    def step(self):
        self.now_s += 0.0006 / self.speed()

    @contextmanager
    def run_load(self, load):
        self.load = load
        yield lambda: self.work

    @contextmanager
    def bench(self):
        held, meters = (
            take_knobs(self.node.roots, None, print),
            open_meters(self.node.roots, print),
        )
        yield Bench(
            held, meters, "model", lambda: self.now_s, self.sleep, self.run_load, lambda name: self.step
        )
        self.kernel.delay_s = 0
        self.kernel.settle()
        assert held.restore() == []


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


def test_a_probe_measures_the_effect_and_the_delay_within_its_time(world):
    with world.bench() as bench:
        result = probe_node(bench, 60)
    core, uncore = result.axes
    assert result.passed and 54 < world.now_s < 60
    assert (core.speed_ratio, core.power_ratio) == approx((1 / 3, 54 / 94))
    assert (uncore.speed_ratio, uncore.power_ratio) == approx((1 / 2, 82 / 94))
    assert (core.switch_down_ms, core.switch_up_ms, uncore.switch_down_ms) == approx((3, 3, 0), abs=0.7)
    assert [check.status for check in probe_checks(result)] == ["ok", "ok"]


@pytest.mark.parametrize(("fault", "words"), [("knob", "no clear effect"), ("meter", "meters do not follow")])
def test_a_probe_fails_a_knob_or_meter_that_does_nothing(world, fault, words):
    world.kernel.policies[0].obeys, world.meter_follows = fault != "knob", fault != "meter"
    with world.bench() as bench:
        result = probe_node(bench, 10)
    assert not result.passed and words in next(probe_checks(result)).summary


def test_a_sweep_gives_time_and_energy_for_equal_work(world, tmp_path):
    with world.bench() as bench:
        sweep_node(bench, tmp_path / "table.csv", [], 30, 2, print)
    with open(tmp_path / "table.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * 2 * 5 * 4 and {row["energy_scope"] for row in rows} == {"package"}
    work = {}
    for row in rows:
        core_ghz, uncore_ghz, time_s = (
            int(row["core_mhz"]) / 1e3,
            int(row["uncore_mhz"]) / 1e3,
            float(row["time_s"]),
        )
        done = time_s * (core_ghz if row["workload"] == "compute" else uncore_ghz)
        assert done == approx(work.setdefault(row["workload"], done), rel=1e-4)
        assert float(row["energy_j"]) / time_s == approx(20 * core_ghz + 10 * uncore_ghz, rel=1e-4)
