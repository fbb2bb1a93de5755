"""One run on one node: takes the watchers' messages, and keeps the node's record."""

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
from hpctune.agent.claims import leave_claim, owner_of_job
from hpctune.agent.costs import OwnCosts
from hpctune.agent.driver import Driver
from hpctune.agent.ending import RankEnds
from hpctune.agent.power_cap import CapSource
from hpctune.agent.power_log import PowerLog
from hpctune.agent.profile import NodeProfile
from hpctune.agent.recorder import Recorder, in_background
from hpctune.config.site import read_site
from hpctune.hardware.allocation import job_site
from hpctune.hardware.holding import HeldKnobs
from hpctune.hardware.meters import open_meters
from hpctune.hardware.roots import Roots, cpu_model
from hpctune.model import events
from hpctune.model.account import job_saving
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.store import learned
from hpctune.store.records import NodeRecord, VirtualAccount
from hpctune.store.run_folder.home import make_private

if TYPE_CHECKING:
    from hpctune.agent.per_step import StepWatch
    from hpctune.protocol.peers import Peers

MAX_NOTICES = 20
EARLY_END = (
    "rank {} ended well before the others on its node, which go on untuned: "
    "use --observe all for ranks that end at different times."
)
NEVER_READY = "not tuning: the job ended before hpctune was ready: check the node's load and disks."
OWN_LAUNCH = (
    "the program starts srun by itself, so only this node is measured: "
    "put `hpctune run --` on that launch line instead."
)
NO_RIGHTS_NEEDED = " `hpctune run --policy per-step -- srun ...` needs no rights."
STEP_LIMIT_S = 8.0
SLOW_START_S = 10.0
COSTS_S = 2.0  # at least, between two reports of them to the core: the watchers' own come in clusters


class StandIn(Protocol):
    """Modelled hardware, for a user who asks for the virtual node."""

    roots: Roots
    cpu_model: str

    def taken_s(self, rank: int) -> float: ...

    def stop(self) -> VirtualAccount | None: ...


StartStandIn = Callable[[Path, Path, str, bool], StandIn]


def _watch_step(roots: Roots, hello: messages.Hello) -> "StepWatch":
    from hpctune.agent.per_step import StepWatch  # it needs numpy

    watch = StepWatch(roots, hello.options, hello.cpus)
    watch.look()
    return watch


