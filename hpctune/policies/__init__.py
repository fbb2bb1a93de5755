"""Policies that choose frequencies. Values in, values out: no I/O and no clock."""
