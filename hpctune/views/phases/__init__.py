"""What `hpctune phases`, `train` and `evaluate` show and write."""
