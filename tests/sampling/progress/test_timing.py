import bisect
import itertools
import random
import statistics

import pytest

from hpctune.sampling.progress.cycles import Cycles
from hpctune.sampling.progress.step_total import StepTotal
from hpctune.sampling.progress.timing import CountReading, StepTimer

WINDOW_S = 0.125


def follow(steps_s, jump=1, is_known=True, delay_s=lambda: 0.0001):
    """The timer's stretches, the steps' true times, and the readings a second."""
    times_s = list(itertools.accumulate(steps_s, initial=100.0))
    timer, now_s, stretches, readings = StepTimer(WINDOW_S, steps_s[0] if is_known else 0), 100.0, [], 0
    while now_s < times_s[-1]:
        total = jump * bisect.bisect(times_s, now_s)
        stretches += filter(None, [timer.add(CountReading(total, now_s, now_s + 1e-5))])
        now_s, readings = now_s + timer.wait_s(now_s) + delay_s(), readings + 1
    return stretches, times_s, readings / (now_s - 100)


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("step_s", [0.0003, 0.004, 0.03, 0.11, 0.7, 5.0])
def test_windows_hold_whole_steps_and_cost_few_readings(step_s, is_known):
    draw = random.Random(1)
    steps_s = [step_s * draw.uniform(0.99, 1.01) for _ in range(max(40, round(10 / step_s)))]
    jump = 1 if is_known else 50
    stretches, times_s, readings_hz = follow(steps_s, jump, is_known)
    assert all(one.end_s == other.start_s for one, other in itertools.pairwise(stretches))
    assert stretches[-1].end_s - stretches[0].start_s > 0.85 * (times_s[-1] - 100)
    errors = [(each.end_s - each.start_s) * jump / each.work / step_s - 1 for each in stretches]
    assert statistics.pstdev(errors) < 0.012 and max(map(abs, errors)) < 0.03
    assert statistics.median(each.end_s - each.start_s for each in stretches) < 1.5 * max(WINDOW_S, step_s)
    assert readings_hz < 100


def test_a_slowdown_shows_in_full_and_a_rare_long_step_is_not_lost():
    steps_s = [0.02] * 200 + [0.022] * 200 + [1.5] + [0.02] * 200
    stretches, times_s, _ = follow(steps_s)

    def pace_s(since_s, until_s):
        inside = [each for each in stretches if since_s <= each.start_s and each.end_s <= until_s]
        return sum(each.end_s - each.start_s for each in inside) / sum(each.work for each in inside)

    assert pace_s(times_s[200], times_s[400]) / pace_s(0, times_s[200]) == pytest.approx(1.1, abs=0.003)
    assert pace_s(0, times_s[-1]) == pytest.approx(statistics.mean(steps_s), rel=0.01)
    after = [each for each in stretches if each.start_s > times_s[401] - 0.01]
    assert all((each.end_s - each.start_s) / each.work == pytest.approx(0.02, rel=0.02) for each in after)


def test_late_readings_lengthen_windows_but_do_not_bend_them():
    draw = random.Random(2)
    stretches, _, _ = follow([0.05] * 600, delay_s=lambda: draw.choice([0.0001, 0.0001, 0.003, 0.03]))
    assert len(stretches) > 40
    assert all((each.end_s - each.start_s) / each.work == pytest.approx(0.05, rel=0.04) for each in stretches)


@pytest.mark.parametrize(
    ("cycle", "quick_s", "wait_s"), [(10, 0.0003, 0.2), (50, 0.004, 0.6), (7, 0.002, 0.05)]
)
def test_a_loop_that_runs_ahead_of_its_device_is_cut_into_whole_cycles(cycle, quick_s, wait_s):
    times_s = list(itertools.accumulate(([quick_s] * (cycle - 1) + [wait_s]) * 200, initial=100.0))
    step_s = (times_s[-1] - 100) / (len(times_s) - 1)
    cycles, timer, now_s, paces_s = Cycles(step_s), StepTimer(WINDOW_S, step_s), 100.0, []
    while now_s < times_s[-1]:
        value = bisect.bisect(times_s, now_s)
        if cycles.add(value, now_s):
            timer, paces_s = StepTimer(WINDOW_S, cycles.steps * step_s), []
        if stretch := timer.add(CountReading(cycles.whole(value), now_s, now_s + 1e-5)):
            paces_s.append((stretch.end_s - stretch.start_s) / stretch.work)
        now_s += timer.wait_s(now_s) + 0.0001
    assert len(paces_s) > 30 and paces_s == pytest.approx([step_s] * len(paces_s), rel=0.02)


@pytest.mark.parametrize("first", [0, -100])
def test_steps_add_up_over_epochs(first):
    """From Python 3.12 on, a range's position counts up to zero."""
    total = StepTotal(0.01)
    for epoch in range(10):
        for step in range(4 + epoch, 100, 13):
            total.add(first + step, epoch + step / 100, moving_since_s=epoch)
        total.end_run(epoch + (step + 13) / 100)
    assert total.steps == pytest.approx(1000, rel=0.02)


@pytest.mark.parametrize(("left", "steps"), [(7, 100), (50, 55)], ids=["completed", "broken off"])
def test_a_range_that_had_time_to_end_counts_in_full(left, steps):
    total = StepTotal(0.01)
    total.add(-100, 0.0, moving_since_s=0.0)
    total.add(-left, 1.0, moving_since_s=0.0)
    total.end_run(1.1)
    assert total.steps == steps


def test_a_variables_last_steps_are_estimated_until_it_comes_back():
    total = StepTotal(0.01)
    total.add(100, 1.0, moving_since_s=0.5)
    total.lose_sight(1.2)
    assert total.steps == 110
    total.add(104, 3.0, moving_since_s=2.9)
    assert total.steps == 104
