"""Accuracy of phase recognition, with every set scored by constants that were chosen on the other sets.

Usage: python benchmarks/phases_accuracy.py FOLDER [--only KIND...] [--without-network]

FOLDER holds the labelled sets that docs/benchmarks/phases.md lists. The last line gives the constants that
all sets together choose, which belong in hpctune/phases/recognition/confidence.py.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from hpctune.analysis.phases.examples import read_examples
from hpctune.phases.evaluation.scoring import ScoreAccumulator
from hpctune.phases.evaluation.trials import join, make_folds
from hpctune.phases.model import PhaseModel
from hpctune.phases.naming.clustering import name_by_cluster
from hpctune.phases.options import EvaluationOptions, TrainOptions
from hpctune.phases.recognition.confidence import ScoreConstants, Segmentation
from hpctune.phases.recognition.transitions import TransitionFinder
from hpctune.phases.segmentation.merging import segment
from hpctune.phases.training.examples import sample_labels
from hpctune.power_logs.options import LogOptions


class Split(NamedTuple):
    kind: str
    name: str
    protocol: EvaluationOptions

    @property
    def source(self):
        """A set and its continuous recordings share their runs, so they are left out together."""
        return self.name.removesuffix("-sessions")


TRIALS = 300
FOLDS = {"g5k-npb": 5, "spec2017-rapl": 5, "odroid-parsec": 10, "clbg-rapl": 10, "npb-powercap": 5}
CONFIGURATIONS = {"odroid-parsec": "1,4", "clbg-rapl": "recording", "npb-powercap": "3"}
SPLITS = [
    *(Split("repeats", name, EvaluationOptions(TRIALS, folds=folds)) for name, folds in FOLDS.items()),
    *(
        Split("configurations", name, EvaluationOptions(TRIALS, folds=3, hold_out=key))
        for name, key in CONFIGURATIONS.items()
    ),
    *(Split("new kernels", name, EvaluationOptions(TRIALS, folds=5)) for name in FOLDS),
    Split("recordings", "g5k-npb-sessions", EvaluationOptions(folds=3)),
    Split("recordings", "odroid-parsec-sessions", EvaluationOptions(folds=4)),
]
WEIGHTS = [ScoreConstants(*values) for values in itertools.product((0.0, 0.5), (0.0, 1.0, 2.0))]
LIMITS = np.arange(0.02, 5, 0.02).round(2).tolist()
# The most accuracy that each sign of `unknown` may cost on any split that chooses. Together they stay under a
# point. The second is strict, because a new configuration also moves a kernel far from its runs.
MAX_COSTS = (0.006, 0.001)
# Each model is taken out by giving every interval the same score from it.
WITHOUT = {
    "no whole-run trees": lambda scores: scores._replace(
        whole_votes=np.full_like(scores.whole_votes, 1 / scores.whole_votes.shape[1])
    ),
    "no naming trees": lambda scores: scores._replace(name_votes=0 * scores.name_votes),
    "no nearest runs": lambda scores: scores._replace(repeat_probability=0 * scores.repeat_probability),
}


class Trial(NamedTuple):
    recogniser: object
    labels: list
    fold: int
    scores: object
    truth: list


class Answers(NamedTuple):
    """The segments of all trials of a split. Each has its share of the known kernels' samples."""

    segments: list[Segmentation]
    right: np.ndarray
    known: np.ndarray


def protocol_of(split, labels):
    if split.kind != "new kernels":
        return split.protocol
    return replace(split.protocol, leave_out=tuple(labels[::3]))


def score_trials(split, data):
    """The models' scores for every candidate. No constant has had a say yet."""
    folds = make_folds(data, protocol_of(split, data.labels))
    trials = []
    for index, fold in enumerate(folds[:1] if split.kind == "new kernels" else folds):
        model = PhaseModel.fit(fold.training, TrainOptions())
        for trace in map(join, fold.trials):
            scores = model.recogniser.score(trace.watts)
            trials.append(Trial(model.recogniser, model.labels, index, scores, trace.spans))
    return trials


def answer(trials, constants, left_out, change=lambda scores: scores):
    segmentations, shares = [], []
    for trial in trials:
        segments = trial.recogniser.segment(change(trial.scores), constants)
        truth = sample_labels(trial.truth)
        is_known = ~np.isin(truth, left_out)
        is_right = (
            np.repeat(np.array(trial.labels, object)[segments.kernel], np.diff(segments.edges)) == truth
        )
        segmentations.append(segments)
        shares.append(
            np.add.reduceat([is_right, is_known], segments.edges[:-1], axis=1, dtype=float) / is_known.sum()
        )
    return Answers(segmentations, *np.hstack(shares) / len(trials))


