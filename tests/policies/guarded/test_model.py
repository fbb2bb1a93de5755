import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.settings import Setting
from hpctune.policies.guarded.arms import MAX_SETTINGS, Arms
from hpctune.policies.guarded.comparisons import BLOCK_ROWS, Comparisons
from hpctune.policies.guarded.evidence import Evidence
from hpctune.policies.guarded.surface import Belief, priors
from hpctune.simulation.node_model import GRID, slowdown
from tests.support.tuning import grid_of

ALTERNATING = np.arange(400) // 2 % 2


def effect(arms, values):
    """Of arm 1, with its standard error."""
    comparisons, expected = Comparisons(), (np.zeros(2), np.full(2, 0.05**2))
    for place, (arm, value) in enumerate(zip(arms.tolist(), values.tolist(), strict=True)):
        comparisons.add("0 visit", float(place), value, {arm: 1.0})
        if comparisons.is_full:
            comparisons.fit(*expected)
        assert len(comparisons._rows) <= BLOCK_ROWS
    comparisons.fit(*expected)
    (mean,), ((variance,),) = comparisons.evidence.alone()
    return mean, variance**0.5


@pytest.mark.parametrize("sigma", [0.005, 0.02, 0.08])
def test_an_effect_is_found_whatever_the_noise_and_outliers(sigma):
    values = 0.05 * ALTERNATING + np.random.default_rng(0).normal(0, sigma, 400)
    values[11::40] += 1

    mean, error = effect(ALTERNATING, values)

    assert mean == pytest.approx(0.05, abs=0.3 * sigma)
    assert 0.07 * sigma < error < 0.2 * sigma


@pytest.mark.parametrize(
    "level", [np.linspace(0, 0.2, 200), 0.15 * (np.arange(200) > 8)], ids=["drift", "jump"]
)
def test_a_moving_level_is_not_taken_for_an_effect(level):
    arms = np.ones(200, dtype=np.intp)
    arms[:10] = arms[::25] = 0
    values = 0.03 * arms + level + np.random.default_rng(0).normal(0, 0.005, 200)

    assert values[arms == 1].mean() - values[arms == 0].mean() > 0.08
    assert effect(arms, values)[0] == pytest.approx(0.03, abs=0.008)


def test_the_stated_error_is_the_real_one():
    chance, arms = np.random.default_rng(0), (np.arange(60) % 10 > 0).astype(np.intp)
    found = [effect(arms, chance.normal(0, 0.02, 60)) for _ in range(150)]

    assert 0.75 < np.std([mean / error for mean, error in found]) < 1.15


@given(st.lists(st.tuples(st.integers(1, 4), st.floats(-0.5, 0.5)), min_size=1, max_size=8))
def test_evidence_adds_up_in_any_order(readings):
    parts = [Evidence(np.array([arm]), np.array([[1e6]]), np.array([1e6 * value])) for arm, value in readings]
    forwards, backwards = sum(parts, Evidence()), sum(parts[::-1], Evidence())

    means = [np.mean([value for arm, value in readings if arm == each]) for each in forwards.arms]
    assert forwards.alone()[0] == pytest.approx(means, abs=1e-4)
    assert backwards.alone()[0] == pytest.approx(means, abs=1e-4)


@pytest.mark.parametrize("memory_share", [0, 0.5, 1])
def test_six_settings_tell_the_slowdown_of_the_rest(memory_share):
    arms = Arms(GRID)
    truth = np.log([slowdown(setting, memory_share) for setting in arms.settings])
    pairs = (2400, 2100), (2400, 1300), (1800, 3000), (1200, 2900), (1800, 1900), (1300, 1400)
    tried = np.sort([arms.numbers[Setting(core=core, uncore=uncore)] for core, uncore in pairs])

    belief = Belief(priors(GRID, False)[0], Evidence(tried, 1e5 * np.eye(6), 1e5 * truth[tried]))

    assert np.abs(belief.mean - truth).mean() < 0.02
    assert belief.mean[0] == belief.variance[0] == 0
    assert belief.covariance_with(np.eye(len(arms))[40])[40] == pytest.approx(belief.variance[40])
    assert belief.variance_against(0) == pytest.approx(belief.variance)


def test_a_huge_grid_is_thinned_but_keeps_its_ends():
    arms = Arms(grid_of(core=range(400, 5001, 25), uncore=range(800, 3001, 25)))

    assert MAX_SETTINGS / 2 < len(arms) <= MAX_SETTINGS + 1
    assert [tuple(arms.settings[end].values()) for end in (1, -1)] == [(5000, 3000), (400, 800)]
