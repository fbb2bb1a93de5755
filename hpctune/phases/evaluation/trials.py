"""The paper's protocol: join traces that training has not seen, and count the samples named right."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct
from threadpoolctl import threadpool_limits

from hpctune.model.errors import HpctuneError
from hpctune.phases.evaluation.scoring import Score, ScoreSums, right_samples
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import LabelOptions, Protocol, TrainOptions
from hpctune.phases.table import Span
from hpctune.phases.training.distortions import crop_or_tile, stretch
from hpctune.phases.training.examples import Example, ExampleSet

MAX_DEFAULT_TRIALS = 300  # as in the paper
MIN_TRACES_FOR_TEN_FOLDS = 100


class Evaluation(Struct, frozen=True):
    score: Score
    length_baseline: float  # the accuracy of knowing each kernel's true ends, and nothing but its length
    method: str
    protocol: Protocol
    continuous: bool  # recordings were scored as they are, not joined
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


def trials_and_folds(data: ExampleSet, protocol: Protocol) -> tuple[int, int]:
    """A small set gets fewer of both by default: more would join the same few traces again and again."""
    traces = len(data.examples)
    folds = 10 if traces >= MIN_TRACES_FOR_TEN_FOLDS or is_continuous(data) else 5
    return protocol.trials or min(
        traces, MAX_DEFAULT_TRIALS
    ), folds if protocol.folds is None else protocol.folds


def make_folds(data: ExampleSet, protocol: Protocol) -> list[Fold]:
    trial_count, fold_count = trials_and_folds(data, protocol)
    random = np.random.default_rng(protocol.seed)
    if missing := sorted(set(protocol.leave_out) - set(data.labels)):
        raise HpctuneError(f"no trace is labelled {missing[0]!r}: give one such as {data.labels[0]!r}.")
    continuous = is_continuous(data)
    novel = [] if continuous else [e for e in data.examples if e.kernels[0].label in protocol.leave_out]
    known = [e for e in data.examples if any(span.label not in protocol.leave_out for span in e.kernels)]
    keys, group = np.unique([group_of(example, protocol.hold_out) for example in known], return_inverse=True)
    joined = 1 if continuous else max(protocol.join - bool(novel), 1)
    if len(keys) < 2 or len(known) < 2 * joined:
        raise HpctuneError(
            f"{len(known)} traces in {len(keys)} groups are too few to hold out {joined} "
            "and train on the rest: give more traces, or a lower --join."
        )
    if fold_count or continuous:
        count = min(fold_count or len(keys), len(keys), len(known) // joined)
        fold = (random.permutation(len(keys)) % count)[group]
        held = [np.flatnonzero(fold == index) for index in range(count)]
    else:  # a model for each trial
        held = [_draw(known, np.arange(len(known)), joined, random) for _ in range(trial_count)]
    # Each trace is equally likely to be tested, however the groups fall.
    ends = np.rint(np.cumsum([len(test) for test in held]) / sum(map(len, held)) * trial_count).astype(int)
    folds = []
    for test, trials in zip(held, np.diff(ends, prepend=0), strict=True):
        if continuous:
            drawn = [[known[index]] for index in test]
        else:
            drawn = [[known[index] for index in _draw(known, test, joined, random)] for _ in range(trials)]
            for trial in drawn if novel else ():
                trial.insert(random.integers(len(trial) + 1), novel[random.integers(len(novel))])
        rest = [
            _hiding(known[index], protocol.leave_out)
            for index in np.flatnonzero(~np.isin(group, group[test]))
        ]
        if not rest:
            raise HpctuneError("a trial's groups leave nothing to train on: give --folds 2 or more.")
        if drawn:
            folds.append(Fold(replace(data, examples=rest), drawn))
    return folds


def _draw(
    examples: Sequence[Example], pool: np.ndarray, count: int, random: np.random.Generator
) -> np.ndarray:
    """Traces of one machine, in random order."""
    machine = examples[random.choice(pool)].machine
    pool = np.array([index for index in pool if examples[index].machine == machine])
    return random.choice(pool, min(count, len(pool)), replace=False)


def _hiding(example: Example, labels: Sequence[str]) -> Example:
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


def run_trials(
    model: PhaseModel, fold: Fold, index: int, protocol: Protocol, options: LabelOptions, tally: ScoreSums
) -> Iterator[Example]:
    """Add a fold's trials to the tally, giving each trial's trace as it is done."""
    for examples in fold.trials:
        trial = join(examples, protocol.stretch, protocol.tile)
        answer, edges = model.label_regular(trial.watts, options)
        tally.add(index, trial.spans, answer, edges, len(examples) > 1, protocol.leave_out)
        yield trial


def evaluate(
    data: ExampleSet,
    training: TrainOptions,
    labelling: LabelOptions,
    protocol: Protocol,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    labelling.check_fits(training.method)
    data = PhaseModel.thinned(data, training)
    trial_count, fold_count = trials_and_folds(data, protocol)
    protocol = replace(protocol, trials=trial_count, folds=fold_count)
    folds = make_folds(data, protocol)
    total = sum(len(fold.trials) for fold in folds)
    tally, by_length = ScoreSums(), []
    on_progress(0, total)
    for index, fold in enumerate(folds):
        model, baseline = PhaseModel.fit(fold.training, training), LengthBaseline(fold.training)
        with threadpool_limits(1):
            for trial in run_trials(model, fold, index, protocol, labelling, tally):
                by_length.append(baseline.accuracy(trial, protocol.leave_out))
                on_progress(len(by_length), total)
    return Evaluation(
        tally.score(), float(np.mean(by_length)), training.method, protocol, is_continuous(data),
        len(folds), len(data.examples), len(data.labels), data.simulated,
    )  # fmt: skip
