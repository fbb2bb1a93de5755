"""Finds readings that the machine behind a series cannot have drawn.

Loggers write them when a counter wraps, or as their mark for "no value". They stand far above all of the
series' other readings, and are either brief or one number repeated. A real load lasts, and varies.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hpctune.phases.series import MAX_WATTS, Floats

JUMP = 10.0  # A glitch is at least this many times as high as any other reading.
# One GPU may leap from idle to anything below this power, but not by more than this factor.
LARGEST_DEVICE_W, SMALL_DEVICE_JUMP = 1500.0, 200.0
MAX_BRIEF_SAMPLES = 3
REPEATED_JUMP = 50.0  # One number that is repeated for longer must be this many times as high.
ABSURD_W = 1e9  # A number above this is left out even if it is the series' commonest.
MAX_NAMED = 3


def impossible(watts: Floats) -> NDArray[np.bool_]:
    found = watts > MAX_WATTS
    levels = np.sort(watts[(watts > 0) & ~found])
    for below in np.flatnonzero(levels[1:] > JUMP * levels[:-1]):
        highest_w, next_w = levels[below], levels[below + 1]
        is_minority = 2 * (below + 1) > len(levels)
        is_too_high = next_w > LARGEST_DEVICE_W or (highest_w >= 1 and next_w > SMALL_DEVICE_JUMP * highest_w)
        is_sentinel = next_w == levels[-1] > ABSURD_W
        if ((is_minority and is_too_high) or is_sentinel) and not _is_a_load(watts, highest_w):
            return np.asarray(watts > highest_w)
    return found


def _is_a_load(watts: Floats, highest_w: float) -> bool:
    """Whether any stretch of the readings above `highest_w` could be real."""
    above = np.flatnonzero((watts > highest_w) & (watts <= MAX_WATTS))
    first = np.flatnonzero(np.diff(above, prepend=-2) > 1)
    low_w, high_w = np.minimum.reduceat(watts[above], first), np.maximum.reduceat(watts[above], first)
    is_brief = np.diff(first, append=len(above)) <= MAX_BRIEF_SAMPLES
    is_repeated = (low_w == high_w) & (low_w > REPEATED_JUMP * highest_w)
    # Brief peaks that make up a twentieth of the samples are a program's bursts, unless they are absurd.
    are_bursts = (
        is_brief.sum() > max(MAX_BRIEF_SAMPLES, len(watts) / 20) and low_w.min() < REPEATED_JUMP * highest_w
    )
    return bool(are_bursts or not (is_brief | is_repeated).all())


def notice(count: int, examples: Sequence[tuple[str, float]]) -> str:
    """`examples` are the first few, each with its place in the file."""
    named = ", ".join(f"{place} ({watts:.6g} W)" for place, watts in examples[:MAX_NAMED])
    more = f" and {count - MAX_NAMED:,} more" if count > MAX_NAMED else ""
    return f"Left out, as more than this machine can draw: {named}{more}"
