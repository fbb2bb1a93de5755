"""The reported saving against the simulator's truth, when things go wrong."""

from statistics import fmean
from typing import get_args

import pytest

from hpctune.control.overhead import job_delay_s
from hpctune.model.events import Interrupted
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.scenario import Conditions, Fault, FaultKind, ModelledRegion
from hpctune.simulation.surfaces import gpu_surface
from tests.support.tuning import region, run, troubled_job


def test_intervals_hold_the_truth_and_none_lies_far_above_it():
    results = [run_job(job, PolicyOptions(), trouble) for job, trouble in map(troubled_job, range(40))]
    told = [(r.saving_percent, r.reported.energy) for r in results if r.reported and r.reported.energy]

    assert len(told) > 25
    assert sum(claim.low <= truth <= claim.high for truth, claim in told) >= 0.85 * len(told)
    assert max(claim.low - truth for truth, claim in told) < 2


def test_many_arms_under_a_ticking_meter_do_not_shrink_the_claim():
    loop = [ModelledRegion("loop", (gpu_surface(1.0),), 1.0, 0.2)]
    results = [run_job(loop, PolicyOptions(), Conditions(meter_tick_s=0.1, seed=seed)) for seed in range(4)]

    assert abs(fmean(r.reported.energy.percent - r.saving_percent for r in results)) < 1


def test_the_time_after_an_early_stop_counts_and_saves_nothing():
    result = run(region(1), turns=1000, faults=(Fault("stop", 0.05),))

    (account,) = result.accounts
    assert account.tuned_s / account.seconds == pytest.approx(0.05, abs=0.005)
    assert result.reported.energy.percent == pytest.approx(result.saving_percent, abs=0.2)
    assert 0 < result.saving_percent < 1


def test_the_time_before_a_late_start_is_credited_with_nothing():
    result = run(region(1), turns=400, noise=0.005, faults=(Fault("late", 0.7),))

    assert result.reported.energy.percent == pytest.approx(result.saving_percent, abs=0.5)
    assert result.reported.slowdown.percent == pytest.approx(result.slowdown_percent, abs=0.5)


def test_nodes_that_stay_untuned_count_and_save_nothing():
    result = run(region(1), nodes=8, turns=100, faults=tuple(Fault("unlike", 0, n) for n in range(1, 8)))

    assert result.reported.energy.low <= result.saving_percent <= result.reported.energy.high < 3


def test_a_meter_that_dies_early_leaves_the_saving_unmeasured():
    assert run(region(1), turns=100, faults=(Fault("meter", 0.25),)).reported.energy is None


@pytest.mark.parametrize("kind", get_args(FaultKind))
def test_the_entries_cover_the_job_but_for_its_suspension(kind):
    result = run(region(1), nodes=2, turns=40, faults=(Fault(kind, 0.5, 1),))

    for account in result.accounts:
        assert account.seconds + account.suspended_s == pytest.approx(result.seconds)
        assert (account.suspended_s > 0) == (kind == "suspended")


def test_interruptions_in_step_cost_a_job_once_and_others_grow_with_it():
    in_step, at_random = Interrupted(0.01, 0, 20e-6), Interrupted(0, 0.001, 20e-6)

    assert job_delay_s(in_step, 10, 1) == job_delay_s(in_step, 10, 4096) == 0.01
    assert job_delay_s(at_random, 10, 1) == pytest.approx(0.001)
    assert job_delay_s(at_random, 10, 4096) == pytest.approx(1000 * 20e-6)  # one at each step
