"""Moved to `training.examples`."""

from hpctune.phases.training.examples import ExampleSet

__all__ = ["ExampleSet"]
