"""Connects run folders and power logs to phase recognition."""
