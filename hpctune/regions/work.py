"""Chooses a region's measure of work. Without one, the lowest frequency would always look best."""

from typing import Literal, NamedTuple

from hpctune.model.events import PROGRESS_MARK, VISIT
from hpctune.regions.averages import correlation, mean, median, variation
from hpctune.regions.counting import CallCounter, CalleeProbe
from hpctune.regions.instructions import MAX_WAIT_SHARE
from hpctune.regions.tree import CallNode
from hpctune.sampling.sampler import Hit

HITS_TO_JUDGE_RATE = 40
ENOUGH_GAPS = ((8, 0.3), (3, 1.0), (2, 4.0))  # a number of them, and the seconds that they span
UNHIT_TRIAL_S, MAX_TRIAL_S = 2.0, 8.0
MIN_TIME_SHARE = 0.02  # A function that paces a polling loop takes next to no time.
RECENT_SAMPLES = 50
MAX_CANDIDATES = 12
UNEVEN_SECOND = 0.06  # the noise that a callee's own unevenness may give one second's work
STEADY_VARIATION, SAMPLED_STEADY_VARIATION, UNEVEN_VARIATION = 0.04, 0.15, 0.2
COMPARED_VISITS = 4
ENDLESS_VISIT_S = 1.0  # no use in waiting for the end of one that has lasted so long
MAX_VISIT_S = 2.0  # longer visits give too few measurements, if anything else can be counted


class WorkMeasure(NamedTuple):
    kind: Literal["visit", "count", "progress", "instructions"]
    counter: CallCounter | None = None

    @property
    def unit(self) -> str:
        if self.counter:
            return f"call of {self.counter.counted.callee.name}"
        return {"visit": VISIT, "progress": PROGRESS_MARK}.get(self.kind, "instruction outside waits")


