from hpctune.power_logs.options import LogOptions

__all__ = ["LogOptions"]
