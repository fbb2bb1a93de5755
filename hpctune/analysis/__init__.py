"""Figures from stored runs, as plain data."""
