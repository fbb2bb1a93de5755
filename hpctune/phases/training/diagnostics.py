"""What a user should know about a model that has just been trained."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from hpctune.phases.model import PhaseModel
from hpctune.phases.recognition.recogniser import Recogniser
from hpctune.phases.table import IDLE
from hpctune.phases.training.kernel_runs import REPEAT_LENGTH_OCTAVES, REPEAT_LEVEL_OCTAVES

ENOUGH_RUNS = 3
MISTAKEN_SHARE = 0.3
LISTED = 4


class HeldOut(Struct, frozen=True):
    """The share of samples named right in whole runs, each held out together with its close repeats."""

    accuracy: float
    distorted_accuracy: float  # of copies at other lengths and levels


class ModelDiagnostics(Struct, frozen=True):
    held_out: HeldOut | None  # None for the paper's method, and where no label has two runs
    notices: list[str]


def diagnose_model(model: PhaseModel) -> ModelDiagnostics:
    notices = _data_warnings(model)
    recogniser = model.recogniser
    if not (isinstance(recogniser, Recogniser) and recogniser.held_out.any(axis=(1, 2)).all()):
        return ModelDiagnostics(None, notices)
    confusions = recogniser.held_out[0]
    shares = confusions / np.maximum(confusions.sum(axis=1, keepdims=True), 1)
    np.fill_diagonal(shares, 0)
    mistaken = [
        f"{model.labels[kernel]} for {model.labels[shares[kernel].argmax()]}"
        for kernel in np.argsort(-shares.max(axis=1))
        if shares[kernel].max() >= MISTAKEN_SHARE
    ]
    if mistaken:
        notices.append(
            f"In new runs, the model often mistakes {_listed(mistaken)}: power may not tell these apart."
        )
    return ModelDiagnostics(
        HeldOut(*(float(np.trace(each) / each.sum()) for each in recogniser.held_out)), notices
    )


def _data_warnings(model: PhaseModel) -> list[str]:
    """Warns of too few or too similar runs. All visits in one recording or job count as one run."""
    visits: dict[str, dict[str, list[tuple[float, int]]]] = defaultdict(lambda: defaultdict(list))
    for example in model.data.examples:
        for span in example.kernels:
            level_w = float(np.abs(example.watts[span.start : span.end]).mean()) + 1e-9
            visits[span.label][example.name].append((level_w, span.end - span.start))
    few, alike = [], []
    for label in model.labels:
        runs = np.log2([np.median(each, axis=0) for each in visits[label].values()])
        spread = np.quantile(np.abs(runs - np.median(runs, axis=0)), 0.9, axis=0)
        if len(runs) < ENOUGH_RUNS:
            few.append(label)
        elif label != IDLE and (spread < (REPEAT_LEVEL_OCTAVES, REPEAT_LENGTH_OCTAVES)).all():
            alike.append(label)
    notices = []
    if few:
        notices.append(
            f"Too few runs of {_listed(few)}: give {ENOUGH_RUNS} or more, at different clocks or sizes."
        )
    if alike:
        notices.append(
            f"The runs of {_listed(alike)} are alike in power and length: add some at another clock or size."
        )
    return notices


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:LISTED]) + (f" and {len(names) - LISTED} more" if len(names) > LISTED else "")
