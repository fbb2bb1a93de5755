"""Drives one rank's sampler: takes its events, re-arms the probes, and sends the agent the profile."""

import os
import time
from collections.abc import Sequence

from hpctune.model.events import PROGRESS_MARK, RankSeen
from hpctune.model.notices import Notice
from hpctune.model.plan import BEAT_S
from hpctune.model.settings import CallPath
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.tap import Tap
from hpctune.rank.progress import JobProgress
from hpctune.rank.scheduling import QueuedTime, bound_cpus
from hpctune.rank.watched_rank import WatchedRank
from hpctune.rank.work_sender import WorkSender
from hpctune.rank.workers import may_lead
from hpctune.regions.activity import ActivityLog
from hpctune.regions.rank import RankTracker
from hpctune.regions.rate_control import RateControl
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.checks import SampleChecks
from hpctune.sampling.progress.loops import PythonThread
from hpctune.sampling.sampler import Event, Sample, Sampler, SamplingNotice
from hpctune.sampling.threads import thread_ids

WINDOW_S = 0.1
SHORT_WINDOW_S = 0.05  # These cost more CPU time, and tell the account more about a noisy job.
BEFORE_BEAT_S = 0.02  # so that the agent has a beat's windows when it decides
PROFILE_S = 4.0
WATCHERS_AT_FULL_PACE = 32  # With more on a node, windows and profiles come less often, to spare the agent.
MAX_HIT_RATE_HZ = 400  # A hit costs the job some 15 µs.
PTRACE_RATE_HZ = 20.0  # Each of its samples stops the thread.
VIRTUAL_PROFILE_RATE_HZ = 12.5  # The virtual node learns from the samples which function runs.
FIRST_BINDING_CHECK_S = 0.3


def until_beat_s(unix_s: float, period_s: float = BEAT_S) -> float:
    """By the wall clock, so that the watchers of all nodes take their CPUs at the same instant."""
    return period_s - (unix_s + BEFORE_BEAT_S) % period_s


