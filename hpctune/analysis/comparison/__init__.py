"""How runs differ from a baseline, for `hpctune compare`."""
