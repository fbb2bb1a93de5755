"""Moved to `evaluation.trials`."""

from hpctune.phases.evaluation.trials import evaluate, join, make_folds

__all__ = ["evaluate", "join", "make_folds"]
