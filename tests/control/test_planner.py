"""The lengths of slots and rounds, and what a job does with a debt."""

from statistics import median
from types import SimpleNamespace

import pytest

from hpctune.control.account.job import Account
from hpctune.control.account.region import BOUND_SIGMAS, Loss
from hpctune.control.budget import Budget
from hpctune.control.planner import Planner
from hpctune.model.plan import JobState
from hpctune.model.settings import Setting, WorstCase
from hpctune.simulation.cluster import ModelledNode
from tests.support.tuning import SOLVE, coarse, region, run

SHORT_STEPS = region(0.7, visit_s=1, window_s=0.05)


@pytest.fixture
def rounds(monkeypatch):
    planned, plan = [], Planner.next_round

    def next_round(*arguments):
        planned.append(plan(*arguments))
        return planned[-1]

    monkeypatch.setattr(Planner, "next_round", next_round)
    return planned


def test_a_noisy_job_gets_short_slots_after_its_first_minute_and_rounds_of_a_bounded_size(rounds):
    run(SHORT_STEPS, turns=330, noise=0.08)

    assert {each.slot_s for each in rounds if each.start_s < 59} == {0.2}
    assert min(each.slot_s for each in rounds) < 0.12
    assert max(each.slot_count for each in rounds) == 300


def test_knobs_that_are_slow_to_write_get_longer_slots(rounds, monkeypatch):
    tell = ModelledNode.tell

    def slowly(node, news, now_s):
        node.control.switched_at(-1.0, -0.99)
        return tell(node, news, now_s)

    monkeypatch.setattr(ModelledNode, "tell", slowly)
    run(SHORT_STEPS, turns=80, noise=0.08)

    assert [each.slot_s for each in rounds[1:]] == pytest.approx([0.4] * (len(rounds) - 1))


def test_a_job_that_waits_for_its_budget_is_not_planned_at_every_beat(rounds):
    run(SHORT_STEPS, turns=30, start_up_s=2.0)

    idle_s = [each.end_s - each.start_s for each in rounds if each.start_s < 15 and not each.probe_slots]
    assert median(idle_s) == pytest.approx(1.8)


def budget_in_debt(debt_s, std_s, base_loss):
    """Of a job of 1,000 s in one region, whose base is known to lose that share of the time."""
    account = Account(5)
    lost = Loss(1000 * account.max_loss + debt_s - BOUND_SIGMAS * std_s, std_s**2, 0, 300)
    account.losses, account.recent_shares = lambda: [lost], lambda: [{SOLVE: 1.0}]
    account.regions[SOLVE] = SimpleNamespace(forecast=lambda setting, worst: Loss(base_loss, 0, 0, worst))
    return Budget(account, coarse(0).grid, JobState(1000, 1000, 0, 0, 0, 0, 0, WorstCase(), False))


@pytest.mark.parametrize(
    ("debt_s", "std_s", "base_loss", "is_allowed"),
    [
        (1, 4, 0.04, True),
        (1, 4, 0.047, False),
        (1, 0.3, 0.04, False),
        (1, 0.3, 0.01, True),
        (5, 20, 0.04, False),
    ],
)
def test_a_debt_is_paid_off_slowly_only_where_it_is_mostly_luck(debt_s, std_s, base_loss, is_allowed):
    budget = budget_in_debt(debt_s, std_s, base_loss)

    assert (budget.room_s({SOLVE: Setting(core=1800, uncore=3000)}, 30) >= 0) == is_allowed
