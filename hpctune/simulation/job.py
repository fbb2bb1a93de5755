"""Runs a bulk-synchronous job under a policy, the way the live agent drives one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hpctune.policies.options import PolicyOptions
from hpctune.policies.policy import Window
from hpctune.simulation.cluster import Agent, Cluster
from hpctune.simulation.scenario import Conditions, Region
from hpctune.simulation.surfaces import Surface
from hpctune.store.learned_records import Learned
from hpctune.store.records import CallPath, Outcome, Setting

TICK_S = 0.1
DRIFT_VISITS = 100


@dataclass(frozen=True)
class Result:
    """True figures, against the same job with the same luck at the default setting."""

    saving_percent: float
    slowdown_percent: float
    slowdown_by_turn: list[float]  # had the job ended there
    outcome: Outcome  # what the first node's policy says
    learned: Learned | None
    seconds_at: dict[int, dict[Setting, float]]  # for each rank of the first node


@dataclass(slots=True)
class _Lane:
    """One rank's visit. A lane also stands for the same rank on the nodes that copy its agent."""

    rank: int
    path: CallPath
    surface: Surface
    left_s: float  # of work, at the default setting, on the slowest of those nodes
    setting: Setting
    time: float = 1.0
    busy_s: float = 0.0
    seconds_at: dict[Setting, float] = field(default_factory=dict)


