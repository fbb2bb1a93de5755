from hpctune.power_logs.labelled import read_labelled

__all__ = ["read_labelled"]