def choose(answers):
    """The constants that these splits like best. `answers` is by split, and then by weights."""
    named = [by_weights for split, by_weights in answers.items() if split.kind != "new kernels"]
    repeats = [by_weights for split, by_weights in answers.items() if split.kind == "repeats"]

    def best(candidates, splits):
        return max(candidates, key=lambda weights: sum(each[weights].right.sum() for each in splits))

    # The support of repeats is meant for traces of repeats, so those choose it.
    whole_weight = best(WEIGHTS, named).whole_weight
    weights = best([each for each in WEIGHTS if each.whole_weight == whole_weight], repeats)
    chosen = [by_weights[weights] for by_weights in answers.values()]

    evidence = np.vstack([segments.evidence for each in named for segments in each[weights].segments])
    right, known = (
        np.concatenate([getattr(each[weights], key) for each in named]) for key in ("right", "known")
    )
    fit = LogisticRegression(C=1e4).fit(
        np.vstack([evidence, evidence]), np.repeat([1, 0], len(right)), np.append(right, known - right)
    )
    confidence = tuple(np.append(fit.coef_, fit.intercept_).round(2).tolist())

    signs = [np.hstack([segments.novelty_scores() for segments in each.segments]) for each in chosen]

    def cost(sign, limit):
        return max(each.right @ (own[sign] > limit) for each, own in zip(chosen, signs, strict=True))

    limits = tuple(
        next(limit for limit in LIMITS if cost(sign, limit) <= most) for sign, most in enumerate(MAX_COSTS)
    )
    return weights._replace(confidence_weights=confidence, unknown_limits=limits)


def summarise(trials, answers, constants, split, left_out):
    sums = {unknown: ScoreAccumulator() for unknown in (True, False)}
    for trial, segments in zip(trials, answers.segments, strict=True):
        for unknown, tally in sums.items():
            spans = segments.spans(trial.labels, constants, unknown)
            tally.add(trial.fold, trial.truth, spans, segments.edges, split.kind != "recordings", left_out)
    score = sums[True].score()
    return {
        "right": score.accuracy,
        "standard error": score.accuracy_error,
        "with --no-unknown": sums[False].score().accuracy,
        "gap in confidence": score.calibration_error,
        "new called unknown": score.left_out_called_unknown,
    }


def report(trials, left_out):
    answers = {
        split: {weights: answer(trials[split], weights, left_out[split]) for weights in WEIGHTS}
        for split in trials
    }
    for source in dict.fromkeys(split.source for split in trials):
        constants = choose({split: each for split, each in answers.items() if split.source != source})
        print(f"{source}, by the other sets' {constants}")
        for split in (split for split in trials if split.source == source):
            own = answers[split][ScoreConstants(*constants[:2])]
            figures = summarise(trials[split], own, constants, split, left_out[split])
            if split.kind in ("repeats", "configurations"):
                for name, change in WITHOUT.items():
                    figures[name] = answer(trials[split], constants, (), change).right.sum()
            listed = ", ".join(f"{name} {share:.1%}" for name, share in figures.items() if share is not None)
            print(f"  {split.kind}: {listed}", flush=True)
    print(f"All sets choose {choose(answers)}")


def letters_without_a_model(data):
    """The mean adjusted Rand index between each recording's letters and its labels."""
    return np.mean([
        adjusted_rand_score(sample_labels(spans), sample_labels(name_by_cluster(watts, segment(watts))))
        for _, watts, spans, _ in data.examples
    ])  # fmt: skip


def no_network(rows, *_):
    """In place of the network: one that finds every boundary unlikely."""
    return TransitionFinder(np.zeros((rows.shape[1], 1)), np.zeros(1), np.zeros(1), -np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", help="kinds of split, such as configurations")
    parser.add_argument("--without-network", action="store_true")
    given = parser.parse_args()
    if given.without_network:
        mock.patch.object(TransitionFinder, "train", no_network).start()
    trials, left_out = {}, {}
    for split in (split for split in SPLITS if split.kind in (given.only or [split.kind])):
        data = read_examples([given.folder / f"{split.name}.parquet"], LogOptions(), print)
        trials[split], left_out[split] = score_trials(split, data), protocol_of(split, data.labels).leave_out
        if split.kind == "recordings":
            print(f"{split.name} with no model: adjusted Rand index {letters_without_a_model(data):.2f}")
    report(trials, left_out)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
