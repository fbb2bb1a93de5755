"""Follows a rank's leading thread from region to region.

Samples discover regions. Probes, of which there are only a few, time them and count their work.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from hpctune.model.plan import BEAT_S
from hpctune.regions.instructions import NEGLIGIBLE_WAIT_SHARE
from hpctune.regions.measuring import LONGEST_LOOK_S, WorkMeter
from hpctune.regions.probes import HotLines, ProbeAllocator
from hpctune.regions.sample_demand import SampleDemand
from hpctune.regions.stacks import CUT_OFF, WAIT
from hpctune.regions.state import ActiveRegion, RegionState
from hpctune.regions.tree import LONG_VISIT_S, CallNode, CallStack, CallTree
from hpctune.regions.visit_lengths import SURELY_LONG_FACTOR, VisitLengths
from hpctune.regions.windows import WorkWindow
from hpctune.regions.work import WorkMeasure, WorkSearch
from hpctune.sampling.sampler import CounterReading, Hit, Probe, Sample

MIN_REGION_TIME_S = 0.5  # A start-up phase that is over by then is not worth a learner.
MARKS_WITHOUT_REGION_S = 5.0  # After progress marks for this long in no region, the program becomes one.
SEARCH_LOOK_S = 0.1
SHORTEST_LOOK_S = 0.04
SETTLED_REVIEW_S = 10.0
AT_ONCE_S = 0.003  # A region that begins so soon after another's end is heard of together with that end.
MAX_BRIEF_VISITS = 8  # in a row, before a region is taken to have turned short
# A GPU's clock is slow to follow, and its program's stack runs ahead of it. So only whole loops are regions.
GPU_LONG_VISIT_S = 1.5
MEASURED_SAMPLES, MEASURED_SHARE = 100, 0.8
GPU_PROGRAM_S, GPU_PROGRAM_SHARE = 0.3, 0.1  # of the time, in the GPU's runtime


class RegionChange(NamedTuple):
    time_s: float
    region: CallNode | None


class RegionTracker:
    def __init__(self, tree: CallTree, probe_slots: int, window_s: float, max_hit_rate_hz: float) -> None:
        self.position: CallStack | None = None
        self.regions: set[CallNode] = set()  # the calls that meet the rule for a region just now
        self._tree, self._window_s = tree, window_s
        self._max_hit_rate_hz = max_hit_rate_hz if probe_slots else 0.0
        self._lengths = VisitLengths(can_probe=probe_slots > 0)
        self._probes = ProbeAllocator(probe_slots)
        self._demand = SampleDemand()
        self._known: dict[CallNode, RegionState] = {}
        self._active: ActiveRegion | None = None
        self._previous: RegionState | None = None
        self._outside_hot_lines = HotLines()
        self._next_entry_is_unprobed = False  # a region has just returned, and some entry had no probe
        self._reviewed_s = self._moved_s = 0.0
        self._marks_outside_since_s: float | None = None
        self._whole_program: set[CallNode] = set()  # outermost calls that progress marks have made regions
        self._events: list[RegionChange | WorkWindow] = []
        self._meter = WorkMeter(self._demand, self._max_hit_rate_hz, self._events.append)
        self._recent: deque[CallStack] = deque(maxlen=MEASURED_SAMPLES)
        self.is_paused = False

    @property
    def is_settled(self) -> bool:
        """The regions and their measures are known, and nothing new has been seen of late."""
        return self._demand.is_settled

    @property
    def needed_rate_hz(self) -> float:
        """The fewest samples a second that serve the regions which are known."""
        active = self._active
        if active and active.instructions and active.region.wait_share > NEGLIGIBLE_WAIT_SHARE:
            return inf
        return self._demand.rate_for_changes_hz

    @property
    def is_measured(self) -> bool:
        """Whether the thread has lately run in regions of the program's own that have a measure of work."""
        is_library = self._tree.python_functions
        measured = {
            call for call in self.regions if self._known[call].measure and not is_library.get(call.name)
        }
        if not measured:
            return False
        inside = sum(self._region_of(stack) in measured for stack in self._recent)
        return inside > MEASURED_SHARE * len(self._recent)

    @property
    def reads_instructions(self) -> bool:
        return bool(self._active and self._active.instructions)

    def pause(self, time_s: float) -> None:
        """The job's own count measures its work, so no region is sought and no probe is armed."""
        if not self.is_paused:
            self._move(None, time_s, None)
            self.is_paused, self.regions, self._previous = True, set(), None
            self._demand.settle()
            self._recent.clear()

    def resume(self, time_s: float) -> None:
        if self.is_paused:
            self.is_paused, self._moved_s = False, time_s
            self._demand.search(time_s)

    def take_events(self) -> list[RegionChange | WorkWindow]:
        events = self._events.copy()
        self._events.clear()
        return events

    def sample(self, sample: Sample, stack: CallStack) -> None:
        self.position = stack
        if stack.gpu and not self.is_paused and self._lengths.long_s < GPU_LONG_VISIT_S:
            self._consider_gpu(stack.calls, sample.time_s)
        is_sparse = self.is_paused or self._is_sparse(sample)
        self._lengths.sample(stack, sample.weight_s, sample.time_s, is_sparse=is_sparse)
        self._tree.add_time(stack, sample.weight_s)
        if self.is_paused:
            return
        seen = self._region_of(stack)
        self._recent.append(stack)
        self._demand.sample(stack, sample.time_s, seen is not None)
        if seen:
            self._known[seen].add_sample(stack, sample.weight_s)
        # A sample at a counting probe shows the cost of its trap, not a loop.
        if sample.address and sample.address not in self._probes.counting:
            (self._known[seen].hot_lines if seen else self._outside_hot_lines).add(sample.address)
        self._follow_sample(sample, stack, seen)

    def _follow_sample(self, sample: Sample, stack: CallStack, seen: CallNode | None) -> None:
        """Makes any change of region that no probe has shown. `seen` is the sample's region."""
        active, previous = self._active, self._previous
        if self._next_entry_is_unprobed and seen and previous and previous.hot_lines.is_hot(seen.entry):
            previous.unseen_successor = stack
            self._move(seen, self._moved_s, stack, from_entry=True)
        elif active is None:
            # A call becomes a region only some way into a visit. Its run of samples says when that began.
            since_s = max(self._moved_s, self._lengths.seen_since_s(seen)) if seen else sample.time_s
            self._move(seen, since_s, stack)
        elif seen is active.call:
            if active.presumed_by:  # It may have been called from another line.
                active.return_address = _return_address(seen, stack)
            active.seen_elsewhere_s = active.presumed_by = None
            if active.instructions:
                active.instructions.add_sample(sample.weight_s, stack.waiting)
        elif active.seen_elsewhere_s is None and (
            not sample.complete or active.return_address in self._probes.edges
        ):
            active.seen_elsewhere_s = sample.time_s  # One badly unwound stack must not end a visit.
        else:
            returned = active.call not in stack.calls
            self._move(seen, active.seen_elsewhere_s or sample.time_s, stack, returned=returned)

    def _consider_gpu(self, calls: tuple[CallNode, ...], time_s: float) -> None:
        """Starting a runtime is not using it. A program that does has its calls judged anew."""
        uses = [call.gpu_s for call in calls if call.gpu_s > GPU_PROGRAM_SHARE * call.time_s]
        is_named = any(call.gpu_call or call.gpu_polling_s for call in calls)
        if max(uses, default=0.0) > (GPU_PROGRAM_S if is_named else 10 * GPU_PROGRAM_S):
            for call in self._tree.root.subtree():
                call.long, call.may_be_long = None, False
            self._lengths = VisitLengths(self._probes.slots > 0, GPU_LONG_VISIT_S)
            self.regions = set()
            self._move(None, time_s, None)
            self._demand.search(time_s)

    def hit(self, hit: Hit) -> None:
        active = self._active
        if not hit.frames:
            if active:
                self._meter.count(active, hit)
            return
        stack = self.position = self._tree.locate(hit.frames, hit.complete)
        if active and hit.address == active.return_address:
            self._return(active, hit.time_s, stack)
            return
        call = self._tree.home_of(stack.calls[-1])
        self._lengths.entered(call, hit.address)
        if call in self.regions and call.entry == hit.address:
            returned = active is not None and (
                active.call is call
                or (active.return_address in self._probes.withheld and active.call not in stack.calls)
            )
            self._move(call, hit.time_s, stack, returned=returned, exact=True, from_entry=True)
        else:
            for region in [region for region in self.regions if region.entry == hit.address]:
                self._probes.note_stray(region, hit.time_s)

    def progress(self, total: float, time_s: float) -> None:
        """The program's own count of its work, and when it last moved."""
        active = self._active
        if active is None:
            self._progress_outside_regions(time_s)
            return
        if time_s < active.since_s or total == active.progress:
            return
        if active.progress is not None:
            active.region.has_progress = True
        if active.cutter and active.region.measure == WorkMeasure("progress"):
            self._meter.publish(active, active.cutter.advance(time_s, total - (active.progress or 0)))
        active.progress = total

    def _progress_outside_regions(self, time_s: float) -> None:
        """A thread that mostly sleeps gives too few samples to find regions soon, but its marks suffice."""
        if self.is_paused or self.position is None or time_s <= self._moved_s:
            return
        if self._marks_outside_since_s is None or self._marks_outside_since_s <= self._moved_s:
            self._marks_outside_since_s = time_s
        outermost = self.position.calls[0]
        has_lasted = time_s - self._marks_outside_since_s > MARKS_WITHOUT_REGION_S
        if has_lasted and outermost.name not in (CUT_OFF, WAIT):
            self._whole_program.add(outermost)
            self.review_regions(time_s)
            self._known[outermost].has_progress = True
            self._move(outermost, time_s, self.position)

    def instructions(self, reading: CounterReading, time_s: float) -> None:
        if (active := self._active) and active.cutter and active.instructions:
            work = active.instructions.work(reading, active.region.wait_share)
            if work is None:
                self._meter.publish(active, active.cutter.restart(time_s))
            else:
                self._meter.publish(active, active.cutter.advance(time_s, work))

    def interrupt(self, time_s: float) -> None:
        """The thread is gone or runs another program."""
        self._move(None, time_s, None)
        if not self.is_paused:
            self._demand.search(time_s)
        self.position = None
        self._whole_program.clear()

    def review(self, now_s: float, *, has_instructions: bool) -> None:
        """Apply the rule for regions again, and move the search for a measure of work on."""
        if self.is_paused:
            return
        if now_s - self._reviewed_s >= (SETTLED_REVIEW_S if self.is_settled else 0.9 * SEARCH_LOOK_S):
            self._reviewed_s = now_s
            self.review_regions(now_s)
            if (active := self._active) and (counter := active.region.counter):
                counter.extra.choose(active.region.search.candidates())
        if active := self._active:
            self._meter.review_measure(active, now_s, has_instructions)
        self._demand.review(now_s)

    def probes(self) -> list[Probe]:
        """What to arm until the next look, most needed first."""
        if self.is_paused or not self._probes.slots:
            return []
        active = self._active
        successor = self._previous.successor if self._previous else None
        undecided = [] if self.is_settled else self._lengths.wanted()
        chosen = self._probes.allocate(
            self._meter.counting_probes(active, self.regions) if active else [],
            [active.return_address if active else 0, successor.entry if successor in self.regions else 0],
            [call.entry for call in undecided],
            [call.entry for call in sorted(self.regions, key=lambda call: self._known[call].entered_s)],
            active.region.hot_lines if active else self._outside_hot_lines,
        )
        counter = active.region.counter if active else None
        if counter and counter.extra.probe and counter.extra.probe.address not in self._probes.counting:
            counter.extra.pause()
        for call in undecided:
            if active and call.entry in self._probes.counting:
                self._judge_counted(active, call)
        self._lengths.note_armed([call for call in undecided if call.entry in self._probes.edges])
        return chosen

    def next_entry_wait_s(self, now_s: float) -> float:
        """How much longer a region that has just returned may take to be followed, as it was last time."""
        if self._active or not (self._previous and self._previous.is_followed_at_once):
            return 0.0
        return max(0.0, self._moved_s + AT_ONCE_S - now_s)

    def timeout_s(self) -> float:
        """How long events may pile up. Counted windows can wait for a beat, since the kernel times them."""
        if rate_hz := self._demand.rate_for_changes_hz:
            return min(max(SHORTEST_LOOK_S, 1 / rate_hz), BEAT_S if self.is_settled else SEARCH_LOOK_S)
        region = self._active.region if self._active else None
        if region and region.counter and region.counter.extra.is_searching:
            return SEARCH_LOOK_S
        if self.is_settled:
            return LONGEST_LOOK_S
        return BEAT_S if region and region.measure else SEARCH_LOOK_S

    def _judge_counted(self, active: ActiveRegion, call: CallNode) -> None:
        """A call that is being counted gets no second probe. Its share of a step gives its length."""
        counter = active.region.counter
        if counter and call is counter.counted.callee:
            visit_s = counter.step_s * call.time_s / active.call.time_s
            if visit_s > SURELY_LONG_FACTOR * self._lengths.long_s:
                self._meter.drop_counter(active, counter)
                self._lengths.judge(call, long=True)
                return
        self._lengths.judge(call, long=False)

    def _is_sparse(self, sample: Sample) -> bool:
        """Samples that far apart would make every call look long."""
        return sample.weight_s > LONG_VISIT_S / 2 and self._demand.was_settled(sample.time_s)

    def review_regions(self, now_s: float) -> None:
        if self.is_paused:
            return
        self.regions = {c for c in self._lengths.long_calls if c.time_s > MIN_REGION_TIME_S and c.is_region()}
        self.regions |= self._whole_program
        for call in self.regions - self._known.keys():
            search = WorkSearch(call, self._window_s, self._max_hit_rate_hz)
            for duration_s in self._lengths.take_sampled_visits_s(call):
                search.visited(duration_s, exact=False)
            self._known[call] = RegionState(search)
            self._outside_hot_lines = HotLines()  # It holds the new region's samples.
            self._demand.found_region(now_s)
        if not self.is_settled and self._lengths.is_undecided(now_s):
            self._demand.search(now_s)

    def _region_of(self, stack: CallStack) -> CallNode | None:
        for call in reversed(stack.calls):
            if call in self.regions:
                return call
        return None

    def _return(self, active: ActiveRegion, time_s: float, stack: CallStack) -> None:
        """Where the next region's entry could not be probed, it is taken to start at once, as last time."""
        active.presumed_by = None  # It has run, whether or not a sample saw it.
        outer = next((call for call in tuple(active.call.lineage())[1:] if call in self.regions), None)
        expected = active.region.unseen_successor
        following = self._region_of(expected) if expected else None
        if following and following.entry in self._probes.withheld:
            self.position = expected
            self._move(following, time_s, expected, returned=True, exact=True, from_entry=True)
            if self._active:
                self._active.presumed_by = active.region
        else:
            self._move(outer, time_s, stack, returned=True, exact=True)
            self._next_entry_is_unprobed = bool(self._probes.withheld) and outer is None

    def _move(
        self,
        call: CallNode | None,
        time_s: float,
        stack: CallStack | None,
        returned: bool = False,
        exact: bool = False,
        from_entry: bool = False,
    ) -> None:
        self._next_entry_is_unprobed = False
        if (active := self._active) is None and call is None:
            return
        if active:
            self._meter.end_windows(active, time_s, exact)
            self._end(active, time_s, returned, exact and active.from_entry)
        is_at_once = exact and time_s - self._moved_s < AT_ONCE_S
        self._active, self._moved_s = None, time_s
        if call is not None and stack is not None:
            region = self._known[call]
            region.entered_s = time_s
            region.search.entered()
            if self._previous:
                self._previous.successor, self._previous.is_followed_at_once = call, is_at_once
            self._previous = region
            self._active = ActiveRegion(call, region, time_s, _return_address(call, stack), from_entry)
            self._active.was_seen_to_begin = exact or from_entry
            self._active.began_at_probe = exact
            self._active.start_windows()
        self._events.append(RegionChange(time_s, call))

    def _end(self, active: ActiveRegion, time_s: float, returned: bool, exact: bool) -> None:
        region, duration_s = active.region, time_s - active.since_s
        self._demand.region_left(time_s, duration_s, active.was_seen_to_begin and not active.presumed_by)
        region.search.interrupted()
        if duration_s < LONG_VISIT_S:  # Regions inside it cover the work by now.
            self._whole_program.discard(active.call)
        if active.presumed_by:
            active.presumed_by.unseen_successor = None
            return
        unprobed = (
            not (self._probes.slots and active.call.entry) or active.return_address in self._probes.withheld
        )
        if not returned or not (exact or unprobed):
            return
        region.brief_visits = region.brief_visits + 1 if duration_s < self._lengths.long_s / 2 else 0
        if region.brief_visits >= MAX_BRIEF_VISITS:
            self._lengths.judge(active.call, long=False)
            self.regions.discard(active.call)
            self._demand.search(time_s)
        elif not region.brief_visits:
            region.search.visited(duration_s, exact)
            if region.measure and region.measure.kind == "visit":
                self._meter.publish(
                    active, [WorkWindow(active.call, region.measure.unit, active.since_s, time_s, 1)]
                )


def _return_address(call: CallNode, stack: CallStack) -> int:
    return 0 if call.recursive else stack.return_addresses.get(call, 0)
