"""Measures the work in the region that a thread is in: chooses the measure, counts, and cuts windows."""

from collections.abc import Callable
from math import inf

from hpctune.model.plan import beat_s
from hpctune.regions.counting import CallCounter
from hpctune.regions.sample_demand import SampleDemand
from hpctune.regions.state import ActiveRegion
from hpctune.regions.tree import CallNode
from hpctune.regions.windows import WorkWindow
from hpctune.regions.work import HITS_TO_JUDGE_RATE
from hpctune.sampling.sampler import Hit, Probe

LONGEST_LOOK_S = beat_s(inf)
STALLED_COUNTER_S = 5.0
LONGEST_STEP_S = 60.0  # A counted callee that runs for longer at a time is replaced.


class WorkMeter:
    def __init__(
        self, demand: SampleDemand, max_hit_rate_hz: float, emit: Callable[[WorkWindow], None]
    ) -> None:
        self._demand, self._max_hit_rate_hz, self._emit = demand, max_hit_rate_hz, emit

    def review_measure(self, active: ActiveRegion, now_s: float, has_instructions: bool) -> None:
        region, measure = active.region, active.region.measure
        if measure is None or (region.has_progress and measure.kind != "progress"):
            better = region.search.conclude(
                now_s - active.since_s, has_progress=region.has_progress, has_instructions=has_instructions
            )
        elif measure.kind == "visit":
            better = region.search.reconsider_visits(has_instructions=has_instructions)
        else:
            better = None
        if better:
            region.measure, region.worked_at_s = better, active.call.time_s
            active.began_at_probe = False  # Nothing was counted from the visit's start.
            active.start_windows()
        elif region.search.trial:
            self._demand.search(now_s)
        elif counter := region.counter:
            self._review_counter(active, counter, now_s)

    def _review_counter(self, active: ActiveRegion, counter: CallCounter, now_s: float) -> None:
        counter.continue_visit(now_s - active.since_s)
        silent_s = active.call.time_s - active.region.worked_at_s
        if silent_s > counter.overdue_s or counter.extra.is_searching:
            self._demand.search(now_s)
        # One long step is no reason to give the callee up, and nor is a pause a reason to bar it for good.
        elsewhere_s = silent_s - counter.unfinished_call_s
        if elsewhere_s > STALLED_COUNTER_S + counter.overdue_s:
            self._end_counting(active)
        elif silent_s > LONGEST_STEP_S + counter.overdue_s:
            self.drop_counter(active, counter)

    def counting_probes(self, active: ActiveRegion, regions: set[CallNode]) -> list[Probe]:
        region = active.region
        if counter := region.counter:
            if counter.counted.place(region.hot_lines, [active.return_address]):
                taken = [active.return_address, counter.counted.address, *(c.entry for c in regions)]
                if counter.extra.probe and not counter.extra.probe.place(region.hot_lines, taken):
                    counter.extra.reject()
                return counter.probes(round(2 * self._max_hit_rate_hz * LONGEST_LOOK_S))
            self.drop_counter(active, counter)
        elif trial := region.search.trial:
            if trial.place(region.hot_lines, [active.return_address]):
                return [Probe(trial.address, max(2 * HITS_TO_JUDGE_RATE, len(trial.gaps_s)))]
            region.search.reject(trial.callee)
        return []

    def count(self, active: ActiveRegion, hit: Hit) -> None:
        if not (counter := active.region.counter):
            active.region.search.count(hit)
        elif hit.address != counter.counted.address:
            counter.extra.count(hit)
        elif cutter := active.cutter:
            is_first, active.has_counted = not active.has_counted, True
            extra_calls = counter.extra.take(hit.calls)
            if is_first and active.began_at_probe and not counter.is_batching:
                cutter.restart(active.since_s)
                self.publish(active, cutter.advance(hit.time_s, _steps_before(hit, active, counter)))
            elif hit.calls:
                self.publish(active, cutter.advance(hit.time_s, hit.calls, extra_calls))
            else:
                self.publish(active, cutter.restart(hit.time_s))

    def end_windows(self, active: ActiveRegion, time_s: float, exact: bool) -> None:
        if not (cutter := active.cutter):
            return
        counter = active.region.counter
        if counter and exact and active.has_counted and not counter.is_batching:
            # The step that the last hit began ends here. A probe on its return has counted it already.
            self.publish(active, cutter.close(time_s, 1 if counter.counted.is_at_entry else 0))
        else:
            self.publish(active, cutter.close())
        if counter:
            counter.end_visit(time_s - active.since_s)

    def drop_counter(self, active: ActiveRegion, counter: CallCounter) -> None:
        active.region.search.reject(counter.counted.callee)
        self._end_counting(active)

    def _end_counting(self, active: ActiveRegion) -> None:
        active.region.measure = active.cutter = None

    def publish(self, active: ActiveRegion, windows: list[WorkWindow]) -> None:
        for window in windows:
            if counter := active.region.counter:
                duration_s = window.end_s - window.start_s
                if window.work > 1.5 * self._max_hit_rate_hz * duration_s:
                    # It is now called so often that counting is costly, and misses calls.
                    self.drop_counter(active, counter)
                    return
                counter.finish_window(duration_s, window.work)
            active.region.worked_at_s = active.call.time_s
            self._emit(window._replace(wait_share=active.region.wait_share))


def _steps_before(hit: Hit, active: ActiveRegion, counter: CallCounter) -> int:
    """The steps that ended between the start of a stretch in a region and its first hit."""
    if not counter.counted.is_at_entry:
        return 1
    # A visit's first call often comes before the watcher has armed the probe.
    was_missed = active.from_entry and hit.time_s - active.since_s > counter.step_s / 2
    return 1 if was_missed else 0
