"""The watcher's look at its rank: take the sampler's events, re-arm the probes, and tell the agent."""

import contextlib
import os
import time
from collections.abc import Sequence

from hpctune.config.run_options import RunOptions
from hpctune.model.events import RankSeen, RegionEntered, Window
from hpctune.model.notices import Notice
from hpctune.model.plan import BEAT_S
from hpctune.model.settings import CallPath
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.tap import Tap
from hpctune.regions.activity import ActivityLog
from hpctune.regions.rank import RankTracker
from hpctune.regions.rate_control import RateControl
from hpctune.regions.tracker import RegionChange
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.checks import SampleChecks
from hpctune.sampling.identity import identify_program
from hpctune.sampling.sampler import Event, Sample, Sampler, SamplingNotice
from hpctune.sampling.threads import read_task_file, thread_ids

WINDOW_S = 0.1
BEFORE_BEAT_S = 0.02  # so that the agent has a beat's windows when it decides
PROFILE_S = 4.0
WATCHERS_AT_FULL_PACE = 32  # with more on a node, windows and profiles come less often, to spare the agent
MAX_HIT_RATE_HZ = 400  # a hit costs the job some 15 µs
PTRACE_RATE_HZ = 20.0  # each of its samples stops the thread
VIRTUAL_PROFILE_RATE_HZ = 12.5  # the virtual node learns from the samples which function runs
NAMING_S = 0.3
UNMEASURED_S = 3.0  # of a region's own time, before its lack of a measure is explained


def until_beat_s(unix_s: float, period_s: float = BEAT_S) -> float:
    """By the wall clock, so that the watchers of all nodes take their CPUs at the same instant."""
    return period_s - (unix_s + BEFORE_BEAT_S) % period_s


