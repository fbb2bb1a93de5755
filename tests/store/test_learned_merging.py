import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpctune.model.settings import Setting
from hpctune.store.learned.merging import MAX_PHASES, MAX_SETTINGS, merged, name_among
from hpctune.store.learned.records import StoredEvidence
from tests.support.memories import memory, run_of


def after(*runs):
    cases = []
    for run in runs:
        cases = merged(cases, run)
    (case,) = cases
    return case


def random_memory(random, numbers):
    """With its precision and pull as arrays over all 60 settings."""
    root = random.normal(size=(len(numbers) + 3, len(numbers))) * 30
    precision, pull = root.T @ root, random.normal(size=len(numbers)) * 30
    evidence = StoredEvidence(precision.ravel().tolist(), pull.tolist())
    tried = [Setting(core=1000 + number) for number in numbers]
    whole_precision, whole_pull = np.zeros((60, 60)), np.zeros(60)
    whole_precision[np.ix_(numbers, numbers)], whole_pull[numbers] = precision, pull
    made = replace(memory(), chosen=tried[0], settings=tried, time=evidence, power=evidence)
    return made, whole_precision, whole_pull


@settings(max_examples=12)
@example(0, 48, 48)
@given(st.integers(0, 10_000), st.integers(1, 48), st.integers(1, 48))
def test_merged_evidence_gives_the_estimates_of_both_runs_together(seed, old_count, new_count):
    random = np.random.default_rng(seed)
    old, old_precision, old_pull = random_memory(random, random.permutation(60)[:old_count].tolist())
    new, new_precision, new_pull = random_memory(random, random.permutation(60)[:new_count].tolist())

    (both,) = after(run_of(old), run_of(new)).memories

    count = len(both.settings)
    assert count == min(MAX_SETTINGS, len({*old.settings, *new.settings}))
    assert both.chosen == new.chosen and new.chosen in both.settings
    expected = np.linalg.pinv(0.95 * old_precision + new_precision) @ (0.95 * old_pull + new_pull)
    for evidence in both.time, both.power:
        estimates = np.linalg.solve(np.reshape(evidence.precision, (count, count)), evidence.pull)
        assert estimates == pytest.approx([expected[s["core"] - 1000] for s in both.settings], abs=1e-5)


@pytest.mark.parametrize(
    ("new", "precisions"),
    [
        (memory(log_watts=5.03), [195]),
        (memory(log_watts=5.05), [100, 100]),
        (memory(unit="call"), [100, 100]),
        (memory(path=("other",)), [100, 100]),
        (memory(supersedes=True), [100]),
    ],
)
def test_evidence_adds_only_within_one_phase(new, precisions):
    assert [each.time.precision[0] for each in after(run_of(memory()), run_of(new)).memories] == precisions


def test_a_region_keeps_its_latest_phases_and_takes_the_setting_of_the_longest():
    phases = [memory(1000 + n, log_watts=4 + n / 10, seconds=50 if n == 5 else n) for n in range(12)]
    case = after(*(run_of(phase, runtime_s=n + 1) for n, phase in enumerate(phases)))

    assert case.memories == phases[::-1][:MAX_PHASES]
    assert (case.chosen_settings(), case.runs, case.runtime_s) == ({("main",): Setting(core=1005)}, 12, 12)


@pytest.mark.parametrize(
    ("new", "name"),
    [
        (run_of(memory(log_time=-2.9)), "input 1"),
        (run_of(memory(log_time=-2.9), name="input 7"), "input 1"),
        (run_of(memory(log_time=-1.0)), "input 2"),
        (run_of(memory(log_watts=5.2)), "input 2"),
        (run_of(memory(path=("other",))), "input 2"),
        (run_of(memory(log_time=0.5), name="site's input 1"), "site's input 1"),
        (run_of(memory(), name="mine", is_named=True), "mine"),
    ],
)
def test_a_run_joins_the_case_that_it_resembles(new, name):
    stored = [run_of(memory()), run_of(memory(log_time=-1.0), name="big", is_named=True)]
    assert name_among(stored, new) == name


def test_one_command_is_one_case_however_loaded_its_node_was():
    cases = []
    for number, log_time in enumerate([-3.0, -2.2, -2.9, -1.6, -3.0, -2.4]):
        run = run_of(memory(log_time=log_time), name=f"input {number + 1}", commands=["same"])
        cases = merged(cases, replace(run, name=name_among(cases, run)))
    assert [(case.name, case.runs, case.commands) for case in cases] == [("input 1", 6, ["same"])]
    assert name_among(cases, run_of(memory(log_time=-1.0), commands=["other"])) == "input 2"