class WorkSearch:
    """In order of trust: progress marks, even visits, a callee's entries, instructions, any visits."""

    def __init__(self, region: CallNode, window_s: float, max_hit_rate_hz: float) -> None:
        self.trial: CalleeProbe | None = None
        self._region, self.window_s = region, window_s
        self._max_hit_rate_hz = max_hit_rate_hz  # 0 where there are no probes
        self._visits_s: list[float] = []
        self._visits_exact = self._was_left = False
        self._rejected: set[CallNode] = set()
        self._uneven: CalleeProbe | None = None  # serves if none of its own callees does
        self._trial_began_s = self._recheck_at_s = 0.0  # of the region's own time
        self._calls: int | None = None  # of the callee on trial, in a visit that it has seen from the start
        self._counted_visits: list[tuple[float, int]] = []

    def entered(self) -> None:
        self._calls = 0 if self.trial else None

    def visited(self, duration_s: float, exact: bool) -> None:
        earlier_s = self._visits_s[-7:] if exact == self._visits_exact else []
        self._visits_s, self._visits_exact = [*earlier_s, duration_s], exact
        if self._calls is not None:
            self._counted_visits.append((duration_s, self._calls))

    def interrupted(self) -> None:
        self._was_left = True
        if self.trial:
            self.trial.interrupt()

    def count(self, hit: Hit) -> None:
        if self.trial and hit.address == self.trial.address:
            self.trial.add_hit(hit)
            if self._calls is not None:
                self._calls += hit.calls or 1

    def reject(self, callee: CallNode) -> None:
        self._rejected.add(callee)
        self.trial = None

    def conclude(self, inside_s: float, *, has_progress: bool, has_instructions: bool) -> WorkMeasure | None:
        """The measure, once there is one. `inside_s` is how long the present visit has lasted."""
        if has_progress:
            return self._take(WorkMeasure("progress"))
        visits_s = self._visits_s
        are_short = self._visits_exact and len(visits_s) >= 2 and max(visits_s) < MAX_VISIT_S
        if are_short and variation(visits_s) < STEADY_VARIATION:
            return self._take(WorkMeasure("visit"))
        if counted := self._countable():
            if are_short and variation(visits_s) < UNEVEN_VARIATION:  # The work may vary, or only the speed.
                if len(self._counted_visits) < COMPARED_VISITS:
                    return None
                if not self._calls_explain_visits():
                    return self._take(WorkMeasure("visit"))
            if inside_s > ENDLESS_VISIT_S or len(visits_s) >= 2 or not self._region.entry:
                return self._take(self._counting(counted))
        if self.trial or not (inside_s > ENDLESS_VISIT_S or len(visits_s) >= 2):
            return None
        # Runs of samples may each hold any number of visits; only steady ones can be believed.
        are_steady = len(visits_s) >= 3 and variation(visits_s) < SAMPLED_STEADY_VARIATION
        if has_instructions and self._suits_instructions():
            return WorkMeasure("instructions")
        return WorkMeasure("visit") if are_steady or (self._visits_exact and len(visits_s) >= 2) else None

    def reconsider_visits(self, *, has_instructions: bool) -> WorkMeasure | None:
        """A better measure, if the visits only seemed even. Other settings change their length too."""
        if not self.trial:
            recent_s = self._visits_s[-5:]
            if self._region.time_s < self._recheck_at_s or variation(recent_s) < 2 * STEADY_VARIATION:
                return None
        counted = self._countable()
        if self.trial and len(self._counted_visits) < (1 if counted else 3) * COMPARED_VISITS:
            return None
        if counted and (self._calls_explain_visits() or min(self._visits_s) > MAX_VISIT_S):
            return self._take(self._counting(counted))
        self.trial, self._recheck_at_s = None, 1.5 * self._region.time_s
        is_uneven = not counted and variation(self._visits_s) > UNEVEN_VARIATION
        if is_uneven and has_instructions and self._suits_instructions():
            return WorkMeasure("instructions")
        return None

    def candidates(self, below: CallNode | None = None) -> list[CallNode]:
        """The short callees that have run of late, best first: the program's own, GPU syncs, launches."""
        region = self._region
        floor_s, since = MIN_TIME_SHARE * region.working_s, region.last_sample - RECENT_SAMPLES
        found, pending = [], [below or region]
        while pending:
            for callee in pending.pop().callees.values():
                if callee.gpu_call:  # It counts however little time it takes.
                    if callee.entry and callee.last_sample > since:
                        found.append(callee)
                elif callee.working_s > floor_s and not (callee.is_wait or callee.is_region()):
                    pending.append(callee)
                    is_short = callee.outlined or not callee.long
                    # Polls grow in number as the GPU slows.
                    only_polls = callee.gpu_polling_s == callee.gpu_s > 0
                    if callee.entry and is_short and callee.last_sample > since and not only_polls:
                        found.append(callee)
        return sorted(found, key=lambda call: (("", "sync", "launch").index(call.gpu_call), -call.working_s))

    def _take(self, measure: WorkMeasure) -> WorkMeasure:
        self.trial = self._uneven = None
        return measure

    def _counting(self, counted: CalleeProbe) -> WorkMeasure:
        return WorkMeasure("count", CallCounter(counted, self.window_s, is_batching=not self._was_left))

    def _suits_instructions(self) -> bool:
        """Not beside a GPU: the slower that is, the more instructions the CPU spins through."""
        region = self._region
        return (
            region.wait_s <= MAX_WAIT_SHARE * region.time_s and region.gpu_s <= MIN_TIME_SHARE * region.time_s
        )

    def _calls_explain_visits(self) -> bool:
        durations_s, calls = zip(*self._counted_visits[-8:], strict=True)
        return variation(calls) > STEADY_VARIATION and correlation(durations_s, calls) > 0.7

    def _countable(self) -> CalleeProbe | None:
        """Moves the trials on. Gives the callee on trial, once it has proved fit."""
        if (trial := self.trial) and self._is_unfit(trial):
            self.reject(trial.callee)
        elif trial and any(len(trial.gaps_s) >= n and sum(trial.gaps_s) >= s for n, s in ENOUGH_GAPS):
            if self._uneven or not self._is_uneven(trial.gaps_s):
                return trial
            self._uneven, self.trial = trial, None
        if self.trial is None and self._max_hit_rate_hz:
            may_go_on = len(self._rejected) < MAX_CANDIDATES * (1 + self._region.time_s // 60)
            below = self._uneven.callee if self._uneven else None
            untried = [call for call in self.candidates(below) if call not in self._rejected and may_go_on]
            if not untried and self._uneven and below not in self._rejected:
                self.trial = self._uneven
            elif untried:
                self.trial = CalleeProbe(untried[0])
            else:
                self._uneven = None
            self._trial_began_s, self._calls, self._counted_visits = self._region.time_s, None, []
        return None

    def _is_unfit(self, trial: CalleeProbe) -> bool:
        gaps_s, limit_hz = trial.gaps_s, self._max_hit_rate_hz
        spent_s = self._region.time_s - self._trial_began_s
        if len(gaps_s) >= HITS_TO_JUDGE_RATE:
            # The median, because a probe that ran out of hits leaves one long gap after each burst.
            return len(gaps_s) > limit_hz * sum(gaps_s) or median(gaps_s) < 0.1 / limit_hz
        is_rare = not trial.hits or (self._visits_s and not gaps_s)  # once a visit at most
        patience_s = UNHIT_TRIAL_S if is_rare else MAX_TRIAL_S
        return spent_s > patience_s and len(gaps_s) < 3

    def _is_uneven(self, gaps_s: list[float]) -> bool:
        """As a solver that iterates until it converges. Rare long steps do not make a callee so."""
        usual_s = median(gaps_s)
        spread = 1.5 * median([abs(gap_s - usual_s) for gap_s in gaps_s]) / usual_s
        return spread**2 > UNEVEN_SECOND**2 * max(2.0, 1 / mean(gaps_s))
