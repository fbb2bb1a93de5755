import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.policies.choose import make_policy
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Window
from hpctune.policies.q_learner import ACTIONS, STAY, QLearner, reward
from hpctune.simulation.node_model import GRID
from hpctune.simulation.scenario import Region
from hpctune.simulation.surfaces import dense_surface
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting
from tests.support.tuning import chosen, run

MIDDLE, BELOW = Setting(1900, 2100), Setting(1800, 2100)
DOWN, UP = ACTIONS.index((-1, 0)), ACTIONS.index((1, 0))
SOLVE = ("main", "solve")


def learner(grid=GRID, start=MIDDLE, **options):
    return QLearner(grid, PolicyOptions("paper", **options), start, random.Random(0))


def paper(stored=None, ranks=(0,), node_index=0, **options):
    return make_policy(PolicyOptions("paper", **options), GRID, NodeContext(node_index, 2, ranks), stored)


def visit(policy, rank=0, setting=None, **fields):
    setting = setting or policy.request(rank, SOLVE, 0)
    policy.observe(Window(rank, SOLVE, 1, 0.2, 1, sum(setting) / 100, setting, **fields))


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
    grid = Grid(GRID.core_mhz[:cores], GRID.uncore_mhz[:uncores])
    walker = learner(grid, grid.default)
    for energy_j in energies:
        before = walker.wanted
        walker.learn(before, energy_j)
        for old, new, axis in zip(before, walker.wanted, (grid.core_mhz, grid.uncore_mhz), strict=True):
            assert (new in axis and abs(new - old) <= 100) if axis else new is None


def test_it_settles_on_a_different_setting_for_each_kind_of_region():
    regions = Region("compute", (dense_surface(0),)), Region("memory", (dense_surface(1),))
    result = run(*regions, options={"name": "paper"}, noise=0.002)

    compute, memory = chosen(result).values()
    assert compute.core_mhz >= 2200 and compute.uncore_mhz <= 1500
    assert memory.core_mhz <= 1600 and 1800 <= memory.uncore_mhz <= 2300
    assert result.saving_percent > 10


def test_each_rank_has_its_own_learner_and_is_credited_for_what_was_applied():
    policy = paper(ranks=(0, 1))
    visit(policy, rank=0, setting=MIDDLE)
    visit(policy, rank=0, setting=BELOW, purity=0.2)

    assert policy.request(1, SOLVE, 0) == GRID.default
    assert [(m.rank, m.trail) for m in policy.outcome().maps] == [(0, [MIDDLE]), (1, [])]
    assert policy.request(0, None, 0) == Setting()


@pytest.mark.parametrize(
    ("restart", "resumes", "remembers"), [("discard", 0, 0), ("continue", 1, 1), ("reuse", 0, 1)]
)
def test_restart_modes(restart, resumes, remembers):
    first = paper()
    for _ in range(60):
        visit(first)
    last = first.request(0, SOLVE, 0)

    second = paper(first.export(), restart=restart)
    start = second.request(0, SOLVE, 0)
    visit(second)

    assert last != GRID.default
    assert start == (last if resumes else GRID.default)
    assert (len(second.export().q_maps[0].states) > 10) == remembers


def test_only_the_first_node_exports():
    policy = paper(node_index=1)
    visit(policy)

    assert policy.export() is None
