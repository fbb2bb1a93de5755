"""`guarded`: learns within a bound on slowdown, with all nodes in step. docs/tuning.md explains it."""
