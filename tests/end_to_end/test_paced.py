"""Judges hpctune's figures by a node whose truth is known."""

import os

import numpy as np
import pytest

from benchmarks.live_tuning import lost_s
from tests.support.paced import model
from tests.support.paced.runs import BOUND_PERCENT, PROGRAMS, TOOLS, ranks_of, run_paced

pytestmark = pytest.mark.needs(*TOOLS)

CPUS = sorted(os.sched_getaffinity(0))


def holds(claim, truth, widened=1.5):
    """A 95% interval misses one run in twenty. Half as wide again, it misses one in 300."""
    low, high = (claim["percent"] + widened * (claim[end] - claim["percent"]) for end in ("low", "high"))
    return low <= truth <= high


def test_the_best_saving_spends_the_bound_where_it_pays_most():
    computing, streaming = [(10, 0)], [(0, 10)]
    each_alone = [model.best_saving_percent([part], BOUND_PERCENT) for part in (computing, streaming)]
    assert model.best_saving_percent([computing, streaming], 0) == pytest.approx(0)
    assert (
        min(each_alone) < model.best_saving_percent([computing, streaming], BOUND_PERCENT) < max(each_alone)
    )


def test_delays_add_up_only_where_ranks_are_delayed_in_turn():
    """Two steps of 10 s between three meetings. Each rank is delayed for 1 s."""
    early = np.array([(0, 0), (0, 0), (11, 1), (11, 1), (21, 1), (21, 1)])
    assert lost_s(early, early) == 1
    early_then_waiting = np.array([(0, 0), (0, 0), (11, 1), (11, 1), (21, 1), (22, 1)])
    waiting_then_late = np.array([(0, 0), (0, 0), (10, 0), (11, 0), (22, 1), (22, 1)])
    assert lost_s(early_then_waiting, waiting_then_late) == 2


def test_clocks_that_hpctune_sets_cost_what_the_model_says(tmp_path):
    core, uncore = 1800, 2000
    flags = "--policy", "static", "--core-mhz", core, "--uncore-mhz", uncore
    truth, _ = run_paced(tmp_path, "tidy", 3, CPUS[:1], flags=flags)
    work_s = [(1, 1)]
    untuned_s, untuned_j = model.cost(work_s, model.TOP[:1], model.TOP[1])
    tuned_s, tuned_j = model.cost(work_s, [core], uncore)
    slowdown, saving = 100 * (tuned_s / untuned_s - 1), 100 * (1 - tuned_j / untuned_j)
    # On a busy machine the clocks are set late, and the job's delays run at the lower clocks' power.
    assert slowdown / 2 < truth.slowdown < slowdown + 0.1
    assert truth.saving == pytest.approx(saving, abs=5)


def test_a_short_run_with_rare_long_steps_keeps_the_bound(tmp_path):
    truth, report = run_paced(tmp_path, "long-steps", 10, CPUS[:1])
    assert report["tuned_share"] > 0 and truth.slowdown <= BOUND_PERCENT


@pytest.mark.long
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_bound_is_kept_and_the_intervals_hold_the_truth(tmp_path, program):
    truth, report = run_paced(tmp_path, program, 180, CPUS[: ranks_of(program)])
    truth = truth.with_overhead(report["overhead_percent"])
    assert truth.slowdown <= BOUND_PERCENT and report["bound_kept"]
    assert holds(report["slowdown"], truth.slowdown) and holds(report["saving"], truth.saving)
    assert truth.saving > 0.25 * truth.best_saving
