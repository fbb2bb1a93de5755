"""The paper's protocol: join traces that training has not seen, and count the samples named right."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct
from threadpoolctl import threadpool_limits

from hpctune.model.errors import HpctuneError
from hpctune.phases.evaluation.scoring import Score, ScoreAccumulator, right_samples
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import EvaluationOptions, LabelOptions, TrainOptions
from hpctune.phases.table import Span
from hpctune.phases.training.distortions import crop_or_tile, stretch
from hpctune.phases.training.examples import Example, ExampleSet

MAX_DEFAULT_TRIALS = 300  # as in the paper
MIN_TRACES_FOR_TEN_FOLDS = 100


class Evaluation(Struct, frozen=True):
    score: Score
    length_baseline: float  # the accuracy of knowing each kernel's true ends, and nothing but its length
    method: str
    protocol: EvaluationOptions
    continuous: bool  # Recordings were scored as they are, and not joined.
    folds: int
    traces: int
    kernels: int
    simulated: bool


@dataclass(frozen=True)
class Fold:
    """One model's training traces, and the trials that test it."""

    training: ExampleSet
    trials: list[list[Example]]


def group_of(example: Example, hold_out: str) -> str:
    """Traces with one key are held out together. The parts of a trace's id are split by slashes."""
    parts = example.name.split("/")
    if hold_out == "trace":
        return example.name
    if hold_out == "recording":
        return "/".join(parts[:-1]) if len(parts) > 1 and len(example.spans) == 1 else example.name
    positions = [int(position) for position in hold_out.split(",")]
    if max(positions) > len(parts):
        raise HpctuneError(f"the id {example.name!r} has only {len(parts)} parts: lower --hold-out.")
    return "/".join(parts[position - 1] for position in positions)


def is_continuous(data: ExampleSet) -> bool:
    return any(len(example.kernels) > 1 for example in data.examples)


def _with_defaults(data: ExampleSet, protocol: EvaluationOptions) -> EvaluationOptions:
    """A small set gets fewer trials and folds, since more would join the same few traces again and again."""
    traces = len(data.examples)
    if protocol.folds is None:
        is_large = traces >= MIN_TRACES_FOR_TEN_FOLDS or is_continuous(data)
        protocol = replace(protocol, folds=10 if is_large else 5)
    return replace(protocol, trials=protocol.trials or min(traces, MAX_DEFAULT_TRIALS))


