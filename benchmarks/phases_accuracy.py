"""Accuracy of phase recognition on labelled sets, one JSON line for each figure.

Usage: python benchmarks/phases_accuracy.py PART FILE... [options]

  joined    the paper's protocol; then the same models on kernels half and twice as long, stretched or tiled
  split     the same protocol with whole configurations held out (--hold-out)
  sessions  continuous recordings, whole ones held out
  unknown   each label left out of training in turn (or --rounds groups of labels)
  grouping  continuous recordings with no model: the adjusted Rand index of each one's letters
  alike     each label's level and ripple in the traces whose ids start with --prefix; --plot draws them

`joined`, `split` and `sessions` give the same figures as `hpctune evaluate` with the same options.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import adjusted_rand_score

from hpctune.analysis.phases_examples import read_examples
from hpctune.phases.evaluation.scoring import ScoreSums
from hpctune.phases.evaluation.trials import LengthBaseline, make_folds, run_trials
from hpctune.phases.model import PhaseModel
from hpctune.phases.naming.likeness import name_by_likeness
from hpctune.phases.options import LabelOptions, Protocol, TrainOptions
from hpctune.phases.segmentation.merging import segment
from hpctune.phases.training.examples import sample_labels
from hpctune.power_logs.options import LogOptions

SIDE_TRIALS = 50  # for each variant
ALWAYS_NAMED = LabelOptions(unknown=False)
RESIZED = {"half": (0.5, False), "twice": (2, False), "cropped": (0.5, True), "tiled": (2, True)}


def percent(share):
    return None if share is None else round(100 * share, 1)


def summary(tally):
    score = tally.score()
    return {
        "accuracy": percent(score.accuracy),
        "error": percent(score.accuracy_error),
        "trials": score.trials,
        "unknown": percent(score.called_unknown),
        "calibration": percent(score.calibration_error),
        "confused": [[each.truth, each.answer, percent(each.share)] for each in score.confusions[:4]],
        "precision_recall": [
            [percent(points.precision), percent(points.recall)] for points in score.change_points
        ],
    }


def cross_validate(data, training, protocol, variants):
    """`variants` maps a name to (stretch, tile); they reuse each fold's model."""
    main, named, others = ScoreSums(), ScoreSums(), {name: ScoreSums() for name in variants}
    by_length, trainable = [], []
    folds = make_folds(data, protocol)
    for index, fold in enumerate(folds):
        model, baseline = PhaseModel.fit(fold.training, training), LengthBaseline(fold.training)
        for trial in run_trials(model, fold, index, protocol, LabelOptions(), main):
            by_length.append(baseline.accuracy(trial, ()))
            trainable.append(np.isin(sample_labels(trial.kernels), model.labels).mean())
        if training.method == "default":
            list(run_trials(model, fold, index, protocol, ALWAYS_NAMED, named))
        fewer = replace(fold, trials=fold.trials[: -(-SIDE_TRIALS // len(folds))])
        for name, (stretch, tile) in variants.items():
            resized = replace(protocol, stretch=stretch, tile=tile)
            list(run_trials(model, fewer, index, resized, LabelOptions(), others[name]))
    figures = summary(main) | {
        "length_only": percent(np.mean(by_length)),
        "in_training": percent(np.mean(trainable)),
    }
    others |= {"always_named": named} if training.method == "default" else {}
    return figures | {name: percent(tally.score().accuracy) for name, tally in others.items()}


def grouping(data):
    indices = [
        adjusted_rand_score(sample_labels(spans), sample_labels(name_by_likeness(watts, segment(watts))))
        for _, watts, spans, _ in data.examples
    ]
    low, high = np.quantile(indices, [0.1, 0.9]).round(2).tolist()
    return {"adjusted_rand": round(float(np.mean(indices)), 2), "tenth": low, "ninth_tenth": high}


def alike(data, prefix, plot):
    examples = [example for example in data.examples if example.name.startswith(prefix)]
    labels = sorted({example.spans[0].label for example in examples})
    figure = Figure(figsize=(10, 1.5 * len(labels)), layout="constrained")
    figures = {}
    for label, axes in zip(
        labels, figure.subplots(len(labels), sharex=True, sharey=True, squeeze=False)[:, 0], strict=True
    ):
        traces = [example.watts for example in examples if example.spans[0].label == label]
        for watts in traces:
            axes.plot(watts, linewidth=0.6)
        axes.set(title=label, ylabel="W")
        levels, ripples, lengths = zip(
            *((np.median(w), np.abs(np.diff(w)).mean(), len(w)) for w in traces), strict=True
        )
        figures[label] = {
            name: np.round([min(values), max(values)], 2).tolist()
            for name, values in (("median_w", levels), ("step_w", ripples), ("samples", lengths))
        }
    if plot:
        figure.savefig(plot)
    return figures


def unknown(data, training, protocol, rounds):
    """Known kernels' loss is against the same model and traces with `unknown` turned off."""
    rounds = rounds or len(data.labels)
    found, lost = {}, []
    for turn in range(rounds):
        left_out = tuple(data.labels[turn::rounds])
        this = replace(protocol, leave_out=left_out, seed=protocol.seed + turn)
        fold = make_folds(data, this)[0]
        model, flagged, named = PhaseModel.fit(fold.training, training), ScoreSums(), ScoreSums()
        list(run_trials(model, fold, 0, this, LabelOptions(), flagged))
        list(run_trials(model, fold, 0, this, ALWAYS_NAMED, named))
        found[" ".join(left_out)] = percent(flagged.score().left_out_called_unknown)
        lost.append((flagged.score().accuracy, named.score().accuracy))
    with_unknown, without = map(percent, np.mean(lost, axis=0))
    mean = round(float(np.mean(list(found.values()))), 1)
    return {"left_out_unknown": mean, "known": with_unknown, "known_if_off": without, "each": found}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["joined", "split", "sessions", "unknown", "grouping", "alike"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--method", default="default")
    parser.add_argument("--hold-out", default="trace")
    parser.add_argument("--trials", type=int, default=Protocol.trials)
    parser.add_argument("--folds", type=int, default=Protocol.folds)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    training = TrainOptions(given.method, seed=given.seed)
    protocol = Protocol(trials=given.trials, folds=given.folds, hold_out=given.hold_out, seed=given.seed)
    variants = RESIZED if given.part == "joined" else {}
    for path in given.files:
        data = read_examples([path], LogOptions(), print)
        if given.part == "unknown":
            figures = unknown(data, training, protocol, given.rounds)
        elif given.part == "alike":
            figures = alike(data, given.prefix, given.plot)
        elif given.part == "grouping":
            figures = grouping(data)
        else:
            figures = cross_validate(data, training, protocol, variants)
        print(
            json.dumps({"part": given.part, "set": path.stem, "method": given.method} | figures), flush=True
        )


if __name__ == "__main__":
    main()
