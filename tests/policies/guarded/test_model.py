import numpy as np
import pytest

from hpctune.policies.guarded.arms import MAX_SETTINGS, REFERENCE, Arms
from hpctune.policies.guarded.chapter import Chapter
from hpctune.policies.guarded.learner import MAX_UNTOLD_STEPS, RegionLearner
from hpctune.policies.guarded.measure import Effects, Noise, measure
from hpctune.policies.guarded.messages import RegionReport, Tally
from hpctune.policies.guarded.surface import Belief, priors
from hpctune.policies.guarded.track import Delays, Track
from hpctune.simulation.node_model import GRID, slowdown
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting


def measured(arms, values):
    trust = np.ones(len(arms))
    for _ in range(4):
        found = measure(np.arange(len(arms), dtype=float), arms, values, np.ones(len(arms)), trust, Noise())
        trust = found.trust
    return found


@pytest.mark.parametrize("sigma", [0.005, 0.02, 0.08])
def test_the_noise_is_estimated_whatever_its_size_and_outliers(sigma):
    chance = np.random.default_rng(0)
    arms = np.arange(400) % 2
    values = 0.05 * arms + chance.normal(0, sigma, 400)
    values[11::40] += 1

    found = measured(arms, values)

    assert found.noise.sigma == pytest.approx(sigma, rel=0.25)
    assert found.effects.values[0] == pytest.approx(0.05, abs=0.4 * sigma)


def test_drift_is_not_taken_for_an_effect():
    arms = np.ones(200, dtype=np.intp)
    arms[:10] = arms[::50] = 0
    values = 0.03 * arms + np.linspace(0, 0.2, 200) + np.random.default_rng(0).normal(0, 0.005, 200)

    assert values[arms == 1].mean() - values[arms == 0].mean() > 0.1
    assert measured(arms, values).effects.values[0] == pytest.approx(0.03, abs=0.006)


def test_the_stated_error_is_the_real_one():
    chance, arms = np.random.default_rng(0), (np.arange(60) % 10 > 0).astype(np.intp)
    effects = [measured(arms, chance.normal(0, 0.02, 60)).effects for _ in range(150)]

    assert 0.75 < np.std([e.values[0] / e.covariance[0, 0] ** 0.5 for e in effects]) < 1.1


@pytest.mark.parametrize("memory_share", [0, 0.5, 1])
def test_six_settings_tell_the_slowdown_of_the_rest(memory_share):
    arms = Arms(GRID)
    truth = np.log([slowdown(setting, memory_share) for setting in arms.settings])
    pairs = (2400, 2100), (2400, 1300), (1800, 3000), (1200, 2900), (1800, 1900), (1300, 1400)
    tried = np.array([arms.number_of(Setting(*pair)) for pair in pairs])

    belief = Belief(priors(GRID, False)[0], Effects(tried, truth[tried], 1e-5 * np.eye(6)))

    assert np.abs(belief.mean - truth).mean() < 0.02
    assert belief.mean[0] == belief.variance[0] == 0
    assert belief.variance_of(np.eye(len(arms))[40]) == pytest.approx(belief.variance[40])
    assert belief.variance_against(0) == pytest.approx(belief.variance)


@pytest.mark.parametrize("has_outliers", [False, True])
def test_a_lone_slow_reading_is_doubted_only_where_outliers_occur(has_outliers):
    chapter, values = Chapter(4, 0, 0.0), np.random.default_rng(0).normal(0, 0.01, 41)
    values[20] += 0.5 * has_outliers
    values[40] += 0.3
    for step, value in enumerate(values):
        chapter.add(Tally(step, 3 if step == 40 else 2 * (step % 2), 1, 200, 1, value, 1, 0))
    chapter.note_surprise(40, 3, 10)

    for _ in range(3):
        time = chapter.measure(40, (Noise(), Noise()))[0].effects

    assert (time.covariance[-1, -1] ** 0.5 > 0.05) == has_outliers


def test_a_huge_grid_is_thinned_but_keeps_its_ends():
    arms = Arms(Grid(tuple(range(400, 5001, 25)), tuple(range(800, 3001, 25))))

    assert MAX_SETTINGS / 2 < len(arms) <= MAX_SETTINGS + 1
    assert (arms.settings[0], arms.settings[-1]) == ((5000, 3000), (400, 800))


def test_a_region_with_no_clean_window_does_not_pile_up_steps():
    report = RegionReport(("main",), 0.2, 0.2, 0.2, 1.0, False, (0.0, 0.0), [])
    track = Track(RegionLearner(Arms(Grid((1200, 2400), ())), report, None), Delays())
    for now_s in range(3 * MAX_UNTOLD_STEPS):
        track.add_step(REFERENCE, now_s)
        track.settle(now_s)

    assert not track.learner.needs_fit
    assert len(track.learner.untold) <= MAX_UNTOLD_STEPS + 1
