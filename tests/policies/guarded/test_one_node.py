import math
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune.policies.choose import make_policy
from hpctune.policies.guarded import chapter
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Window
from hpctune.simulation.oracle import best_per_region
from hpctune.simulation.scenario import Region
from hpctune.simulation.surfaces import rugged_surface
from hpctune.model.settings import Setting
from tests.support.tuning import TOP, chosen, coarse, core_only, favourite, region, run

SOLVE = ("main", "solve")
# Cheaper at every step down, and 8% slower.
TEMPTING = core_only({2400 - 200 * step: (1 + 0.08 * step, 200 * 0.82**step) for step in range(5)})


def guarded():
    return make_policy(PolicyOptions(), coarse(0).grid, NodeContext(), None)


def visits(policy, count, start_s=0.0, purity=1.0):
    """Noiseless compute-bound visits. Returns the time at their end."""
    now_s = start_s
    for _ in range(count):
        setting = coarse(0).granted(policy.request(0, SOLVE, now_s))
        time, watts = coarse(0).points[setting]
        now_s += time / 5
        policy.observe(Window(0, SOLVE, now_s, time / 5, 1, watts * time / 5, setting, purity))
        policy.tick(now_s, 200 * now_s, 0)
    return now_s


@pytest.mark.parametrize("memory_share", [0, 1])
def test_it_takes_most_of_the_best_saving(memory_share):
    results = [run(region(memory_share), seed=seed) for seed in range(3)]

    best = best_per_region([region(memory_share)], 5).saving_percent
    assert fmean(result.saving_percent for result in results) > 0.88 * best


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1, 3, 5, 10]))
def test_the_bound_holds_whenever_the_job_ends(seed, bound):
    job = Region("solve", (rugged_surface(seed),))
    result = run(job, options={"max_slowdown_percent": bound}, windows=120, seed=seed)

    assert max(result.slowdown_by_turn[40:]) < bound + 1


def test_the_bound_is_spent_but_kept_in_noise_outliers_and_drift():
    rough = {"noise": 0.06, "outlier_chance": 0.03, "drift": 0.03, "switch_s": 0.001}
    slowdowns = [run(Region("solve", (TEMPTING,)), seed=seed, **rough).slowdown_percent for seed in range(4)]

    assert max(slowdowns) < 5 and fmean(slowdowns) > 3


def test_overhead_is_charged_to_the_bound_and_to_the_report():
    result = run(Region("solve", (TEMPTING,)), overhead=0.02, noise=0.005)

    assert 4 < result.slowdown_percent < 5.1
    assert result.outcome.slowdown.percent == pytest.approx(result.slowdown_percent, abs=0.3)
    assert result.outcome.saving.percent == pytest.approx(result.saving_percent, abs=0.3)


def test_a_bound_of_zero_changes_nothing():
    result = run(region(0), options={"max_slowdown_percent": 0}, windows=40)

    assert list(result.seconds_at[0]) == [TOP]
    assert result.outcome.saving is None and "bound" in result.outcome.remark


def test_time_goes_to_the_region_where_it_buys_most():
    poor = core_only({2400 - 200 * step: (1 + 0.08 * step, 200 * 0.9**step) for step in range(5)})
    result = run(Region("poor", (poor,)), Region("rich", (TEMPTING,)), windows=150)

    assert chosen(result)["poor"].core_mhz == 2400 > chosen(result)["rich"].core_mhz
    assert result.saving_percent > 5


def test_objectives_weigh_time_more_and_more():
    surface = core_only({2400: (1, 200), 2200: (1.02, 170), 2000: (1.1, 140), 1800: (1.3, 111)})
    clocks = [
        chosen(
            run(
                Region("solve", (surface,)),
                options={"objective": name, "max_slowdown_percent": 50},
                windows=100,
                noise=0.005,
            )
        )["solve"].core_mhz
        for name in ("energy", "edp", "ed2p")
    ]

    assert clocks == [1800, 2000, 2200]


def test_with_nothing_to_gain_it_stays_at_the_default():
    surface = core_only({mhz: (2400 / mhz, 200 + mhz / 50) for mhz in range(1200, 2401, 100)})
    result = run(Region("solve", (surface,)))

    assert result.saving_percent > -0.5
    assert chosen(result)["solve"].core_mhz == 2400


def test_a_short_job_stays_near_the_default_and_claims_nothing():
    result = run(region(0.5), windows=6)

    assert result.slowdown_percent < 5
    assert result.outcome.saving is None and result.outcome.remark == "too few windows to tell"


def test_the_interval_holds_the_true_saving():
    results = [
        run(region(0.9), windows=150, seed=seed, outlier_chance=0.02, drift=0.01) for seed in range(12)
    ]

    assert sum(r.outcome.saving.low <= r.saving_percent <= r.outcome.saving.high for r in results) >= 10
    assert sum(r.outcome.slowdown.low <= r.slowdown_percent <= r.outcome.slowdown.high for r in results) >= 10
    assert fmean(r.outcome.saving.high - r.outcome.saving.percent for r in results) < 2.2


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1)])
def test_it_relearns_when_a_region_changes(before, after):
    result = run(region(before, changes_to=region(after)), windows=400)

    assert (chosen(result)["solve"].core_mhz == 2400) == (after == 0)
    assert result.slowdown_percent < 5 and result.saving_percent > 13


