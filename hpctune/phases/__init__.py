"""Cuts a power trace into phases, and names them. It works on arrays, and opens no file.

A *kernel* is a kind of work that has a label, and a *run* of it is one stretch of a trace in which it ran.
A *boundary* `b` lies between samples `b - 1` and `b`. *Edges* are the boundaries that cut a trace into
segments, with both of its ends included.
"""
