"""Labelled traces, and training the default method on them."""
