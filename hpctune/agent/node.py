"""One run on one node: takes the watchers' messages, and keeps the node's record."""

import contextlib
import os
import time
from concurrent.futures import Future
from pathlib import Path

import msgspec

from hpctune.agent import tuner
from hpctune.agent.energy import EnergyLog
from hpctune.agent.errands import Recorder, in_background
from hpctune.agent.overhead import Overhead
from hpctune.agent.ranks import RankState, Tally
from hpctune.agent.steering import Steering
from hpctune.config.site import slowdown_cap_percent
from hpctune.hardware.control import Control, repair, take_control
from hpctune.hardware.meters import open_meters
from hpctune.hardware.roots import Roots, cpu_model
from hpctune.model.errors import HpctuneError
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Meeting
from hpctune.protocol.stderr import describe
from hpctune.simulation.virtual.handle import CPU_MODEL, VirtualNode
from hpctune.store import learned
from hpctune.store.records import NodeRecord
from hpctune.model.outcome import Outcome

MAX_NOTICES = 20


class Node:
    """Its own times count from the start of the run; those in messages are the machine's."""

    def __init__(self, hello: messages.Hello, meeting: Meeting) -> None:
        self.placement, self.options = hello.placement, hello.options
        self.folder = Path(os.fsdecode(hello.folder))
        self.notices: list[str] = []
        self.ranks: list[RankState] = []
        self.running: list[RankState] = []
        self._origin_s = hello.time_s
        self._program: messages.Program | None = None
        self._tally = Tally()
        self._overhead = Overhead()
        self._exit_status: int | None = None
        self._virtual = (
            VirtualNode(meeting.folder, meeting.tap_socket, self.options.virtual_profile)
            if self.options.virtual_node
            else None
        )
        roots = self._roots = self._virtual.roots if self._virtual else Roots.from_environ()
        self._energy = EnergyLog(open_meters(roots, self.notify), self.options.power_offset)
        if roots.is_simulated and not self._virtual and self._energy.meters.domains:
            self.notify(f"HPCTUNE_SYSFS_ROOT is set, so power comes from {roots.sysfs}, not from /sys.")
        self._energy.sample(self.now_s())
        self._steering = Steering(self._take_control(roots), self.running, self.now_s, self.notify)
        self._recorder = Recorder(self.folder, self.notify)
        self._constant = NodeRecord(
            run_id=self.placement.run_id,
            job_id=self.placement.job_id,
            node=self.placement.node,
            node_count=self.placement.node_count or 1,
            command=hello.command,
            cpu_model=CPU_MODEL if self._virtual else cpu_model(),
            policy=self.options.policy,
            tuned=self._steering.is_active,
            max_slowdown_percent=self.options.max_slowdown,
            sampler=hello.sampler,
            simulated=self._virtual is not None,
            started_unix_s=time.time() - self.now_s(),
            grid=self._steering.grid,
        )

    def now_s(self) -> float:
        return time.monotonic() - self._origin_s

    def notify(self, line: str) -> None:
        if line not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(line.encode(errors="replace").decode())

    def join(self, hello: messages.Hello) -> RankState:
        rank = RankState(hello.placement.rank, hello.cpus, max(0.0, hello.time_s - self._origin_s))
        self._book_all()
        self.ranks.append(rank)
        self.running.append(rank)
        self._steering.moved(rank, rank.joined_s)
        self._steering.reseat()
        if len(self.ranks) == 1 and not tuner.needs_program(self.options):
            self._start_tuner()
        return rank

    def leave(self, rank: RankState, exit_status: int | None) -> None:
        self._book_all()
        rank.left_s, rank.region = self.now_s(), None
        self._exit_status = self._exit_status or exit_status
        self._steering.moved(rank, rank.left_s)
        self.running.remove(rank)
        self._steering.reseat()

    def take(self, rank: RankState, message: messages.FromWatcher) -> None:
        match message:
            case messages.InRegion():
                time_s = message.time_s - self._origin_s
                self._energy.read(self.now_s())
                self._tally.book(rank, time_s, self._energy.at_j(time_s), len(self.running))
                rank.region = message.region
                self._steering.moved(rank, time_s)
            case messages.Worked():
                message.start_s -= self._origin_s
                message.end_s -= self._origin_s
                self._energy.read(self.now_s())
                self._tally.add_window(message)
                self._steering.worked(rank, message, self._energy.window_j(message.start_s, message.end_s))
            case messages.Sampled():
                self._tally.add_stacks(message.stacks)
                rank.regions = message.regions
                elapsed_s = self.now_s() - rank.joined_s
                simulated_s = self._virtual.taken_s(rank.number) if self._virtual else 0.0
                self._overhead.add(rank.number, message.costs, time.process_time(), elapsed_s, simulated_s)
            case messages.Bound():
                rank.cpus = message.cpus
                self._steering.reseat()
            case messages.Program() if self._program is None:
                self._program = message
                if tuner.needs_program(self.options):
                    self._start_tuner()
            case messages.Notice():
                self.notify(message.line)
            case messages.Stopping() if self._steering.is_active:
                self.release()
                self.flush()

    def settle(self) -> None:
        self._steering.settle()

    def release(self) -> None:
        self._steering.release()
        self._retry_restore()

    def sample_power(self) -> None:
        self._energy.sample(self.now_s())

    def tick(self) -> None:
        now_s = self.now_s()
        self._energy.read(now_s)
        self._steering.tick(now_s, self._energy.with_offset_j, self._overhead.time_share)

    def flush(self) -> None:
        self._retry_restore()
        self._book_all()
        self._recorder.flush(self._record(), self._energy.take_rows(), self._steering.take_rows())

    def finish(self) -> tuple[NodeRecord, list[Future[None]]]:
        """Restore the node first. Gives the final record, and the writes still under way."""
        self.release()
        self.sample_power()
        record = self._record()
        record.finished, record.exit_status = True, self._exit_status
        record.runtime_s = max(rank.left_s or record.runtime_s for rank in self.ranks)
        record.virtual = self._virtual.stop() if self._virtual else None
        self._energy.meters.close()
        self._recorder.flush(record, self._energy.take_rows(), self._steering.take_rows())
        if self._steering.tuner.peers:
            self._steering.tuner.peers.close()
        return record, [self._recorder.done, self.save_learned()]

    def save_learned(self) -> Future[None]:
        program, maps = self._program, self._steering.tuner.policy.export()

        def save() -> None:
            try:
                if program and maps:
                    learned.save(program.build_id, self._constant.cpu_model, program.name, maps)
            except HpctuneError as error:
                self.notify(f"what was learned is not kept for the next run: {error}")

        return in_background(save)

    def _take_control(self, roots: Roots) -> Control | None:
        if self.options.policy == "monitor":
            return None
        try:
            cap_percent = slowdown_cap_percent()
        except HpctuneError as error:
            self.notify(f"not tuning: {error}")
            return None
        if cap_percent is not None and self.options.max_slowdown > cap_percent:
            self.notify(f"this site caps --max-slowdown at {cap_percent:g}%.")
            self.options = msgspec.structs.replace(self.options, max_slowdown=cap_percent)
        cores = "SLURM_CPU_FREQ_REQ" not in os.environ
        virtual = self._virtual is not None
        control = take_control(roots, self.placement.job_id, cores=cores, notify=self.notify, granted=virtual)
        metered = any(domain.in_total for domain in self._energy.meters.domains)
        if control and not metered and self.options.policy != "static":
            control.restore()  # there is nothing to learn from, as the meters' notice has said
            return None
        return control

    def _retry_restore(self) -> None:
        """What made a restore fail may have passed. The first failure has been reported."""
        if self._constant.tuned and not self._steering.is_active:
            with contextlib.suppress(HpctuneError, OSError):
                repair(self._roots)

    def _start_tuner(self) -> None:
        if self._steering.is_active:
            node = tuner.node_context(self.placement, sorted(rank.number for rank in self.ranks))
            facts = self.options, self._steering.grid, node, self._program, self._constant.cpu_model
            run = self.folder, self.placement.run_id
            self._steering.expect(in_background(lambda: tuner.make_tuner(*facts, run, self.notify)))

    def _book_all(self) -> None:
        now_s = self.now_s()
        self._energy.read(now_s)
        for rank in self.running:
            if rank.region is not None:
                self._tally.book(rank, now_s, self._energy.at_j(now_s), len(self.running))

    def _record(self) -> NodeRecord:
        energy = self._energy
        try:
            outcome = self._steering.tuner.policy.outcome()
        except Exception as error:
            outcome = Outcome(remark=f"the policy failed ({describe(error)})")
        return msgspec.structs.replace(
            self._constant,
            ranks=sorted(rank.number for rank in self.ranks),
            runtime_s=self.now_s(),
            domains=list(energy.meters.domains),
            energy_j=energy.metered_j,
            energy_partial=energy.meters.partial,
            power_offset_w=energy.offset[0],
            power_offset_source=energy.offset[1],
            overhead_percent=self._overhead.cpu_percent(time.process_time()),
            regions=self._tally.regions(self.ranks, metered=energy.metered_j is not None),
            stacks=self._tally.stacks(),
            outcome=outcome,
            notices=list(self.notices),
        )
