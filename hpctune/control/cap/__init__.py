"""Runs a job as fast as a power cap allows. docs/power-cap.md gives the method.

The tuner's beliefs order the settings into a ladder, and a governor on each node picks the rung.
"""
