"""One run on one node: it hands the watchers' messages to the parts of the agent, from start to finish."""

import contextlib
import os
import shlex
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from hpctune.agent import setup
from hpctune.agent.claims import leave_claim
from hpctune.agent.driver import Driver
from hpctune.agent.learning import LearningSaver
from hpctune.agent.notice_log import NoticeLog
from hpctune.agent.power_cap import CapSource
from hpctune.agent.ranks import NodeRanks
from hpctune.agent.recorder import Recorder, in_background
from hpctune.agent.run_record import RunRecord
from hpctune.hardware.allocation import job_site
from hpctune.hardware.roots import Roots, cpu_model
from hpctune.model import events
from hpctune.model.notices import Notice
from hpctune.model.settings import Grid
from hpctune.policies.policy import Policy
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.store.records import NodeRecord, VirtualAccount
from hpctune.store.run_folder.home import make_private

if TYPE_CHECKING:
    from hpctune.agent.per_step import StepWatch
    from hpctune.protocol.peers import Peers

EARLY_END = (
    "rank {} ended well before the others on its node, which go on untuned: "
    "use --observe all for ranks that end at different times."
)
NEVER_READY = "not tuning: the job ended before hpctune was ready: check the node's load and disks."
OWN_LAUNCH = (
    "the program starts srun by itself, so only this node is measured: "
    "put `hpctune run --` on that launch line instead."
)
STEP_LIMIT_S = 8.0
SLOW_START_S = 10.0
# The watchers report their costs in clusters, so the core is told of them at most this often.
COSTS_PERIOD_S = 2.0


class StandIn(Protocol):
    """Modelled hardware, for a user who asks for the virtual node."""

    roots: Roots
    cpu_model: str

    def taken_s(self, rank: int) -> float: ...

    def stop(self) -> VirtualAccount | None: ...


StartStandIn = Callable[[Path, Path, str, bool], StandIn]


def _watch_step(roots: Roots, hello: messages.Hello) -> "StepWatch":
    from hpctune.agent.per_step import StepWatch  # It needs numpy.

    watch = StepWatch(roots, hello.options, hello.cpus)
    watch.look()
    return watch


