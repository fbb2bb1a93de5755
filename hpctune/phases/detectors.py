"""Moved to `segmentation.detectors`."""

from hpctune.phases.segmentation.detectors import DETECTORS, bic_penalty

__all__ = ["DETECTORS", "bic_penalty"]
