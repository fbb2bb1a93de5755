"""Short windows of whole cycles, and what they cost once the regions are known."""

import random

import pytest

from hpctune.model.plan import BEAT_S
from hpctune.rank.observer import until_beat_s
from hpctune.regions.cycles import find_cycle
from hpctune.regions.instructions import InstructionCounter
from hpctune.sampling.sampler import CounterReading
from tests.regions.scripted import START_S, Script


def steps(script, count, step_s=0.004, cycle=10, dear_s=0.012):
    for step in range(count):
        if cycle and step % cycle == 0:
            script.run("neighbours", dear_s)
        script.run("forces", step_s)


def settle(script, **shape):
    while script.now_s < START_S + 75:
        steps(script, 100, **shape)
    script.windows.clear()
    script.forget_costs()
    return script.now_s


def test_a_settled_loop_gives_unbroken_windows_of_whole_cycles_for_two_looks_a_second():
    script = Script()
    with script.call("run"):
        start_s = settle(script)
        steps(script, 14_000)
        windows, elapsed_s = script.windows["run"], script.now_s - start_s
    assert {(window.unit, window.work) for window in windows} == {("call of forces", 20)}
    assert [w.end_s - w.start_s for w in windows] == pytest.approx([0.104] * len(windows))
    assert [w.start_s for w in windows[1:]] == [w.end_s for w in windows[:-1]]
    assert len(windows) == pytest.approx(elapsed_s / 0.104, abs=5)
    assert max(script.delays_s) <= BEAT_S
    assert (script.looks, script.samples) == pytest.approx((2 * elapsed_s, elapsed_s), abs=4)
    assert script.hits < 0.14 * 14_000  # the rebuilds stand in for the steps


def test_a_rarer_callee_stands_in_only_while_it_keeps_its_ratio():
    script = Script()
    with script.call("run"):
        settle(script)
        steps(script, 8400, cycle=12)
        script.windows.clear()
        steps(script, 1200, cycle=12)
    windows = script.windows["run"]
    assert len(windows) > 40
    assert [(w.end_s - w.start_s) / w.work for w in windows] == pytest.approx([0.005] * len(windows))


@pytest.mark.parametrize("step_s", [0.0045, 0.02, 0.09])
def test_windows_follow_a_change_of_pace(step_s):
    script = Script()
    with script.call("run"):
        settle(script, step_s=0.014 if step_s < 0.01 else 0.004, cycle=0)
        steps(script, round(20 / step_s), step_s, cycle=0)
    last = script.windows["run"][-1]
    assert last.end_s > script.now_s - 1
    assert last.end_s - last.start_s == pytest.approx(0.1, rel=0.15)


def test_one_stall_does_not_start_the_learning_again():
    script = Script()
    with script.call("run"):
        settle(script)
        script.run("forces", 0.6)
        steps(script, 1000)
    assert {window.work for window in script.windows["run"]} == {20}
    assert script.hits < 150


def test_a_search_ends_although_the_counted_callee_fills_its_samples():
    script = Script()
    with script.call("run"):
        settle(script, cycle=0)
        for _ in range(400):
            script.run("forces", 0.004)
            script.run("output", 0.008)
        steps(script, 3000, cycle=0)
        assert script.rate_hz == 1


def test_sampling_picks_up_for_a_new_phase_and_slows_again():
    script = Script()
    with script.call("run"):
        settle(script)
    assert script.rate_hz == 1
    for _ in range(8):
        script.run("a", 0.3)
        script.run("b", 0.2)
    assert script.rate_hz == 50
    for _ in range(30):
        script.run("a", 0.3)
        script.run("b", 0.2)
    assert (script.regions, script.rate_hz) == ({("run",), ("a",), ("b",)}, 1)


@pytest.mark.parametrize("slots", [0, 4])
def test_two_python_functions_are_regions_within_five_visits_and_both_are_measured(slots):
    script = Script(slots)
    for _ in range(5):
        script.run("py_solve", 0.3)
        script.run("py_transform", 0.3)
    assert script.regions == {("py_solve",), ("py_transform",)}
    for _ in range(5):
        script.run("py_solve", 0.3)
        script.run("py_transform", 0.3)
    for name in "py_solve", "py_transform":
        lengths_s = [window.end_s - window.start_s for window in script.windows[name]]
        assert len(lengths_s) >= 3
        assert lengths_s == pytest.approx([0.3] * len(lengths_s), rel=0.1)


@pytest.mark.parametrize("cycle", [1, 7, 20, 100])
def test_a_cycle_is_found_among_a_busy_machines_delays_and_none_is_made_up(cycle):
    for seed in range(10):
        chance = random.Random(seed)
        gaps_s = [0.01 + 0.004 * (chance.random() < 0.15) + 0.03 * (n % cycle == 0) for n in range(600)]
        assert find_cycle(gaps_s, 0.1) == cycle


def test_a_shared_counter_is_scaled_by_its_share_of_each_stretch():
    counter = InstructionCounter()
    readings = [(0, 0, 0), (10_000, 10, 10), (10_050, 11, 10.5), (10_051, 12, 10.51)]
    assert [counter.work(CounterReading(*reading), 0.0) for reading in readings] == [None, 10_000, 100, None]


def test_instructions_in_waits_are_no_work():
    counter = InstructionCounter()
    counter.work(CounterReading(0, 0, 0), 0.0)
    for is_waiting in False, False, False, True:
        counter.add_sample(0.02, is_waiting)
    assert counter.work(CounterReading(1000, 1, 1), 0.0) == pytest.approx(750)


@pytest.mark.parametrize(("now_s", "wake_s"), [(0.0, 0.48), (0.47, 0.48), (0.481, 0.98), (0.99, 1.48)])
def test_watchers_wake_just_before_each_half_second_of_the_wall_clock(now_s, wake_s):
    assert now_s + until_beat_s(1_800_000_000 + now_s) == pytest.approx(wake_s, abs=1e-5)
