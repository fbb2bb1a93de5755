"""Follows a rank's leading thread from region to region, and says which probes that takes.

Samples discover regions. Probes, of which there are only a few, time them and count their work.
"""

from collections import deque
from statistics import median_low
from typing import NamedTuple

from hpctune.regions.hot_lines import HotLines
from hpctune.regions.state import ActiveRegion, RegionState
from hpctune.regions.tree import LONG_VISIT_S, CallNode, CallStack, CallTree
from hpctune.regions.visit_lengths import MAX_STRAY_HITS, VisitLengths
from hpctune.regions.windows import WindowCutter, WorkWindow
from hpctune.regions.work import HITS_TO_JUDGE_RATE, HitRates, WorkSearch
from hpctune.sampling.sampler import Hit, Probe, Sample

MIN_REGION_TIME_S = 0.5  # a start-up phase that is over by then is not worth a learner
REVIEW_S = 0.2
LATENESS_S = 0.02  # each look costs far more than a sample, so a window's end may wait this long
EDGE_HITS = 8  # allowed to an entry or return probe between two looks
MAX_BRIEF_VISITS = 8  # in a row, before a region is taken to have turned short
STALLED_COUNTER_S = 10.0
STRAY_PERIOD_S = 5.0
SAMPLES_PER_STAY = 40


class RegionChange(NamedTuple):
    time_s: float
    region: CallNode | None


