"""Cutting and naming with no model, with the faults that users met in other tools."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from hpctune import api
from hpctune.phases.options import DETECTOR_NAMES
from hpctune.phases.segmentation.detectors import DETECTORS
from hpctune.phases.segmentation.merging import segment
from hpctune.phases.series import PowerTrace

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_ruptures = pytest.mark.skipif(sys.version_info >= (3, 14), reason="ruptures has no release for it")
EVERY_DETECTOR = [
    pytest.param(name, marks=() if name in ("merge", "wild") else needs_ruptures) for name in DETECTOR_NAMES
]


def noise(deviation, samples):
    return np.random.default_rng(0).normal(0, deviation, samples)


def found(watts, **options):
    return api.phases(watts, **options).to_dict()


def starts(watts, **options):
    return [phase["start_s"] for phase in found(watts, **options)["phases"]]


def test_an_empty_trace_has_no_phases_and_says_so():
    result = found([])
    assert result["phases"] == []
    assert "no power samples" in result["notices"][0]


@pytest.mark.parametrize("detector", EVERY_DETECTOR)
@pytest.mark.parametrize(
    ("samples", "watts"), [(1, 100), (2, 100), (5, 100), (9, 100), (500, 150), (500, 0), (60, 0.1)]
)
def test_a_short_or_constant_trace_is_one_segment(detector, samples, watts):
    assert DETECTORS[detector](np.full(samples, float(watts))).tolist() == [0, samples]


@pytest.mark.parametrize("detector", EVERY_DETECTOR)
def test_every_detector_finds_clear_steps(detector):
    watts = np.repeat([100.0, 160, 120], [70, 50, 80]) + noise(2, 200)
    off = np.abs(DETECTORS[detector](watts)[:, None] - [0, 70, 120, 200])
    assert max(*off.min(axis=0), *off.min(axis=1)) <= (2 if detector == "bottomup" else 0)


def test_without_ruptures_its_detectors_are_refused_in_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "ruptures", None)
    with pytest.raises(api.HpctuneError, match="needs ruptures"):
        DETECTORS["pelt"](np.ones(10))


def test_missing_readings_are_counted_and_keep_their_place():
    watts = np.repeat([100.0, 200], 200) + noise(2, 400)
    watts[[0, 50, 51, 52, 300]] = np.nan
    result = found(watts)
    assert [(phase["start_s"], phase["end_s"]) for phase in result["phases"]] == [(0, 200), (200, 400)]
    assert [phase["mean_w"] for phase in result["phases"]] == pytest.approx([100, 200], abs=0.5)
    assert result["traces"][0]["missing"] == 5


def test_a_trace_with_no_reading_is_an_error():
    with pytest.raises(api.HpctuneError, match="none of the 3 samples"):
        found([np.nan] * 3)


def test_noise_between_exactly_constant_stretches():
    assert starts(np.concatenate([np.full(300, 60), 200 + noise(5, 100), np.full(300, 60)])) == [0, 300, 400]


def test_a_day_at_ten_hertz():
    day = noise(5, 864_000)
    assert segment(np.repeat([120, 280] * 12, 36_000) + day).tolist() == list(range(0, 864_001, 36_000))
    assert segment(120 + day).tolist() == [0, 864_000]


@pytest.mark.parametrize(
    "wobble",
    [lfilter([1], [1, -0.9], noise(1, 5000)), np.round(noise(0.3, 5000)), 9 * np.sin(np.arange(5000))],
    ids=["slow noise", "a coarse meter", "ripple"],
)
def test_steady_load_is_not_cut_up(wobble):
    assert segment(100 + wobble).tolist() == [0, 5000]


@pytest.mark.parametrize("samples", [5, 20])
def test_a_square_wave_with_no_noise(samples):
    assert segment(np.repeat([100.0, 200] * 10, samples)).tolist() == list(
        range(0, 20 * samples + 1, samples)
    )


def test_a_change_of_spread_alone_is_found():
    assert starts(100 + noise(1, 600) * np.repeat([1, 12], 300)) == pytest.approx([0, 300], abs=3)


def test_unsorted_and_repeated_times_change_nothing():
    watts = np.repeat([100.0, 200], 50) + noise(2, 100)
    order = np.random.default_rng(0).permutation(np.append(np.arange(100), [3, 70]))
    assert found(watts[order], time_s=1e9 + order)["phases"] == found(watts)["phases"]


def test_times_that_span_centuries_are_refused():
    with pytest.raises(api.HpctuneError, match="three centuries"):
        found([1, 2], time_s=[-1e308, 1e308])


def test_a_gap_adds_time_but_no_energy():
    result = found(np.repeat([100, 200], 50), time_s=np.append(np.arange(50), 1000 + np.arange(50)))
    assert [(p["start_s"], p["end_s"], p["energy_j"]) for p in result["phases"]] == [
        (0, 1000, 5000),
        (1000, 1050, 10_000),
    ]
    assert result["traces"][0]["gap_s"] == 950


def test_a_stretch_at_a_slower_rate_is_no_gap():
    time_s = np.append(np.arange(500) / 100, 5 + np.arange(30))
    assert PowerTrace.clean(time_s, np.ones(530)).gap_s == 0


def test_another_rate_keeps_the_energy_and_the_places():
    regular = PowerTrace.clean(np.arange(40) / 10, np.repeat([1.0, 3], [15, 25])).resample(1.0)
    assert regular.watts == pytest.approx([1, 2, 3, 3])
    assert regular.sample.tolist() == [0, 10, 20, 30]


def test_nearly_the_same_rate_keeps_the_samples_and_fills_holes():
    assert PowerTrace.clean([0, 1.02, 1.99, 4.01, 5], [1, 2, 3, 4, 5]).resample(1.0).watts.tolist() == [
        1,
        2,
        3,
        3,
        4,
        5,
    ]


@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.floats(0, 1e4), st.sampled_from([0, 0.01, 5])),
        min_size=1,
        max_size=8,
    )
)
def test_phases_tile_any_trace_and_keep_its_energy(stretches):
    watts = np.concatenate([level + noise(deviation, samples) for samples, level, deviation in stretches])
    phases = found(watts)["phases"]
    assert [phase["start_s"] for phase in phases] == [0, *(phase["end_s"] for phase in phases[:-1])]
    assert phases[-1]["end_s"] == len(watts)
    assert sum(phase["energy_j"] for phase in phases) == pytest.approx(watts.sum(), abs=1e-6)


@given(st.sampled_from([1e-3, 1e3]), st.integers(0, 20))
def test_the_unit_does_not_matter(scale, seed):
    watts = np.repeat([100, 130, 90], 60) + np.random.default_rng(seed).normal(0, 3, 180)
    assert segment(watts * scale).tolist() == segment(watts).tolist()
