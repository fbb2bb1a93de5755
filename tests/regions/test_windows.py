"""Short windows, what they held, and what they cost once the regions are known."""

import random

import pytest

from hpctune.model.plan import BEAT_S
from hpctune.rank.observer import until_beat_s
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


def assert_unbroken(windows):
    assert [w.start_s for w in windows[1:]] == [w.end_s for w in windows[:-1]]


def assert_explained(windows, step_s, dear_s):
    lengths_s = [w.end_s - w.start_s for w in windows]
    assert lengths_s == pytest.approx([w.work * step_s + w.extra_calls * dear_s for w in windows])


def test_a_settled_loop_gives_unbroken_short_windows_for_two_looks_a_second():
    script = Script()
    with script.call("run"):
        start_s = settle(script)
        steps(script, 14_000)
        windows, elapsed_s = script.windows["run"], script.now_s - start_s
    assert {(window.unit, window.work) for window in windows} == {("call of forces", 25)}
    assert_explained(windows, 0.004, 0.012)
    assert_unbroken(windows)
    assert len(windows) == pytest.approx(14_000 / 25, abs=5)
    assert max(script.delays_s) <= BEAT_S
    assert (script.looks, script.samples) == pytest.approx((2 * elapsed_s, elapsed_s), abs=4)


def test_every_window_is_right_when_the_rebuilds_change_their_period():
    script = Script()
    with script.call("run"):
        settle(script)
        steps(script, 1200, cycle=12)
        steps(script, 1200, cycle=40)
    assert len(script.windows["run"]) > 90
    assert_explained(script.windows["run"], 0.004, 0.012)


@pytest.mark.parametrize("seed", range(4))
def test_rebuilds_at_random_are_found_behind_heavier_callees_of_every_step(seed):
    script, chance = Script(), random.Random(seed)
    with script.call("run"):
        for _ in range(2500):
            with script.call("step"):
                for part in range(4):
                    script.run(f"forces_{part}", 0.003)
                if chance.random() < 0.05:
                    script.run("rebuild", 0.02)
    windows = script.windows["run"]
    assert_unbroken(windows)
    assert_explained([window for window in windows if window.start_s > START_S + 8], 0.012, 0.02)


@pytest.mark.parametrize(("long_s", "odds"), [(0.4, 0.007), (0.4, 0.03), (4, 0.001), (15, 0.001)])
def test_rare_long_steps_neither_restart_the_counting_nor_lose_time(long_s, odds):
    script, chance = Script(), random.Random(3)
    with script.call("run"):
        for step in range(8000):
            script.run("step", long_s if step > 300 and chance.random() < odds else 0.012)
        end_s = script.now_s
        steps(script, 1, step_s=0.5, cycle=0)
    windows = script.windows["run"]
    assert windows[0].start_s < START_S + 3 and windows[-1].end_s > end_s - 0.1
    assert max(w.end_s - w.start_s for w in windows) > long_s
    assert {window.work for window in windows} == {8}
    assert_unbroken(windows)


def test_a_callee_is_counted_again_after_a_long_pause():
    script = Script()
    with script.call("run"):
        steps(script, 2000, cycle=0)
        script.work(20)
        steps(script, 3000, cycle=0)
    assert script.windows["run"][-1].end_s > script.now_s - 1


@pytest.mark.parametrize("step_s", [0.0045, 0.02, 0.09])
def test_windows_follow_a_change_of_pace(step_s):
    script = Script()
    with script.call("run"):
        settle(script, step_s=0.014 if step_s < 0.01 else 0.004, cycle=0)
        steps(script, round(20 / step_s), step_s, cycle=0)
    last = script.windows["run"][-1]
    assert last.end_s > script.now_s - 1
    assert last.end_s - last.start_s == pytest.approx(0.1, rel=0.15)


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
