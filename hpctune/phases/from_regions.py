from hpctune.phases.naming.regions import short_names

__all__ = ["short_names"]