class _Luck:
    """Noise, outliers, drift and the differences between nodes."""

    def __init__(self, conditions: Conditions, agent_count: int) -> None:
        self._conditions = conditions
        self._chance = np.random.default_rng(conditions.seed)
        self._shape = (-(-conditions.nodes // agent_count), agent_count, conditions.ranks_per_node)
        differ = conditions.nodes > 1
        self._speed = self._chance.normal(0, conditions.node_speed_spread * differ, (*self._shape[:2], 1))
        self._power = self._chance.normal(0, conditions.node_power_spread * differ, agent_count)
        self._drift = self._chance.normal(0, conditions.drift, 2)

    def next_visit(self) -> tuple[list[list[float]], list[float]]:
        """Factors on time, by agent and rank, and on power, by agent."""
        conditions, chance = self._conditions, self._chance
        kept = math.exp(-1 / DRIFT_VISITS)
        if conditions.drift:
            self._drift = kept * self._drift + chance.normal(0, conditions.drift * math.sqrt(1 - kept**2), 2)
        log_time = (self._speed + chance.normal(self._drift[0], conditions.noise, self._shape)).max(axis=0)
        if chance.random() < conditions.outlier_chance:
            log_time[chance.integers(len(log_time))] += math.log1p(10 ** chance.uniform(-1, 0))
        log_power = self._power + chance.normal(self._drift[1] / 2, conditions.noise / 2, len(self._power))
        return np.exp(log_time).tolist(), np.exp(log_power).tolist()


class _Job:
    def __init__(
        self,
        regions: Sequence[Region],
        options: PolicyOptions,
        conditions: Conditions,
        stored: Learned | None,
    ) -> None:
        self._conditions = conditions
        grid = regions[0].surfaces[0].grid
        self._default = grid.default
        self.cluster = Cluster(options, grid, conditions, stored)
        self._luck = _Luck(conditions, len(self.cluster.agents))
        self._held = {rank: self._default for agent in self.cluster.agents for rank in agent.ranks}
        self._ticks = 0
        self.now_s = self.untuned_s = self.untuned_j = 0.0
        self.seconds_at: dict[int, dict[Setting, float]] = {rank: {} for rank in self.cluster.agents[0].ranks}

    def visit(self, name: str, region: Region) -> None:
        agents = self.cluster.agents
        time_luck, power_luck = self._luck.next_visit()
        nodes = [
            self._enter(name, region, agent, luck) for agent, luck in zip(agents, time_luck, strict=True)
        ]
        untuned_s = max(lane.left_s for lanes in nodes for lane in lanes)
        default_w = sum(lane.surface.points[self._default][1] for lane in nodes[0]) / len(nodes[0])
        self.untuned_s += untuned_s * (1 - self._conditions.overhead)
        self.untuned_j += untuned_s * (1 - self._conditions.overhead) * default_w * sum(power_luck)

        started_s, started_j = self.now_s, [agent.energy_j for agent in agents]
        watts = [0.0] * len(agents)
        changed: Sequence[int] = range(len(agents))
        set_s = end_s = self.now_s
        while True:
            if changed:
                self._work(nodes, self.now_s - set_s)
                for place in changed:
                    watts[place] = self._apply(agents[place], nodes[place]) * power_luck[place]
                set_s = self.now_s
                end_s = set_s + max(lane.left_s * lane.time for lanes in nodes for lane in lanes)
            tick_s = (self._ticks + 1) * TICK_S
            passed_s = min(end_s, tick_s) - self.now_s
            self.now_s += passed_s
            for agent, node_w in zip(agents, watts, strict=True):
                agent.energy_j += node_w * passed_s
            if end_s <= tick_s:
                break
            self._ticks += 1
            changed = self.cluster.tick(self.now_s)
        self._work(nodes, self.now_s - set_s)
        for agent, lanes, before_j in zip(agents, nodes, started_j, strict=True):
            self._leave(agent, lanes, self.now_s - started_s, agent.energy_j - before_j)

    def _enter(self, name: str, region: Region, agent: Agent, luck: list[float]) -> list[_Lane]:
        lanes = []
        for local, rank in enumerate(agent.ranks):
            kind = local % len(region.surfaces)
            path = ("main", name if len(region.surfaces) == 1 else f"{name}-{kind}")
            work_s = region.visit_s * region.loads[rank % len(region.loads)] * luck[local]
            lanes.append(_Lane(rank, path, region.surfaces[kind], work_s, self._held[rank]))
        return lanes

    def _apply(self, agent: Agent, lanes: list[_Lane]) -> float:
        """Give each rank its core clock and all the highest uncore clock. Returns the node's watts."""
        own_s = self.now_s + agent.clock_offset_s
        asked = [agent.policy.request(lane.rank, lane.path, own_s) for lane in lanes]
        uncore_mhz = max(setting.uncore_mhz or self._default.uncore_mhz or 0 for setting in asked) or None
        total_w = 0.0
        for lane, setting in zip(lanes, asked, strict=True):
            granted = lane.surface.granted(Setting(setting.core_mhz, uncore_mhz))
            lane.time, rank_w = lane.surface.points[granted]
            if granted != lane.setting and lane.left_s:
                lane.left_s += self._conditions.switch_s / lane.time
            lane.setting = self._held[lane.rank] = granted
            total_w += rank_w  # a waiting rank spins, and draws as much as a working one
        return total_w / len(lanes)

    @staticmethod
    def _work(nodes: list[list[_Lane]], passed_s: float) -> None:
        for lanes in nodes if passed_s else ():
            for lane in lanes:
                lane.busy_s += min(passed_s, lane.left_s * lane.time)
                lane.left_s = max(0.0, lane.left_s - passed_s / lane.time)
                lane.seconds_at[lane.setting] = lane.seconds_at.get(lane.setting, 0.0) + passed_s

    def _leave(self, agent: Agent, lanes: list[_Lane], duration_s: float, energy_j: float) -> None:
        for lane in lanes:
            setting = max(lane.seconds_at, key=lane.seconds_at.__getitem__)
            purity, wait_share = lane.seconds_at[setting] / duration_s, 1 - lane.busy_s / duration_s
            end_s = self.now_s + agent.clock_offset_s
            agent.policy.observe(
                Window(lane.rank, lane.path, end_s, duration_s, 1, energy_j, setting, purity, wait_share)
            )
            if (totals := self.seconds_at.get(lane.rank)) is not None:
                totals[setting] = totals.get(setting, 0.0) + duration_s


def run_job(
    regions: Sequence[Region], options: PolicyOptions, conditions: Conditions, stored: Learned | None = None
) -> Result:
    """All regions must share one grid."""
    job = _Job(regions, options, conditions, stored)
    slowdowns = []
    for turn in range(conditions.windows):
        if turn == conditions.windows // 3:
            job.cluster.silenced = conditions.silenced
        for region in regions:
            is_late = 2 * turn >= conditions.windows
            job.visit(region.name, region.changes_to if region.changes_to and is_late else region)
        slowdowns.append(100 * (job.now_s / job.untuned_s - 1))
    leader = job.cluster.agents[0].policy
    saving = 100 * (1 - sum(agent.energy_j for agent in job.cluster.agents) / job.untuned_j)
    return Result(saving, slowdowns[-1], slowdowns, leader.outcome(), leader.export(), job.seconds_at)
