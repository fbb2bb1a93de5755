"""Runs a bulk-synchronous job, and tells each node's control core what the agent would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpctune.model import events
from hpctune.model.account import NodeAccount, Saving, job_saving
from hpctune.model.outcome import Outcome
from hpctune.model.plan import BEAT_S
from hpctune.model.settings import OWN_SETTING, CallPath, Setting
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cluster import Cluster, ModelledNode
from hpctune.simulation.luck import Luck
from hpctune.simulation.scenario import Conditions, Fault, ModelledRegion
from hpctune.simulation.surfaces import Surface
from hpctune.store.learned import merged
from hpctune.store.learned_records import Case

NOTICED_AFTER_S = 5.0  # that the knobs are overruled
SUSPENSION_S = 12.0
VISITING_S = 2.0  # the watcher's turn at each rank that it does not follow all the time
COOLING_S = 20.0


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


@dataclass(frozen=True)
class Result:
    """True figures, against the same job with the same luck and no hpctune, beside what hpctune says."""

    saving_percent: float
    slowdown_percent: float
    slowdown_by_turn: list[float]  # had the job ended there
    seconds: float
    reported: Saving | None
    accounts: list[NodeAccount]
    outcome: Outcome  # of the first node
    learned: list[Case]
    seconds_at: dict[int, dict[Setting, float]]  # for each rank of the first node


@dataclass(slots=True)
class _Rank:
    """It also stands for the same rank on the nodes that copy this one."""

    number: int
    is_observed: bool
    path: CallPath = ()
    surface: Surface | None = None
    left_s: float = 0.0  # of work, at the node's own setting, on the slowest of those nodes
    setting: Setting = OWN_SETTING
    time: float = 1.0
    busy_s: float = 0.0
    seconds_at: dict[Setting, float] = field(default_factory=dict)


class _Simulation:
    def __init__(
        self,
        regions: Sequence[ModelledRegion],
        options: PolicyOptions,
        conditions: Conditions,
        stored: list[Case],
    ) -> None:
        self._conditions = conditions
        self.cluster = Cluster(options, regions[0].surfaces[0].grid, conditions, stored)
        self._luck = Luck(conditions, len(self.cluster.nodes))
        self._slowed = 1 / (1 - conditions.overhead - self._luck.interrupted_share())
        programs, cpus = max(len(region.surfaces) for region in regions), range(conditions.ranks_per_node)
        everyone = options.name == "paper"
        self.ranks = [[_Rank(cpu, everyone or cpu < programs) for cpu in cpus] for _ in self.cluster.nodes]
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            leaders = [rank.number if rank.is_observed else rank.number % programs for rank in ranks]
            node.tell([events.RankSeen(cpu, frozenset({cpu}), leaders[cpu]) for cpu in cpus], 0.0)
        self.now_s = self.untuned_s = self.untuned_j = self.idle_s = 0.0
        self._beat_s, self._start_up_s, self._told_start_up_s = BEAT_S, conditions.start_up_s, 0.0
        self._heat = (
            self._untuned_heat
        ) = -0.5  # power against that of a warm node at its own setting, less one
        self._stops: list[tuple[float, ModelledNode]] = []
        self._units = 1

    def strike(self, fault: Fault) -> None:
        node = self.cluster.by_number[fault.node]
        if fault.kind == "stop":
            node.tell([events.Stop()], self.now_s)
        elif fault.kind == "late":
            self.cluster.start_policy(node)
        elif fault.kind == "unit":
            self._units *= 7
        elif fault.kind == "suspended":
            self.now_s, self._beat_s = self.now_s + SUSPENSION_S, self._beat_s + SUSPENSION_S
            self.idle_s += SUSPENSION_S
            for each in self.cluster.nodes:
                each.tell([events.Suspended(self.now_s - SUSPENSION_S)], self.now_s)
        else:
            node.faults.add(fault.kind)
            self._stops += [(self.now_s + NOTICED_AFTER_S, node)] * (fault.kind == "overruled")

    def visit(self, name: str, region: ModelledRegion, progress: float) -> None:
        length = self._luck.visit_length(region.length_spread)
        is_found = self.now_s >= self._conditions.found_after_s
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            news: list[events.Event] = []
            for rank in ranks:
                kind = rank.number % len(region.surfaces)
                path = ("main", name if len(region.surfaces) == 1 else f"{name}-{kind}") if is_found else ()
                if rank.is_observed and path and (path != rank.path or region.window_s is None):
                    news.append(events.RegionEntered(rank.number, self.now_s, path))
                rank.path, rank.surface = path, region.surfaces[kind]
            if news:
                news, node.unsent = [*node.unsent, *news], []
                node.tell(news, self.now_s)
        if region.window_s is None:
            self._window(region, region.visit_s * length, events.VISIT, progress)
        for _ in range(max(1, round(region.visit_s * length / region.window_s)) if region.window_s else 0):
            self._window(region, region.window_s or 0.0, "step", progress)

    def _window(self, region: ModelledRegion, window_s: float, unit: str, progress: float) -> None:
        time_luck, power_luck = self._luck.next_window(window_s, progress)
        for node, ranks, luck in zip(self.cluster.nodes, self.ranks, time_luck, strict=True):
            for rank in ranks:
                load = region.loads[(node.number * len(ranks) + rank.number) % len(region.loads)]
                rank.left_s, rank.busy_s = window_s * load * luck[rank.number], 0.0
        untuned_s = max(rank.left_s for ranks in self.ranks for rank in ranks)
        own_w = _mean(
            [rank.surface.points[rank.surface.grid.top][1] for rank in self.ranks[0] if rank.surface]
        )
        self.untuned_s += untuned_s
        self.untuned_j += (
            untuned_s * own_w * sum(power_luck) * (1 + self._conditions.warming * self._untuned_heat)
        )
        self._untuned_heat *= math.exp(-untuned_s / COOLING_S)
        start_s, start_j = self.now_s, self.cluster.nodes[0].energy_j
        self._run(power_luck, untuned_s)
        duration_s = self.now_s - start_s
        drawn = (self.cluster.nodes[0].energy_j - start_j) / duration_s / own_w / power_luck[0]
        self._heat += (drawn - 1 - self._heat) * -math.expm1(-duration_s / COOLING_S)
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            visited = int(self.now_s / VISITING_S) % len(ranks)
            for rank in ranks if ranks[0].path else ():
                waited, own_unit = 1 - rank.busy_s / duration_s, unit + "s" * (self._units > 1)
                if rank.is_observed:
                    node.unsent.append(
                        events.Window(
                            rank.number, rank.path, own_unit, start_s, self.now_s, self._units, waited
                        )
                    )
                elif rank.number == visited:
                    node.unsent.append(events.Waited(rank.number, rank.path, duration_s, waited))

    def _run(self, power_luck: list[float], untuned_s: float) -> None:
        """Until the slowest rank has done its work."""
        nodes, heat = self.cluster.nodes, 1 + self._conditions.warming * self._heat
        start_up_s = min(self._start_up_s, untuned_s / 2)
        self._start_up_s, self._told_start_up_s = (
            self._start_up_s - start_up_s,
            self._told_start_up_s + start_up_s,
        )
        slowed = self._slowed + start_up_s / untuned_s
        while True:
            for node, ranks, luck in zip(nodes, self.ranks, power_luck, strict=True):
                node.watts = luck * heat * _mean([self._take_setting(node, rank, slowed) for rank in ranks])
            end_s = self.now_s + max(rank.left_s * rank.time for ranks in self.ranks for rank in ranks)
            until_s = min(end_s, self._beat_s, *(node.next_switch_s for node in nodes))
            passed_s, self.now_s = max(0.0, until_s - self.now_s), max(until_s, self.now_s)
            for node, ranks in zip(nodes, self.ranks, strict=True):
                node.energy_j += (
                    node.watts * passed_s
                )  # a waiting rank spins, and draws as much as a working one
                for rank in ranks:
                    rank.busy_s += min(passed_s, rank.left_s * rank.time)
                    rank.left_s = max(0.0, rank.left_s - passed_s / rank.time)
                    rank.seconds_at[rank.setting] = rank.seconds_at.get(rank.setting, 0.0) + passed_s
            if until_s == self._beat_s:
                self._beat()
            for node in nodes:
                if node.next_switch_s <= self.now_s or until_s == end_s:
                    node.tell([], self.now_s)
            if until_s == end_s:
                return

    def _take_setting(self, node: ModelledNode, rank: _Rank, slowed: float) -> float:
        """Returns the node's watts, were all its ranks like this one."""
        assert rank.surface
        granted = rank.surface.granted(node.setting(rank.number))
        time, watts = rank.surface.points[granted]
        if granted != rank.setting and rank.left_s and rank.setting:
            rank.left_s += self._conditions.switch_s / time
        rank.setting, rank.time = granted, time * slowed
        return watts

    def _beat(self) -> None:
        conditions, self._beat_s = self._conditions, self._beat_s + BEAT_S
        each_s = _mean(conditions.interrupts_s)
        in_step_s, self._told_start_up_s = BEAT_S * conditions.overhead + self._told_start_up_s, 0.0
        self.cluster.beat(
            self.now_s, [events.Interrupted(in_step_s, BEAT_S * conditions.interrupts_hz * each_s, each_s)]
        )
        while self._stops and self._stops[0][0] <= self.now_s:
            self._stops.pop(0)[1].tell([events.Stop(unsure_s=NOTICED_AFTER_S + 1)], self.now_s)