class Observer:
    def __init__(
        self,
        sampler: Sampler,
        channel: messages.Channel[messages.FromAgent],
        options: RunOptions,
        number: int,
        rendezvous: Rendezvous,
        rate_hz: float,
        watchers: int,
    ) -> None:
        now_s = time.monotonic()
        self._native, self._sampler = sampler, AnnotatingSampler(sampler)
        self._channel, self._number = channel, number
        pace = max(1.0, watchers / WATCHERS_AT_FULL_PACE)
        self._rank = RankTracker(sampler.probe_slots, WINDOW_S * pace, MAX_HIT_RATE_HZ)
        self._activity = ActivityLog()
        self._checks = SampleChecks(sampler.pid, sampler.name, now_s)
        self._tap = Tap(rendezvous.tap_socket, number) if options.virtual_node else None
        self._lowest_rate_hz = VIRTUAL_PROFILE_RATE_HZ if self._tap and options.virtual_profile else 0.0
        if sampler.name == "ptrace" and options.sample_rate is None:
            rate_hz = PTRACE_RATE_HZ
            sampler.set_rate(rate_hz)
        self._rate_hz = rate_hz
        self._rate = None if options.sample_rate else RateControl(self._rank, rate_hz)
        self._profile_s = PROFILE_S * pace
        self._reported_s = now_s
        self._queued_s: dict[tuple[int, int], float] = {}
        self._named = self._has_progress = False
        self._noticed: set[str] = set()
        self._told_functions: dict[str, bool] = {}
        self._work_totals: dict[str, float] = {}
        self._cpus = os.sched_getaffinity(0)
        self.modules = sampler.modules
        self.functions: set[str] = set()  # in which the rank has been sampled

    @property
    def regions(self) -> list[CallPath]:
        return [call.path for call in self._rank.tracker.regions]

    @property
    def path(self) -> CallPath:
        position = self._rank.tracker.position
        return position.calls[-1].path if position else ()

    def look(self, wake_fds: Sequence[int], period_s: float = BEAT_S) -> None:
        """`period_s` is the time between beats, for which a settled rank may be left alone."""
        rank, tracker = self._rank, self._rank.tracker
        self._feed(self._wait(wake_fds, period_s))
        now_s = time.monotonic()
        if rank.lead:
            pid, tid = rank.lead
            if progress := self._sampler.progress(pid):
                tracker.progress(progress.total, progress.time_s)
                self._has_progress = True
                self._work_totals["progress mark"] = progress.total
            if tracker.reads_instructions and (reading := self._native.instructions(tid)):
                tracker.instructions(reading, time.monotonic())
            if not self._named and rank.lead_time_s > NAMING_S:
                self._name_program(pid)
            self._pass_events()
            if self._tap and tracker.position:
                self._tap.tell(pid, tid, self.path)
            tracker.review(now_s, has_instructions=self._native.counts_instructions)
            self._sampler.arm(pid, tid, tracker.probes())
        if now_s >= self._checks.due_s:
            self._feed(self._checks.notices(now_s, self._rate_hz))
        if now_s - self._reported_s > self._profile_s:
            self._report(now_s)
            self._check_binding()
        if self._rate and (rate_hz := max(self._rate.choose_hz(), self._lowest_rate_hz)) != self._rate_hz:
            self._rate_hz = rate_hz
            self._native.set_rate(rate_hz)

    def finish(self) -> None:
        self._feed(self._sampler.wait(0, ()))
        now_s = time.monotonic()
        self._rank.tracker.review_regions(now_s)
        self._pass_events()
        self._feed(self._checks.notices(now_s, self._rate_hz))
        self._report(now_s)

    def _wait(self, wake_fds: Sequence[int], period_s: float) -> list[Event]:
        tracker = self._rank.tracker
        is_polled = self._has_progress or tracker.reads_instructions
        if is_polled or not tracker.is_settled:  # Polled work has one window for each look.
            period_s = BEAT_S
        longest_s = min(until_beat_s(time.time(), period_s), 0.1 if self._lowest_rate_hz else period_s)
        if is_polled or not (tracker.is_settled and self._sampler.is_prompt and tracker.position):
            return self._sampler.wait(min(tracker.timeout_s(), longest_s), wake_fds)
        # Each sample wakes the watcher anyway, so it needs no timer to notice another region.
        regions = {call.name for call in tracker.regions}
        inside = {call.name for call in tracker.position.calls} & regions

        def changes_region(sample: Sample) -> bool:
            leads = (sample.pid, sample.tid) == self._rank.lead
            return leads and inside != {frame.name for frame in sample.frames} & regions

        return self._sampler.wait(longest_s, wake_fds, changes_region)

    def _feed(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Sample):
                self._checks.add(event)
            elif isinstance(event, SamplingNotice) and event.kind not in self._noticed:
                self._noticed.add(event.kind)
                self._channel.queue(messages.Noticed(Notice("sampling", event.line)))
            self._rank.feed(event)
            if isinstance(event, Sample) and (event.pid, event.tid) == self._rank.lead:
                self._activity.add(event)

    def _pass_events(self) -> None:
        events = self._rank.tracker.take_events()
        for index, event in enumerate(events):
            if not isinstance(event, RegionChange):
                self._channel.queue(Window(self._number, event.region.path, *event[1:]))
            # The instant between one region's return and the next one's entry is not worth a setting.
            elif event.region or not any(isinstance(later, RegionChange) for later in events[index + 1 :]):
                path = event.region.path if event.region else None
                self._channel.queue(RegionEntered(self._number, event.time_s, path))
        if events:
            with contextlib.suppress(OSError):  # the watcher's own flush reports it
                self._channel.flush()

    def _name_program(self, pid: int) -> None:
        if program := identify_program(pid, self._native.modules):
            self._named = True
            self._channel.queue(messages.Program(program.key, program.name))
            self._check_binding()

    def _report(self, now_s: float) -> None:
        rank = self._rank
        self._reported_s, cpu_s = now_s, time.process_time()
        stacks = [(call.path, time_s) for call, time_s in rank.take_profile().items()]
        self.functions.update(path[-1] for path, _ in stacks if path)
        interrupted_s = rank.hits * self._native.hit_cost_s if rank.hits else 0.0
        costs = messages.Costs(rank.sampled_s, cpu_s, interrupted_s, self._take_queued_s())
        new_functions = dict(rank.python_functions.items() - self._told_functions.items())
        self._told_functions |= new_functions
        activity = self._activity.take()
        self._channel.queue(
            messages.Sampled(stacks, self.regions, costs, activity, new_functions, self._work_totals)
        )
        if self._rate:
            self._rate.keep_in_budget(now_s, cpu_s)
        if not self._native.probe_slots and "no perf" not in self._noticed:  # that notice has said it all
            self._explain_unmeasured(now_s)

    def _explain_unmeasured(self, now_s: float) -> None:
        names = [call.name for call in self._rank.tracker.unmeasured_regions() if call.time_s > UNMEASURED_S]
        if names:
            lacking = "this node" if self._native.name == "perf" else f"--sampler {self._native.name}"
            line = (
                f"{min(names)} is not tuned, since its work cannot be measured: {lacking} offers no "
                "hardware breakpoints to count it. Add a progress mark."
            )
            self._feed([SamplingNotice(now_s, "no probes", line)])

    def _take_queued_s(self) -> float | None:
        """How long the scheduler kept the leading thread waiting since this was last asked."""
        lead = self._rank.lead
        if (
            lead is None
            or len(self._rank.threads) > 1
            or not (schedule := read_task_file(*lead, "schedstat"))
        ):
            return None
        before_s = self._queued_s.get(lead, 0.0)
        self._queued_s = {lead: int(schedule.split()[1]) / 1e9}
        return self._queued_s[lead] - before_s

    def _check_binding(self) -> None:
        """MPI and OpenMP runtimes bind their threads after the start."""
        cpus: set[int] = set()
        if self._rank.lead and len(self._rank.threads) > 1:  # only a few workers are sampled at a time
            self._rank.threads.update(thread_ids(self._rank.lead[0]))
        for tid in self._rank.threads:
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(tid)
        self._rank.threads.clear()
        if cpus and cpus != self._cpus:
            self._cpus = cpus
            self._channel.queue(RankSeen(self._number, frozenset(cpus), self._number))
