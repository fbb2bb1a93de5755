"""Adds up series that were sampled at different times."""

from collections.abc import Sequence

import numpy as np

from hpctune.model.errors import HpctuneError
from hpctune.phases.series import Floats


def at_times(time_s: Floats, watts: Floats, at_s: Floats) -> Floats:
    """A series' nearest readings, or NaN where it has none within its own step."""
    read = ~np.isnan(watts)
    time_s, watts = time_s[read], watts[read]
    if not len(time_s):
        return np.full(len(at_s), np.nan)
    nearest = np.searchsorted((time_s[:-1] + time_s[1:]) / 2, at_s)
    step_s = np.median(np.diff(time_s)) if len(time_s) > 1 else 0.0
    return np.where(np.abs(time_s[nearest] - at_s) <= step_s, watts[nearest], np.nan)


def add_up(series: Sequence[tuple[Floats, Floats]], file_name: str) -> tuple[int, Floats]:
    """Which of these (times, watts) has the most samples, and the sum at its times."""
    finest = max(range(len(series)), key=lambda index: len(series[index][0]))
    total = np.zeros(len(series[finest][0]))
    for time_s, watts in series:
        total += at_times(time_s, watts, series[finest][0])
    if np.isnan(total).all():
        raise HpctuneError(f"the series of {file_name} have no time in common: leave out --sum.")
    return finest, total
