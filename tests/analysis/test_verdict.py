import random

import pytest

from hpctune.analysis.verdict import decide
from hpctune.model.account import Estimate, Saving


def saving(percent, margin, slowdown=2.0):
    return Saving(Estimate(percent, percent - margin, percent + margin), Estimate(slowdown, 0, 4), None)


@pytest.mark.parametrize(
    ("figures", "action", "reason"),
    [
        ((saving(6, 2), 100), "keep", "6.0% of the energy (95% interval 4.0 to 8.0%), and the job took 2.0%"),
        ((saving(6, 2, -0.3), 100), "keep", "took no longer"),
        ((saving(-4, 0.1), 20, 4.0, 0.0), "drop", "wasted 4.0% of the energy (95% interval 3.9 to 4.1%)"),
        ((saving(-4, 0.1), 20, 4.0, 5.0), "drop", "its own work took 4.0%"),
        ((saving(-2, 1), 100, 0.2), "drop", "lower clocks that it tried"),
        ((saving(-2, 1), 20, 0.2, 8.0), "undecided", "while learning"),
        ((saving(0, 0.5), 100, 0.2, 0.3), "drop", "even at best"),
        ((saving(0, 0.5), 10, 0.2, 0.3), "undecided", "cannot be told"),
        ((saving(0, 0.5), 100, 0.2, 6.0), "undecided", "cannot be told"),
        ((saving(2, 3), 100), "undecided", "cannot be told"),
        ((None, 5), "undecided", "too little"),
        ((None, 0), "untuned", "no clock"),
    ],
)
def test_the_verdict_follows_from_the_figures(figures, action, reason):
    verdict = decide(*figures)
    assert verdict.action == action and reason in verdict.reason
    assert (verdict.needs_s is not None) == (action == "undecided")


def test_an_interval_twice_too_wide_needs_four_times_the_run():
    assert 300 <= decide(saving(2, 4), 100).needs_s <= 360
    assert decide(saving(2, 4), 100, 0.0, 8.0).needs_s <= 60  # what is learned will save more from here on


def test_honest_intervals_give_few_wrong_verdicts():
    chance, wrong, decided = random.Random(0), 0, 0
    for _ in range(4000):
        truth, margin = chance.uniform(-3, 6), chance.uniform(0.3, 5)
        action = decide(saving(chance.gauss(truth, margin / 2), margin), chance.uniform(10, 600)).action
        wrong += (action == "keep" and truth < 0) or (action == "drop" and truth > 2)
        decided += action != "undecided"
    assert wrong < 0.01 * decided and decided > 2000