def run_job(
    regions: Sequence[ModelledRegion],
    options: PolicyOptions,
    conditions: Conditions,
    stored: Sequence[Case] = (),
) -> Result:
    """All regions must share one grid. `stored` is what an earlier run has `learned`."""
    job, slowdowns = _Simulation(regions, options, conditions, list(stored)), []
    for turn in range(conditions.turns):
        for fault in conditions.faults:
            if turn == int(fault.at * conditions.turns):
                job.strike(fault)
        for region in regions:
            now = region.changes_to if region.changes_to and 2 * turn >= conditions.turns else region
            job.visit(region.name, now, turn / conditions.turns)
        slowdowns.append(100 * ((job.now_s - job.idle_s) / job.untuned_s - 1))
    nodes = job.cluster.nodes
    for node in nodes:
        node.tell(node.unsent, job.now_s)
    accounts, outcomes = zip(*(node.control.results(job.now_s) for node in nodes), strict=True)
    case = nodes[0].control.export(job.now_s)
    return Result(
        saving_percent=100 * (1 - sum(node.energy_j for node in nodes) / job.untuned_j),
        slowdown_percent=slowdowns[-1],
        slowdown_by_turn=slowdowns,
        seconds=job.now_s,
        reported=job_saving([(account, 0.0) for account in accounts]),
        accounts=list(accounts),
        outcome=outcomes[0],
        learned=merged(list(stored), replace(case, runs=1)) if case else list(stored),
        seconds_at={rank.number: rank.seconds_at for rank in job.ranks[0]},
    )
