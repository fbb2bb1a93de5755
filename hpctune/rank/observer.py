"""The watcher's round: take the sampler's events, re-arm the probes, and queue the news for the agent."""

import contextlib
import os
import time
from collections.abc import Sequence

from hpctune.config.run_options import RunOptions
from hpctune.model import events
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.tap import Tap
from hpctune.regions.rank import RankTracker
from hpctune.regions.tracker import RegionChange
from hpctune.regions.work import HitRates
from hpctune.sampling.annotating import AnnotatingSampler
from hpctune.sampling.sampler import Sampler
from hpctune.slurm.placement import Placement

WINDOW_S = 0.5
PROFILE_S = 4.0
RANKS_AT_FULL_PACE = 32  # with more on a node, windows and profiles come less often, to spare the agent
# A hit costs the job some 15 µs with perf events and 200 µs with ptrace.
HIT_RATES = {"perf": HitRates(preferred_hz=200, highest_hz=400), "ptrace": HitRates(20, 100)}
CPU_BUDGET_SHARE = 0.004  # of a core, for the watcher
MIN_RATE_HZ = 12.5
PTRACE_RATE_HZ = 20.0  # each of its samples stops the thread
NAMING_S = 0.3
SEARCH_S = 60.0


class Observer:
    def __init__(
        self,
        sampler: Sampler,
        channel: messages.Channel[messages.Farewell],
        options: RunOptions,
        placement: Placement,
        rendezvous: Rendezvous,
        rate_hz: float,
    ) -> None:
        self._sampler = AnnotatingSampler(sampler)
        self._channel, self._number = channel, placement.rank
        pace = max(1.0, (placement.local_size or 1) / RANKS_AT_FULL_PACE)
        self._rank = RankTracker(sampler.probe_slots, WINDOW_S * pace, HIT_RATES[sampler.name])
        self._tap = Tap(rendezvous.tap_socket, placement.rank) if options.virtual_node else None
        self._full_rate_hz = self._rate_hz = rate_hz
        if sampler.name == "ptrace" and options.sample_rate is None:
            self._full_rate_hz = self._rate_hz = PTRACE_RATE_HZ
            sampler.set_rate(PTRACE_RATE_HZ)
        self._may_slow_down = options.sample_rate is None
        self._profile_s = PROFILE_S * pace
        self._reported_s = time.monotonic()
        self._reported_cpu_s: float | None = None
        self._queued_s: dict[tuple[int, int], float] = {}
        self._named = False
        self._has_instructions: bool | None = None
        self._cpus = os.sched_getaffinity(0)

    def look(self, wake_fds: Sequence[int]) -> None:
        rank, tracker = self._rank, self._rank.tracker
        timeout_s = tracker.timeout_s(time.monotonic())
        for event in self._sampler.wait(min(timeout_s, 0.1) if self._tap else timeout_s, wake_fds):
            rank.feed(event)
        now_s = time.monotonic()
        if rank.lead:
            pid, tid = rank.lead
            if progress := self._sampler.progress(pid):
                tracker.progress(progress.total, progress.time_s)
            if self._has_instructions is None:
                self._has_instructions = self._sampler.instructions(tid) is not None
            if tracker.reads_instructions and (total := self._sampler.instructions(tid)) is not None:
                tracker.instructions(total, now_s)
            if not self._named and rank.lead_time_s > NAMING_S:
                self._name_program(pid)
            self._pass_news()
            if self._tap and tracker.position:
                self._tap.tell(pid, tid, tracker.position.calls[-1].path)
            tracker.review(now_s, has_instructions=self._has_instructions)
            self._sampler.arm(pid, tid, tracker.probes(now_s))
        if now_s - self._reported_s > self._profile_s:
            self._keep_in_budget(now_s)
            self._report(now_s)
            self._check_binding()

    def finish(self) -> None:
        for event in self._sampler.wait(0, ()):
            self._rank.feed(event)
        self._rank.tracker.review(float("inf"), has_instructions=False)
        self._pass_news()
        self._report(time.monotonic())

    def _pass_news(self) -> None:
        news = self._rank.tracker.take_events()
        for index, item in enumerate(news):
            if not isinstance(item, RegionChange):
                self._channel.queue(events.Window(self._number, item.region.path, *item[1:]))
            # The instant between one region's return and the next one's entry is not worth a setting.
            elif item.region or not any(isinstance(later, RegionChange) for later in news[index + 1 :]):
                self._channel.queue(
                    events.RegionEntered(self._number, item.time_s, item.region.path if item.region else None)
                )
        if news:
            with contextlib.suppress(OSError):  # the watcher's own flush reports it
                self._channel.flush()

    def _name_program(self, pid: int) -> None:
        self._named = True
        name = "program"
        with contextlib.suppress(OSError):
            name = os.path.basename(os.readlink(b"/proc/%d/exe" % pid)).decode(errors="replace")
        self._channel.queue(messages.Program(self._sampler.build_id(pid) or name, name))
        self._check_binding()

    def _report(self, now_s: float) -> None:
        rank = self._rank
        self._reported_s, self._reported_cpu_s = now_s, self._cpu_s()
        stacks = [(call.path, time_s) for call, time_s in rank.take_profile().items()]
        regions = [call.path for call in rank.tracker.regions]
        # Under ptrace, the cost of a hit is mostly the tracer's CPU time, which is counted already.
        interrupted_s = max(0.0, rank.hits * self._sampler.hit_cost_s - self._sampler.helper_cpu_s())
        costs = messages.Costs(rank.sampled_s, self._reported_cpu_s, interrupted_s, self._take_queued_s())
        self._channel.queue(messages.Sampled(stacks, regions, costs))

    def _cpu_s(self) -> float:
        return time.process_time() + self._sampler.helper_cpu_s()

    def _take_queued_s(self) -> float | None:
        """How long the scheduler kept the leading thread waiting since this was last asked."""
        if self._rank.lead is None or len(self._rank.threads) > 1:
            return None
        with (
            contextlib.suppress(OSError),
            open("/proc/{}/task/{}/schedstat".format(*self._rank.lead)) as file,
        ):
            before_s = self._queued_s.get(self._rank.lead, 0.0)
            self._queued_s = {self._rank.lead: int(file.read().split()[1]) / 1e9}
            return self._queued_s[self._rank.lead] - before_s
        return None

    def _keep_in_budget(self, now_s: float) -> None:
        """The first period is left out, since it holds the loading of symbols."""
        if not self._may_slow_down or self._reported_cpu_s is None:
            return
        share = (self._cpu_s() - self._reported_cpu_s) / (now_s - self._reported_s)
        # The first region needs every sample to be seen at all.
        tracker = self._rank.tracker
        searching = not tracker.regions and self._rank.lead_time_s < SEARCH_S
        floor_hz = self._full_rate_hz if searching else max(MIN_RATE_HZ, tracker.needed_rate_hz)
        factor = 0.5 if share > CPU_BUDGET_SHARE else 2.0 if share < CPU_BUDGET_SHARE / 2.5 else 1.0
        rate_hz = min(self._full_rate_hz, max(floor_hz, self._rate_hz * factor))
        if rate_hz != self._rate_hz:
            self._rate_hz = rate_hz
            self._sampler.set_rate(rate_hz)

    def _check_binding(self) -> None:
        """MPI and OpenMP runtimes bind their threads after the start."""
        cpus: set[int] = set()
        if self._rank.lead and len(self._rank.threads) > 1:  # only a few workers are sampled at a time
            with contextlib.suppress(OSError):
                self._rank.threads.update(map(int, os.listdir(f"/proc/{self._rank.lead[0]}/task")))
        for tid in self._rank.threads:
            with contextlib.suppress(OSError):
                cpus |= os.sched_getaffinity(tid)
        self._rank.threads.clear()
        if cpus and cpus != self._cpus:
            self._cpus = cpus
            self._channel.queue(events.RankSeen(self._number, frozenset(cpus), self._number))
