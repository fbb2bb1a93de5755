"""Runs a bulk-synchronous job, and tells each node's control core what the agent would."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpctune.model import events
from hpctune.model.account import NodeAccount, Saving, job_saving
from hpctune.model.notices import Notice
from hpctune.model.outcome import Outcome
from hpctune.model.plan import BEAT_S, beat_s
from hpctune.model.settings import OWN_SETTING, CallPath, Setting
from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cluster import Cluster, MakePolicy, ModelledNode
from hpctune.simulation.luck import Luck
from hpctune.simulation.scenario import Conditions, Fault, ModelledRegion
from hpctune.simulation.surfaces import Surface
from hpctune.simulation.true_power import TruePower
from hpctune.store.learned.merging import merged
from hpctune.store.learned.records import Case
from hpctune.store.records import PowerCapRecord

NOTICED_AFTER_S = 5.0  # that the knobs are overruled
SUSPENSION_S = 12.0
VISITING_S = 2.0  # the watcher's turn at each rank that it does not follow all the time
COOLING_S = 20.0
TOGETHER_S = 0.001  # Nodes that are due this soon wake now, or a large job would have thousands of instants.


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
    switches: int  # of its first rank
    power: TruePower
    power_factors: list[float]  # by which each node draws more than its surfaces say
    cap_records: list[PowerCapRecord | None]
    notices: list[Notice]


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
    switches: int = 0
    seconds_at: dict[Setting, float] = field(default_factory=dict)


class _Simulation:
    def __init__(
        self,
        regions: Sequence[ModelledRegion],
        options: PolicyOptions,
        conditions: Conditions,
        stored: list[Case],
        make: MakePolicy,
    ) -> None:
        self._conditions = conditions
        self.cluster = Cluster(options, regions[0].surfaces[0].grid, conditions, stored, make)
        self._luck = Luck(conditions, len(self.cluster.nodes))
        self._slowed = 1 / (1 - conditions.overhead - self._luck.interrupted_share())
        programs, cpus = max(len(region.surfaces) for region in regions), range(conditions.ranks_per_node)
        everyone = options.name == "paper"
        self.ranks = [[_Rank(cpu, everyone or cpu < programs) for cpu in cpus] for _ in self.cluster.nodes]
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            leaders = [rank.number if rank.is_observed else rank.number % programs for rank in ranks]
            node.tell([events.RankSeen(cpu, frozenset({cpu}), leaders[cpu]) for cpu in cpus], 0.0)
        self.now_s = self.untuned_s = self.untuned_j = self.idle_s = 0.0
        self._beat_s = self._beat_period_s = BEAT_S
        self._start_up_s, self._told_start_up_s, self._interrupted_s = conditions.start_up_s, 0.0, 0.0
        # Heat is the power against that of a warm node at its own setting, less one.
        self._heat = self._untuned_heat = -0.5
        self._stops: list[tuple[float, ModelledNode]] = []
        self._units = 1
        self.power, self.power_factors_s = TruePower(), [0.0] * len(self.cluster.nodes)
        self._cap_changes = sorted(conditions.cap_changes, key=lambda change: change[0])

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
                each.tell([events.Suspended(self.now_s - SUSPENSION_S + each.ahead_s)], self.now_s)
        else:
            node.faults.add(fault.kind)
            if fault.kind == "overruled":
                self._stops.append((self.now_s + NOTICED_AFTER_S, node))

    def visit(self, region: ModelledRegion, progress: float) -> None:
        name = region.name
        length = self._luck.visit_length(region.length_spread)
        is_found = self.now_s >= self._conditions.found_after_s
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            news: list[events.Event] = []
            for rank in ranks:
                kind = rank.number % len(region.surfaces)
                path = ("main", name if len(region.surfaces) == 1 else f"{name}-{kind}") if is_found else ()
                if rank.is_observed and path and (path != rank.path or region.window_s is None):
                    news.append(events.RegionEntered(rank.number, self.now_s + node.ahead_s, path))
                rank.path = path
            if news:
                news, node.unsent = [*node.unsent, *news], []
                node.tell(news, self.now_s)
        if region.window_s is None:
            self._window(region, region.visit_s * length, events.VISIT, progress)
        for _ in range(max(1, round(region.visit_s * length / region.window_s)) if region.window_s else 0):
            self._window(region, region.window_s or 0.0, "step", progress)

    def _window(self, region: ModelledRegion, window_s: float, unit: str, progress: float) -> None:
        time_luck, power_luck = self._luck.next_window(window_s, progress)
        surfaces, episodes = region.surfaces, region.episodes
        if episodes and self.untuned_s / episodes.period_s % 1 >= 1 - episodes.share:
            surfaces, window_s = (episodes.surface,), window_s * episodes.pace
        start_s, extras_s = self.now_s, self._luck.extra_steps(region.extra)
        for rank in (rank for ranks in self.ranks for rank in ranks):
            rank.busy_s = 0.0
        moved = int(self.untuned_s / region.loads_move_s) % len(region.loads)
        self._work(surfaces, window_s, region.loads[moved:] + region.loads[:moved], time_luck, power_luck)
        if region.extra and extras_s:
            self._work((region.extra.surface,), sum(extras_s), (1.0,), time_luck, power_luck)
        is_counted = region.extra and region.extra.is_counted
        self._report(unit, start_s, len(extras_s) if is_counted else self._luck.recorded_extra_calls)

    def _work(
        self,
        surfaces: Sequence[Surface],
        seconds: float,
        loads: Sequence[float],
        time_luck: list[list[float]],
        power_luck: list[float],
    ) -> None:
        for node, ranks, luck in zip(self.cluster.nodes, self.ranks, time_luck, strict=True):
            for rank in ranks:
                load = loads[(node.number * len(ranks) + rank.number) % len(loads)]
                rank.left_s, rank.surface = (
                    seconds * load * luck[rank.number],
                    surfaces[rank.number % len(surfaces)],
                )
        untuned_s = max(rank.left_s for ranks in self.ranks for rank in ranks)
        own_w = _mean(
            [rank.surface.points[rank.surface.grid.top][1] for rank in self.ranks[0] if rank.surface]
        )
        self.untuned_s += untuned_s
        self.power_factors_s = [
            s + untuned_s * f for s, f in zip(self.power_factors_s, power_luck, strict=True)
        ]
        self.untuned_j += (
            untuned_s * own_w * sum(power_luck) * (1 + self._conditions.warming * self._untuned_heat)
        )
        self._untuned_heat *= math.exp(-untuned_s / COOLING_S)
        start_s, start_j = self.now_s, self.cluster.nodes[0].energy_j
        self._run(power_luck, untuned_s)
        duration_s = self.now_s - start_s
        drawn = (self.cluster.nodes[0].energy_j - start_j) / duration_s / own_w / power_luck[0]
        self._heat += (drawn - 1 - self._heat) * -math.expm1(-duration_s / COOLING_S)

    def _report(self, unit: str, start_s: float, extra_calls: int) -> None:
        """As the watchers do, for the next beat."""
        duration_s, unit = self.now_s - start_s, unit if self._units == 1 else f"other {unit}"
        for node, ranks in zip(self.cluster.nodes, self.ranks, strict=True):
            visited = int(self.now_s / VISITING_S) % len(ranks)
            span_s = start_s + node.ahead_s, self.now_s + node.ahead_s
            for rank in ranks if ranks[0].path else ():
                waited = 1 - rank.busy_s / duration_s
                if rank.is_observed:
                    node.unsent.append(
                        events.Window(rank.number, rank.path, unit, *span_s, self._units, waited, extra_calls)
                    )
                elif rank.number == visited:
                    node.unsent.append(events.Waited(rank.number, rank.path, duration_s, waited))

    def _run(self, power_luck: list[float], untuned_s: float) -> None:
        """Until the slowest rank has done its work."""
        nodes, heat = self.cluster.nodes, 1 + self._conditions.warming * self._heat
        start_up_s = min(self._start_up_s, untuned_s / 2)
        self._start_up_s -= start_up_s
        self._told_start_up_s += start_up_s
        slowed = self._slowed + (start_up_s + self._interrupted_s) / untuned_s
        self._interrupted_s = 0.0
        while True:
            for node, ranks, luck in zip(nodes, self.ranks, power_luck, strict=True):
                node.watts = luck * heat * _mean([self._take_setting(node, rank, slowed) for rank in ranks])
            end_s = self.now_s + max(rank.left_s * rank.time for ranks in self.ranks for rank in ranks)
            until_s = min(end_s, self._beat_s, *(node.next_switch_s for node in nodes))
            passed_s, self.now_s = max(0.0, until_s - self.now_s), max(until_s, self.now_s)
            for node, ranks in zip(nodes, self.ranks, strict=True):
                # A waiting rank spins, and draws as much as the others.
                node.energy_j += node.watts * passed_s
                for rank in ranks:
                    rank.busy_s += min(passed_s, rank.left_s * rank.time)
                    rank.left_s = max(0.0, rank.left_s - passed_s / rank.time)
                    rank.seconds_at[rank.setting] = rank.seconds_at.get(rank.setting, 0.0) + passed_s
            self.power.add(self.now_s, nodes)
            if until_s == self._beat_s:
                self._beat()
            for node in nodes:
                if node.next_switch_s <= self.now_s + TOGETHER_S:
                    node.tell([], self.now_s)
            if until_s == end_s:
                return

    def _take_setting(self, node: ModelledNode, rank: _Rank, slowed: float) -> float:
        """Returns the node's watts, were all its ranks like this one."""
        assert rank.surface
        granted = rank.surface.granted(node.setting(rank.number))
        time, watts = rank.surface.points[granted]
        if granted != rank.setting and rank.setting:
            rank.switches += 1
            rank.left_s += self._conditions.switch_s / time if rank.left_s else 0.0
        rank.setting, rank.time = granted, time * slowed
        return watts

    def _beat(self) -> None:
        conditions, passed_s = self._conditions, self._beat_period_s
        while self._cap_changes and self._cap_changes[0][0] <= self.now_s:
            watts = self._cap_changes.pop(0)[1]
            for node in self.cluster.nodes:
                node.control.set_power_cap(watts, self.now_s + node.ahead_s)
        self._beat_period_s = beat_s(self.now_s)
        self._beat_s += self._beat_period_s
        each_s = _mean(conditions.interrupts_s)
        in_step_s, self._told_start_up_s = passed_s * conditions.overhead + self._told_start_up_s, 0.0
        own_s = [passed_s * share for share in self._luck.overhead_shares(len(self.cluster.nodes))]
        self._interrupted_s += max(own_s)
        at_random_s = passed_s * conditions.interrupts_hz * each_s
        self.cluster.beat(self.now_s, [events.Interrupted(in_step_s + s, at_random_s, each_s) for s in own_s])
        while self._stops and self._stops[0][0] <= self.now_s:
            self._stops.pop(0)[1].tell([events.Stop(unsure_s=NOTICED_AFTER_S + 1)], self.now_s)


