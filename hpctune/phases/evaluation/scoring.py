"""Scores answers against the truth, and adds the scores up."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hpctune.phases.series import Indices
from hpctune.phases.table import IDLE, UNKNOWN, Span
from hpctune.phases.training.examples import sample_labels

TOLERANCES = (3, 10)  # A change point counts as found within this many samples.
BINS = 10
BASELINE_LABELS = (IDLE, "baseline")
MAX_BASELINE_SAMPLES = 10  # on each side of a transition
MOST_CONFUSED = 10


class ChangePointScore(Struct, frozen=True):
    tolerance_samples: int
    precision: float | None
    recall: float | None


class Confusion(Struct, frozen=True):
    truth: str
    answer: str
    share: float  # of that kernel's samples


class ConfidenceBin(Struct, frozen=True):
    confidence: float
    accuracy: float
    share: float  # of the samples that have a confidence


class Score(Struct, frozen=True):
    """All shares are from 0 to 1."""

    accuracy: float  # of the samples of known kernels, as a mean over the trials
    accuracy_error: float | None  # the standard error between the folds
    trials: int
    histogram: list[int]  # trials in each tenth of accuracy
    accuracy_by_tenth: list[float | None]  # of the trace's length
    change_points: list[ChangePointScore]
    confusions: list[Confusion]
    called_unknown: float  # of the samples of known kernels
    left_out_called_unknown: float | None  # of the samples of kernels left out of training
    calibration: list[ConfidenceBin]
    calibration_error: float | None  # the mean gap between confidence and accuracy


def right_samples(truth: Sequence[Span], answer: Sequence[Span], joined: bool) -> NDArray[np.bool_]:
    """As in the paper, a moment of idling where two joined traces meet is no mistake."""
    right: NDArray[np.bool_] = sample_labels(truth) == sample_labels(answer)
    for span in answer if joined else ():
        if span.label in BASELINE_LABELS:
            right[span.start : span.end] |= any(
                0 <= kernel.start - span.start <= MAX_BASELINE_SAMPLES
                and 0 <= span.end - kernel.start <= MAX_BASELINE_SAMPLES
                for kernel in truth[1:]
            )
    return right


class ScoreAccumulator:
    """Adds up the results of trials."""

    def __init__(self) -> None:
        self._accuracies: dict[int, list[float]] = {}
        self._tenths = np.zeros((2, BINS))  # right, all
        self._confidence = np.zeros((3, BINS))  # summed confidence, right, all
        self._change_points = np.zeros((len(TOLERANCES), 2, 2))  # (precision, recall) × (found, all)
        self._mistakes: Counter[tuple[str, str]] = Counter()
        self._samples: Counter[str] = Counter()
        self._left_out = np.zeros(2)

    def add(
        self,
        fold: int,
        truth: Sequence[Span],
        answer: Sequence[Span],
        edges: Indices,
        joined: bool,
        left_out: Sequence[str],
    ) -> None:
        true, given = sample_labels(truth), sample_labels(answer)
        right, novel = right_samples(truth, answer, joined), np.isin(true, left_out)
        scored = (true != "") & ~novel
        self._left_out += (given[novel] == UNKNOWN).sum(), novel.sum()
        if not scored.any():
            return
        self._accuracies.setdefault(fold, []).append(float(right[scored].mean()))
        tenth = (np.arange(len(true)) * BINS // len(true))[scored]
        self._tenths += np.bincount(tenth, right[scored], BINS), np.bincount(tenth, minlength=BINS)
        self._samples.update(true[scored])
        self._mistakes.update(zip(true[scored & ~right], given[scored & ~right], strict=True))
        for span in answer:
            if span.confidence is not None:
                hits = right[span.start : span.end][scored[span.start : span.end]]
                column = min(int(span.confidence * BINS), BINS - 1)
                self._confidence[:, column] += span.confidence * len(hits), hits.sum(), len(hits)
        transitions = np.array([span.start for span in truth[1:]])
        for row, tolerance in enumerate(TOLERANCES):
            self._change_points[row] += (
                _found(edges[1:-1], transitions, tolerance),
                _found(transitions, edges[1:-1], tolerance),
            )

    def score(self) -> Score:
        accuracies = np.concatenate(list(self._accuracies.values()))
        folds = [np.mean(each) for each in self._accuracies.values()]
        stated, right, count = self._confidence
        unknown = sum(samples for (_, answer), samples in self._mistakes.items() if answer == UNKNOWN)
        return Score(
            accuracy=float(accuracies.mean()),
            accuracy_error=float(np.std(folds, ddof=1) / np.sqrt(len(folds))) if len(folds) > 1 else None,
            trials=len(accuracies),
            histogram=np.histogram(accuracies, BINS, (0, 1))[0].tolist(),
            accuracy_by_tenth=[_share(*column) for column in self._tenths.T],
            change_points=[
                ChangePointScore(tolerance, _share(*precision), _share(*recall))
                for tolerance, (precision, recall) in zip(TOLERANCES, self._change_points, strict=True)
            ],
            confusions=[
                Confusion(truth, answer, samples / self._samples[truth])
                for (truth, answer), samples in self._mistakes.most_common(MOST_CONFUSED)
            ],
            called_unknown=unknown / self._samples.total(),
            left_out_called_unknown=_share(*self._left_out),
            calibration=[
                ConfidenceBin(
                    float(stated[i] / count[i]), float(right[i] / count[i]), float(count[i] / count.sum())
                )
                for i in np.flatnonzero(count)
            ],
            calibration_error=_share(np.abs(stated - right).sum(), count.sum()),
        )


def _found(points: Indices, among: Indices, tolerance: int) -> tuple[int, int]:
    """How many of `points` have one of `among` within the tolerance, and how many there are."""
    first = np.searchsorted(among, points - tolerance)
    end = np.searchsorted(among, points + tolerance, side="right")
    return int((end > first).sum()), len(points)


def _share(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
