"""Chooses a region's measure of work. Without one, the lowest frequency would always look best."""

import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from hpctune.regions.tree import CallNode

HITS_TO_JUDGE_RATE = 40
TRIAL_S = 2.0
MAX_TRIAL_S = 8.0
MIN_TRIAL_GAPS = 4
MIN_TIME_SHARE = 0.02  # a function that paces a polling loop takes next to no time
MAX_CANDIDATES = 12
STEADY_VISITS = 3
STEADY_VARIATION = 0.15
MAX_VISIT_S = 2.0  # longer visits give too few measurements, if anything else can be counted


class HitRates(NamedTuple):
    """How often a counted function may be called. The highest is for regions that offer nothing cheaper."""

    preferred_hz: float
    highest_hz: float


class WorkMeasure(NamedTuple):
    kind: Literal["visit", "count", "progress", "instructions"]
    counter: CallNode | None = None
    counts_per_window: int = 1

    @property
    def unit(self) -> str:
        if self.counter:
            return f"call of {self.counter.name}"
        return {"visit": "visit", "progress": "progress mark"}.get(self.kind, "instruction outside waits")


@dataclass(slots=True)
class _CounterTrial:
    counter: CallNode
    began_s: float  # of the region's own time
    gaps_s: list[float] = field(default_factory=list)
    last_hit_s: float | None = None


class WorkSearch:
    """In order of trust: progress marks, steady visits, a callee's entries, any visits, instructions."""

    def __init__(self, region: CallNode, window_s: float, hit_rates: HitRates | None) -> None:
        self._region = region
        self._window_s = window_s
        self._hit_rates = hit_rates  # None where there are no probes
        self._rate_limit_hz = hit_rates.preferred_hz if hit_rates else 0.0
        self._visits_s: list[float] = []
        self._visits_exact = False
        self._rejected: set[CallNode] = set()
        self._trial: _CounterTrial | None = None
        self._began_s = region.time_s

    @property
    def on_trial(self) -> CallNode | None:
        return self._trial.counter if self._trial else None

    def visited(self, duration_s: float, exact: bool) -> None:
        self._visits_s = [*self._visits_s[-7:], duration_s]
        self._visits_exact = exact

    def interrupted(self) -> None:
        if self._trial:
            self._trial.last_hit_s = None

    def counted(self, time_s: float) -> None:
        if trial := self._trial:
            if trial.last_hit_s is not None:
                trial.gaps_s.append(time_s - trial.last_hit_s)
            trial.last_hit_s = time_s

    def reject(self, counter: CallNode) -> None:
        self._rejected.add(counter)
        self._trial = None

    def conclude(self, *, has_progress: bool, has_instructions: bool) -> WorkMeasure | None:
        """The measure, once there is one. Also moves the trials on."""
        if has_progress:
            return WorkMeasure("progress")
        steady = len(self._visits_s) >= STEADY_VISITS and _variation(self._visits_s) < STEADY_VARIATION
        if steady and self._visits_exact and max(self._visits_s) < MAX_VISIT_S:
            return WorkMeasure("visit")
        if self._trial and (measure := self._judge(self._trial)):
            return measure
        if self._hit_rates and self._rejected and not (self._trial or self._next_candidate()):
            self._allow_dearer_counters(self._hit_rates.highest_hz)
        if self._trial is None and (counter := self._next_candidate()):
            self._trial = _CounterTrial(counter, self._region.time_s)
        if self._trial or self._region.time_s - self._began_s < TRIAL_S:
            return None
        # Runs of samples may each hold any number of visits; only steady ones can be believed.
        if steady or (self._visits_exact and len(self._visits_s) >= STEADY_VISITS):
            return WorkMeasure("visit")
        return WorkMeasure("instructions") if has_instructions else None

    def _allow_dearer_counters(self, limit_hz: float) -> None:
        if limit_hz > self._rate_limit_hz:
            self._rate_limit_hz = limit_hz
            self._rejected.clear()

    def _judge(self, trial: _CounterTrial) -> WorkMeasure | None:
        gaps_s, spent_s = trial.gaps_s, self._region.time_s - trial.began_s
        limit_hz = self._rate_limit_hz
        # The median, because a probe that ran out of hits leaves one long gap after each burst.
        hot = len(gaps_s) >= HITS_TO_JUDGE_RATE and (
            len(gaps_s) > limit_hz * sum(gaps_s) or statistics.median(gaps_s) < 0.1 / limit_hz
        )
        if hot or (spent_s > MAX_TRIAL_S and len(gaps_s) < MIN_TRIAL_GAPS) or trial.counter.is_wait:
            self.reject(trial.counter)
        elif spent_s > TRIAL_S and len(gaps_s) >= MIN_TRIAL_GAPS:
            return WorkMeasure("count", trial.counter, counts_per_window(gaps_s, self._window_s))
        elif spent_s > TRIAL_S and trial.last_hit_s is None and not gaps_s:
            self.reject(trial.counter)
        return None

    def _next_candidate(self) -> CallNode | None:
        if not self._hit_rates or len(self._rejected) >= MAX_CANDIDATES * (1 + self._region.time_s // 60):
            return None
        floor_s = MIN_TIME_SHARE * (self._region.time_s - self._region.wait_s)
        found, pending = [], [self._region]
        while pending:
            for callee in pending.pop().callees.values():
                if callee.time_s - callee.wait_s > floor_s and not callee.is_wait and not callee.is_region():
                    pending.append(callee)
                    if callee.entry and callee not in self._rejected and (callee.outlined or not callee.long):
                        found.append(callee)
        return max(found, key=lambda call: call.time_s - call.wait_s, default=None)


def counts_per_window(gaps_s: list[float], window_s: float) -> int:
    """The count near `window_s` whose windows vary least: a whole cycle, where the program has one.

    LAMMPS rebuilds its neighbour lists every 20 steps. Windows of 25 would hold one rebuild or two.
    """
    nominal = max(1, round(window_s * len(gaps_s) / sum(gaps_s)))
    times_s = [0.0]
    for gap_s in gaps_s:
        times_s.append(times_s[-1] + gap_s)
    counts = range(max(1, round(0.6 * nominal)), min(round(1.6 * nominal), len(gaps_s) // 2) + 1)
    stride = 1 + len(gaps_s) // 100

    def unevenness(count: int) -> float:
        # Sliding the window by one swaps one gap for another; on a whole cycle, the two are alike.
        spans_s = [
            times_s[start + count] - times_s[start] for start in range(0, len(times_s) - count, stride)
        ]
        return sum(abs(after - before) for before, after in pairwise(spans_s)) / max(1, len(spans_s) - 1)

    best = min(counts, key=unevenness, default=nominal)
    return best if nominal in counts and unevenness(best) < 0.7 * unevenness(nominal) else nominal


def _variation(values: list[float]) -> float:
    return statistics.pstdev(values) / statistics.fmean(values)
