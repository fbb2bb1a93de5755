"""Runs a job as fast as a power cap allows. docs/power-cap.md gives the method.

The tuner's beliefs order the settings into a ladder of power levels, and each node's governor picks one.
"""
