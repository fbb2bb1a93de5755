"""A lower core clock for ranks that mostly wait for others."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from hpctune.model.events import Waited
from hpctune.model.settings import CallPath, Grid, Setting

JUDGING_S = 1.5  # behind each judgement; wait shares come from sparse samples
START_BELOW = 0.65  # all three are a rank's working time against the busiest rank's
AIM = 0.87
DEAD_BAND = 0.07  # around the aim, in which the clock is left as it is
STOP_ABOVE = 0.98
SMOOTHING = 0.3
WARINESS = 4  # After each mistake, a rank must show slack for this many times as long.


@dataclass(slots=True)
class _Load:
    """Of one rank in one region."""

    scale: float = 1.0  # multiplies the clock that the policy asks for
    busy_share: float = 0.0
    slack_in_a_row: int = 0  # judgements
    slack_needed: int = 2  # One is not enough, since the busiest rank's figure may be stale.
    work: float = 0.0  # its time at the policy's clock against the busiest rank's, smoothed
    busy_s: float = 0.0
    work_s: float = 0.0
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

    def add(self, waited: Waited, tuned_share: float) -> bool:
        """True if the rank's clock is to change. It was lowered for `tuned_share` of the time, at most."""
        loads = self._loads[waited.region]
        load, busy_s = loads[waited.rank], waited.duration_s * (1 - waited.wait_share)
        load.busy_s += busy_s
        # Work stretches at most in proportion to the clock.
        load.work_s += busy_s * (1 - tuned_share * (1 - load.scale))
        load.total_s += waited.duration_s
        if load.total_s < JUDGING_S or not self._axes:
            return False
        load.busy_share, work_share = load.busy_s / load.total_s, load.work_s / load.total_s
        load.busy_s = load.work_s = load.total_s = 0.0
        self._own_busiest[waited.region] = max(each.busy_share for each in loads.values())
        busiest = max(self._own_busiest[waited.region], self.job_busiest.get(waited.region, 0.0))
        if not busiest:
            return False
        others = max((each.busy_share for each in loads.values() if each is not load), default=0.0)
        before = load.scale
        self._judge(load, load.busy_share / busiest, work_share / busiest, others < AIM * load.busy_share)
        self.has_lowered |= load.scale < 1
        self.lowest_scale = min(each.scale for loads in self._loads.values() for each in loads.values())
        return load.scale != before

    def _judge(self, load: _Load, busy: float, work: float, others_wait: bool) -> None:
        """`busy` and `work` are against the busiest rank's time. The second is as if it were not lowered."""
        load.work += (work - load.work) * (SMOOTHING if load.slack_in_a_row or load.scale < 1 else 1.0)
        load.slack_in_a_row = load.slack_in_a_row + 1 if busy < START_BELOW else 0
        if load.scale < 1 and busy > STOP_ABOVE and others_wait:
            # It has held the job up, as where ranks wait in turn.
            load.scale, load.slack_needed = 1.0, WARINESS * load.slack_needed
        elif load.scale < 1 or load.slack_in_a_row >= load.slack_needed:
            wanted = min(1.0, max(self._min_scale, load.work / AIM))
            if abs(wanted / load.scale - 1) > DEAD_BAND:
                load.scale = wanted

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
