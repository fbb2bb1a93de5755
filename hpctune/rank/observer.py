"""The watcher's look at its rank: take the sampler's events, re-arm the probes, and tell the agent."""

import contextlib
import math
import os
import time
from collections.abc import Sequence

from hpctune.model.events import RankSeen, RegionEntered, Window
from hpctune.model.notices import Notice
from hpctune.model.plan import BEAT_S
from hpctune.model.settings import CallPath
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import say
from hpctune.protocol.tap import Tap
from hpctune.rank.progress import JobProgress
from hpctune.rank.watched_rank import WatchedRank
from hpctune.regions.activity import ActivityLog
from hpctune.regions.rank import RankTracker
from hpctune.regions.rate_control import RateControl
from hpctune.regions.tracker import RegionChange
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.checks import SampleChecks
from hpctune.sampling.progress.follower import Counted, Moved
from hpctune.sampling.progress.loop_choice import SampleFacts
from hpctune.sampling.progress.loops import PythonThread
from hpctune.sampling.sampler import Event, Sample, Sampler, SamplingNotice
from hpctune.sampling.threads import read_proc_file, read_task_file, thread_ids

WINDOW_S = 0.1
BEFORE_BEAT_S = 0.02  # so that the agent has a beat's windows when it decides
PROFILE_S = 4.0
WATCHERS_AT_FULL_PACE = 32  # with more on a node, windows and profiles come less often, to spare the agent
MAX_HIT_RATE_HZ = 400  # a hit costs the job some 15 µs
PTRACE_RATE_HZ = 20.0  # each of its samples stops the thread
VIRTUAL_PROFILE_RATE_HZ = 12.5  # the virtual node learns from the samples which function runs
MAX_THREADS = 4096
# A job with less than this share of its time in windows at this age is told what would help.
ADVICE_S, MEASURED_SHARE = 25.0, 0.1
SHORTEST_ADVISED_S = 10.0
POLLING_SHARE, ALONE_SHARE, GPU_SHARE = 0.1, 0.8, 0.1  # of the latest samples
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
        self._rank = RankTracker(sampler.probe_slots, WINDOW_S * pace, MAX_HIT_RATE_HZ, _may_lead)
        self._progress = JobProgress(rank, pace)
        self._started_s = self._moved_s = now_s
        self._measured_s = 0.0
        self._needs_work = options.policy not in ("monitor", "static") or bool(options.progress)
        self._advice_due_s = now_s + ADVICE_S if self._needs_work else math.inf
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
        self._queued_s: dict[int, float] = {}
        self._has_checked_binding = self._has_progress = False
        self._noticed: set[str] = set()
        self._told_functions: dict[str, bool] = {}
        self._work_totals: dict[str, float] = {}
        self._cpus = os.sched_getaffinity(0)
        self.modules = sampler.modules
        self.functions: set[str] = set()  # in which the rank has been sampled

    @property
    def regions(self) -> list[CallPath]:
        return list({call.path for call in self._rank.tracker.regions} | self._progress.regions)

    @property
    def path(self) -> CallPath:
        position = self._rank.tracker.position
        return position.calls[-1].path if position else ()

    @property
    def leading_process(self) -> tuple[int, float] | None:
        """Its id, and the CPU time that it has used since it took the lead."""
        return (self._rank.lead[0], self._rank.lead_time_s) if self._rank.lead else None

    def look(self, wake_fds: Sequence[int], period_s: float = BEAT_S) -> None:
        """`period_s` is the time between beats, for which a settled rank may be left alone."""
        rank, tracker = self._rank, self._rank.tracker
        self._feed(self._wait((*wake_fds, self._progress.wake_fd), period_s))
        now_s = time.monotonic()
        self._pass_progress(now_s)
        if rank.lead:
            pid, tid = rank.lead
            if progress := self._sampler.progress(pid):
                tracker.progress(progress.total, progress.time_s)
                self._has_progress = True
                self._work_totals["progress mark"] = progress.total
            if tracker.reads_instructions and (reading := self._native.instructions(tid)):
                tracker.instructions(reading, time.monotonic())
            self._follow_loops(pid, tid)
            if not self._has_checked_binding and rank.lead_time_s > FIRST_BINDING_CHECK_S:
                self._has_checked_binding = True
                self._check_binding()
            self._pass_events()
            if self._tap and tracker.position:
                self._tap.tell(pid, tid, self.path)
            tracker.review(now_s, has_instructions=self._native.counts_instructions)
            self._sampler.arm(pid, tid, tracker.probes())
        if now_s >= self._advice_due_s:
            self._advise(now_s)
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
        self._pass_progress(now_s, is_last=True)
        self._rank.tracker.review_regions(now_s)
        self._pass_events()
        age_s = now_s - self._started_s
        is_unmeasured = (
            self._needs_work and age_s > SHORTEST_ADVISED_S and self._measured_s < MEASURED_SHARE * age_s
        )
        if is_unmeasured and (line := self._progress.advice()):
            self._channel.queue(messages.Noticed(Notice("sampling", line)))
        self._feed(self._checks.notices(now_s, self._rate_hz))
        self._report(now_s)

    def close(self) -> None:
        self._progress.close()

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

    def _follow_loops(self, pid: int, tid: int) -> None:
        if self._has_progress:  # The program's own marks know best.
            self._progress.stop_following_loops()
        elif interpreter := self._sampler.interpreter(pid):
            share = self._rank.recent_share
            facts = SampleFacts(
                is_measured=self._rank.tracker.is_measured,
                has_marks=self._sampler.has_marks(pid),
                uses_gpu=share("waits for gpu") > GPU_SHARE,
                polls=share("polls") > POLLING_SHARE,
                works_alone=share("works") > ALONE_SHARE,
            )
            self._progress.follow_loops(PythonThread(interpreter, pid, tid), facts)

    def _pass_progress(self, now_s: float, is_last: bool = False) -> None:
        tracker, events = self._rank.tracker, self._progress.take_events()
        for event in events:
            if isinstance(event, Counted):
                wait_share = self._rank.recent_share("waits") / max(
                    0.1, 1 - self._rank.recent_share("another thread")
                )
                self._send_window(Window(self._number, event.region, event.unit, *event.stretch, wait_share))
            elif not isinstance(event, Moved):
                self._channel.queue(messages.Noticed(Notice("sampling", event.line)))
                if not is_last:
                    self._say(event.line)
            elif event.region:
                tracker.pause(now_s)
                tracker.take_events()  # They are of the time that the count now covers.
                self._enter(event.time_s, event.region)
            elif not is_last:
                tracker.resume(now_s)
                self._enter(event.time_s, None)

    def _send_window(self, window: Window) -> None:
        self._measured_s += window.end_s - window.start_s
        self._channel.queue(window)

    def _enter(self, time_s: float, region: CallPath | None) -> None:
        self._moved_s = max(self._moved_s, time_s)
        self._channel.queue(RegionEntered(self._number, self._moved_s, region))

    def _pass_events(self) -> None:
        events = self._rank.tracker.take_events()
        for index, event in enumerate(events):
            if not isinstance(event, RegionChange):
                self._send_window(Window(self._number, event.region.path, *event[1:]))
            # The instant between one region's return and the next one's entry is not worth a setting.
            elif event.region or not any(isinstance(later, RegionChange) for later in events[index + 1 :]):
                self._enter(event.time_s, event.region.path if event.region else None)
        if events:
            with contextlib.suppress(OSError):  # the watcher's own flush reports it
                self._channel.flush()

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
            messages.Sampled(
                stacks,
                self.regions,
                costs,
                activity,
                new_functions,
                self._work_totals | self._progress.totals,
            )
        )
        if self._rate:
            self._rate.keep_in_budget(now_s, cpu_s)

    def _advise(self, now_s: float) -> None:
        """Says at once what would let the job be tuned, as its user may be waiting to see."""
        self._advice_due_s = math.inf
        if (
            self._measured_s < MEASURED_SHARE * ADVICE_S
            and not self._progress.region
            and (line := self._progress.advice())
        ):
            self._say(line)

    def _say(self, line: str) -> None:
        if self._number == 0:
            say(line)

    def _take_queued_s(self) -> float | None:
        """How long the scheduler has kept the leading process's threads waiting since this was last asked."""
        if self._rank.lead is None:
            return None
        pid = self._rank.lead[0]
        tids = self._rank.threads.intersection(thread_ids(pid)) | {self._rank.lead[1]}
        schedules = {tid: read_task_file(pid, tid, "schedstat").split() for tid in tids}
        queued_s = {tid: int(fields[1]) / 1e9 for tid, fields in schedules.items() if fields}
        if not queued_s:
            return None
        waited_s = sum(total_s - self._queued_s.get(tid, 0.0) for tid, total_s in queued_s.items())
        self._queued_s = queued_s if len(self._queued_s) > MAX_THREADS else self._queued_s | queued_s
        return waited_s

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


def _may_lead(pid: int) -> bool:
    """The workers of PyTorch's DataLoader may be busier than the process that trains."""
    return not read_proc_file(f"{pid}/comm").startswith(b"pt_data_worker")
