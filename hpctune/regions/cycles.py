"""Finds the cycle of a program's rare dear steps, so that every window can hold the same share of them.

LAMMPS rebuilds its neighbour lists every 20 steps. Windows of 25 would hold one rebuild or two.
"""

from collections import defaultdict
from collections.abc import Sequence

from hpctune.regions.averages import mean, median

LONGEST_CYCLE_S = 2.0
MIN_REPEATS = 3
CHANCE = 0.01  # that a busy machine's delays pass for a cycle
DEAR_FACTOR = 1.25  # of the steps around it
MIN_EXCESS_SHARE = 0.05  # of a window; cheaper extras are not worth a longer one
_NEIGHBOURS = 24
_MAX_DEAR_STEPS = 96


def find_cycle(gaps_s: Sequence[float], window_s: float) -> int:
    """In steps; 1 where there is none. `gaps_s` are the lengths of successive steps."""
    excess_s = _dear_steps(gaps_s)
    gaps_s = gaps_s[: max(excess_s, default=0) + 1] if len(excess_s) >= _MAX_DEAR_STEPS else gaps_s
    step_s = mean(gaps_s)
    longest = min(len(gaps_s) // MIN_REPEATS, round(LONGEST_CYCLE_S / step_s))
    distances = {later - index for index in excess_s for later in excess_s if 1 < later - index <= longest}
    best, best_s = 1, 0.0
    for cycle in sorted(distances):
        regular_s = _regular_excess_s(excess_s, cycle, len(gaps_s), CHANCE / (cycle * len(distances)))
        # A multiple of a cycle is one too, and must explain clearly more to be taken.
        gain_s = regular_s - best_s * cycle / best
        if gain_s > max(MIN_EXCESS_SHARE * window_s * (cycle * step_s > window_s), 0.1 * regular_s):
            best, best_s = cycle, regular_s
    return best


def calls_per_window(step_s: float, cycle: int, window_s: float) -> int:
    return cycle * max(1, round(window_s / (cycle * step_s)))


def _dear_steps(gaps_s: Sequence[float]) -> dict[int, float]:
    """What each took beyond its neighbours, since the program's speed drifts and the tuner changes it."""
    excess_s: dict[int, float] = {}
    for start in range(0, len(gaps_s), _NEIGHBOURS):
        usual_s = median(gaps_s[max(0, min(start, len(gaps_s) - _NEIGHBOURS)) : start + _NEIGHBOURS])
        for index, gap_s in enumerate(gaps_s[start : start + _NEIGHBOURS], start):
            if gap_s > DEAR_FACTOR * usual_s and len(excess_s) < _MAX_DEAR_STEPS:
                excess_s[index] = gap_s - usual_s
    return excess_s


def _regular_excess_s(excess_s: dict[int, float], cycle: int, steps: int, chance: float) -> float:
    """Of one cycle: that of the places in it that are dear nearly every time, and not by chance."""
    by_place = defaultdict(list)
    for index, extra_s in excess_s.items():
        by_place[index % cycle].append(extra_s)
    regular_s = 0.0
    for place, extras_s in by_place.items():
        if len(extras_s) >= max(MIN_REPEATS, 0.8 * len(range(place, steps, cycle))):
            usual_s, *dearer = sorted(extras_s)[len(extras_s) // 4 :]
            as_dear = sum(extra_s >= 0.8 * usual_s for extra_s in excess_s.values()) / steps
            regular_s += usual_s if as_dear ** (1 + len(dearer)) < chance else 0.0
    return regular_s
