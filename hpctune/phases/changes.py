"""Moved to `segmentation.merging`."""

from hpctune.phases.segmentation.merging import MIN_SEGMENT, prefix, segment

__all__ = ["MIN_SEGMENT", "prefix", "segment"]