class NodeRun:
    def __init__(self, hello: messages.Hello, rendezvous: Rendezvous, start_stand_in: StartStandIn) -> None:
        self.placement, self.folder = hello.placement, Path(os.fsdecode(hello.folder))
        self.log, self.ranks = NoticeLog(self.placement.node), NodeRanks(self.placement.node_index)
        self.notify = self.log.add
        self._start_s = self._left_s = self._costs_s = hello.time_s
        self._events: list[events.Event] = []  # that the control core has yet to hear of
        self._program: messages.Program | None = None
        self._has_policy = self._has_flushed = self._is_stopping = False
        self._is_central = hello.is_central

        options, self._virtual = hello.options, None
        if options.virtual_node:
            self._virtual = start_stand_in(
                rendezvous.folder, rendezvous.tap_socket, options.virtual_profile, options.virtual_gpu
            )
        roots = self._roots = self._virtual.roots if self._virtual else Roots.from_environ()
        self._cpu_model = self._virtual.cpu_model if self._virtual else cpu_model()
        power = self.power = setup.open_power_log(options, roots, self._start_s, self.notify)
        options = self.options = setup.within_site_bound(options, roots, self.notify)
        cap = CapSource(options, roots)
        knobs = setup.knobs_or_notice(
            options, roots, power.meters, self.placement.job_id, self.notify, is_capped=cap.watts is not None
        )
        self.driver = Driver(knobs, power, self._start_s, self.notify, cap)

        hello = replace(hello, options=options)
        self._record = RunRecord(hello, self._cpu_model, self.ranks, power, self.driver, self.log)
        self._recorder = Recorder(self.folder, self.notify, hello.is_central)
        self._learning = LearningSaver(self.driver, self._cpu_model, self.notify, is_named=bool(options.case))
        is_per_step = options.policy == "per-step" and self.placement.node_index == 0
        self._step = in_background(lambda: _watch_step(roots, hello)) if is_per_step else None

    def join(self, hello: messages.Hello) -> None:
        rank = hello.placement.rank
        self.ranks.add(rank, hello.placement.local_rank, hello.time_s)
        self.ranks.observed.add(rank)
        if hello.has_wrapper:
            self.ranks.wrapped.add(rank)
        self._events.append(events.RankSeen(rank, hello.cpus, rank))
        self._start_policy()

    def leave(self, rank: int, exit_status: int | None) -> None:
        self._left_s = time.monotonic()
        if rank in self.ranks.wrapped:  # A follower's own watcher knows no status.
            self.ranks.end_wrapper(rank, exit_status)
        self._events += map(events.RankLeft, self.ranks.with_followers(rank))

    def lose_wrapper(self, rank: int, exit_status: int | None) -> list[str]:
        """Gives the lines that it prints. Slurm may now end the agent with no notice, so tuning ends."""
        self.ranks.end_wrapper(rank, exit_status)
        self._events.append(events.RankLeft(rank))
        if self.ranks.wrapped:
            return []
        ends_tuning_early = self.driver.core.holds_knobs and exit_status == 0
        notice = Notice("stopped", EARLY_END.format(rank)) if ends_tuning_early else None
        lines = [notice.line] if notice else []
        self.settle()
        self.release(notice)
        self.flush()
        if 0 in self.ranks.joined_s:
            lines.append(f"details: hpctune report {shlex.quote(str(self.folder))}")
        return [] if self.options.quiet or self.is_brief else lines

    def take(self, rank: int, message: messages.FromWatcher) -> None:
        ends = self.ranks.ends
        match message:
            case messages.Sampled():
                self._take_samples(rank, message)
            case messages.Followed():
                self._take_followers(rank, message)
            case messages.Program():
                if not self._program or message.build_id in self._program.script_ids:
                    self._program = message
                self._start_policy()
            case messages.Noticed():
                self.notify(message.notice, message.was_said)
            case messages.LaunchesByItself():
                self._record.lacks_nodes = True
                self.notify(Notice("other", OWN_LAUNCH))
            case messages.FollowersEnded():
                ends.without_status += message.without_status
                for exit_status in message.exit_statuses:
                    ends.add(exit_status)
            case messages.Cancelled():
                ends.interrupted = True
            case messages.Stopping() if not self._is_stopping:
                ends.interrupted = self._is_stopping = True
                if self.driver.core.holds_knobs:
                    self.release()
                self.flush()
            case _ if isinstance(message, events.FromRank):
                self._events.append(message)

    def _take_samples(self, rank: int, message: messages.Sampled) -> None:
        now_s, costs = time.monotonic(), self._record.costs
        ranks = self.ranks.with_followers(rank)
        simulated_s = sum(map(self._virtual.taken_s, ranks)) if self._virtual else 0.0
        self._record.profile.add(rank, message)
        costs.add(rank, message.costs, time.process_time(), now_s - self.ranks.joined_s[rank], simulated_s)
        if now_s - self._costs_s > COSTS_PERIOD_S:
            self._costs_s = now_s
            self._events.append(costs.take_news())

    def _take_followers(self, rank: int, message: messages.Followed) -> None:
        for follower, local_rank in message.joined:
            self.ranks.add_follower(rank, follower, local_rank, time.monotonic())
        if message.visited is not None:
            self.ranks.observed.add(message.visited)
        self._record.profile.add_stacks(message.stacks)
        self._record.costs.add_followers(rank, len(message.joined), message.queued_s)
        self._start_policy()

    def suspend(self, since_s: float) -> None:
        self._events.insert(0, events.Suspended(since_s))

    def settle(self, beat_s: float | None = None) -> None:
        """Once for all the messages that came together."""
        pending, self._events, now_s = self._events, [], time.monotonic()
        if pending or beat_s or now_s >= self.driver.next_switch_s or self.driver.is_starting:
            self.driver.tell(pending, now_s, beat_s)

    def release(self, notice: Notice | None = None) -> None:
        self.driver.stop(time.monotonic(), notice)

    def flush(self) -> None:
        if not self.driver.core.holds_knobs:
            self.driver.restore()
        if self._step and self._step.done() and not self._step.exception():
            self._step.result().look()
        if not self.is_brief:
            self._has_flushed = True
            self._recorder.flush(
                self._record.as_of_now(self._program), self.power.take_rows(), self.driver.take_rows()
            )

    @property
    def is_brief(self) -> bool:
        """Whether it is yet to last for long enough to leave anything behind."""
        return time.monotonic() - self._start_s < self.options.min_runtime

    def finish(self) -> tuple[NodeRecord, list[Future[None]]]:
        """Restores the node first. Gives the final record, and the writes still under way."""
        self._events.append(self._record.costs.take_news())
        self.power.sample(time.monotonic())
        self.settle()
        is_late = self.options.sets_clocks_at_once or self._left_s - self._start_s > SLOW_START_S
        if is_late and self.driver.is_starting and not self.driver.peers:
            self.notify(Notice("not-tuning", NEVER_READY))
        self.release()
        record = self._record.as_of_now(self._program)
        record.finished, record.exit_status = True, self.ranks.ends.exit_status
        record.runtime_s = self._left_s - self._start_s
        record.virtual = self._virtual.stop() if self._virtual else None
        self.power.meters.close()
        if self.driver.peers:
            self.driver.peers.close()
        if record.runtime_s < self.options.min_runtime and not self._has_flushed:
            return record, [in_background(self._leave_nothing)] if self.driver.peers else []
        if step := self._step:
            with contextlib.suppress(Exception):  # The record goes without the remark.
                remark = in_background(lambda: step.result().conclude(record)).result(STEP_LIMIT_S)
                record.outcome = replace(record.outcome, remark=remark)
        self._recorder.flush(record, self.power.take_rows(), self.driver.take_rows())
        return record, [
            self._recorder.done,
            self.save_learned(record),
            in_background(lambda: leave_claim(self._roots, record)),
        ]

    def _leave_nothing(self) -> None:
        """The nodes met in the folder. The last to go finds it empty."""
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def save_learned(self, final: NodeRecord | None = None) -> Future[None]:
        return self._learning.save(self._program, final)

    def _start_policy(self) -> None:
        """Once, as soon as all that it needs is known."""
        options, program, number = self.options, self._program, self.ranks.node_number
        has_peers = options.policy == "guarded" and self.placement.node_count != 1
        is_known = (program or options.sets_clocks_at_once) and not (has_peers and number is None)
        if self._has_policy or not is_known:
            return
        self._has_policy = True

        def make_policy(grid: Grid) -> Policy:
            return setup.policy_for(options, grid, number == 0, program, self._cpu_model, self.notify)

        def find_peers() -> "Peers | None":
            if not has_peers or number is None:
                return None
            from hpctune.protocol.peers import Peers

            if self._is_central:
                with contextlib.suppress(OSError):  # The recorder reports it.
                    make_private(self.folder.parent)
            return Peers(self.folder, self.placement, number, job_site(self._roots))

        if self.driver.core.holds_knobs:
            self.driver.start(make_policy, find_peers)
