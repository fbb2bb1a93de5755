"""Fits the weights of `hpctune/phases/judging.py`, and tests them on each set, left out of the fit.

Usage: python benchmarks/phases_constants.py FILE[:HOLD_OUT]...

HOLD_OUT names a set's configurations, as for `hpctune evaluate --hold-out`. Each set is tiled under the
conditions below, by models that lack a quarter of its labels or a third of its configurations.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from hpctune.analysis.phases_examples import read_examples
from hpctune.phases.evaluation.trials import join, make_folds
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import Protocol, TrainOptions
from hpctune.phases.recognition.judging import Clues, Judge
from hpctune.phases.training.examples import sample_labels
from hpctune.power_logs.options import LogOptions

# How much each condition counts: its known kernels, and its left-out ones.
CONDITIONS = {
    "repeats": (3, 1), "configurations": (1.5, 0), "stretched": (1, 0.2), "tiled": (0.7, 0),
    "five times": (0.3, 0), "one resized": (0.3, 0), "alone": (0, 0.3),
}  # fmt: skip
LEFT_OUT_COST = 0.55  # of naming a left-out kernel, against calling a rightly named one `unknown`
ROUNDS = 4
SEED = 1  # the accuracy benchmark draws other trials


def models_and_trials(data, hold_out):
    if hold_out:
        for fold in make_folds(data, Protocol(trials=90, folds=3, hold_out=hold_out, seed=SEED)):
            yield fold.training, {"configurations": list(map(join, fold.trials))}
    for turn in range(ROUNDS):
        left_out = tuple(data.labels[turn::ROUNDS])
        fold = make_folds(data, Protocol(trials=400, folds=8, leave_out=left_out, seed=SEED + turn))[0]
        known = [[each for each in trial if each.spans[0].label not in left_out] for trial in fold.trials]
        novel = [[each for each in trial if each.spans[0].label in left_out] for trial in fold.trials]
        yield fold.training, {
            "repeats": list(map(join, fold.trials)),
            "stretched": [join(trial, factor) for factor in (0.5, 2) for trial in fold.trials[:8]],
            "tiled": [join(trial, factor, True) for factor in (0.5, 2) for trial in known[8:13]],
            "five times": [join(trial[:2], 5, True) for trial in known[13:16]],
            "one resized": [join([first, join([second], factor, True), *rest]) for factor in (0.5, 2)
                            for first, second, *rest in known[16:21]],
            "alone": list(map(join, novel[:12])),
        }  # fmt: skip


def tiles_of(argument):
    """A row for each tile. `right`, `known` and `novel` are its shares of all its condition's trials."""
    path, _, hold_out = argument.partition(":")
    frames = []
    for training, trials in models_and_trials(read_examples([Path(path)], LogOptions(), print), hold_out):
        model = PhaseModel.fit(training, TrainOptions())
        for condition, trial in ((name, trial) for name in trials for trial in trials[name]):
            tiles, truth = model.recogniser.tile(trial.watts), sample_labels(trial.spans)
            known = np.isin(truth, model.labels)
            right = truth == np.repeat(np.array(model.labels)[tiles.kernel], tiles.end - tiles.start)
            counts = np.add.reduceat(np.column_stack([right, known, ~known]), tiles.start, dtype=float)
            shares = counts / np.maximum([known.sum(), known.sum(), (~known).sum()], 1)
            columns = [*Clues._fields, "right", "known", "novel"]
            frames.append(
                pd.DataFrame(np.hstack([tiles.evidence, shares]), columns=columns).assign(condition=condition)
            )
    tiles = pd.concat(frames, ignore_index=True)
    totals = tiles.groupby("condition")[["known", "known", "novel"]].transform("sum").to_numpy()
    tiles[["right", "known", "novel"]] /= np.maximum(totals, 1e-9)
    return tiles.assign(set=Path(path).stem)


def logistic(inputs, yes, no):
    answers = np.repeat([1, 0], len(inputs))
    fit = LogisticRegression(C=300, fit_intercept=False, max_iter=1000)
    return fit.fit(np.vstack([inputs, inputs]), answers, np.append(yes, no)).coef_[0]


def evidence_of(tiles):
    return Clues(*(tiles[name].to_numpy() for name in Clues._fields))


def is_unknown(tiles, known):
    return replace(Judge.usual(), known=known).is_unknown(evidence_of(tiles))


def weights(tiles):
    evidence = evidence_of(tiles)
    of_known, of_novel = np.array([CONDITIONS[name] for name in tiles.condition]).T
    known = logistic(evidence.for_known, tiles.right * of_known, tiles.novel * of_novel * LEFT_OUT_COST)
    named = of_known * ~is_unknown(tiles, known)
    return known, logistic(
        evidence.for_right, tiles.right * named, (tiles.known - tiles.right).clip(0) * named
    )


def report(tiles):
    rows = {}
    for name, own in tiles.groupby("set"):
        unknown = is_unknown(own, weights(tiles[tiles.set != name])[0])
        right, found = (
            (own.right * ~unknown).groupby(own.condition).sum(),
            (own.novel * unknown).groupby(own.condition).sum(),
        )
        rows[name] = {f"right, {key}": right.get(key) for key, (weight, _) in CONDITIONS.items() if weight}
        rows[name] |= {"right, repeats, all named": own.right[own.condition == "repeats"].sum()}
        rows[name] |= {
            f"left out and unknown, {key}": found[key] for key, (_, weight) in CONDITIONS.items() if weight
        }
    table = pd.DataFrame(rows, dtype=float)
    print((100 * table.assign(mean=table.mean(axis=1))).round(1).to_string())
    for name, fitted in zip(("KNOWN_WEIGHTS", "RIGHT_WEIGHTS"), weights(tiles), strict=True):
        print(name, "=", tuple(fitted.round(2).tolist()))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    report(pd.concat(map(tiles_of, sys.argv[1:]), ignore_index=True))
