import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from hpctune.phases.model import PhaseModel
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.recognition import recogniser
from hpctune.phases.recognition.confidence import CONSTANTS, Segmentation
from hpctune.phases.recognition.features import FEATURES, INNER, LENGTH, InnerFeatures, TraceFeatures
from hpctune.phases.recognition.nearest_runs import NearestRuns, _Odds
from hpctune.phases.series import PowerTrace
from hpctune.phases.table import tabulate
from hpctune.phases.training.diagnostics import diagnose_model
from hpctune.phases.training.distortions import crop_or_tile, stretch
from hpctune.phases.training.examples import ExampleSet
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
    watts, edges = traces.joined(["flat", "ramp", "wave"])
    phases = label(model, watts)
    assert_phases(phases, ["flat", "unknown", "wave"], edges[:-1])
    assert phases[1].confidence is None and phases[1].guess in model.labels
    assert "unknown" not in [phase.label for phase in label(model, watts, unknown=False)]


@pytest.mark.parametrize(
    ("kernels", "samples", "sign", "name"),
    [
        ("aaa", 60, "odd", "a"),
        ("aab", 60, "odd", "unknown"),
        ("aaa", 60, "far", "unknown"),
        ("aab", 5, "far", "a"),
        ("baa", 1, "odd", "a"),
        ("bab", 5, "far", "unknown"),
    ],
)
def test_the_pieces_of_a_long_run_are_not_unknown_for_being_pieces(kernels, samples, sign, name):
    middle = np.array([0.0, 1.0, 0.0])
    votes = 1 - middle
    distances = [5 * middle * (sign == each) for each in ("odd", "far")]
    edges, codes = np.cumsum([0, 60, samples, 60]), np.array(list(map("ab".index, kernels)))

    spans = Segmentation(edges, codes, votes, votes, votes, *distances, 0.9).spans("ab", CONSTANTS, True)

    assert [span.label for span in spans] == [kernels[0], name, kernels[2]]


@pytest.mark.parametrize("samples", [28, 125, 400])
def test_kernels_of_other_lengths(model, samples):
    watts, edges = traces.joined(["wave", "flat", "wave"], samples=samples)
    assert_phases(label(model, watts), ["wave", "flat", "wave"], edges[:-1], 8)  # a wave


@pytest.mark.parametrize("resize", [stretch, crop_or_tile])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_kernels_stretched_cropped_or_tiled(model, resize, factor):
    random = np.random.default_rng(1)
    order = ORDER if resize is stretch else ["wave", "flat", "wave"]  # a tiled step is two steps
    pieces = [resize(traces.kernel(name, random), factor) for name in order]
    assert_phases(label(model, np.concatenate(pieces)), order, np.cumsum([0, *map(len, pieces[:-1])]), 8)


@given(st.integers(1, 200), st.floats(0.01, 10))
def test_cropping_and_tiling_keep_the_ends_and_the_ripple(samples, factor):
    resized = crop_or_tile(np.arange(samples), factor)
    assert len(resized) == max(2, round(samples * factor))
    if min(samples, len(resized)) >= 10:
        assert (resized[0], resized[-1]) == (0, samples - 1)
        assert np.count_nonzero(np.diff(resized) != 1) <= 2 * factor + 1


@pytest.fixture(scope="module")
def two_runs():
    return PhaseModel.train(
        ExampleSet([traces.script(1.0, seed=0), traces.script(0.7, seed=1)], 1), TrainOptions()
    )


@pytest.mark.parametrize(("clock", "size"), [(1.0, 1), (0.97, 1), (0.85, 1), (0.85, 2)])
def test_two_runs_of_a_script_name_a_third_at_another_clock_or_size(two_runs, clock, size):
    third = traces.script(clock, size, seed=2)
    phases = label(two_runs, third.watts)
    assert_phases(phases, [span.label for span in third.spans], [span.start for span in third.spans], 3)


def test_training_says_when_runs_are_too_few_or_too_alike(model, two_runs):
    assert "Too few runs of compute, memory, output: give 3" in diagnose_model(two_runs).notices[0]
    diagnostics = diagnose_model(model)
    assert "flat, step, wave are alike in power and length" in diagnostics.notices[0]
    assert diagnostics.held_out.accuracy > 0.9


def test_kernels_that_power_cannot_tell_apart_get_a_warning_and_low_confidence():
    flat = traces.example_set(24, ("flat",)).examples
    twins = [each._replace(spans=[each.spans[0]._replace(label="ab"[n % 2])]) for n, each in enumerate(flat)]
    model = PhaseModel.train(ExampleSet(twins, 1), TrainOptions())
    diagnostics = diagnose_model(model)
    assert diagnostics.held_out.accuracy < 0.7 and "may not tell these apart" in diagnostics.notices[-1]
    confidence = [
        label(model, traces.joined(["flat"], seed, 90)[0], unknown=False)[0].confidence for seed in range(8)
    ]
    assert np.mean(confidence) < 0.7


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
    trace = TraceFeatures(np.array(watts), 0.02, np.ones(len(watts) + 1), model.recogniser.transitions)
    rows = trace.describe(np.array([0, 0]), np.array([1, len(watts)]))
    assert rows.shape == (2, FEATURES) and np.isfinite(rows).all()
    assert [(phase.label, phase.end_s) for phase in label(model, watts)] == [("unknown", len(watts))]


@given(st.integers(0, 280), st.integers(20, 120))
def test_features_inside_an_interval_ignore_the_rest_of_the_trace(start, length):
    watts = traces.joined(ORDER, samples=80)[0]
    alone = InnerFeatures(watts[start : start + length], 0.02).describe(np.array([0]), np.array([length]))
    within = InnerFeatures(watts, 0.02).describe(np.array([start]), np.array([start + length]))
    assert alone.shape == (1, INNER) and within == pytest.approx(alone, abs=1e-3)


def test_a_known_kernel_at_another_size_among_repeats_keeps_its_name(model):
    random = np.random.default_rng(2)
    sizes = {"step": None, "wave": 100, "flat": None}
    watts = np.concatenate([traces.kernel(name, random, samples) for name, samples in sizes.items()])
    assert [phase.label for phase in label(model, watts)] == list(sizes)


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
    assert diagnose_model(model).held_out is None


def test_kernels_shorter_than_a_sample_still_train():
    model = PhaseModel.train(traces.example_set(2, ("flat",)).at_period(100), TrainOptions())
    assert [phase.label for phase in label(model, [200.0] * 5, np.arange(5) * 100, unknown=False)] == ["flat"]
