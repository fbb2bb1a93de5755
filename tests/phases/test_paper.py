from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from hpctune.phases.model import PhaseModel
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.paper.binary_segmentation import best_split, wild_binary_segmentation
from hpctune.phases.paper.features import paper_features
from hpctune.phases.recognition.candidates import longest_path
from hpctune.phases.recognition.forest import Forest
from hpctune.phases.segmentation.merging import prefix_sums
from tests.support import traces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NAMES = [
    "mean", "deviation", "minimum", "maximum", "median", "skewness", "kurtosis", "serial", "hurst", "trend",
    "nonlinearity", "chaos", "period", "seasonality",
]  # fmt: skip


@pytest.fixture(scope="module")
def paper():
    return PhaseModel.train(traces.example_set(), TrainOptions("paper"))


def statistics(watts):
    return dict(zip(NAMES, paper_features(np.asarray(watts, float), 1024), strict=False))


def test_the_cusum_statistic_is_the_root_of_the_drop_in_squared_error():
    watts = np.random.default_rng(0).normal(0, 1, 50)

    def error(start, end):
        return (end - start) * watts[start:end].var()

    drops = {split: error(5, 45) - error(5, split) - error(split, 45) for split in range(6, 45)}
    statistic, split = best_split(prefix_sums(watts), 5, 45)
    assert (split, statistic**2) == (max(drops, key=drops.get), pytest.approx(max(drops.values())))


def test_wild_segmentation_finds_a_short_burst_as_the_exact_search_does():
    watts = np.repeat([0.0, 5, -5, 0], [300, 6, 6, 300]) + np.random.default_rng(1).normal(0, 1, 612)
    exact = pytest.importorskip("ruptures").KernelCPD("linear").fit(watts).predict(n_bkps=3)
    assert wild_binary_segmentation(watts).tolist() == [0, *exact] == [0, 300, 306, 312, 612]


def test_change_points_stop_at_half_the_root_of_the_length():
    assert len(wild_binary_segmentation(np.repeat(np.arange(40.0), 10))) - 2 == 10


@pytest.mark.parametrize(("dft_samples", "used"), [(16, 16), (64, 64), (0, 40)])
def test_the_dft_is_of_the_cropped_or_padded_phase(dft_samples, used):
    watts = np.random.default_rng(0).uniform(100, 200, 40)
    kept = np.arange(min(used, 40))
    wanted = [watts[kept] @ np.exp(-2j * np.pi * order * kept / used) for order in (1, 2, 3, 4)]
    assert paper_features(watts, dft_samples)[14:] == pytest.approx([*np.real(wanted), *np.imag(wanted)])


def test_the_statistics_mean_what_they_say():
    chaotic = [0.3]
    for _ in range(400):
        chaotic.append(4 * chaotic[-1] * (1 - chaotic[-1]))
    white = statistics(np.random.default_rng(0).normal(100, 2, 4000))
    wave, ramp = statistics(np.sin(2 * np.pi * np.arange(400) / 20)), statistics(np.arange(400))
    assert [white[name] for name in ("mean", "deviation", "skewness", "kurtosis", "hurst")] == pytest.approx(
        [100, 2, 0, 0, 0.5], abs=0.3
    )
    assert (wave["period"], wave["seasonality"], wave["kurtosis"]) == pytest.approx((20, 1, -1.5), abs=0.02)
    assert (ramp["trend"], ramp["minimum"], ramp["maximum"], ramp["median"]) == pytest.approx(
        (1, 0, 399, 199.5)
    )
    assert ramp["serial"] > 100 * white["serial"] and ramp["hurst"] > white["hurst"] + 0.2
    assert statistics(chaotic)["nonlinearity"] > 100 * white["nonlinearity"]


@given(st.lists(st.sampled_from([0.0, 150.0, 150.1, 1e6]), min_size=1, max_size=30))
def test_there_are_always_22_finite_features(watts):
    assert np.isfinite(paper_features(np.array(watts), 0)).tolist() == [True] * 22


@given(st.lists(st.floats(-1, 5), min_size=15, max_size=15))
def test_the_longest_path_beats_every_tiling(weights):
    weight = dict(zip(combinations(range(6), 2), weights, strict=True))
    tilings = [[0, *inner, 5] for count in range(5) for inner in combinations(range(1, 5), count)]
    start, end = np.array(list(weight)).T
    path = longest_path(start, end, np.array(weights))
    assert [*start[path], 5] == [0, *end[path]]
    assert np.array(weights)[path].sum() == pytest.approx(
        max(sum(map(weight.get, pairwise(t))) for t in tilings)
    )


def test_a_stored_forest_walks_as_scikit_learn_does():
    random = np.random.default_rng(0)
    rows, unseen = random.normal(size=(2, 600, 5)).astype(np.float32)
    grown = RandomForestClassifier(60, random_state=0).fit(rows, random.integers(0, 3, 600))
    forest = Forest.from_sklearn(grown)
    assert (forest.leaves(unseen).T - forest.roots == grown.apply(unseen)).all()
    assert forest.vote_shares(forest.leaves(unseen), 3) == pytest.approx(grown.predict_proba(unseen))


def test_a_training_trace_has_full_proximity(paper):
    known, mixed = paper.data.examples[0], traces.joined(["ramp", "wave"])[0]
    kernel, certainty, proximity = paper.recogniser.recognise([known.watts, mixed], 4)
    assert paper.labels[kernel[0]] == "flat"
    assert proximity[0] == 1 and certainty[0] > 0.8
    assert proximity[1] < 0.7


def test_all_pairs_span_a_change_inside_a_kernel_and_adjacent_pairs_cannot(paper):
    watts, edges = traces.joined(["flat", "step", "flat"])
    spans, _ = paper.label_resampled(watts, LabelOptions())
    assert [span[:3] for span in spans] == list(zip(edges, edges[1:], ["flat", "step", "flat"], strict=False))
    spans, change_points = paper.label_resampled(watts, LabelOptions(adjacent_only=True))
    assert len(spans) == len(change_points) - 1 == 4
