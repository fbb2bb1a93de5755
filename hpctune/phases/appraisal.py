"""Moved to `training.appraisal`."""

from hpctune.phases.training.appraisal import appraise

__all__ = ["appraise"]
