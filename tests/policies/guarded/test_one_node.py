import math
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune.model import events
from hpctune.simulation.oracle import best_per_region
from hpctune.simulation.scenario import Episodes, ExtraSteps, ModelledRegion
from hpctune.simulation.surfaces import rugged_surface
from tests.support.tuning import SOLVE, TOP, DrivenNode, chosen, coarse, core_only, favourite, region, run

# Cheaper at every step down, and 8% slower.
TEMPTING = core_only({2400 - 200 * step: (1 + 0.08 * step, 200 * 0.82**step) for step in range(5)})


@pytest.mark.parametrize("memory_share", [0, 1])
def test_it_takes_most_of_the_best_saving(memory_share):
    results = [run(region(memory_share), seed=seed) for seed in range(3)]

    best = best_per_region([region(memory_share)], 5).saving_percent
    assert fmean(result.saving_percent for result in results) > 0.7 * best


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1, 3, 5, 10]))
def test_the_bound_holds_whenever_the_job_ends(seed, bound):
    job = ModelledRegion("solve", (rugged_surface(seed),))
    result = run(job, options={"max_slowdown_percent": bound}, turns=120, seed=seed)

    assert max(result.slowdown_by_turn[40:]) < bound + 1


def test_the_bound_is_spent_but_kept_in_noise_outliers_and_drift():
    rough = {"noise": 0.06, "outlier_chance": 0.03, "drift": 0.03, "switch_s": 0.001}
    slowdowns = [
        run(ModelledRegion("solve", (TEMPTING,)), seed=seed, **rough).slowdown_percent for seed in range(4)
    ]

    assert max(slowdowns) < 5 and fmean(slowdowns) > 3


def test_overhead_is_charged_to_the_bound_and_to_the_report():
    result = run(ModelledRegion("solve", (TEMPTING,)), overhead=0.02, noise=0.005)

    assert 2.5 < result.slowdown_percent < 5
    assert result.reported.slowdown.percent == pytest.approx(result.slowdown_percent, abs=0.3)
    assert result.reported.energy.percent == pytest.approx(result.saving_percent, abs=0.3)


def test_a_bound_of_zero_changes_nothing():
    result = run(region(0), options={"max_slowdown_percent": 0}, turns=40)

    assert list(result.seconds_at[0]) == [TOP]
    assert result.reported is None


def test_time_goes_to_the_region_where_it_buys_most():
    poor = core_only({2400 - 200 * step: (1 + 0.08 * step, 200 * 0.9**step) for step in range(5)})
    result = run(ModelledRegion("poor", (poor,)), ModelledRegion("rich", (TEMPTING,)), turns=150)

    # The same time spent on the poor region would save under 2%.
    assert chosen(result)["poor"]["core"] == 2400 and result.saving_percent > 4


def test_objectives_weigh_time_more_and_more():
    surface = core_only({2400: (1, 200), 2200: (1.02, 170), 2000: (1.1, 140), 1800: (1.3, 111)})
    clocks = [
        chosen(
            run(
                ModelledRegion("solve", (surface,)),
                options={"objective": name, "max_slowdown_percent": 50},
                turns=100,
                noise=0.005,
            )
        )["solve"]["core"]
        for name in ("energy", "edp", "ed2p")
    ]

    assert clocks == [1800, 2000, 2200]


def test_with_nothing_to_gain_it_stays_at_the_default():
    surface = core_only({mhz: (2400 / mhz, 200 + mhz / 50) for mhz in range(1200, 2401, 100)})
    result = run(ModelledRegion("solve", (surface,)))

    assert result.saving_percent > -0.5
    assert chosen(result)["solve"]["core"] == 2400


def test_a_short_job_stays_near_the_default_and_claims_no_saving():
    result = run(region(0.5), turns=6)

    assert result.slowdown_percent < 5
    assert result.reported is None or result.reported.energy.low < result.saving_percent


def test_the_interval_holds_the_true_saving():
    results = [run(region(0.9), turns=150, seed=seed, outlier_chance=0.02, drift=0.01) for seed in range(12)]

    assert sum(r.reported.energy.low <= r.saving_percent <= r.reported.energy.high for r in results) >= 10
    assert (
        sum(r.reported.slowdown.low <= r.slowdown_percent <= r.reported.slowdown.high for r in results) >= 10
    )
    assert fmean(r.reported.energy.high - r.reported.energy.percent for r in results) < 2.2


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1)])
def test_it_relearns_when_a_region_changes(before, after):
    result = run(region(before, episodes=Episodes(coarse(after), period_s=200, share=0.7)), turns=400)

    assert (chosen(result)["solve"]["core"] == 2400) == (after == 0)
    assert result.slowdown_percent < 5 and result.saving_percent > 8


