import pytest

from hpctune.agent.serving import EARLY_S
from hpctune.control.pooling import Pool
from hpctune.model.plan import BEAT_S, Down, Message, Plan

LEADER_WALL_S, OWN_WALL_S = 1000.0, 700.0


def plan_error_s(ages_s, clock_ahead_s=0.0):
    """How late a second node follows plans that it reads at these true ages."""
    pool = Pool(1, OWN_WALL_S + clock_ahead_s)
    pool.place([0, 1])
    for beat, age_s in enumerate(ages_s):
        down = Down(LEADER_WALL_S, Plan(beat * BEAT_S, 0, []), [])
        pool.receive(Message(0, down), down.plan.written_s + age_s + LEADER_WALL_S - OWN_WALL_S)
    return pool.plan_offset_s - (LEADER_WALL_S - OWN_WALL_S)


@pytest.mark.parametrize("ages_s", [[BEAT_S] * 3, [0.001] * 3, [BEAT_S, -EARLY_S, BEAT_S]])
def test_nodes_whose_clocks_agree_switch_together_though_agents_wake_before_the_beat(ages_s):
    assert plan_error_s(ages_s) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("clock_ahead_s", [-3600, -2, 2, 3600])
def test_a_node_with_a_wrong_clock_takes_its_time_from_the_plans(clock_ahead_s):
    assert plan_error_s([2 * BEAT_S, BEAT_S], clock_ahead_s) == pytest.approx(0, abs=1e-6)
