"""A power cap on simulated nodes. The truth comes from the simulator, never from the control core."""

import dataclasses
import math
import random

import pytest

from hpctune.control.cap.compliance import Compliance
from hpctune.control.cap.planner import CapPlanner
from hpctune.control.cap.sharing import Sharing
from hpctune.model.cap import Needs
from hpctune.model.plan import parent_of
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.oracle import least_slowdown_percent, least_time_s
from hpctune.simulation.scenario import Episodes, Fault, ModelledRegion
from hpctune.simulation.surfaces import Surface, dense_surface, gpu_surface
from tests.support.tuning import chosen, coarse, favourite, region, run, troubled_job


def loop(memory_share, **fields):
    return ModelledRegion("loop", (dense_surface(memory_share),), window_s=0.25, **fields)


def capped(watts, *regions, policy="guarded", **conditions):
    return run(*regions, options={"power_cap_w": watts, "name": policy}, **{"noise": 0.01} | conditions)


def test_the_best_clocks_may_mix_two_settings():
    """A third of the work at 1 s and 200 W, and the rest at 2 s and 75 W, is 5/3 s at 100 W."""
    assert least_time_s([[(1, 200), (2, 150)]], 100) == pytest.approx(5 / 3)
    assert least_time_s([[(1, 200), (2, 150)]], 70) is None


@pytest.mark.parametrize(("memory_share", "watts", "spared"), [(0, 180, "uncore"), (1, 220, "core")])
def test_the_clock_that_the_code_can_spare_gives_way(memory_share, watts, spared):
    result = capped(watts, loop(memory_share), turns=360)
    assert result.power.share_over(watts) == 0 and 0.99 * watts < result.power.mean_w <= watts
    assert result.slowdown_percent < least_slowdown_percent([loop(memory_share)], watts) + 3
    assert favourite(result.seconds_at[0])[spared] <= 1400 and chosen(result)["loop"][spared] <= 1400
    claim = result.reported.slowdown
    assert claim.low - 1 < result.slowdown_percent < claim.high + 1
    (record,) = result.cap_records
    assert record.watts == watts and record.over_s == 0
    assert record.energy_j / record.capped_s == pytest.approx(result.power.mean_w, rel=1e-3)


@pytest.mark.parametrize("found_after_s", [0, math.inf], ids=["with regions", "with no measure of work"])
def test_the_cap_holds_from_the_start_and_when_the_phase_changes(found_after_s):
    changing = loop(0, episodes=Episodes(dense_surface(1), period_s=26))
    result = capped(215, changing, turns=200, found_after_s=found_after_s)
    assert result.power.window_means_w(since_s=2).max() < 1.02 * 215
    assert result.power.mean_w > 0.96 * 215
    if found_after_s:
        assert result.reported is None


def test_a_cap_holds_on_gpus_whose_clocks_and_meters_are_late():
    gpus = ModelledRegion("train", (gpu_surface(0.4),), window_s=0.25)
    result = capped(640, gpus, turns=120, meter_tick_s=0.1)
    assert result.power.share_over(640) == 0 and result.power.mean_w > 0.96 * 640


def test_the_references_of_a_long_capped_job_stay_short(monkeypatch):
    slots_s, plan = [], CapPlanner.next_round
    monkeypatch.setattr(CapPlanner, "next_round", lambda *given: slots_s.append(given[2]) or plan(*given))
    capped(180, loop(0), turns=1200, noise=0.002)
    assert max(slots_s) < 3 * 0.25


def test_a_waiting_rank_gives_way_before_the_busy_one():
    result = capped(180, loop(0, loads=(1, 0.5)), ranks_per_node=2, turns=240)
    busy, waiting = (favourite(result.seconds_at[rank])["core"] for rank in (0, 1))
    assert waiting < 0.75 * busy and result.power.share_over(180) == 0
    assert result.slowdown_percent < least_slowdown_percent([loop(0)], 180) / 2


def test_a_cap_above_the_nodes_power_changes_no_clock():
    result = capped(300, loop(0), turns=60)
    assert result.switches == 0 and result.slowdown_percent == pytest.approx(0, abs=1e-6)


def test_a_cap_that_the_lowest_clocks_cannot_meet_is_told_once_within_seconds():
    result = capped(120, loop(0), turns=6)
    assert result.seconds < 6
    assert [notice.line for notice in result.notices] == [
        "the power cap of 120 W cannot be held: the node draws 152 W at its lowest clocks: raise the cap."
    ]
    (record,) = result.cap_records
    assert record.over_s == record.capped_s > 0


def test_when_the_meter_dies_the_clocks_stay_down_and_the_user_is_told():
    result = capped(180, loop(0), turns=100, faults=(Fault("meter", 0.5),))
    assert result.power.window_means_w(since_s=35).max() < 1.05 * 180
    assert ["the meter gives no readings" in notice.line for notice in result.notices] == [True]


@pytest.mark.parametrize("policy", ["static", "paper"])
def test_other_policies_get_their_clocks_only_as_far_as_the_cap_allows(policy):
    assert capped(185, loop(0), policy=policy, turns=80).power.share_over(185) == 0