def test_a_phase_that_recurs_is_known_by_its_power_and_not_learned_again():
    loop = region(1, visit_s=1, window_s=0.1, episodes=Episodes(coarse(0), period_s=60))
    result = run(loop, turns=180, noise=0.01)

    (case,) = result.learned
    assert sorted(memory.chosen["core"] == 2400 for memory in case.memories) == [False, True]
    assert result.slowdown_percent < 5 and result.saving_percent > 10


def test_rebuilds_stop_being_noise_once_their_calls_are_counted():
    def saving(is_counted):
        loop = region(0.7, visit_s=1, window_s=0.1, extra=ExtraSteps(coarse(0.3), 0.4, 0.02, 0, is_counted))
        return run(loop, turns=120, noise=0.01).saving_percent

    assert saving(True) > max(6, 1.3 * saving(False))


def test_fewer_trials_are_made_where_the_time_limit_leaves_no_time_to_repay_them():
    ending, open_ended = (run(region(1), options={"time_limit_s": s}, noise=0.005) for s in (1, math.inf))

    assert len(ending.outcome.maps[0].trail) < len(open_ended.outcome.maps[0].trail)


def test_regions_of_ten_milliseconds_are_tuned_within_the_bound():
    regions = region(0, "compute", visit_s=0.01), region(1, "memory", visit_s=0.01)
    result = run(*regions, turns=700, switch_s=0.0002)

    assert result.slowdown_percent < 5 and result.saving_percent > 5


def test_waiting_ranks_get_a_lower_core_clock_and_the_critical_one_does_not():
    result = run(region(0, loads=(1, 0.4, 0.4, 0.4)), ranks_per_node=4, turns=200)

    clocks = [favourite(seconds_at)["core"] for seconds_at in result.seconds_at.values()]
    assert clocks[0] == 2400 and max(clocks[1:]) <= 1500
    assert result.slowdown_percent < 5 and result.saving_percent > 22
    assert result.reported.energy.percent == pytest.approx(result.saving_percent, abs=2)


def test_waiting_ranks_are_eased_where_no_common_setting_gains():
    surface = core_only({mhz: (2400 / mhz, 100 + mhz / 24) for mhz in range(1200, 2401, 400)})
    result = run(ModelledRegion("solve", (surface,), loads=(1, 0.3)), ranks_per_node=2, turns=120)

    assert [favourite(seconds_at)["core"] for seconds_at in result.seconds_at.values()] == [2400, 1200]


def test_ranks_that_all_wait_alike_are_not_eased():
    node = DrivenNode(coarse(0).grid, ranks=3)
    for turn in range(80):
        node.visit(waits=0.5 if turn < 40 else 0.8)
        assert node.setting(0) == node.setting(1) == node.setting(2)


def test_ranks_in_different_regions_share_the_uncore_and_the_meter():
    result = run(ModelledRegion("part", (coarse(0), coarse(1))), ranks_per_node=4, turns=400)

    compute, memory = (favourite(result.seconds_at[rank]) for rank in (0, 1))
    assert compute["core"] == 2400 > memory["core"]
    assert 1800 <= compute["uncore"] < 3000
    assert result.slowdown_percent < 5 and result.saving_percent > 8
    assert result.reported.energy.percent == pytest.approx(result.saving_percent, abs=2)


def test_a_second_run_starts_from_the_first_and_saves_more():
    stored = run(region(1)).learned
    firsts = [run(region(1), turns=100, seed=seed) for seed in range(1, 13)]
    seconds = [run(region(1), turns=100, seed=seed, stored=stored) for seed in range(1, 13)]

    assert {result.outcome.started_from for result in seconds} == {"input 1"}
    assert (
        fmean(each.saving_percent for each in seconds) > fmean(each.saving_percent for each in firsts) + 0.3
    )


