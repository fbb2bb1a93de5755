import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune import api


def found(levels, samples, noise=1.0, seed=0):
    watts = np.repeat(levels, samples).astype(float)
    return api.phases(watts + np.random.default_rng(seed).normal(0, 1, len(watts)) * noise).to_dict()


def labels(result):
    return " ".join(phase["label"] for phase in result["phases"])


def test_recurring_levels_share_a_letter_and_a_total():
    result = found([60, 200, 140, 201, 60, 139], 80, noise=2)
    assert labels(result) == "idle A B A idle B"
    first = result["labels"][0]
    assert (first["label"], first["time_s"], first["energy_j"]) == (
        "A",
        160,
        pytest.approx(32_080, rel=0.002),
    )


def test_equal_levels_with_another_ripple_get_another_letter():
    assert (
        labels(found([60, 200, 60, 200, 60, 200], 80, np.repeat([1, 1, 1, 8, 1, 1], 80)))
        == "idle A idle B idle A"
    )


@pytest.mark.parametrize("seed", range(5))
def test_short_noisy_visits_of_one_level_share_a_letter(seed):
    result = found([60, *[280, 180, 280, 120] * 5], [20, *[14, 8, 14, 10] * 5], noise=3, seed=seed)
    assert labels(result) == "idle" + " A B A C" * 5


def test_an_idle_node_may_wander():
    assert labels(found([60, 300, 70, 300, 64], 60)) == "idle A idle A idle"


@pytest.mark.parametrize(
    ("levels", "samples", "expected"),
    [
        ([60, 120, 200, 60], [50, 6, 80, 50], "idle A idle"),
        ([60, 300, 200, 60], [50, 6, 80, 50], "idle A B idle"),
        ([60, 200, 60, 300], [50, 80, 6, 80], "idle A idle B"),
        ([60, 120, 200] * 2, [50, 6, 80] * 2, "idle A B idle A B"),
    ],
    ids=["a start-up", "a burst", "a pause", "a pattern"],
)
def test_only_a_single_start_up_joins_the_next_phase(levels, samples, expected):
    assert labels(found(levels, samples)) == expected


@settings(max_examples=20)
@given(
    st.sampled_from([[200, 120], [200, 120, 160], [200, 120, 200, 160]]),
    st.integers(4, 12),
    st.integers(0, 99),
)
def test_an_iteration_is_the_shortest_turn_that_repeats(turn, turns, seed):
    samples = 30 + np.random.default_rng(seed).integers(-1, 2, len(turn) * turns)
    loop = found([60, *turn * turns, 60], [50, *samples, 40], seed=seed)["traces"][0]["iteration"]
    assert loop == {"period_s": pytest.approx(30 * len(turn), abs=3), "count": turns}


def test_an_iteration_too_quick_for_phases_shows_in_the_ripple():
    result = found(200 + 9 * np.sin(2 * np.pi * np.arange(2000) / 6.5), 1)
    assert labels(result) == "A"
    assert result["traces"][0]["iteration"] == {
        "period_s": pytest.approx(6.5, rel=0.02),
        "count": pytest.approx(308, rel=0.02),
    }


@pytest.mark.parametrize(
    ("levels", "samples"),
    [
        ([200], 2000),
        ([60, 200, 60, 140, 60, 170, 60], 50),
        ([200, 120] * 6, [10, 20, 300, 40, 20, 500, 15, 10, 90, 150, 800, 30]),
        (200 + np.cumsum(np.random.default_rng(0).normal(0, 0.1, 2000)), 1),
    ],
    ids=["noise", "kernels one after another", "no rhythm", "drift"],
)
def test_a_trace_with_no_loop_has_no_iteration(levels, samples):
    assert found(levels, samples)["traces"][0]["iteration"] is None