def test_a_long_job_keeps_its_books_across_chapters(monkeypatch):
    monkeypatch.setattr(chapter, "MAX_STEPS", 100)
    result = run(region(1), windows=450)

    assert result.saving_percent > 15 and result.slowdown_percent < 5
    assert result.outcome.saving.percent == pytest.approx(result.saving_percent, abs=1.5)


def test_regions_too_brief_to_switch_share_one_setting():
    regions = region(0, "compute", visit_s=0.01), region(1, "memory", visit_s=0.01)
    result = run(*regions, windows=700, switch_s=0.0002)

    assert chosen(result)["compute"] == chosen(result)["memory"] != TOP
    assert result.slowdown_percent < 5 and result.saving_percent > 5


def test_waiting_ranks_get_a_lower_core_clock_and_the_critical_one_does_not():
    result = run(region(0, loads=(1, 0.4, 0.4, 0.4)), ranks_per_node=4, windows=200)

    clocks = [favourite(seconds_at).core_mhz for seconds_at in result.seconds_at.values()]
    assert clocks[0] == 2400 and max(clocks[1:]) <= 1500
    assert result.slowdown_percent < 5 and result.saving_percent > 22
    assert result.outcome.saving.percent == pytest.approx(result.saving_percent, abs=2)


def test_waiting_ranks_are_eased_where_no_common_setting_gains():
    surface = core_only({mhz: (2400 / mhz, 100 + mhz / 24) for mhz in range(1200, 2401, 400)})
    result = run(Region("solve", (surface,), loads=(1, 0.3)), ranks_per_node=2, windows=120)

    assert [favourite(seconds_at).core_mhz for seconds_at in result.seconds_at.values()] == [2400, 1200]


def test_ranks_that_all_wait_alike_are_not_eased():
    policy = guarded()
    for turn in range(1, 80):
        asked = [coarse(0).granted(policy.request(rank, SOLVE, turn - 1)) for rank in range(3)]
        assert len(set(asked)) == 1
        for rank in range(3):
            policy.observe(
                Window(rank, SOLVE, turn, 1, 1 + rank, 200, asked[0], 1, 0.5 if turn < 40 else 0.8)
            )
        policy.tick(turn, 200 * turn, 0)

    assert len(policy.outcome().maps[0].trail) == 79


def test_ranks_in_different_regions_share_the_uncore_and_the_meter():
    result = run(Region("part", (coarse(0), coarse(1))), ranks_per_node=4, windows=400)

    compute, memory = (favourite(result.seconds_at[rank]) for rank in (0, 1))
    assert compute.core_mhz == 2400 > memory.core_mhz
    assert 1800 <= compute.uncore_mhz < 3000
    assert result.slowdown_percent < 5 and result.saving_percent > 8
    assert result.outcome.saving.percent == pytest.approx(result.saving_percent, abs=2)


def test_a_second_run_starts_from_the_first():
    first = run(region(1))
    cold, warm = run(region(1), windows=40, seed=1), run(region(1), windows=40, seed=1, stored=first.learned)

    assert warm.saving_percent > max(15, cold.saving_percent + 1)


@pytest.mark.parametrize("visit_s", [0.5, 0.8])
def test_a_second_run_notices_another_input(visit_s):
    result = run(region(0, visit_s=visit_s), stored=run(region(1)).learned, seed=1)

    assert chosen(result)["solve"].core_mhz == 2400
    assert result.slowdown_percent < 5 and result.saving_percent > 14


def test_outside_regions_and_without_windows_ranks_run_at_the_default():
    policy = guarded()
    now_s = visits(policy, 60)

    assert policy.request(0, SOLVE, now_s).uncore_mhz == 1200
    assert policy.request(1, None, now_s) == policy.request(2, ("main", "new"), now_s) == Setting()
    assert policy.tick(now_s + 7, 200 * now_s, 0)
    assert policy.request(0, SOLVE, now_s + 7) == Setting()


def test_it_learns_from_windows_that_are_never_quite_pure():
    policy = guarded()

    assert policy.request(0, SOLVE, visits(policy, 80, purity=0.8)).uncore_mhz <= 1500


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from([0, -1, 1e-9, 0.2, 1e9, math.nan, math.inf])] * 3), max_size=25))
def test_absurd_windows_never_stop_it(oddities):
    policy = guarded()
    now_s = visits(policy, 8)
    for duration_s, work, energy_j in oddities:
        now_s += 0.2
        setting = coarse(0).granted(policy.request(0, SOLVE, now_s))
        policy.observe(Window(0, SOLVE, now_s, duration_s, work, energy_j, setting))
        policy.tick(now_s, 200 * now_s, 0)
    visits(policy, 3, now_s)

    saving = policy.outcome().saving
    assert saving is None or math.isfinite(saving.low + saving.high)
    assert policy.request(0, SOLVE, now_s + 1) in coarse(0).points