def make_folds(data: ExampleSet, protocol: EvaluationOptions) -> list[Fold]:
    protocol = _with_defaults(data, protocol)
    assert protocol.trials
    random = np.random.default_rng(protocol.seed)
    if missing := sorted(set(protocol.leave_out) - set(data.labels)):
        raise HpctuneError(f"no trace is labelled {missing[0]!r}: give one such as {data.labels[0]!r}.")
    continuous = is_continuous(data)
    known = [e for e in data.examples if any(span.label not in protocol.leave_out for span in e.kernels)]
    if continuous:
        novel, joined = [], 1
    else:
        # Each trial gets one trace of a left-out kernel, in place of a known one.
        novel = [e for e in data.examples if e.kernels[0].label in protocol.leave_out]
        joined = max(protocol.join - 1, 1) if novel else protocol.join
    keys, group = np.unique([group_of(example, protocol.hold_out) for example in known], return_inverse=True)
    if len(keys) < 2 or len(known) < 2 * joined:
        raise HpctuneError(
            f"{len(known)} traces in {len(keys)} groups are too few to hold out {joined} "
            "and train on the rest: give more traces, or a lower --join."
        )
    if protocol.folds or continuous:
        count = min(protocol.folds or len(keys), len(keys), len(known) // joined)
        fold = (random.permutation(len(keys)) % count)[group]
        test_sets = [np.flatnonzero(fold == index) for index in range(count)]
    else:
        test_sets = [_draw(known, np.arange(len(known)), joined, random) for _ in range(protocol.trials)]
    # A fold gets trials in proportion to its size, so that each trace is equally likely to be tested.
    sizes = [len(test) for test in test_sets]
    trial_counts = np.diff(np.rint(np.cumsum(sizes) / sum(sizes) * protocol.trials).astype(int), prepend=0)
    folds = []
    for test, count in zip(test_sets, trial_counts, strict=True):
        if continuous:
            trials = [[known[index]] for index in test]
        else:
            trials = [[known[index] for index in _draw(known, test, joined, random)] for _ in range(count)]
        if novel:
            for trial in trials:
                trial.insert(random.integers(len(trial) + 1), novel[random.integers(len(novel))])
        others = np.flatnonzero(~np.isin(group, group[test]))
        if not len(others):
            raise HpctuneError("a trial's groups leave nothing to train on: give --folds 2 or more.")
        if trials:
            training = [_without_labels(known[index], protocol.leave_out) for index in others]
            folds.append(Fold(replace(data, examples=training), trials))
    return folds


def _draw(
    examples: Sequence[Example], pool: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Traces of one machine, in random order."""
    machine = examples[random.choice(pool)].machine
    pool = np.array([index for index in pool if examples[index].machine == machine])
    return random.choice(pool, min(count, len(pool)), replace=False)


def _without_labels(example: Example, labels: Sequence[str]) -> Example:
    return example._replace(
        spans=[span._replace(label="") if span.label in labels else span for span in example.spans]
    )


def join(examples: Sequence[Example], factor: float = 1.0, tile: bool = False) -> Example:
    """One trace, with every span made longer or shorter by the factor."""
    pieces, spans, end = [], [], 0
    for example in examples:
        for span in example.spans:
            watts = example.watts[span.start : span.end]
            pieces.append(watts if factor == 1 else (crop_or_tile if tile else stretch)(watts, factor))
            spans.append(Span(end, end + len(pieces[-1]), span.label))
            end = spans[-1].end
    return Example("", np.concatenate(pieces), spans)


class LengthBaseline:
    """Names a span after the kernel that most often has the nearest length."""

    def __init__(self, data: ExampleSet) -> None:
        seen = defaultdict(list)
        for span in (span for example in data.examples for span in example.kernels):
            seen[span.end - span.start].append(span.label)
        self._log_lengths = np.log(list(seen))
        self._labels = [max(sorted(set(labels)), key=labels.count) for labels in seen.values()]

    def accuracy(self, truth: Example, leave_out: Sequence[str]) -> float:
        nearest = [np.abs(self._log_lengths - np.log(span.end - span.start)).argmin() for span in truth.spans]
        answer = [
            span._replace(label=self._labels[index]) for span, index in zip(truth.spans, nearest, strict=True)
        ]
        scored = sum(span.end - span.start for span in truth.kernels if span.label not in leave_out)
        return float(right_samples(truth.spans, answer, False).sum() / scored)


def evaluate(
    data: ExampleSet,
    training: TrainOptions,
    labelling: LabelOptions,
    protocol: EvaluationOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    labelling.check_fits(training.method)
    data = PhaseModel.downsampled(data, training)
    protocol = _with_defaults(data, protocol)
    folds = make_folds(data, protocol)
    total = sum(len(fold.trials) for fold in folds)
    scores, by_length = ScoreAccumulator(), []
    on_progress(0, total)
    for index, fold in enumerate(folds):
        model, baseline = PhaseModel.fit(fold.training, training), LengthBaseline(fold.training)
        with threadpool_limits(1):
            for examples in fold.trials:
                trial = join(examples, protocol.stretch, protocol.tile)
                answer, edges = model.label_resampled(trial.watts, labelling)
                scores.add(index, trial.spans, answer, edges, len(examples) > 1, protocol.leave_out)
                by_length.append(baseline.accuracy(trial, protocol.leave_out))
                on_progress(len(by_length), total)
    return Evaluation(
        scores.score(), float(np.mean(by_length)), training.method, protocol, is_continuous(data),
        len(folds), len(data.examples), len(data.labels), data.simulated,
    )  # fmt: skip
