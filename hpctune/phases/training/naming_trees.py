"""Trains the naming trees, and tests them on configurations that they have not seen."""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from hpctune.phases.recognition.features import LENGTH, LEVELS, TEXTURE, with_length_at_level
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training.distortions import LENGTH_OCTAVES
from hpctune.phases.training.kernel_runs import REPEAT_LENGTH_OCTAVES, REPEAT_LEVEL_OCTAVES, KernelRuns
from hpctune.phases.training.rows import Intervals

COPIES_PER_ROW = 0.5
FOLDS, TREES_PER_FOLD, TESTED_ROWS = 5, 12, 800


def train_naming_trees(runs: KernelRuns, rows: Features, run: Indices, trees: int, seed: int) -> Forest:
    """Trees that name whole runs. Copies at other levels and lengths teach them to rely on the shape."""
    if runs.are_recordings:
        rows, run = _with_runs_between(runs, rows, run)
    copied = runs.random.integers(len(rows), size=round(COPIES_PER_ROW * len(rows)))
    log_gain = np.log(2) * runs.gain_octaves(len(copied))
    log_factor = np.log(2) * runs.random.uniform(-LENGTH_OCTAVES, LENGTH_OCTAVES, len(copied))
    copies = rows[copied]
    copies[:, [*range(LEVELS), TEXTURE - 1, LENGTH + 1]] += log_gain[:, None]
    copies[:, [LENGTH, LENGTH + 1]] += log_factor[:, None]
    forest = ExtraTreesClassifier(trees, criterion="entropy", max_features=0.2, random_state=seed)
    features = np.asfortranarray(with_length_at_level(np.vstack([rows, copies])))
    return Forest.from_sklearn(forest.fit(features, runs.kernel[np.append(run, run[copied])]))


def _with_runs_between(runs: KernelRuns, rows: Features, run: Indices) -> tuple[Features, Indices]:
    """Adds a blend of each row with another of its kernel. Recordings are few, so most clocks are missing."""
    order = np.argsort(runs.kernel[run], kind="stable")
    partner = np.lexsort((runs.random.random(len(run)), runs.kernel[run]))
    share = runs.random.random((len(run), 1), np.float32)
    return np.vstack([rows, share * rows[order] + (1 - share) * rows[partner]]), np.append(run, run[order])


def held_out_confusions(runs: KernelRuns, whole_runs: Intervals) -> Floats:
    """Cross-validates the trees. Gives confusion matrices for the runs as logged, and as distorted."""
    rows, run, _, is_distorted = whole_runs.where(slice(runs.scaled(TESTED_ROWS)))
    tested, place = np.unique(run, return_inverse=True)
    fold = _folds(runs, tested)[place]
    counts = np.zeros((2, runs.kernels, runs.kernels))
    for index in np.unique(fold[fold >= 0]):
        held = fold == index
        names = train_naming_trees(runs, rows[~held], run[~held], TREES_PER_FOLD, int(index))
        answer = names.votes(with_length_at_level(rows[held]), runs.kernels).argmax(axis=1)
        # Rows were drawn by the root of the length, so this weight makes every sample count alike.
        weight = np.sqrt(runs.length[run[held]])
        np.add.at(counts, (is_distorted[held].astype(int), runs.kernel[run[held]], answer), weight)
    return counts


def _folds(runs: KernelRuns, tested: Indices) -> Indices:
    """Deals each kernel's configurations into folds, so that a run is never tested beside its repeats.

    With one configuration its recordings are dealt, or else its runs. A kernel with one run is in no fold.
    """
    fold = np.full(len(tested), -1)
    for kernel in np.unique(runs.kernel[tested]):
        is_own = runs.kernel[tested] == kernel
        own = tested[is_own]
        groupings = [runs.recording[own], own]
        if not runs.are_recordings:
            groupings.insert(0, _first_repeats(runs, own))
        for groups in groupings:
            group = np.unique(groups, return_inverse=True)[1]
            if group.any():
                # A recording's kernels go out together. Other runs are staggered, to even out the folds.
                fold[is_own] = (group if runs.are_recordings else group + kernel) % FOLDS
                break
    return fold


def _first_repeats(runs: KernelRuns, own: Indices) -> Indices:
    """For each of one kernel's runs, the first of them that it repeats; perhaps itself."""
    place = np.column_stack(
        [runs.level[own] / REPEAT_LEVEL_OCTAVES, np.log2(runs.length[own]) / REPEAT_LENGTH_OCTAVES]
    )
    first = np.full(len(own), -1)
    while (left := first < 0).any():
        first[left & (np.abs(place - place[left.argmax()]) < 1).all(axis=1)] = left.argmax()
    return first
