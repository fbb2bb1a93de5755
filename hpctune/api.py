"""Phase recognition from Python, as `hpctune phases`, `train` and `evaluate` do it.

    from hpctune import api

    model = api.train("kernels.parquet")
    found = api.phases("meter.csv", model=model)
    found.to_frame()

Faults that the caller can fix raise `HpctuneError`. Only the names in `__all__` are public.
"""

import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from hpctune.analysis.phases.examples import read_examples
from hpctune.analysis.phases.labelling import Labeller, NodeTrace, find_phases, label_nodes
from hpctune.model.errors import HpctuneError
from hpctune.phases import model
from hpctune.phases.evaluation import trials as evaluation
from hpctune.phases.job import JobPhases
from hpctune.phases.options import EvaluationOptions, LabelOptions, TrainOptions
from hpctune.phases.series import Floats, PowerTrace, as_numbers
from hpctune.phases.training.diagnostics import diagnose_model
from hpctune.phases.training.examples import ExampleSet
from hpctune.power_logs import glitches
from hpctune.power_logs.options import LogOptions
from hpctune.views.phases import evaluation as evaluation_view
from hpctune.views.phases import files
from hpctune.views.phases import terminal as phases_view

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["HpctuneError", "LogOptions", "Model", "Phases", "evaluate", "load_model", "phases", "train"]

_Path = str | PathLike[str]


class Phases:
    """The phases of a trace or a job."""

    def __init__(self, job: JobPhases) -> None:
        self._job = job

    def to_frame(self) -> "pd.DataFrame":
        """One row a phase: node, start_s, end_s, label, confidence, mean_w, energy_j, simulated, guess."""
        return files.as_frame(self._job)

    def to_dict(self) -> dict[str, Any]:
        """What `hpctune phases --json` prints."""
        return dict(msgspec.to_builtins(phases_view.as_json(self._job)))

    def show(self) -> None:
        """Print the plot and the tables."""
        phases_view.print_phases(self._job)

    def save(self, path: _Path) -> None:
        """Write the table as .csv, .json or .parquet."""
        files.export(self._job, Path(path))

    def plot(self, path: _Path) -> None:
        """Write a picture as .png, .svg or .pdf."""
        files.plot(self._job, Path(path))


class Model:
    """A phase model, from `train` or `load_model`."""

    def __init__(self, trained: model.PhaseModel) -> None:
        self._trained = trained

    @property
    def labels(self) -> list[str]:
        """The kernels that it knows."""
        return list(self._trained.labels)

    def appraisal(self) -> dict[str, Any]:
        """The `held_out` accuracy and the `notices` that `hpctune train --json` prints."""
        return dict(msgspec.to_builtins(diagnose_model(self._trained)))

    def save(self, path: _Path) -> None:
        files.save_model(self._trained, Path(path))


def load_model(path: _Path) -> Model:
    return Model(files.load_model(Path(path)))


def phases(
    source: _Path | ArrayLike,
    *,
    time_s: ArrayLike | None = None,
    model: Model | None = None,
    unknown: bool = True,
    log: LogOptions | None = None,
) -> Phases:
    """The phases of a run folder, a power log, or an array of watts.

    `time_s` goes with an array; without it the samples are one second apart. `unknown=False`
    names every phase after its nearest kernel. `log` names a file's columns and units.
    """
    labeller = Labeller(model._trained if model else None, LabelOptions(unknown=unknown))
    if isinstance(source, str | PathLike):
        return Phases(find_phases(Path(source), labeller, log))
    watts, notices = _without_glitches(source)
    series = PowerTrace.clean(np.arange(watts.size) if time_s is None else time_s, watts)
    return Phases(label_nodes("an array", [lambda: NodeTrace("array", series)], labeller, notices))


def _without_glitches(array: ArrayLike) -> tuple[Floats, list[str]]:
    watts = as_numbers(array)
    impossible = np.flatnonzero(glitches.impossible(watts.ravel()))
    if not len(impossible):
        return watts, []
    examples = [(f"index {index}", watts.flat[index]) for index in impossible[: glitches.MAX_NAMED]]
    watts = watts.copy()
    watts.flat[impossible] = np.nan
    return watts, [f"{glitches.notice(len(impossible), examples)}."]


def train(*sources: _Path, method: str = "default", seed: int = 0, log: LogOptions | None = None) -> Model:
    """A model of the kernels in labelled sets, or of the regions in run folders."""
    options = TrainOptions(method, seed=seed)
    return Model(model.PhaseModel.train(_examples(sources, log), options))


def evaluate(
    *sources: _Path,
    method: str = "default",
    trials: int | None = EvaluationOptions.trials,
    folds: int | None = EvaluationOptions.folds,
    hold_out: str = EvaluationOptions.hold_out,
    leave_out: Sequence[str] = (),
    seed: int = 0,
    log: LogOptions | None = None,
) -> dict[str, Any]:
    """What `hpctune evaluate --json` prints."""
    options = TrainOptions(method, seed=seed)
    protocol = EvaluationOptions(
        trials=trials, folds=folds, hold_out=hold_out, leave_out=tuple(leave_out), seed=seed
    )
    data = _examples(sources, log)
    result = evaluation.evaluate(data, options, LabelOptions(), protocol)
    return dict(msgspec.to_builtins(evaluation_view.as_json(result)))


def _examples(sources: Sequence[_Path], log: LogOptions | None) -> ExampleSet:
    return read_examples(list(map(Path, sources)), log or LogOptions(), warnings.warn)