def test_monitor_changes_no_clock_under_a_cap():
    assert capped(185, loop(0), policy="monitor", turns=20).switches == 0


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_site_sets_lowers_and_lifts_the_cap_while_the_job_runs(nodes):
    changes = (20, 230), (50, 215), (80, None)
    result = capped(None, region(1, window_s=0.25), turns=220, cap_changes=changes, nodes=nodes)
    means_w = result.power.window_means_w
    assert means_w(22, 50).mean() > 0.95 * 230 and means_w(22, 50).max() < 1.02 * 230
    assert means_w(52, 80).mean() > 0.96 * 215 and means_w(52, 80).max() < 1.02 * 215
    assert means_w(85).min() > 1.05 * 215
    assert result.cap_records[0].watts == pytest.approx((230 + 215) / 2, abs=1)
    assert result.cap_records[0].has_changed


def test_watts_move_to_the_nodes_that_draw_most():
    result = capped(225, loop(0.5), nodes=6, node_power_spread=0.08, turns=240)
    equal, perfect = (
        least_slowdown_percent([loop(0.5)], 225 / factor)
        for factor in (max(result.power_factors), sum(result.power_factors) / 6)
    )
    assert equal > perfect + 4 and result.slowdown_percent < (equal + perfect) / 2
    assert result.power.share_over(225) == 0


def test_watts_move_from_nodes_with_time_to_spare():
    uneven = loop(0, loads=(1, 0.75, 0.75))
    result = capped(175, uneven, nodes=3, node_power_spread=0, turns=240)
    busy_w, *others_w = (record.energy_j / record.capped_s for record in result.cap_records)
    assert busy_w > 1.02 * 175 and max(others_w) < 175 and result.power.share_over(175) == 0
    assert result.slowdown_percent < least_slowdown_percent([uneven], 175)


def test_a_node_that_loses_contact_goes_back_to_its_own_share():
    fields = {"nodes": 2, "node_power_spread": 0, "turns": 240}
    borrowed_w = [
        result.cap_records[1].energy_j / result.cap_records[1].capped_s - 175
        for faults in ((), (Fault("lost", 0.2, node=1),))
        for result in [capped(175, loop(0, loads=(0.5, 1)), faults=faults, **fields)]
    ]
    assert 0 < borrowed_w[1] < borrowed_w[0] / 3


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_never_pass_the_sum_of_the_caps_whatever_happens_to_messages(seed):
    chance, count, loss = random.Random(seed), 24, seed / 30
    nodes = [Sharing(lambda period: chance.uniform(-30, 30)) for _ in range(count)]
    on_the_way, most_moved_w = [], 0.0
    for beat in range(120):
        now_s = beat / 2
        nodes[0].lead(now_s, Needs(100, 100), 1.5, 0.5)
        for number in range(1, count):
            # Now and then a node turns to the first, as it does when its parent falls silent.
            parent = parent_of(number) if chance.random() < 0.8 else 0
            for message in (parent, number, nodes[number].bid_for(parent)), (number, None, None):
                body = message[2] if message[1] else nodes[parent].periods_for(number)
                if body and chance.random() > loss:
                    on_the_way.append((now_s + chance.choice([0.1, 0.1, 0.1, 1, 9]), *message[:2], body))
        arrived = [message for message in on_the_way if message[0] <= now_s + 0.5]
        on_the_way = [message for message in on_the_way if message[0] > now_s + 0.5]
        for _, addressee, child, body in arrived:
            if child:
                nodes[addressee].hear(child, body)
            else:
                nodes[addressee].follow(body, 0.0, now_s + 0.5)
        borrowed_w = [node.borrowed_w(now_s + 0.5) for node in nodes]
        assert sum(borrowed_w) < 1e-9
        most_moved_w = max(most_moved_w, *borrowed_w)
    assert most_moved_w > 5


@pytest.mark.parametrize("seed", range(10))
def test_no_fault_makes_a_node_that_holds_its_clocks_pass_its_share(seed):
    regions, conditions = troubled_job(seed)
    faults = tuple(fault for fault in conditions.faults if fault.kind not in ("stop", "overruled"))
    watts = 0.85 * coarse(1).points[coarse(1).grid.top][1]
    result = run_job(
        regions, PolicyOptions(power_cap_w=watts), dataclasses.replace(conditions, faults=faults)
    )
    assert all(record.over_s <= 0.02 * record.capped_s for record in result.cap_records)


def test_time_over_the_cap_is_that_of_the_ten_second_means():
    compliance = Compliance()
    compliance.set_cap(100)
    for watts in [100] * 20 + [115] + [100] * 20 + [150] + [100] * 18:
        compliance.add(1, watts, 100)
    record = compliance.record()
    assert (record.watts, record.capped_s, record.energy_j, record.over_s) == (100, 60, 6065, 10)


def test_a_burst_that_the_lowest_clocks_cannot_hold_is_no_alarm_while_the_mean_holds():
    light = Surface(
        {setting: (time, watts / 2) for setting, (time, watts) in dense_surface(0).points.items()}
    )
    bursts = ModelledRegion("loop", (light,), window_s=0.25, episodes=Episodes(dense_surface(0), 20, 0.1))
    result = capped(145, bursts, turns=100)
    assert result.power.share_over(145) == 0 and result.notices == []


def test_a_slow_meter_leaves_room_for_a_phase_that_draws_more_to_return():
    changing = loop(0, episodes=Episodes(dense_surface(1), 60))
    result = capped(215, changing, turns=240, meter_lag_s=2, seed=1)
    assert result.power.share_over(215) < 0.01