class NodeRun:
    def __init__(self, hello: messages.Hello, rendezvous: Rendezvous, start_stand_in: StartStandIn) -> None:
        self.placement, self.options = hello.placement, hello.options
        self.folder = Path(os.fsdecode(hello.folder))
        self.notices: list[Notice] = []
        self.alerts: list[str] = []  # Lines that are still to be printed while the job runs.
        self.joined_s: dict[int, float] = {}  # by rank
        self._observed: set[int] = set()
        self._wrapped: set[int] = set()
        self._followers: dict[int, list[int]] = {}  # by their watcher's rank
        self.wall_offset_s = time.time() - time.monotonic()
        self._start_s = self._left_s = self._costs_s = hello.time_s
        self._news: list[events.Event] = []
        self._number = self.placement.node_index
        self._program: messages.Program | None = None
        self._has_policy = self._has_flushed = self._is_stopping = self._lacks_nodes = False
        self._profile, self._costs = NodeProfile(), OwnCosts()
        self._ends = RankEnds()
        self._learning_id = learned.new_run_id()
        self._saving: Future[None] | None = None
        self._virtual = None
        if self.options.virtual_node:
            self._virtual = start_stand_in(
                rendezvous.folder,
                rendezvous.tap_socket,
                self.options.virtual_profile,
                self.options.virtual_gpu,
            )
        roots = self._roots = self._virtual.roots if self._virtual else Roots.from_environ()
        self._power = PowerLog(open_meters(roots, self.notify), self.options.power_offset, self._start_s)
        if roots.is_simulated and not self._virtual and self._power.meters.domains:
            line = f"HPCTUNE_SYSFS_ROOT is set, so power comes from {roots.sysfs}, not from /sys."
            self.notify(Notice("other", line))
        self._power.sample(time.monotonic())
        cap = CapSource(self.options, roots)
        knobs = self._take_knobs(is_capped=cap.watts is not None)
        self.driver = Driver(knobs, self._power, self._start_s, self.notify, cap)
        self._recorder, self._is_central = (
            Recorder(self.folder, self.notify, hello.is_central),
            hello.is_central,
        )
        is_per_step = self.options.policy == "per-step" and self._number == 0
        self._step = in_background(lambda: _watch_step(roots, hello)) if is_per_step else None
        self._constant = NodeRecord(
            run_id=self.placement.run_id,
            job_id=self.placement.job_id,
            **owner_of_job(),
            node=self.placement.node,
            rank_count=self.placement.size,
            local_rank_count=self.placement.local_size,
            node_list=self.placement.node_list,
            command=hello.command,
            cpu_model=self._virtual.cpu_model if self._virtual else cpu_model(),
            policy=self.options.policy,
            tuned=self.driver.core.holds_knobs,
            max_slowdown_percent=self.options.max_slowdown,
            sampler=hello.sampler,
            simulated=self._virtual is not None,
            started_unix_s=self._start_s + self.wall_offset_s,
            grid=self.driver.grid.fields(),
        )

    def notify(self, notice: Notice) -> None:
        notice = notice._replace(line=notice.line.encode(errors="replace").decode())
        if notice not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(notice)
            if notice.kind == "power-cap":
                self.alerts.append(f"{self.placement.node}: {notice.line}")

    def join(self, hello: messages.Hello) -> None:
        rank = hello.placement.rank
        self._observed.add(rank)
        self._wrapped |= {rank} if hello.has_wrapper else set()
        self._news.append(events.RankSeen(rank, hello.cpus, rank))
        self._count_in(rank, hello.placement.local_rank, hello.time_s)

    def _count_in(self, rank: int, local_rank: int, time_s: float) -> None:
        self.joined_s[rank] = time_s
        # Where the launcher does not number the nodes, each goes by its first rank, whenever that joins.
        if self._number is None and local_rank == 0:
            self._number = rank
        self._make_policy()

    def leave(self, rank: int, exit_status: int | None) -> None:
        self._left_s = time.monotonic()
        if rank in self._wrapped:  # a follower's own watcher knows no status
            self._ends.add(exit_status)
        self._news += map(events.RankLeft, (rank, *self._followers.get(rank, ())))
        self._wrapped.discard(rank)

    def lose_wrapper(self, rank: int, exit_status: int | None) -> list[str]:
        """Gives the lines that it prints. Slurm may now end the agent with no notice, so tuning ends."""
        self._ends.add(exit_status)
        self._wrapped.discard(rank)
        self._news.append(events.RankLeft(rank))
        if self._wrapped:
            return []
        notice = Notice("stopped", EARLY_END.format(rank))
        lines = [notice.line] * (self.driver.core.holds_knobs and exit_status == 0)
        self.settle()
        self.release(notice if lines else None)
        self.flush()
        lines += [f"details: hpctune report {shlex.quote(str(self.folder))}"] * (0 in self.joined_s)
        return [] if self.options.quiet or self.is_brief else lines

    def take(self, rank: int, message: messages.FromWatcher) -> None:
        match message:
            case messages.Sampled():
                now_s, ranks = time.monotonic(), (rank, *self._followers.get(rank, ()))
                simulated_s = sum(map(self._virtual.taken_s, ranks)) if self._virtual else 0.0
                self._profile.add(rank, message)
                self._costs.add(
                    rank, message.costs, time.process_time(), now_s - self.joined_s[rank], simulated_s
                )
                if now_s - self._costs_s > COSTS_S:
                    self._costs_s = now_s
                    self._news.append(self._costs.take_news())
            case messages.Followed():
                for follower, local_rank in message.joined:
                    self._followers.setdefault(rank, []).append(follower)
                    self._count_in(follower, local_rank, time.monotonic())
                self._observed |= set() if message.visited is None else {message.visited}
                self._profile.add_stacks(message.stacks)
                self._costs.add_followers(rank, len(message.joined), message.queued_s)
            case messages.Program():
                if not self._program or message.build_id in self._program.script_ids:
                    self._program = message
                self._make_policy()
            case messages.Noticed():
                self.notify(message.notice)
            case messages.LaunchesByItself():
                self._lacks_nodes = True
                self.notify(Notice("other", OWN_LAUNCH))
            case messages.FollowersEnded():
                self._ends.without_status += message.without_status
                for exit_status in message.exit_statuses:
                    self._ends.add(exit_status)
            case messages.Cancelled():
                self._ends.interrupted = True
            case messages.Stopping() if not self._is_stopping:
                self._ends.interrupted = self._is_stopping = True
                if self.driver.core.holds_knobs:
                    self.release()
                self.flush()
            case _ if isinstance(message, events.FromRank):
                self._news.append(message)

    def suspend(self, since_s: float) -> None:
        self._news.insert(0, events.Suspended(since_s))

    def settle(self, beat_s: float | None = None) -> None:
        """Once for all the messages that came together."""
        news, self._news, now_s = self._news, [], time.monotonic()
        if news or beat_s or now_s >= self.driver.next_switch_s or self.driver.is_starting:
            self.driver.tell(news, now_s, beat_s)

    def release(self, notice: Notice | None = None) -> None:
        self.driver.stop(time.monotonic(), notice)

    def sample_power(self) -> None:
        self._power.sample(time.monotonic())

    def flush(self) -> None:
        if not self.driver.core.holds_knobs:
            self.driver.restore()
        if self._step and self._step.done() and not self._step.exception():
            self._step.result().look()
        if not self.is_brief:
            self._has_flushed = True
            self._recorder.flush(
                self._record(time.monotonic()), self._power.take_rows(), self.driver.take_rows()
            )

    @property
    def is_brief(self) -> bool:
        """Whether it is yet to last for long enough to leave anything behind."""
        return time.monotonic() - self._start_s < self.options.min_runtime

    def finish(self) -> tuple[NodeRecord, list[Future[None]]]:
        """Restore the node first. Gives the final record, and the writes still under way."""
        self._news.append(self._costs.take_news())
        self.sample_power()
        self.settle()
        is_late = self.options.sets_clocks_at_once or self._left_s - self._start_s > SLOW_START_S
        if is_late and self.driver.is_starting and not self.driver.peers:
            self.notify(Notice("not-tuning", NEVER_READY))
        self.release()
        record = self._record(time.monotonic())
        record.finished, record.exit_status = True, self._ends.exit_status
        record.runtime_s = self._left_s - self._start_s
        record.virtual = self._virtual.stop() if self._virtual else None
        self._power.meters.close()
        if self.driver.peers:
            self.driver.peers.close()
        if record.runtime_s < self.options.min_runtime and not self._has_flushed:
            return record, [in_background(self._leave_nothing)] if self.driver.peers else []
        if step := self._step:
            with contextlib.suppress(Exception):  # the record goes without it
                remark = in_background(lambda: step.result().conclude(record)).result(STEP_LIMIT_S)
                record.outcome = replace(record.outcome, remark=remark)
        self._recorder.flush(record, self._power.take_rows(), self.driver.take_rows())
        return record, [
            self._recorder.done,
            self.save_learned(record),
            in_background(lambda: self._claim(record)),
        ]

    def _leave_nothing(self) -> None:
        """The nodes met in the folder. The last to go finds it empty."""
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _claim(self, record: NodeRecord) -> None:
        with contextlib.suppress(HpctuneError, OSError):
            if read_site().ledger:
                leave_claim(self._roots, record)

    def save_learned(self, final: NodeRecord | None = None) -> Future[None]:
        """A run counts, with what it saved, once it has completed."""
        core, program = self.driver.core, self._program
        case = self.driver.export(time.monotonic())
        if case and case.memories and program and not self.options.case:
            case = replace(case, is_named=False, commands=[program.command])
        if case and final and final.account and final.ending == "completed":
            saving = job_saving([(final.account, final.power_offset_w)])
            saved_j = saving.saved_j[0] if saving and saving.saved_j else 0.0
            case = replace(case, runs=1, saved_j=saved_j * max(1, core.job_report.following))

        earlier = self._saving

        def save() -> None:
            if earlier:  # An earlier save must not land after this one.
                earlier.exception()
            try:
                if program and case:
                    key = program.build_id, self._constant.cpu_model
                    learned.save(*key, program.name, case, self._learning_id, has_ended=final is not None)
            except HpctuneError as error:
                self.notify(Notice("storage", f"what was learned is not kept for the next run: {error}"))

        self._saving = in_background(save)
        return self._saving

    def _take_knobs(self, *, is_capped: bool) -> HeldKnobs | None:
        if self.options.policy in ("monitor", "per-step"):
            return None
        try:
            cap_percent = job_site(self._roots).max_slowdown
            if cap_percent is not None and self.options.max_slowdown > cap_percent:
                self.notify(Notice("other", f"this site caps --max-slowdown at {cap_percent:g}%."))
                self.options = replace(self.options, max_slowdown=cap_percent)
            return setup.knobs_for(
                self.options, self._roots, self._power.meters, self.placement.job_id, self.notify, is_capped
            )
        except HpctuneError as error:
            has_way = error.kind == "no-rights" and self.placement.job_id and self.options.policy == "guarded"
            line = f"not tuning: {str(error).rstrip('.')}.{NO_RIGHTS_NEEDED * bool(has_way)}"
            self.notify(Notice(error.kind or "not-tuning", line))
            return None

    def _make_policy(self) -> None:
        """Once, as soon as all that it needs is known."""
        options, placement, number = self.options, self.placement, self._number
        pools = options.policy == "guarded" and placement.node_count != 1
        if (
            self._has_policy
            or (pools and number is None)
            or not (options.sets_clocks_at_once or self._program)
        ):
            return
        self._has_policy = True
        facts = number == 0, self._program, self._constant.cpu_model

        def find_peers() -> "Peers | None":
            if not pools or number is None:
                return None
            from hpctune.protocol.peers import Peers

            if self._is_central:
                with contextlib.suppress(OSError):  # the recorder reports it
                    make_private(self.folder.parent)
            return Peers(self.folder, placement, number, job_site(self._roots))

        if self.driver.core.holds_knobs:
            self.driver.start(lambda grid: setup.policy_for(options, grid, *facts, self.notify), find_peers)

    def _record(self, now_s: float) -> NodeRecord:
        power, core, peers = self._power, self.driver.core, self.driver.peers
        account, outcome = self.driver.results(now_s)
        own_gpus = power.meters.own_gpus
        running = {rank.region for rank in core.ranks.values()}
        return replace(
            self._constant,
            node_count=self.placement.node_count or (len(peers.numbers) if peers else 0) or 1,
            program=self._program.name if self._program else "",
            ranks=sorted(self.joined_s),
            observed_ranks=sorted(self._observed),
            runtime_s=now_s - self._start_s,
            exit_status=self._ends.failure,
            interrupted=self._ends.interrupted,
            ranks_without_status=self._ends.without_status,
            domains=list(power.meters.domains),
            energy_j=power.metered_j,
            energy_partial=power.meters.partial or self._lacks_nodes,
            lacks_only_others_gpus=power.meters.lacks_only_others_gpus and not self._lacks_nodes,
            host_share=own_gpus.node_share if own_gpus else None,
            power_offset_w=power.offset[0],
            power_offset_source=power.offset[1],
            overhead_percent=self._costs.cpu_percent(time.process_time()),
            regions=self._profile.regions(core.totals.regions, running, power.metered_j is not None),
            stacks=self._profile.stacks(),
            python_functions=dict(self._profile.python_functions),
            work_totals=dict(self._profile.work_totals),
            activity=self._profile.activity(self._start_s),
            outcome=outcome,
            account=account,
            power_cap=core.cap.record(),
            notices=[notice.line for notice in self.notices],
            notice_kinds=[notice.kind for notice in self.notices],
        )
