"""The readers are in `hpctune.power_logs`."""
