import random

import pytest

from hpctune.analysis.verdict import decide
from hpctune.model.account import Estimate, Saving


def saving(percent, margin, slowdown=2.0):
    pace = Estimate(slowdown, slowdown - 1, slowdown + 1)
    return Saving(Estimate(percent, percent - margin, percent + margin), pace, None)


@pytest.mark.parametrize(
    ("figures", "action", "reason"),
    [
        ((saving(6, 2), 100), "keep", "6.0% of the energy (95% interval 4.0 to 8.0%), and the job took 2.0%"),
        ((saving(6, 2, -0.3), 100), "keep", "took no longer"),
        ((saving(-4, 0.1), 100, 4.0), "drop", "used 4.0% more energy (95% interval 3.9 to 4.1%)"),
        ((saving(-4, 0.1), 100, 4.0), "drop", "its own work took 4.0%"),
        ((saving(-2, 1), 100, 0.2), "drop", "lower clocks that it tried"),
        ((saving(-2, 1), 15, 0.2), "undecided", "too short"),
        ((saving(0, 0.5), 100), "drop", "even at best it saved under 1%"),
        ((saving(0, 0.5), 10), "undecided", "too short"),
        ((saving(0.4, 0.2, 4.5), 100), "drop", "under 1.5% of the energy, and the job took 4.5% longer"),
        ((saving(1.1, 0.9, 4.5), 100), "undecided", "may not be worth it"),
        ((saving(3, 1, 4.5), 100), "keep", "saved 3.0%"),
        ((saving(2, 3), 100), "undecided", "too uncertain"),
        ((None, 5), "undecided", "too little"),
        ((None, 0), "untuned", "no clock"),
    ],
)
def test_the_verdict_follows_from_the_figures(figures, action, reason):
    verdict = decide(*figures)
    assert verdict.action == action and reason in verdict.reason
    assert (verdict.needs_s is not None) == (action == "undecided")


@pytest.mark.parametrize(("overhead_percent", "action"), [(1, "drop"), (9, "undecided")])
def test_a_short_run_far_over_its_limit_is_dropped_unless_overhead_explains_it(overhead_percent, action):
    assert decide(saving(3, 1, 12), 30, overhead_percent, bound_percent=5).action == action


def test_an_interval_twice_too_wide_needs_four_times_the_run():
    assert 300 <= decide(saving(2, 4), 100).needs_s <= 360


@pytest.mark.parametrize(
    ("figures", "action"),
    [(saving(3, 1, 12), "drop"), (saving(20, 1, 12), "drop"), (saving(20, 1, 5.4), "undecided")],
)
def test_a_broken_bound_comes_first_and_is_never_a_keep(figures, action):
    verdict = decide(figures, 100, bound_percent=5)
    assert verdict.action == action
    assert verdict.reason.startswith(f"the job took {figures.slowdown.percent:.1f}% longer")
    assert "over its limit of 5%" in verdict.reason


def test_honest_intervals_give_few_wrong_verdicts():
    chance, wrong, decided = random.Random(0), 0, 0
    for _ in range(4000):
        truth, margin = chance.uniform(-3, 6), chance.uniform(0.3, 5)
        action = decide(saving(chance.gauss(truth, margin / 2), margin), chance.uniform(10, 600)).action
        wrong += (action == "keep" and truth < 0) or (action == "drop" and truth > 2)
        decided += action != "undecided"
    assert wrong < 0.01 * decided and decided > 2000
