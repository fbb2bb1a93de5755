"""Trains the naming trees, and tests them on configurations that they have not seen."""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from hpctune.phases.recognition.features import LENGTH, LEVELS, TEXTURE, with_length_at_level
from hpctune.phases.recognition.forest import Features, Forest
from hpctune.phases.series import Floats, Indices
from hpctune.phases.training.distortions import LENGTH_OCTAVES
from hpctune.phases.training.rows import Intervals
from hpctune.phases.training.runs import REPEAT_LENGTH_OCTAVES, REPEAT_LEVEL_OCTAVES, Runs

COPIES_PER_ROW = 0.5
FOLDS, TREES_A_FOLD, TESTED_ROWS = 5, 12, 800


def train_names(runs: Runs, rows: Features, run: Indices, trees: int, seed: int) -> Forest:
    """Trees that name whole runs. Copies of the rows at other levels and lengths make them heed the shape."""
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


def _with_runs_between(runs: Runs, rows: Features, run: Indices) -> tuple[Features, Indices]:
    """Adds a blend of each row with another of its kernel. Recordings are few, so most clocks are missing."""
    order = np.argsort(runs.kernel[run], kind="stable")
    partner = np.lexsort((runs.random.random(len(run)), runs.kernel[run]))
    share = runs.random.random((len(run), 1), np.float32)
    return np.vstack([rows, share * rows[order] + (1 - share) * rows[partner]]), np.append(run, run[order])


def held_out_confusions(runs: Runs, whole_runs: Intervals) -> Floats:
    """Weighted counts by (as logged or distorted, kernel, answer), from trees that never saw the run."""
    rows, run, _, is_distorted = whole_runs.where(slice(runs.scaled(TESTED_ROWS)))
    tested, place = np.unique(run, return_inverse=True)
    fold = _folds(runs, tested)[place]
    counts = np.zeros((2, runs.kernels, runs.kernels))
    for index in np.unique(fold[fold >= 0]):
        held = fold == index
        names = train_names(runs, rows[~held], run[~held], TREES_A_FOLD, int(index))
        answer = names.votes(with_length_at_level(rows[held]), runs.kernels).argmax(axis=1)
        # Rows were drawn by the root of the length, so this weight makes every sample count alike.
        weight = np.sqrt(runs.length[run[held]])
        np.add.at(counts, (is_distorted[held].astype(int), runs.kernel[run[held]], answer), weight)
    return counts


def _folds(runs: Runs, tested: Indices) -> Indices:
    """Each kernel's configurations are dealt in turn; failing that its recordings, and then its runs.

    A kernel with a single run is in no fold.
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


def _first_repeats(runs: Runs, own: Indices) -> Indices:
    """For each of one kernel's runs, the first of them that it repeats; perhaps itself."""
    place = np.column_stack(
        [runs.level[own] / REPEAT_LEVEL_OCTAVES, np.log2(runs.length[own]) / REPEAT_LENGTH_OCTAVES]
    )
    first = np.full(len(own), -1)
    while (left := first < 0).any():
        first[left & (np.abs(place - place[left.argmax()]) < 1).all(axis=1)] = left.argmax()
    return first
