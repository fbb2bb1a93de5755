"""Naming segments without a model."""
