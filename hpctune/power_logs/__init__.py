"""Reads other tools' power logs, labelled sets and surface tables.

A log passes through these stages, a piece at a time, under the control of `log.py`:

1. `source`, `delimited` and `formats` turn the file into a `table`.
2. `columns` and `row_filter` pick the readings, going by the `quantities` that names stand for.
3. `samples` converts their `times` and `units`, and drops `glitches`.
4. `collector` sorts the rows by their `series_keys`, with `averaging` for a long log.
"""
