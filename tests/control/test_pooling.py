import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.control.pooling import MAX_ROUND_TRIP_S, Pool
from hpctune.model.plan import BEAT_S, Down, Message, Plan, Report


def follower_after(ahead_s, ways_s):
    """A second node whose clock is that far ahead, after round trips that took these times up and down."""
    leader, follower = Pool(0), Pool(1)
    for pool in leader, follower:
        pool.place([0, 1])
    for beat, (up_s, down_s) in enumerate(ways_s):
        now_s = beat * BEAT_S
        (up,) = follower.pass_up(Report(), now_s + ahead_s)
        leader.receive(Message(1, up.body, now_s + ahead_s, now_s + up_s), now_s + BEAT_S)
        leader.latest = Down(Plan(now_s, 0, []), [])
        (down,) = leader.pass_down()
        follower.receive(Message(0, down.body, now_s, now_s + down_s + ahead_s), now_s + BEAT_S + ahead_s)
    return follower


@pytest.mark.parametrize("ahead_s", [-3600, -0.2, 0, 0.02, 0.2, 3600])
def test_the_offset_between_clocks_is_measured_though_most_messages_are_late(ahead_s):
    follower = follower_after(ahead_s, [(0.4, 0.001), (0.001, 0.3), (0.2, 0.2)])

    assert follower.plan_offset_s == pytest.approx(ahead_s, abs=1e-6)


@given(
    st.floats(-1e4, 1e4), st.lists(st.tuples(st.floats(0, 0.05), st.floats(0, 0.05)), min_size=1, max_size=9)
)
def test_a_node_follows_no_plan_unless_it_knows_the_offset_closely(ahead_s, ways_s):
    follower = follower_after(ahead_s, ways_s)

    assert follower.latest is None or abs(follower.plan_offset_s - ahead_s) <= MAX_ROUND_TRIP_S / 2 + 1e-9
