import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.agent.arbiter import Arbiter
from hpctune.agent.energy import EnergyLog
from hpctune.agent.overhead import Overhead
from hpctune.agent.ranks import RankState, Tally
from hpctune.hardware.control import take_control
from hpctune.hardware.meters import open_meters
from hpctune.protocol.messages import Costs
from hpctune.model.settings import Setting
from tests.support import fake_node


def rank(cpus, core_mhz=None, uncore_mhz=None):
    return RankState(0, cpus, 0, request=Setting(core_mhz, uncore_mhz))


def test_cores_follow_their_own_rank_and_shared_clocks_the_highest_request(tmp_path):
    node = fake_node.small(tmp_path, cpus=4)
    control = take_control(node.roots, None, notify=pytest.fail)
    arbiter = Arbiter(control)
    ranks = [rank([0], 1300, 1500), rank([1, 2], 2000, 1900), rank([2], 1600, 1600)]
    assert arbiter.apply(ranks) == [Setting(1300, 1900), Setting(2000, 1900), Setting(2000, 1900)]
    assert [node.core_cap(cpu) // 1000 for cpu in range(4)] == [1300, 2000, 2000, 3000]
    assert node.uncore_cap() == 1_900_000

    assert arbiter.apply([ranks[0], rank([3])]) == [Setting(1300, 2400), Setting(3000, 2400)]
    assert [node.core_cap(cpu) // 1000 for cpu in range(4)] == [1300, 3000, 3000, 3000]
    assert control.restore() == []


@given(st.lists(st.tuples(st.floats(0.01, 1), st.sampled_from([1200, 2400])), min_size=1, max_size=20))
def test_a_window_is_credited_to_the_setting_that_held_longest(spans):
    state, time_s, held_s = rank([0]), 0.0, {1200: 0.0, 2400: 0.0}
    for span_s, mhz in spans:
        state.applied.append((time_s, Setting(mhz)))
        time_s += span_s
        held_s[mhz] += span_s
    state.applied.append((time_s, Setting(1800)))  # after the window
    setting, purity = state.main_setting(0, time_s)
    assert held_s[setting.core_mhz] == pytest.approx(max(held_s.values()))
    assert purity == pytest.approx(max(held_s.values()) / time_s)
    assert state.main_setting(-1, time_s) is None


def test_a_windows_energy_has_the_offset_and_a_window_over_a_gap_has_none(tmp_path):
    node = fake_node.small(tmp_path)
    log = EnergyLog(open_meters(node.roots, lambda line: None), given_offset_w=70)
    for tenth in range(60):
        log.sample(tenth / 10)
        node.advance(0 if 30 <= tenth < 40 else 0.1)  # the counters stick for a second
        if tenth == 25:
            assert log.window_j(0.25, 2.25) == pytest.approx(2 * (110 + 70))
            assert [watts for _, _, name, watts in log.take_rows() if name == "package-0"] == pytest.approx(
                [100] * 25
            )
    assert log.window_j(2.5, 5.5) is None
    assert log.window_j(4.5, 5.5) == pytest.approx(110 + 70)


def test_ranks_share_out_the_nodes_energy():
    tally, ranks = Tally(), [rank([0]), rank([1])]
    ranks[0].region, ranks[1].region = ("a",), ("b",)
    for state in ranks:
        tally.book(state, 10, 1000, sharers=2)
    assert [(r.path, r.time_s, r.energy_j) for r in tally.regions(ranks, metered=True)] == [
        (("a",), 5, 500),
        (("b",), 5, 500),
    ]


@pytest.mark.parametrize(("queued_s", "share"), [(0.0, 0.001), (0.1, 0.011), (5.0, 0.051), (None, 0.051)])
def test_cpu_time_on_a_spare_core_does_not_count_as_slowdown(queued_s, share):
    overhead = Overhead()
    overhead.add(0, Costs(10, 0.2, 0.01, queued_s), agent_cpu_s=0.3, elapsed_s=10, simulated_s=0)
    assert overhead.time_share == pytest.approx(share)
    assert overhead.cpu_percent(0.3) == pytest.approx(5)


def test_the_waiting_that_stands_for_a_lower_frequency_is_not_overhead():
    overhead = Overhead()
    for turn in 1, 2:
        overhead.add(0, Costs(10 * turn, 0.2 * turn, 0, 0.6), 0.3 * turn, 10 * turn, simulated_s=0.5 * turn)
    assert overhead.time_share == pytest.approx(0.01)
