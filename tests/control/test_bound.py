"""The account keeps the bound, whatever the program does and whatever the tuner asks for."""

import random
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune.model.settings import OWN_SETTING
from hpctune.policies.options import PolicyOptions
from hpctune.policies.tuner import Tuner
from hpctune.simulation.job import run_job
from hpctune.simulation.programs import KINDS, draw_program, run_program
from hpctune.simulation.scenario import Conditions, ExtraSteps, ModelledRegion
from tests.support.tuning import coarse, core_only, region, run


class WrongTuner(Tuner):
    """It asks for the lowest clocks, or for any, and wants no reference."""

    def __init__(self, options, grid, is_erratic):
        super().__init__(options.max_slowdown_percent, options.seed)
        self._settings = grid.settings() if is_erratic else grid.settings()[:1]
        self._chance = random.Random(options.seed)

    def _wish(self, outlook):
        return dict.fromkeys(outlook.regions, self._chance.choice(self._settings))

    def bases(self, outlook):
        return iter([self._wish(outlook)])

    def trials(self, outlook, base, count, max_loss):
        return [self._wish(outlook) for _ in range(count)]

    def savings_within(self, losses):
        return 1 + 0 * losses


class StubbornTuner(WrongTuner):
    """It asks for the lowest clocks, tries nothing else, and wants as many references as it may have."""

    def trials(self, outlook, base, count, max_loss):
        return []

    def savings_within(self, losses):
        return losses


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


@pytest.mark.parametrize("is_erratic", [False, True], ids=["lowest clocks", "any clocks"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_tuner_that_is_wrong_on_purpose_cannot_break_the_bound(kind, is_erratic):
    def make(options, grid, leads, stored):
        return WrongTuner(options, grid, is_erratic)

    result = run_program(draw_program(kind, 3, seconds=60), PolicyOptions(), make)

    assert len(result.seconds_at[0].keys() - {OWN_SETTING}) > 1, "it never got its way"
    assert result.slowdown_percent < 5


@settings(max_examples=40)
@given(st.sampled_from(list(KINDS)), st.integers(0, 10**6), st.sampled_from([3, 5, 10]))
def test_no_program_of_the_wide_family_passes_the_bound_by_a_point(kind, seed, bound):
    result = run_program(draw_program(kind, seed), PolicyOptions(max_slowdown_percent=bound))

    assert result.slowdown_percent < bound + 1


@pytest.mark.parametrize("seed", range(3))
def test_rare_long_steps_of_another_nature_are_charged_and_the_rest_is_still_tuned(seed):
    loop = region(1, visit_s=1, window_s=0.1, extra=ExtraSteps(coarse(0), per_window=0.058, seconds=0.4))
    result = run(loop, turns=130, noise=0.01, seed=seed)

    assert result.slowdown_percent < 5 and result.saving_percent > 4
    assert holds(result.reported.slowdown, result.slowdown_percent)
    assert holds(result.reported.energy, result.saving_percent)


@pytest.mark.parametrize(("per_window", "seconds"), [(0.3, 0.07), (0.7, 0.02)])
def test_counted_rebuilds_that_the_clocks_slow_most_are_charged_in_full(per_window, seconds):
    usual, rebuild = (core_only({2400: (1, 200), 1800: (time, 150)}) for time in (1, 1.33))
    extra = ExtraSteps(rebuild, per_window, seconds, is_counted=True)
    loop = ModelledRegion("loop", (usual,), visit_s=1, window_s=0.1, extra=extra)

    def make(options, grid, leads, stored):
        return StubbornTuner(options, grid, is_erratic=False)

    result = run_job(
        [loop], PolicyOptions(max_slowdown_percent=20), Conditions(turns=1800, noise=0.002), make=make
    )

    assert result.reported.slowdown.percent == pytest.approx(result.slowdown_percent, rel=0.1)


def test_rare_counted_rebuilds_as_long_as_a_window_keep_the_bound():
    program = draw_program("frequent rebuilds", 1100068)
    reruns = [replace(program, conditions=replace(program.conditions, seed=seed)) for seed in range(10)]
    results = [run_program(each, PolicyOptions(seed=each.conditions.seed)) for each in reruns]

    assert max(result.slowdown_percent for result in results) < 5


@pytest.mark.parametrize("seed", [177, 184])
def test_a_setting_that_was_just_found_slow_does_not_run_on_its_old_record(seed):
    """In these jobs the loop changes unseen while it runs at the node's own setting, and a trial shows it."""
    result = run_program(draw_program("changing nature, same power", seed), PolicyOptions())

    assert max(result.slowdown_by_turn[30:]) < 5.2


def test_what_an_earlier_run_saw_does_not_spend_this_runs_bound():
    earlier = run(region(0.8), options={"case": "same"}).learned
    results = [
        run(region(0.6), options={"case": "same"}, stored=earlier, noise=0.06, seed=n) for n in range(4)
    ]

    assert max(result.slowdown_percent for result in results) < 5


def test_nodes_whose_clocks_differ_still_switch_together():
    loop = region(0.7, visit_s=1, window_s=0.1)
    result = run(loop, nodes=2, turns=120, noise=0.01, clock_spread_s=0.3)

    assert result.slowdown_percent < 5 and result.saving_percent > 5
    assert holds(result.reported.slowdown, result.slowdown_percent)


def test_a_top_step_that_hides_turbo_is_found_out():
    surface = core_only(
        {2250: (1, 500), 2000: (1.37, 300)}
    )  # The clocks differ by an eighth, the times by more.
    results = [run(ModelledRegion("solve", (surface,)), seed=seed) for seed in range(8)]

    assert all(result.slowdown_percent < 5 for result in results)
    assert fmean(result.saving_percent for result in results) > 1


def test_a_settled_job_is_seldom_switched():
    short, long = (run(region(0.7, visit_s=5, window_s=0.5), turns=turns, noise=0.01) for turns in (120, 720))

    assert (long.switches - short.switches) / (long.seconds - short.seconds) < 0.15  # a second
