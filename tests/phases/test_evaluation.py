import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.model.errors import HpctuneError
from hpctune.phases.evaluation.scoring import ScoreAccumulator, right_samples
from hpctune.phases.evaluation.trials import LengthBaseline, group_of, join, make_folds
from hpctune.phases.options import EvaluationOptions
from hpctune.phases.table import Span
from hpctune.phases.training.examples import Example, ExampleSet
from tests.support import traces

TRUTH = [Span(0, 400, "A"), Span(400, 900, "B"), Span(900, 1000, "C")]
DATA = traces.example_set(9)


def score(answer, left_out=()):
    tally = ScoreAccumulator()
    tally.add(0, TRUTH, answer, np.array([0, *(span.end for span in answer)]), True, left_out)
    return tally.score()


def test_the_papers_worked_score():
    result = score([Span(0, 450, "A", 0.95), Span(450, 895, "B", 0.95), Span(895, 1000, "Z", 0.25)])
    assert result.accuracy == 0.845
    assert result.histogram == [0] * 8 + [1, 0]
    assert result.accuracy_by_tenth == [1, 1, 1, 1, 0.5, 1, 1, 1, 0.95, 0]
    assert [(points.precision, points.recall) for points in result.change_points] == [(0, 0), (0.5, 0.5)]
    assert [(c.truth, c.answer, c.share) for c in result.confusions] == [
        ("C", "Z", 1),
        ("B", "A", 0.1),
        ("B", "Z", 0.01),
    ]
    assert result.calibration_error == pytest.approx((0.95 * 895 - 845 + 0.25 * 105) / 1000)


def test_idling_is_free_only_for_a_moment_at_a_transition():
    answer = [Span(0, 397, "A"), Span(397, 402, "baseline"), Span(402, 850, "B"), Span(850, 1000, "idle")]
    assert right_samples(TRUTH, answer, joined=True).sum() == 850
    assert right_samples(TRUTH, answer, joined=False).sum() == 845


def test_kernels_left_out_are_scored_apart():
    result = score([Span(0, 355, "A"), Span(355, 800, "unknown"), Span(800, 1000, "C")], ["B"])
    assert (result.left_out_called_unknown, result.called_unknown, result.accuracy) == (0.8, 0.09, 0.91)


@given(st.sampled_from(["trace", "recording", "2", "1,2"]), st.sampled_from([0, 2, 10]), st.integers(0, 99))
def test_no_trial_shares_a_group_with_its_training(hold_out, folds, seed):
    protocol = EvaluationOptions(
        trials=12, join=2, folds=folds, hold_out=hold_out, leave_out=("ramp",), seed=seed
    )
    made = make_folds(DATA, protocol)
    assert sum(len(fold.trials) for fold in made) == 12
    for fold in made:
        assert "ramp" not in fold.training.labels
        trained = {group_of(example, hold_out) for example in fold.training.examples}
        for trial in fold.trials:
            known = [example for example in trial if example.spans[0].label != "ramp"]
            assert len(known) == len(trial) - 1
            assert trained.isdisjoint(group_of(example, hold_out) for example in known)


@pytest.mark.parametrize(("repeats", "trials", "folds"), [(15, 60, 5), (25, 100, 10), (100, 300, 10)])
def test_the_default_trials_and_folds_suit_the_number_of_traces(repeats, trials, folds):
    made = make_folds(traces.example_set(repeats), EvaluationOptions())
    assert (sum(len(fold.trials) for fold in made), len(made)) == (trials, folds)


def test_a_trial_joins_five_different_traces_of_one_machine():
    data = ExampleSet([example._replace(machine=str(i % 2)) for i, example in enumerate(DATA.examples)], 1.0)
    for fold in make_folds(data, EvaluationOptions(trials=20, folds=0)):
        (trial,) = fold.trials
        assert len({example.name for example in trial}) == 5 == 36 - len(fold.training.examples)
        assert len({example.machine for example in trial}) == 1


def test_each_recording_is_scored_once_as_it_is():
    data = ExampleSet(
        [join(DATA.examples[i : i + 4])._replace(name=f"day/{i}") for i in range(0, 36, 4)], 1.0
    )
    trials = [
        trial
        for fold in make_folds(data, EvaluationOptions(folds=3, hold_out="recording"))
        for trial in fold.trials
    ]
    assert sorted(example.name for (example,) in trials) == sorted(example.name for example in data.examples)


def test_stretching_moves_the_truth_too():
    doubled = join([Example("", np.arange(10.0), [Span(0, 4, "A"), Span(4, 10, "B")])], 2)
    assert doubled.spans == [Span(0, 8, "A"), Span(8, 20, "B")]
    assert doubled.watts[[0, 7, 8, 19]].tolist() == [0, 3, 4, 9]


def test_the_length_baseline_names_the_nearest_length():
    baseline = LengthBaseline(
        ExampleSet([Example("", np.zeros(0), [Span(0, 420, "A"), Span(0, 90, "C")])], 1.0)
    )
    assert baseline.accuracy(Example("", np.zeros(0), TRUTH), ()) == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": 30}, "too few"),
        ({"hold_out": "4"}, "only 3 parts"),
        ({"hold_out": "all"}, "--hold-out cannot be"),
        ({"leave_out": ("x",)}, "no trace is labelled 'x'"),
        ({"folds": 1}, "--folds"),
        ({"stretch": float("nan")}, "--stretch"),
    ],
)
def test_a_protocol_that_cannot_work_is_refused(options, message):
    with pytest.raises(HpctuneError, match=message):
        make_folds(DATA, EvaluationOptions(**options))
