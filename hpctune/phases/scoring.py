"""Moved to `evaluation.scoring`."""

from hpctune.phases.evaluation.scoring import right_samples

__all__ = ["right_samples"]
