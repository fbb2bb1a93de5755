"""The choices that training and labelling offer. Light enough for the command line to import."""

import re
from dataclasses import dataclass

from hpctune.model.errors import HpctuneError

METHODS = ("default", "paper")
DETECTOR_NAMES = ("merge", "wild", "pelt", "binseg", "bottomup")
MAX_DFT_SAMPLES = 1 << 20


@dataclass(frozen=True)
class TrainOptions:
    method: str = "default"
    dft_samples: int = 1024  # This is the paper's N. With 0, each phase is taken at its own length.
    seed: int = 0

    def __post_init__(self) -> None:
        _check_choice("--method", self.method, METHODS)
        if not (self.dft_samples == 0 or 5 <= self.dft_samples <= MAX_DFT_SAMPLES):
            raise HpctuneError(f"--dft-samples must be 0, or from 5 to {MAX_DFT_SAMPLES}.")
        if not 0 <= self.seed < 2**31:
            raise HpctuneError(f"--seed must be from 0 to {2**31 - 1}.")


@dataclass(frozen=True)
class LabelOptions:
    detector: str | None = None  # None means the method's own detector.
    adjacent_only: bool = False  # The paper calls these candidates "minimal".
    unknown: bool = True  # If false, every phase is named after its nearest kernel.

    def __post_init__(self) -> None:
        if self.detector is not None:
            _check_choice("--detector", self.detector, DETECTOR_NAMES)

    def check_fits(self, method: str) -> None:
        """Refuses options that a model of this method cannot follow."""
        if method != "paper" and (self.detector or self.adjacent_only):
            raise HpctuneError(
                "--detector and --adjacent-only do not apply to a default model: add --method paper."
            )


@dataclass(frozen=True)
class EvaluationOptions:
    """How an evaluation holds traces out and tests them."""

    trials: int | None = None  # With None, here and for the folds, the number of traces decides.
    join: int = 5
    folds: int | None = None  # With 0, a model is trained for each trial, as in the paper.
    hold_out: str = "trace"
    leave_out: tuple[str, ...] = ()
    stretch: float = 1.0
    seed: int = 0
    tile: bool = False  # Stretching crops or repeats a run's middle, in place of interpolating.

    def __post_init__(self) -> None:
        for flag, value, low, high in (
            ("--trials", self.trials, 1, 100_000),
            ("--join", self.join, 1, 1000),
            ("--stretch", self.stretch, 0.01, 100),
        ):
            if value is not None and not low <= value <= high:
                raise HpctuneError(f"{flag} must be from {low} to {high}.")
        if self.folds is not None and (self.folds < 0 or self.folds == 1):
            raise HpctuneError("--folds must be 2 or more, or 0 to train a model for every trial.")
        if not re.fullmatch(r"trace|recording|[1-9]\d?(,[1-9]\d?)*", self.hold_out):
            raise HpctuneError(
                f"--hold-out cannot be {self.hold_out!r}: give trace, recording, or id parts such as 1,3."
            )


def _check_choice(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise HpctuneError(f"{flag} cannot be {value!r}: give one of {', '.join(choices)}.")
