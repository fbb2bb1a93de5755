"""What the nodes of a job tell each other under a power cap.

A `power` here is relative: multiplied by a node's `demand_w`, it gives that node's metered watts.
"""

import math

from msgspec import Struct

from hpctune.model.settings import CallPath, Grid, Setting

WINDOW_S = 10.0  # The cap holds for the mean power of every span of this length,
TOLERANCE = 0.02  # to within this share.


def governed_label(grid: Grid, number: int = 1) -> Setting:
    """It stands for whatever the governor picks, so its worst case is that of the lowest clocks.

    The account measures each number on its own.
    """
    return Setting({axis.name: axis.steps_mhz[0] for axis in grid.axes}, governed=number)


def is_governed(setting: Setting) -> bool:
    return "governed" in setting


class PowerLevel(Struct, frozen=True, array_like=True):
    power: float
    time: float  # against the node's own setting
    settings: list[Setting]  # One for each of the ladder's regions. The first also serves all other code.


class Ladder(Struct, frozen=True, array_like=True):
    """The fastest known way to draw each power, from the node's own setting down to the lowest power."""

    regions: list[CallPath]
    levels: list[PowerLevel]
    made_s: float = 0.0


class Needs(Struct, frozen=True, array_like=True):
    """Of a node and those below it in the tree."""

    room_w: float = 0.0  # the sum of their caps, less their power offsets
    demand_w: float = 0.0  # the sum of what they need to keep pace with the job at a power of one
    affordable_power: float = math.inf  # on the node that can afford least
    work: float = 0.0  # seconds of work at the top clocks in each second, on the busiest rank

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(
            self.room_w + other.room_w,
            self.demand_w + other.demand_w,
            min(self.affordable_power, other.affordable_power),
            max(self.work, other.work),
        )


class Period(Struct, frozen=True, array_like=True):
    """A span of the first node's time for which watts are shared out. It is announced well ahead."""

    start_s: float
    end_s: float
    power: float  # that the job as a whole can afford
    busiest_work: float
    granted_w: float | None = None  # to the addressee and the nodes below it, once the bids are in


class Bid(Struct, frozen=True, array_like=True):
    """For one period, of a node and those below it. An offer is a promise to stay that far under the cap."""

    start_s: float
    offered_w: float
    wanted_w: float
