"""A lower core clock for ranks that mostly wait for others."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from hpctune.model.settings import CallPath, Grid, Setting

JUDGING_S = 1.5  # behind each judgement; wait shares come from sparse samples
START_BELOW = 0.65  # all three are a rank's working time against the busiest rank's
AIM = 0.87
DEAD_BAND = 0.07  # around the aim, in which the clock is left as it is
STOP_ABOVE = 0.98
WARINESS = 4  # After each mistake, a rank must show slack for this many times as long.


@dataclass(slots=True)
class _Load:
    """Of one rank in one region."""

    scale: float = 1.0  # multiplies the clock that the policy asks for
    busy_share: float = 0.0
    slack_in_a_row: int = 0  # judgements
    slack_needed: int = 2  # One is not enough, since the busiest rank's figure may be stale.
    busy_s: float = 0.0
    total_s: float = 0.0


class Slack:
    def __init__(self, grid: Grid) -> None:
        self._axes = [axis for axis in grid.axes if axis.scope == "cpu"]
        self._loads: defaultdict[CallPath, defaultdict[int, _Load]] = defaultdict(lambda: defaultdict(_Load))
        self._own_busiest: dict[CallPath, float] = {}
        self.job_busiest: dict[CallPath, float] = {}
        self._min_scale = min((axis.steps_mhz[0] / axis.steps_mhz[-1] for axis in self._axes), default=1.0)
        self.has_lowered = False
        self.lowest_scale = 1.0

    def add(self, rank: int, region: CallPath, duration_s: float, wait_share: float) -> bool:
        """True if the rank's clock is to change."""
        load = self._loads[region][rank]
        load.busy_s += duration_s * (1 - wait_share)
        load.total_s += duration_s
        if load.total_s < JUDGING_S or not self._axes:
            return False
        load.busy_share, load.busy_s, load.total_s = load.busy_s / load.total_s, 0.0, 0.0
        self._own_busiest[region] = max(other.busy_share for other in self._loads[region].values())
        busiest = max(self._own_busiest[region], self.job_busiest.get(region, 0.0))
        before, relative = load.scale, load.busy_share / busiest if busiest else 1.0
        load.slack_in_a_row = load.slack_in_a_row + 1 if relative < START_BELOW else 0
        is_eased = load.scale < 1 or load.slack_in_a_row >= load.slack_needed
        if relative > STOP_ABOVE:
            if load.scale < 1:  # It has held the job up, as where ranks wait in turn.
                load.slack_needed *= WARINESS
            load.scale = 1.0
        elif is_eased and abs(relative / AIM - 1) > DEAD_BAND:
            # Work stretches at most in proportion to the clock, so this step cannot pass the aim.
            load.scale = min(1.0, max(self._min_scale, load.scale * relative / AIM))
        self.has_lowered |= load.scale < 1
        self.lowest_scale = min(each.scale for loads in self._loads.values() for each in loads.values())
        return load.scale != before

    def busiest(self) -> list[tuple[CallPath, float]]:
        return list(self._own_busiest.items())

    def lowered(self, setting: Setting, rank: int, region: CallPath) -> Setting:
        load = self._loads[region].get(rank)
        if not setting or load is None or load.scale == 1:
            return setting
        lower = {
            a.name: a.steps_mhz[bisect_left(a.steps_mhz, setting[a.name] * load.scale)] for a in self._axes
        }
        return Setting({**setting, **lower})
