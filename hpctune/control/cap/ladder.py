"""Finds places on a ladder of settings, and makes one for code that nothing is known about."""

from itertools import pairwise
from statistics import fmean

from hpctune.model.cap import Ladder, PowerLevel
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting

# A rough law of power is enough, since the governor corrects it from the meter.
STATIC_SHARE = 0.42
POWER_EXPONENT = 2.5


def general_ladder(grid: Grid, top_power: float = 1.0) -> Ladder:
    """All clocks fall in proportion, which has the least worst case whichever of them the code needs."""
    steps = sorted(
        ((mhz / axis.steps_mhz[-1], axis.name, mhz) for axis in grid.axes for mhz in axis.steps_mhz[:-1]),
        reverse=True,
    )
    levels, setting = [PowerLevel(top_power, 1.0, [OWN_SETTING])], grid.top
    for ratio, name, mhz in steps:
        setting = Setting({**setting, name: mhz})
        dynamic = fmean((setting[axis] / top_mhz) ** POWER_EXPONENT for axis, top_mhz in grid.top.items())
        levels.append(
            PowerLevel(top_power * (STATIC_SHARE + (1 - STATIC_SHARE) * dynamic), 1 / ratio, [setting])
        )
    return Ladder([], levels)


def setting_on(ladder: Ladder, level: PowerLevel, region: CallPath | None) -> Setting:
    return level.settings[ladder.regions.index(region) if region in ladder.regions else 0]


def level_for(ladder: Ladder, power: float, alternation: float = 0.0) -> PowerLevel:
    """The first level that draws no more than `power`, or else the last.

    As `alternation` goes from 0 to 1, the level above takes over, so that the mean is `power`.
    """
    if power >= ladder.levels[0].power:
        return ladder.levels[0]
    for upper, lower in pairwise(ladder.levels):
        if power >= lower.power:
            return upper if power - lower.power > (1 - alternation) * (upper.power - lower.power) else lower
    return ladder.levels[-1]


def speed_at(ladder: Ladder, power: float) -> float:
    """Against the node's own setting, while alternating between the two nearest levels."""
    upper, lower = level_for(ladder, power, alternation=1.0), level_for(ladder, power)
    part = (power - lower.power) / (upper.power - lower.power) if upper is not lower else 0.0
    return part / upper.time + (1 - part) / lower.time


def power_with_slack(ladder: Ladder, power: float, stretch: float) -> float:
    """The least power at which work takes at most `stretch` times as long as it does at `power`."""
    level = level_for(ladder, power)
    slowest = min(
        (each for each in ladder.levels if each.time <= stretch * level.time), key=lambda r: r.power
    )
    return power * slowest.power / level.power
