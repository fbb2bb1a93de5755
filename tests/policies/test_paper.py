import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.settings import Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.policies.q_learner import ACTIONS, STAY, QLearner, reward
from hpctune.simulation.node_model import GRID
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import dense_surface
from tests.support.tuning import SOLVE, DrivenNode, chosen, grid_of, run

MIDDLE, BELOW = Setting(core=1900, uncore=2100), Setting(core=1800, uncore=2100)
DOWN, UP = ACTIONS.index((-1, 0)), ACTIONS.index((1, 0))


def learner(grid=GRID, start=MIDDLE, **options):
    return QLearner(grid, PolicyOptions("paper", **options), start, random.Random(0))


def paper(**options):
    return DrivenNode(GRID, dense_surface(1), name="paper", **options)


def test_the_worked_step():
    walker = learner()
    walker.learn(MIDDLE, 110)
    walker.learn(BELOW, 90)

    assert reward(110, 90) == pytest.approx(0.2)
    assert walker.q_values(MIDDLE)[DOWN] == pytest.approx(0.02)


def test_measured_neighbours_feed_the_new_state():
    walker = learner()
    walker.learn(MIDDLE, 110)
    walker.learn(BELOW, 90)

    assert walker.q_values(BELOW)[UP] == pytest.approx(0.1 * (-0.2 + 0.5 * 0.02))


def test_only_staying_starts_below_zero():
    assert learner().q_values(MIDDLE) == [-0.1 if action == STAY else 0 for action in range(9)]


@pytest.mark.parametrize(("epsilon", "greedy_share"), [(0, 1), (0.25, 0.75 + 0.25 / 9), (1, 1 / 9)])
def test_epsilon_is_the_share_of_random_moves(epsilon, greedy_share):
    walker = learner(epsilon=epsilon, alpha=0)
    walker.q_values(MIDDLE)[DOWN] = 1
    moves = [walker.learn(MIDDLE, 100) or walker.wanted for _ in range(2000)]

    assert moves.count(BELOW) / 2000 == pytest.approx(greedy_share, abs=0.03)


@given(st.integers(0, 3), st.integers(0, 3), st.lists(st.floats(1e-6, 1e6), max_size=40))
def test_each_move_is_one_step_on_the_grid(cores, uncores, energies):
    grid = grid_of(core=range(1200, 1200 + 100 * cores, 100), uncore=range(1200, 1200 + 100 * uncores, 100))
    walker = learner(grid, grid.top)
    for energy_j in energies:
        before = walker.wanted
        walker.learn(before, energy_j)
        assert walker.wanted in grid.settings()
        assert all(abs(mhz - before[axis]) <= 100 for axis, mhz in walker.wanted.items())


def test_it_settles_on_a_different_setting_for_each_kind_of_region():
    regions = ModelledRegion("compute", (dense_surface(0),)), ModelledRegion("memory", (dense_surface(1),))
    result = run(*regions, options={"name": "paper"}, noise=0.002)

    compute, memory = chosen(result).values()
    assert compute["core"] >= 2200 and compute["uncore"] <= 1500
    assert memory["core"] <= 1600 and 1800 <= memory["uncore"] <= 2300
    assert result.saving_percent > 10


def test_each_rank_has_its_own_learner_and_is_credited_for_what_was_applied():
    node = paper(ranks=2)
    node.visit(30)

    first, second = node.results()[1].maps
    assert (first.rank, second.rank) == (0, 1)
    assert [s["core"] for s in first.trail] != [s["core"] for s in second.trail]
    assert [s["uncore"] for s in first.trail] == [s["uncore"] for s in second.trail]
    assert node.policy.request(0, None, 0) == Setting()


@pytest.mark.parametrize(
    ("restart", "resumes", "remembers"), [("discard", 0, 0), ("continue", 1, 1), ("reuse", 0, 1)]
)
def test_restart_modes(restart, resumes, remembers):
    first = paper()
    first.visit(60)
    last = first.policy.request(0, SOLVE, 0)

    second = paper(stored=[first.export()], restart=restart)
    start = second.policy.request(0, SOLVE, 0)
    second.visit()

    assert last != GRID.top
    assert start == (last if resumes else GRID.top)
    assert (len(second.export().q_maps[0].states) > 10) == remembers


def test_only_the_first_node_exports():
    assert make_policy(PolicyOptions("paper"), GRID, False, []).export() is None
