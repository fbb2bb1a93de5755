"""Moved to `naming.likeness`."""

from hpctune.phases.naming.likeness import name_by_likeness

__all__ = ["name_by_likeness"]
