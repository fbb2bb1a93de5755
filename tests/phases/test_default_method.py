import numpy as np
import pytest
from scipy.optimize import approx_fprime

from hpctune.phases import recogniser
from hpctune.phases.features import FEATURES, LENGTH, TEXTURE, TraceSums
from hpctune.phases.model import PhaseModel
from hpctune.phases.nearest_runs import NearestRuns, _Odds
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.series import PowerTrace
from hpctune.phases.table import tabulate
from tests.support import traces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ORDER = ["step", "flat", "wave", "step", "wave"]


def label(model, watts, time_s=None, **options):
    series = PowerTrace.clean(np.arange(len(watts)) if time_s is None else time_s, watts)
    return tabulate("n", series, model.label(series, LabelOptions(**options)))


def assert_phases(phases, labels, starts_s, within_s=2):
    assert [phase.label for phase in phases] == labels
    assert [phase.start_s for phase in phases] == pytest.approx(starts_s, abs=within_s)


def test_unseen_kernels_with_no_pause_between_them(model):
    watts, edges = traces.joined(ORDER)
    phases = label(model, watts)
    assert_phases(phases, ORDER, edges[:-1])
    assert min(phase.confidence for phase in phases) > 0.9


def test_a_kernel_left_out_of_training_is_unknown(model):
    watts, edges = traces.joined(["wave", "ramp", "flat"])
    phases = label(model, watts)
    assert_phases(phases, ["wave", "unknown", "flat"], edges[:-1])
    assert phases[1].confidence is None
    assert "unknown" not in [phase.label for phase in label(model, watts, unknown=False)]


@pytest.mark.parametrize("samples", [28, 125, 400])
def test_kernels_of_other_lengths(model, samples):
    watts, edges = traces.joined(["wave", "flat", "wave"], samples=samples)
    assert_phases(label(model, watts, unknown=False), ["wave", "flat", "wave"], edges[:-1], 8)  # a wave


def test_a_faster_meter_with_a_gap_keeps_its_own_times(model):
    watts, edges = traces.joined(ORDER)
    time_s = np.arange(5 * len(watts)) / 5
    time_s[5 * edges[2] :] += 1000
    assert_phases(
        label(model, np.repeat(watts, 5), time_s), ORDER, edges[:-1] + 1000 * (edges[:-1] >= edges[2])
    )


def test_a_slower_meter_gets_a_model_at_its_rate(model):
    watts, edges = traces.joined(ORDER, samples=60)
    slower = model.adapted(2.0)
    assert model.adapted(1.1) is model and slower.data.period_s == 2
    assert_phases(label(slower, watts.reshape(-1, 2).mean(axis=1), np.arange(150) * 2), ORDER, edges[:-1], 4)


def test_a_long_trace_goes_block_by_block_with_no_seams(model, monkeypatch):
    monkeypatch.setattr(recogniser, "BLOCK_SAMPLES", 700)
    watts, edges = traces.joined(ORDER * 6)
    assert_phases(label(model, watts, unknown=False), ORDER * 6, edges[:-1], 3)


@pytest.mark.parametrize("watts", [[100.0], [100.0] * 2, [100.0] * 9, [0.0] * 500, [150.0] * 500])
def test_a_short_or_constant_trace_is_one_phase(model, watts):
    profile = TraceSums(np.array(watts), 0.02, model.recogniser.transitions)
    rows = profile.describe(np.array([0, 0]), np.array([1, len(watts)]))
    assert rows.shape == (2, FEATURES) and np.isfinite(rows).all()
    assert [(phase.label, phase.end_s) for phase in label(model, watts)] == [("unknown", len(watts))]


def test_features_inside_an_interval_ignore_the_rest_of_the_trace(model):
    watts, edges = traces.joined(ORDER)
    alone = TraceSums(watts[edges[2] : edges[3]], 0.02, model.recogniser.transitions)
    start, end = edges[2:3], edges[3:4]
    within = TraceSums(watts, 0.02, model.recogniser.transitions).describe(start, end)
    assert within[:, : LENGTH + 1] == pytest.approx(
        alone.describe(start * 0, end - start)[:, : LENGTH + 1], abs=1e-3
    )
    assert alone.describe(start * 0, end - start, TEXTURE).shape == (1, TEXTURE)


def test_the_nearest_runs_gradient_is_the_slope_of_their_odds():
    random = np.random.default_rng(0)
    runs, rows = random.normal(size=(2, 12, FEATURES))
    start = NearestRuns.untrained(runs, np.zeros(12, int), rows)
    start.parameters[[LENGTH, -1]] = 0  # keeps the odds above their floor
    weights = random.normal(size=(12, 12))

    def loss(parameters):
        return np.vdot(weights, np.log(_Odds(start.runs, rows, parameters).odds))

    gradient = _Odds(start.runs, rows, start.parameters).gradient(weights)
    assert gradient == pytest.approx(approx_fprime(start.parameters, loss, 1e-3), abs=0.05, rel=0.01)


def test_one_trace_of_each_kernel_is_enough():
    model = PhaseModel.train(traces.example_set(1, ("flat", "wave", "step")), TrainOptions())
    watts, edges = traces.joined(ORDER)
    assert_phases(label(model, watts), ORDER, edges[:-1], 4)


def test_kernels_shorter_than_a_sample_still_train():
    model = PhaseModel.train(traces.example_set(2, ("flat",)).at_period(100), TrainOptions())
    assert [phase.label for phase in label(model, [200.0] * 5, np.arange(5) * 100, unknown=False)] == ["flat"]