class Observer:
    def __init__(
        self,
        rank: WatchedRank,
        sampler: Sampler,
        channel: messages.Channel[messages.FromAgent],
        rendezvous: Rendezvous,
        watchers: int,
    ) -> None:
        options, number, rate_hz = rank.options, rank.placement.rank, rank.rate_hz
        now_s = time.monotonic()
        self._native, self._sampler = sampler, AnnotatingSampler(sampler)
        self._channel, self._number = channel, number
        pace = max(1.0, watchers / WATCHERS_AT_FULL_PACE)
        window_s = SHORT_WINDOW_S if options.policy == "guarded" and watchers == 1 else WINDOW_S * pace
        self._rank = RankTracker(sampler.probe_slots, window_s, MAX_HIT_RATE_HZ, may_lead)
        self._progress = JobProgress(rank, pace)
        self._work = WorkSender(rank, self._rank, self._progress, channel, now_s)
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
        self._reported_s = self._sampled_s = now_s
        self._queued = QueuedTime()
        self._has_checked_binding = False
        self._few_samples = ""
        self._noticed: set[str] = set()
        self._told_functions: dict[str, bool] = {}
        self._marked_work = 0.0
        self._cpus = frozenset(os.sched_getaffinity(0))
        self.modules = sampler.modules
        self.functions: set[str] = set()  # in which the rank has been sampled

    @property
    def regions(self) -> list[CallPath]:
        return list({call.path for call in self._rank.tracker.regions} | self._progress.regions)

    @property
    def path(self) -> CallPath:
        """Where the leading thread is. A loop's counter may know that sooner than the samples."""
        position, loop = self._rank.tracker.position, self._progress.loop_region
        if loop and self._sampled_s < self._work.moved_s:
            return loop
        return position.calls[-1].path if position else ()

    @property
    def leading_process(self) -> tuple[int, float] | None:
        """Its id, and the CPU time that it has used since it took the lead."""
        return (self._rank.lead[0], self._rank.lead_time_s) if self._rank.lead else None

    def look(self, wake_fds: Sequence[int], period_s: float = BEAT_S) -> None:
        """`period_s` is the time between beats, for which a settled rank may be left alone."""
        rank, tracker = self._rank, self._rank.tracker
        self._feed(self._wait((*wake_fds, self._progress.wake_fd), period_s))
        # On a shared core the watcher wakes between the two, and the agent would switch the clocks twice.
        if wait_s := tracker.next_entry_wait_s(time.monotonic()):
            self._feed(self._sampler.wait(wait_s, wake_fds))
        now_s = time.monotonic()
        if rank.lead:
            self._read_counts(*rank.lead)
        self._work.send(now_s)
        if rank.lead:
            pid, tid = rank.lead
            if not self._has_checked_binding and rank.lead_time_s > FIRST_BINDING_CHECK_S:
                self._has_checked_binding = True
                self._check_binding()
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
        self._progress.close()
        self._rank.tracker.review_regions(now_s)
        self._work.finish(now_s)
        self._feed(self._checks.notices(now_s, self._rate_hz))
        if self._few_samples and not self._progress.regions:  # A count of the job's own needs no samples.
            self._channel.queue(messages.Noticed(Notice("sampling", self._few_samples)))
        self._report(now_s)

    def close(self) -> None:
        self._progress.close()

    def _wait(self, wake_fds: Sequence[int], period_s: float) -> list[Event]:
        tracker = self._rank.tracker
        is_polled = self._marked_work > 0 or tracker.reads_instructions
        if is_polled or not tracker.is_settled:  # Polled work has one window for each look.
            period_s = BEAT_S
        longest_s = min(until_beat_s(time.time(), period_s), 0.1 if self._lowest_rate_hz else period_s)
        if is_polled or not (tracker.is_settled and self._sampler.wakes_on_samples and tracker.position):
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
            elif isinstance(event, SamplingNotice) and event.kind == "few samples":
                self._few_samples = self._few_samples or event.line
            elif isinstance(event, SamplingNotice) and event.kind not in self._noticed:
                self._noticed.add(event.kind)
                self._channel.queue(messages.Noticed(Notice("sampling", event.line)))
            self._rank.feed(event)
            if isinstance(event, Sample) and (event.pid, event.tid) == self._rank.lead:
                self._activity.add(event)
                self._sampled_s = event.time_s

    def _read_counts(self, pid: int, tid: int) -> None:
        """Progress marks come first, since the program knows best what its work is."""
        tracker = self._rank.tracker
        if progress := self._sampler.progress(pid):
            tracker.progress(progress.total, progress.time_s)
            self._marked_work = progress.total
            self._progress.stop_following_loops()
        elif interpreter := self._sampler.interpreter(pid):
            thread = PythonThread(interpreter, pid, tid)
            self._progress.follow_loops(thread, self._rank, self._sampler.has_marks(pid))
        if tracker.reads_instructions and (reading := self._native.instructions(tid)):
            tracker.instructions(reading, time.monotonic())

    def _report(self, now_s: float) -> None:
        rank = self._rank
        self._reported_s, cpu_s = now_s, time.process_time()
        stacks = [(call.path, time_s) for call, time_s in rank.take_profile().items()]
        self.functions.update(path[-1] for path, _ in stacks if path)
        interrupted_s = rank.hits * self._native.hit_cost_s if rank.hits else 0.0
        queued_s = self._queued.take_s(rank.lead[0], rank.threads | {rank.lead[1]}) if rank.lead else None
        costs = messages.Costs(rank.sampled_s, cpu_s, interrupted_s, queued_s)
        totals = self._progress.totals | ({PROGRESS_MARK: self._marked_work} if self._marked_work else {})
        new_functions = dict(rank.python_functions.items() - self._told_functions.items())
        self._told_functions |= new_functions
        activity = self._activity.take()
        self._channel.queue(
            messages.Sampled(
                stacks,
                self.regions,
                costs,
                activity,
                new_functions,
                totals,
                self._progress.loop_units,
            )
        )
        if self._rate:
            self._rate.keep_in_budget(now_s, cpu_s)

    def _check_binding(self) -> None:
        """MPI and OpenMP runtimes bind their threads after the start."""
        if not self._rank.lead:
            return
        tids = self._rank.threads
        if len(tids) > 1:  # Only a few workers are sampled at a time, so any of them stands for all.
            tids.update(thread_ids(self._rank.lead[0]))
        cpus = bound_cpus(tids)
        tids.clear()
        if cpus and cpus != self._cpus:
            self._cpus = cpus
            self._channel.queue(RankSeen(self._number, cpus, self._number))
