"""One slow trial must not rule a clock out for the rest of the job."""

import numpy as np
import pytest

from hpctune.model.settings import OWN_SETTING, Setting
from hpctune.policies.guarded import memory
from hpctune.policies.guarded.arms import Arms
from hpctune.policies.guarded.phase import PhaseBeliefs
from hpctune.policies.tuner import RoundResult, SettingComparison
from tests.support.tuning import SOLVE, coarse

ARMS = Arms(coarse(0).grid)
TRIED = Setting(core=2400, uncore=2100)
SLOWDOWN = 0.25


def after_slow_trials(count, outlier_std, age_s=300):
    phase = PhaseBeliefs(ARMS, "step", (0.0, 5.0))
    phase.seconds = age_s
    slow = SettingComparison(TRIED, np.array([SLOWDOWN]), np.array([-0.1]), np.zeros(1))
    for _ in range(count):
        phase.learn(RoundResult(OWN_SETTING, "step", 1.0, 1.0, 150.0, [slow], 0.02**2, outlier_std**2, 1e-4))
    return phase


def least_slowdown(phase):
    belief, arm = phase.beliefs(top_differs=False)[0], ARMS.numbers[TRIED]
    return belief.mean[arm] - 2 * np.sqrt(belief.variance[arm])


def test_a_slow_trial_is_believed_in_a_job_without_outliers():
    assert least_slowdown(after_slow_trials(1, outlier_std=0)) > 0.1


def test_among_outliers_it_takes_more_trials_to_rule_a_setting_out():
    assert least_slowdown(after_slow_trials(1, outlier_std=0.1)) < 0.02
    assert least_slowdown(after_slow_trials(3, outlier_std=0.1)) > 0.15


def test_a_young_job_believes_it_but_stores_the_doubt_for_the_next_run():
    phase = after_slow_trials(1, outlier_std=0.1, age_s=5)
    assert least_slowdown(phase) > 0.1

    stored = memory.remember(SOLVE, phase, ARMS, ARMS.numbers[TRIED])
    time, _ = memory.recall(stored, ARMS)

    assert time.alone()[ARMS.numbers[TRIED]] == pytest.approx(SLOWDOWN, abs=0.01)
    assert time.precision[0, 0] ** -0.5 > SLOWDOWN / 2
