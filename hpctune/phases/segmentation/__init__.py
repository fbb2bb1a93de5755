"""Cutting a trace at its change points."""