def run_job(
    regions: Sequence[ModelledRegion],
    options: PolicyOptions,
    conditions: Conditions,
    stored: Sequence[Case] = (),
    make: MakePolicy = make_policy,
) -> Result:
    """All regions must share one grid. `stored` is what an earlier run has `learned`."""
    job, slowdowns = _Simulation(regions, options, conditions, list(stored), make), []
    for turn in range(conditions.turns):
        for fault in conditions.faults:
            if turn == int(fault.at * conditions.turns):
                job.strike(fault)
        for region in regions:
            job.visit(region, turn / conditions.turns)
        slowdowns.append(100 * ((job.now_s - job.idle_s) / job.untuned_s - 1))
    nodes = job.cluster.nodes
    for node in nodes:
        node.tell([*node.unsent, events.Stop()], job.now_s)
    accounts, outcomes = zip(*(node.control.results(job.now_s + node.ahead_s) for node in nodes), strict=True)
    case = nodes[0].control.policy.export()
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
        switches=job.ranks[0][0].switches,
        power=job.power,
        power_factors=[factor_s / job.untuned_s for factor_s in job.power_factors_s],
        cap_records=[node.control.cap.record() for node in nodes],
        notices=[notice for node in nodes for notice in node.notices],
    )


def run_jobs(
    regions: Sequence[ModelledRegion], options: PolicyOptions, conditions: Conditions, runs: int
) -> Result:
    """The last of so many runs, each of which starts from what the one before learned."""
    result = run_job(regions, options, conditions)
    for run in range(1, runs):
        reseeded = dataclasses.replace(conditions, seed=conditions.seed + run * 2**32)
        result = run_job(regions, options, reseeded, result.learned)
    return result
