"""Puts a node's record together from the parts of the agent."""

import time

from msgspec.structs import replace

from hpctune.agent.claims import owner_of_job
from hpctune.agent.costs import OwnCosts
from hpctune.agent.driver import Driver
from hpctune.agent.notice_log import NoticeLog
from hpctune.agent.power_log import PowerLog
from hpctune.agent.profile import NodeProfile
from hpctune.agent.ranks import NodeRanks
from hpctune.protocol.messages import Hello, Program
from hpctune.store.records import NodeRecord


class RunRecord:
    """It keeps the profile and hpctune's own costs, and reads the rest when a record is asked for."""

    def __init__(
        self, hello: Hello, cpu_model: str, ranks: NodeRanks, power: PowerLog, driver: Driver, log: NoticeLog
    ) -> None:
        self.profile, self.costs = NodeProfile(), OwnCosts()
        self.lacks_nodes = False  # The program has launched ranks that are not measured.
        self._ranks, self._power, self._driver, self._log = ranks, power, driver, log
        placement, options = hello.placement, hello.options
        self._start_s, self._node_count = hello.time_s, placement.node_count
        self._constant = NodeRecord(
            run_id=placement.run_id,
            job_id=placement.job_id,
            **owner_of_job(),
            node=placement.node,
            rank_count=placement.size,
            local_rank_count=placement.local_size,
            node_list=placement.node_list,
            command=hello.command,
            cpu_model=cpu_model,
            policy=options.policy,
            tuned=driver.core.holds_knobs,
            max_slowdown_percent=options.max_slowdown,
            sampler=hello.sampler,
            simulated=options.virtual_node,
            started_unix_s=hello.time_s + time.time() - time.monotonic(),
            grid=driver.grid.fields(),
            host_share=power.meters.own_gpus.node_share if power.meters.own_gpus else None,
        )

    def as_of_now(self, program: Program | None) -> NodeRecord:
        now_s, power, ranks, profile = time.monotonic(), self._power, self._ranks, self.profile
        core, peers = self._driver.core, self._driver.peers
        account, outcome = self._driver.results(now_s)
        running = {rank.region for rank in core.ranks.values()}
        return replace(
            self._constant,
            node_count=self._node_count or (len(peers.numbers) if peers else 0) or 1,
            program=program.name if program else "",
            ranks=sorted(ranks.joined_s),
            observed_ranks=sorted(ranks.observed),
            runtime_s=now_s - self._start_s,
            exit_status=ranks.ends.failure,
            interrupted=ranks.ends.interrupted,
            ranks_without_status=ranks.ends.without_status,
            domains=list(power.meters.domains),
            energy_j=power.metered_j,
            energy_partial=power.meters.partial or self.lacks_nodes,
            lacks_only_others_gpus=power.meters.lacks_only_others_gpus and not self.lacks_nodes,
            power_offset_w=power.offset[0],
            power_offset_source=power.offset[1],
            overhead_percent=self.costs.cpu_percent(time.process_time()),
            regions=profile.regions(core.totals.regions, running, power.metered_j is not None),
            stacks=profile.stacks(),
            python_functions=dict(profile.python_functions),
            work_totals=dict(profile.work_totals),
            loop_units=sorted(profile.loop_units),
            activity=profile.activity(self._start_s),
            outcome=outcome,
            account=account,
            power_cap=core.cap.record(),
            notices=[notice.line for notice in self._log.notices],
            notice_kinds=[notice.kind for notice in self._log.notices],
        )