@pytest.mark.parametrize("visit_s", [0.5, 0.8])
def test_a_second_run_notices_another_input(visit_s):
    result = run(region(0, visit_s=visit_s), stored=run(region(1)).learned, seed=1)

    assert chosen(result)["solve"]["core"] == 2400
    assert result.slowdown_percent < 5 and result.saving_percent > 12


def test_inputs_are_kept_apart_and_each_finds_its_own_case_again():
    first = run(region(1), turns=60)
    other = run(region(0, visit_s=0.9), turns=60, stored=first.learned)
    again = run(region(1), turns=20, stored=other.learned, seed=1)

    assert (other.outcome.case, other.outcome.started_from) == ("input 2", "")
    assert (again.outcome.case, again.outcome.earlier_runs) == ("input 1", 1)


def test_a_named_case_is_never_mixed_with_one_that_looks_the_same():
    first = run(region(1), turns=40, options={"case": "coarse"})
    second = run(region(1), turns=40, options={"case": "fine"}, stored=first.learned)

    assert {case.name: case.runs for case in second.learned} == {"coarse": 1, "fine": 1}


def test_the_evidence_of_short_jobs_adds_up():
    stored, precisions = (), []
    for seed in range(6):
        stored = run(region(1), turns=30, seed=seed, stored=stored).learned
        precisions.append(sum(map(abs, stored[0].memories[0].time.precision)))

    assert [case.runs for case in stored] == [6] and precisions[-1] > 2 * precisions[0]


@pytest.mark.parametrize("trouble", [{"jump": 0.15, "outlier_chance": 0.03}, {"growth": 0.33}])
def test_a_jump_or_a_drift_in_speed_does_not_cost_the_evidence(trouble):
    loop = region(0.7, visit_s=1, window_s=0.1)
    results = [run(loop, turns=120, seed=seed, **trouble) for seed in range(2)]

    assert fmean(r.saving_percent for r in results) > 0.55 * best_per_region([loop], 5).saving_percent
    assert max(r.slowdown_percent for r in results) < 5


@pytest.mark.parametrize(
    ("points", "best_mhz"),
    [
        ({2400: (1, 200), 1200: (1.03, 150)}, 1200),
        ({2401: (1, 200), 2400: (1.02, 160), 2200: (1.12, 150), 2000: (1.24, 140)}, 2400),
        ({2400 - 200 * n: (1.5 if n > 3 else 1 + 0.004 * n, 200 - 12 * n) for n in range(7)}, 1800),
    ],
    ids=["two far-apart steps", "a top step that hides turbo", "the edge of a cliff"],
)
def test_surfaces_that_the_prior_lacks(points, best_mhz):
    job = ModelledRegion("solve", (core_only(points),))
    result = run(job)

    assert chosen(result)["solve"]["core"] == best_mhz and result.slowdown_percent < 5
    assert result.saving_percent > 0.6 * best_per_region([job], 5).saving_percent


def test_outside_regions_and_without_windows_ranks_run_at_the_default():
    node = DrivenNode(coarse(0).grid)
    node.visit(60)

    assert node.results()[1].maps[0].chosen["uncore"] <= 1500
    for elsewhere in None, ("main", "new"):
        node.tell([events.RegionEntered(0, node.now_s, elsewhere)], node.now_s)
        assert node.setting(0) == TOP
    node.visit(3)
    node.wait(7)
    assert node.setting(0) == TOP


def test_a_new_unit_of_work_is_not_taken_for_a_slowdown():
    steady, recounted = DrivenNode(coarse(0).grid), DrivenNode(coarse(0).grid)
    steady.visit(80)
    recounted.visit(40)
    recounted.visit(40, unit="call of step", work=0.01)

    expected, found = (node.saving() for node in (steady, recounted))
    assert found.slowdown.percent < 5
    assert found.energy.percent == pytest.approx(expected.energy.percent, abs=2)


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from([0, -1, 1e-9, 0.2, 1e9, math.nan, math.inf])] * 2), max_size=25))
def test_absurd_windows_never_stop_it(oddities):
    node = DrivenNode(coarse(0).grid)
    node.visit(8)
    for duration_s, work in oddities:
        node.wait(1)
        window = events.Window(0, SOLVE, events.VISIT, node.now_s - duration_s, node.now_s, work)
        node.tell([window], node.now_s)
    node.visit(3)

    assert all(
        math.isfinite(entry.lost_s + entry.saved_j + entry.sigma_s) for entry in node.results()[0].entries
    )