class RegionTracker:
    def __init__(self, tree: CallTree, probe_slots: int, window_s: float, hit_rates: HitRates) -> None:
        self.position: CallStack | None = None
        self._tree = tree
        self._slots = probe_slots
        self._window_s = window_s
        self._hit_rates = hit_rates
        self._lengths = VisitLengths(can_probe=probe_slots > 0)
        self._known: dict[CallNode, RegionState] = {}
        self._regions: set[CallNode] = set()  # those of the known that meet the rule now
        self._active: ActiveRegion | None = None
        self._stays_s: deque[float] = deque(maxlen=8)
        self._previous: RegionState | None = None
        self._armed: set[int] = set()
        self._withheld: set[int] = set()  # edges that lie too near the code that is running
        self._outside_hot_lines = HotLines()
        self._returned_blind = False  # a region has just returned, and some entry had no probe
        self._reviewed_s = self._moved_s = 0.0
        self._sampled_s = self._waited_s = 0.0  # since the last window
        self._events: list[RegionChange | WorkWindow] = []

    @property
    def regions(self) -> set[CallNode]:
        return self._regions

    @property
    def reads_instructions(self) -> bool:
        return bool(
            self._active and self._active.cutter and self._active.cutter.measure.kind == "instructions"
        )

    @property
    def needed_rate_hz(self) -> float:
        """For telling regions apart where one has no entry that a probe can see. Long stays need less."""
        if len(self._regions) < 2 or (self._slots and all(call.entry for call in self._regions)):
            return 0.0
        return SAMPLES_PER_STAY / max(LONG_VISIT_S, median_low(self._stays_s or [0.0]))

    def take_events(self) -> list[RegionChange | WorkWindow]:
        news, self._events = self._events, []
        return news

    def sample(self, sample: Sample, stack: CallStack) -> None:
        self.position = stack
        self._lengths.sample(stack, sample.weight_s, sample.time_s)
        self._tree.add_time(stack, sample.weight_s)
        self._sampled_s += sample.weight_s
        self._waited_s += sample.weight_s if stack.waiting else 0.0
        seen, active = self._region_of(stack), self._active
        if sample.address:
            (self._known[seen].add_sample if seen else self._outside_hot_lines.add)(sample.address)
        if self._returned_blind and seen and self._previous and self._previous.hot_lines.is_hot(seen.entry):
            self._previous.unseen_successor = stack
            self._move(seen, self._moved_s, stack, from_entry=True)
        elif active is None:
            # A region is known for one only some way into a visit. The timeline can say when that began.
            since_s = max(self._moved_s, self._lengths.seen_since_s(seen)) if seen else sample.time_s
            self._move(seen, since_s, stack)
        elif seen is active.call:
            if active.presumed_by:  # it may have been called from another line
                active.return_address = _return_address(seen, stack)
            active.doubted_s = active.presumed_by = None
        elif active.doubted_s is None and (not sample.complete or active.return_address in self._armed):
            active.doubted_s = sample.time_s  # one badly unwound stack must not end a visit
        else:
            self._move(
                seen, active.doubted_s or sample.time_s, stack, returned=active.call not in stack.calls
            )

    def hit(self, hit: Hit) -> None:
        active = self._active
        if active and active.region.counter and hit.address == active.region.counted_at:
            active.region.search.counted(hit.time_s)
            if active.cutter:
                self._publish(active.cutter.advance(hit.time_s, 1))
        if not hit.frames:
            return
        stack = self.position = self._tree.locate(hit.frames, hit.complete)
        if active and hit.address == active.return_address:
            self._return(active, hit.time_s, stack)
            return
        call = self._tree.home_of(stack.calls[-1])
        self._lengths.entered(call, hit.address)
        if call in self._regions and call.entry == hit.address:
            returned = active is not None and (
                active.call is call
                or (active.return_address in self._withheld and active.call not in stack.calls)
            )
            self._move(call, hit.time_s, stack, returned=returned, exact=True, from_entry=True)
        else:
            self._note_stray(hit)

    def progress(self, total: float, time_s: float) -> None:
        """The program's own count of its work, and when it last moved."""
        active = self._active
        if active is None or time_s < active.since_s or total == active.reading or self.reads_instructions:
            return
        active.region.has_progress |= active.reading is not None
        if active.cutter and active.cutter.measure.kind == "progress":
            self._publish(active.cutter.advance(time_s, total - (active.reading or 0)))
        active.reading = total

    def instructions(self, total: int, time_s: float) -> None:
        """Those retired while spinning in a wait are left out, by the samples' share of waiting."""
        if (active := self._active) and active.cutter and active.call.time_s > active.time_s:
            working = 1 - (active.call.wait_s - active.wait_s) / (active.call.time_s - active.time_s)
            self._publish(active.cutter.advance(time_s, (total - (active.reading or 0)) * working))
            active.reading, active.wait_s, active.time_s = total, active.call.wait_s, active.call.time_s

    def interrupt(self, time_s: float) -> None:
        """The thread is gone or runs another program."""
        self._move(None, time_s, None)
        self.position = None

    def review(self, now_s: float, *, has_instructions: bool) -> None:
        """Apply the rule for regions again, and move the search for a measure of work on."""
        if now_s - self._reviewed_s >= REVIEW_S:
            self._reviewed_s = now_s
            self._regions = {
                c for c in self._lengths.long_calls if c.time_s > MIN_REGION_TIME_S and c.is_region()
            }
            for call in self._regions - self._known.keys():
                search = WorkSearch(call, self._window_s, self._hit_rates if self._slots else None)
                self._known[call] = RegionState(search)
                self._outside_hot_lines = HotLines()  # it holds the new region's samples
        if (active := self._active) is None or now_s - active.region.reviewed_s < REVIEW_S:
            return
        region = active.region
        region.reviewed_s = now_s
        if region.measure is None:
            region.measure = region.search.conclude(
                has_progress=region.has_progress, has_instructions=has_instructions
            )
            region.worked_at_s = active.call.time_s
            self._start_windows(active)
        elif region.measure.counter and active.call.time_s - region.worked_at_s > STALLED_COUNTER_S:
            self._drop_counter(active, region.measure.counter)

    def probes(self, now_s: float) -> list[Probe]:
        """What to arm until the next look, most needed first."""
        active, wanted = self._active, []
        if active and (counted_at := self._place_counter(active)):
            allowance = (
                2 * self._hit_rates.highest_hz * self._window_s if active.cutter else 2 * HITS_TO_JUDGE_RATE
            )
            wanted.append(Probe(counted_at, round(allowance)))
        successor = self._previous.successor if self._previous else None
        undecided = self._lengths.wanted(now_s)
        others = sorted(self._regions, key=lambda call: self._known[call].entered_s)
        first = [active.return_address if active else 0, successor.entry if successor in self._regions else 0]
        last = [call.entry for call in others]
        hot_lines = active.region.hot_lines if active else self._outside_hot_lines
        self._withheld = set(filter(hot_lines.is_hot, first + last))
        first, last = ([edge for edge in edges if edge not in self._withheld] for edges in (first, last))
        by_address = {probe.address: probe for probe in wanted}
        # An undecided call gets its probe even in hot code: it needs it for a few tenths of a second only.
        for address in (*first, *(call.entry for call in undecided), *last):
            by_address.setdefault(address, Probe(address, EDGE_HITS, urgent=True))
        chosen = [probe for probe in by_address.values() if probe.address][: self._slots]
        self._armed = {probe.address for probe in chosen if probe.urgent}
        self._lengths.note_armed([call for call in undecided if call.entry in self._armed])
        return chosen

    def timeout_s(self, now_s: float) -> float:
        """How long samples may pile up before a change of region or a full window is noticed too late."""
        active = self._active
        limit_s = 0.3 if active and active.region.measure else 0.1
        if rate_hz := self.needed_rate_hz:
            limit_s = min(limit_s, max(0.04, 1 / rate_hz))
        due_s = active.cutter.due_s() if active and active.cutter else None
        if due_s is None:
            return limit_s
        # Overdue means slower than expected, so look again soon; long overdue means stalled.
        return min(limit_s, max(due_s + LATENESS_S - now_s, LATENESS_S, (now_s - due_s) / 2))

    def _note_stray(self, hit: Hit) -> None:
        """Each hit wakes the watcher, so a region whose function is busy elsewhere is left to the samples."""
        for call in [call for call in self._regions if call.entry == hit.address]:
            strays_s = self._known[call].strays_s
            strays_s.append(hit.time_s)
            if len(strays_s) == MAX_STRAY_HITS and hit.time_s - strays_s[0] < STRAY_PERIOD_S:
                call.crowded, call.entry = True, 0

    def _region_of(self, stack: CallStack) -> CallNode | None:
        for call in reversed(stack.calls):
            if call in self._regions:
                return call
        return None

    def _place_counter(self, active: ActiveRegion) -> int:
        region, counter = active.region, active.region.counter
        if counter is None or not counter.entry:
            return 0
        if region.move_count(counter, taken=active.return_address):
            if not region.counted_at:
                self._drop_counter(active, counter)
            region.search.interrupted()
            self._start_windows(active)
        return region.counted_at

    def _return(self, active: ActiveRegion, time_s: float, stack: CallStack) -> None:
        """Where the next region's entry could not be probed, it is taken to start at once, as last time."""
        outer = next((call for call in tuple(active.call.lineage())[1:] if call in self._regions), None)
        expected = active.region.unseen_successor
        following = self._region_of(expected) if expected else None
        if following and following.entry in self._withheld:
            self.position = expected
            self._move(following, time_s, expected, returned=True, exact=True, from_entry=True)
            if self._active:
                self._active.presumed_by = active.region
        else:
            self._move(outer, time_s, stack, returned=True, exact=True)
            self._returned_blind = bool(self._withheld) and outer is None

    def _move(
        self,
        call: CallNode | None,
        time_s: float,
        stack: CallStack | None,
        returned: bool = False,
        exact: bool = False,
        from_entry: bool = False,
    ) -> None:
        self._returned_blind = False
        if (active := self._active) is None and call is None:
            return
        if active:
            self._end(active, time_s, returned, exact and active.from_entry)
        self._active, self._moved_s = None, time_s
        if call is not None and stack is not None:
            region = self._known[call]
            region.entered_s = time_s
            if self._previous:
                self._previous.successor = call
            self._previous = region
            self._active = ActiveRegion(call, region, time_s, _return_address(call, stack), from_entry)
            self._start_windows(self._active)
        self._events.append(RegionChange(time_s, call))

    def _end(self, active: ActiveRegion, time_s: float, returned: bool, exact: bool) -> None:
        region, duration_s = active.region, time_s - active.since_s
        self._stays_s.append(duration_s)
        region.search.interrupted()
        if active.cutter:
            self._publish(active.cutter.close())
        if active.presumed_by:
            active.presumed_by.unseen_successor = None
            return
        unprobed = not (self._slots and active.call.entry) or active.return_address in self._withheld
        if not returned or not (exact or unprobed):
            return
        region.brief_visits = region.brief_visits + 1 if duration_s < LONG_VISIT_S / 2 else 0
        if region.brief_visits >= MAX_BRIEF_VISITS:
            self._lengths.judge(active.call, long=False)
            self._regions.discard(active.call)
        elif region.measure is None:
            region.search.visited(duration_s, exact)
        elif region.measure.kind == "visit" and not region.brief_visits:
            self._publish(WorkWindow(active.call, region.measure.unit, active.since_s, time_s, 1))

    def _start_windows(self, active: ActiveRegion) -> None:
        if (measure := active.region.measure) and measure.kind != "visit":
            active.cutter = WindowCutter(active.call, measure, self._window_s)

    def _drop_counter(self, active: ActiveRegion, counter: CallNode) -> None:
        active.region.search.reject(counter)
        active.region.measure = active.cutter = None

    def _publish(self, window: WorkWindow | None) -> None:
        if window is None or (active := self._active) is None:
            return
        counter = active.region.measure.counter if active.region.measure else None
        if counter and window.work > 1.5 * self._hit_rates.highest_hz * (window.end_s - window.start_s):
            self._drop_counter(active, counter)  # it turned hot: costly, and its probe misses hits
            return
        active.region.worked_at_s = active.call.time_s
        wait_share = self._waited_s / self._sampled_s if self._sampled_s else 0.0
        self._sampled_s = self._waited_s = 0.0
        self._events.append(window._replace(wait_share=wait_share))


def _return_address(call: CallNode, stack: CallStack) -> int:
    return 0 if call.recursive else stack.return_addresses.get(call, 0)
