"""Comparisons between slots, on windows whose values are planted."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctune.control.account.contrasts import WindowSeries, contrasts
from hpctune.model.settings import OWN_SETTING, Setting

BASE = Setting(core=1800)


def compare(slot_count, windows_per_slot, seed):
    """Every tenth slot is a reference, which runs 8% faster. The windows come in no order."""
    references = dict.fromkeys(range(3, slot_count - 1, 10), OWN_SETTING)
    numbers = np.random.default_rng(seed).permutation(slot_count * windows_per_slot)
    applied = [references.get(number // windows_per_slot, BASE) for number in numbers]
    series = WindowSeries(
        values=np.array([[1.0 if setting else 0.92] for setting in applied]),
        weights=np.ones(len(numbers)),
        starts=numbers / windows_per_slot,
        ends=(numbers + 1) / windows_per_slot,
        setting_shares=[[(setting, 1.0)] for setting in applied],
        visibilities=np.ones(len(numbers)),
    )
    return references, contrasts(series, slot_count, references, BASE)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(6, 60), st.integers(1, 10), st.integers(0, 1000))
def test_each_reference_shows_its_effect_and_each_placebo_none(slot_count, windows_per_slot, seed):
    references, found = compare(slot_count, windows_per_slot, seed)

    assert found.probes[OWN_SETTING][:, 0] == pytest.approx([-0.08] * len(references))
    assert np.ravel(list(found.placebos.values())) == pytest.approx([0] * (slot_count - len(references) - 2))


def test_the_longest_round_needs_no_table_of_all_windows_by_all_slots():
    """Filling such tables held the node up for tens of milliseconds."""
    tracemalloc.start()
    try:
        compare(300, 10, seed=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak_bytes < 300 * 3000 * 8 / 2


def test_base_slots_too_short_for_the_meter_to_tick_give_no_comparison():
    watts = WindowSeries(
        values=np.array([[0.0], [200.0]]),
        weights=np.array([0.0004, 0.2]),
        starts=np.array([0.99, 1.5]),
        ends=np.array([0.991, 1.501]),
        setting_shares=[[(BASE, 1.0)], [(OWN_SETTING, 1.0)]],
        visibilities=np.ones(2),
    )

    assert contrasts(watts, 6, {1: OWN_SETTING}, BASE) is None
