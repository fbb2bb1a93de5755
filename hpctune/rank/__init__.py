"""The processes around one rank: the wrapper that the launcher sees, and the watcher that samples."""
