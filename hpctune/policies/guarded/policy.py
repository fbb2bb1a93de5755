"""`guarded` on one node. Every node follows the plan and compares its own windows; the first also plans."""

import math

from msgspec.structs import replace

from hpctune.model.account import Entry
from hpctune.model.events import VISIT
from hpctune.model.outcome import Outcome
from hpctune.model.plan import MAX_REPORTED_WINDOWS, Plan, RegionPlan, Report, Step, Trial
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting
from hpctune.policies.guarded import cases, summary
from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.guarded.planner import SILENCE_S, Planner, Schedule
from hpctune.policies.guarded.surface import priors
from hpctune.policies.options import OBJECTIVES, PolicyOptions
from hpctune.policies.policy import JobState, Measurement, Policy
from hpctune.store.learned_records import Case

MAX_REGIONS = 64  # further ones stay at the node's own setting
EARLY_S = 0.005  # a step that is this near is taken now, which spares a wake-up
MIN_SHARE = 0.02  # of a window. A setting with less is not worth a term in the comparisons
WINDOWS_TO_RECOGNISE = 2  # an input, by its speed and power
WINDOWS_FOR_OTHER_WORK = 20  # from another node, in a region that this one lacks


class GuardedPolicy(Policy):
    needs_meter = is_bounded = True

    def __init__(self, options: PolicyOptions, grid: Grid, leads: bool, stored: list[Case]) -> None:
        self._options, self._arms, self._stored = options, Arms(grid), stored
        self._planner = (
            Planner(self._arms, options.max_slowdown_percent, OBJECTIVES[options.objective])
            if leads
            else None
        )
        self.is_ready = leads
        self._schedules: dict[CallPath, Schedule] = {}  # of this node's own regions
        self._steps: dict[CallPath, list[Step]] = {}  # as the first node planned them
        self._known_to_leader: set[CallPath] = set()
        self._visits: dict[int, tuple[CallPath, int]] = {}  # by rank: its region, and the arm of this visit
        self._units: dict[CallPath, str] = {}
        self._unsent: list[Trial] = []
        self._case = next((case for case in stored if case.name == options.case), None)
        self._origin: Case | None = self._case
        self._report, self._reported_s = Report(), 0.0
        priors(self._arms.grid, False)  # built now, before any region waits for an answer

    def _planned(self, region: CallPath | None) -> list[Step]:
        schedule = self._schedules.get(region) if region else None
        if schedule is None or schedule.is_silent:
            return []
        return schedule.steps if self._planner else self._steps.get(schedule.learner.path, [])

    def _arm_at(self, region: CallPath | None, now_s: float) -> int:
        return next(
            (arm for start_s, arm in reversed(self._planned(region)) if start_s <= now_s + EARLY_S), REFERENCE
        )

    def enter(self, rank: int, region: CallPath, state: JobState) -> None:
        self._visits.pop(rank, None)
        if (schedule := self._schedules.get(region)) and schedule.by_visit:
            if self._planner and schedule.learner.source.startswith(f"{rank} "):
                self._planner.enter(schedule, self._with_other_nodes(state))
            if not state.side_by_side:
                self._visits[rank] = region, self._arm_at(region, state.now_s)

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        if not self._planned(region):
            return OWN_SETTING
        visited, arm = self._visits.get(rank, (None, REFERENCE))
        return self._arms.settings[arm if visited == region else self._arm_at(region, now_s)]

    def next_switch_s(self, region: CallPath | None, now_s: float) -> float:
        return next((start_s for start_s, _ in self._planned(region) if start_s > now_s + EARLY_S), math.inf)

    def observe(self, measurement: Measurement) -> None:
        window = measurement.window
        if window.region not in self._schedules:
            if len(self._schedules) >= MAX_REGIONS:
                return
            self._schedules[window.region] = Schedule(RegionLearner(window.region, self._arms, False))
            if self._planner:
                self._planner.schedules[window.region] = self._schedules[window.region]
        schedule, duration_s = self._schedules[window.region], window.end_s - window.start_s
        learner = schedule.learner
        # Ranks count work differently, so one speaks for the region until it falls silent.
        is_silent = not learner.source or window.end_s - learner.heard_s > 2 * learner.cycle_s + 1
        if is_silent or learner.source.startswith(f"{window.rank} "):
            trial = Trial(
                window.region,
                f"{window.rank} {window.unit}",
                window.end_s,
                duration_s,
                math.log(duration_s) - math.log(window.work),
                self._shares(measurement.shares),
                math.log(measurement.watts) if measurement.watts else None,
                self._shares(measurement.power_shares),
            )
            schedule.by_visit, self._units[window.region] = window.unit == VISIT, window.unit
            self._add(learner, trial, window.unit)
            if not self._planner and window.region not in self._known_to_leader:
                self._unsent = [*self._unsent[-MAX_REPORTED_WINDOWS:], trial]

    def _shares(self, by_setting: dict[Setting, float]) -> dict[int, float]:
        kept = {arm: share for arm, share in self._arms.shares(by_setting).items() if share >= MIN_SHARE}
        return {arm: round(share / sum(kept.values()), 3) for arm, share in kept.items()} or {REFERENCE: 1.0}

    def _add(self, learner: RegionLearner, trial: Trial, unit: str) -> None:
        learner.add(trial)
        if not self._planner or learner.windows.total() != WINDOWS_TO_RECOGNISE:
            return
        found = cases.nearest_case([self._case] if self._case else [], learner, unit)
        origin, is_same = found or cases.nearest_case(self._stored, learner, unit) or (None, False)
        if origin is None:
            return
        if self._origin is None:
            self._origin = origin
            self._case = origin if is_same and not (origin.is_named or self._options.case) else None
        is_same = origin is self._case
        memory = next(memory for memory in origin.memories if memory.path == learner.path)
        learner.memory, learner.memory_is_hint = cases.recall(memory, self._arms, is_same), not is_same
        learner.fit()
        learner.switches += origin.switches * is_same

    def spend(self, region: CallPath, shares: dict[Setting, float], seconds: float, joules: float) -> None:
        if schedule := self._schedules.get(region):
            schedule.learner.spend(self._arms.shares(shares), seconds, joules)

    def report(self, state: JobState) -> Report:
        if state.now_s - self._reported_s > SILENCE_S:
            entries = [entry for schedule in self._schedules.values() for entry in schedule.learner.entries()]
            self._reported_s = state.now_s
            self._report = Report(
                saved_j=sum(entry.saved_j - state.offset_w * entry.lost_s for entry in entries),
                surely_lost_s=sum(e.lost_s for e in entries) - 3 * math.hypot(*(e.sigma_s for e in entries)),
            )
        trials, self._unsent = self._unsent, []
        return replace(self._report, trials=trials)

    def lead(self, report: Report, state: JobState) -> Plan | None:
        assert self._planner
        planner = self._planner
        for trial in report.trials:
            if trial.region not in planner.schedules and len(planner.schedules) < MAX_REGIONS:
                planner.schedules[trial.region] = Schedule(
                    RegionLearner(trial.region, self._arms, True), is_remote=True
                )
            schedule = planner.schedules.get(trial.region)
            arms = trial.time_shares.keys() | trial.power_shares.keys()
            if schedule and schedule.is_remote and all(0 <= arm < len(self._arms) for arm in arms):
                learner = schedule.learner
                if trial.source == learner.source or trial.end_s - learner.heard_s > SILENCE_S:
                    learner.spend(trial.time_shares, trial.duration_s, trial.duration_s * learner.watts)
                    self._add(learner, trial, trial.source.partition(" ")[2])
        planner.surely_lost_s = report.surely_lost_s
        planner.beat(self._with_other_nodes(state))
        since_s = state.now_s - 1
        regions = [
            RegionPlan(
                path, s.steps[max(0, sum(step.start_s < since_s for step in s.steps) - 1) :], s.is_remote
            )
            for path, s in planner.schedules.items()
        ]
        return Plan(state.now_s, self._arms.checksum, regions)

    def _with_other_nodes(self, state: JobState) -> JobState:
        """Other work on other nodes runs side by side too, as far as the bound is concerned."""
        others = self._planner.schedules.values() if self._planner else ()
        return state._replace(
            side_by_side=state.side_by_side
            or any(
                s.is_remote
                and s.is_running(state.now_s)
                and s.learner.windows.total() > WINDOWS_FOR_OTHER_WORK
                for s in others
            )
        )

    def follow(self, plan: Plan | None, offset_s: float) -> None:
        self.is_ready = plan is not None and plan.grid_checksum == self._arms.checksum
        regions = plan.regions if plan and self.is_ready else []
        self._steps = {
            region.path: [
                Step(start_s + offset_s, arm) for start_s, arm in region.steps if 0 <= arm < len(self._arms)
            ]
            for region in regions
        }
        self._known_to_leader = {region.path for region in regions if not region.needs_windows}

    def entries(self) -> list[Entry]:
        for schedule in self._schedules.values():
            if schedule.learner.unfitted:
                schedule.learner.fit()
        return [entry for schedule in self._schedules.values() for entry in schedule.learner.entries()]

    def _chosen(self, state: JobState) -> tuple[summary.Known, list[int]]:
        assert self._planner
        schedules = [schedule for schedule in self._planner.schedules.values() if schedule.learner.watts]
        known = [(schedule.learner, self._planner.scores(schedule, state)) for schedule in schedules]
        allowed_loss = self._planner.max_loss - state.overhead_share
        return known, summary.chosen_arms(known, self._with_other_nodes(state), allowed_loss)

    def outcome(self, state: JobState) -> Outcome:
        if self._planner is None:
            return Outcome(remark="" if self._steps else "no plan came from the first node")
        known, arms = self._chosen(state)
        return Outcome(
            [
                summary.region_map(learner, scores, self._arms, arm, state.offset_w)
                for (learner, scores), arm in zip(known, arms, strict=True)
            ],
            forecast=summary.forecast(known, state, self._planner.max_loss),
            case=self._case_name(),
            started_from=self._origin.name if self._origin else "",
            earlier_runs=self._case.runs if self._case else 0,
        )

    def _case_name(self) -> str:
        taken = {case.name for case in self._stored}
        fresh = (name for number in range(1, len(taken) + 2) if (name := f"input {number}") not in taken)
        return self._options.case or (self._case.name if self._case else next(fresh))

    def export(self, state: JobState) -> Case | None:
        if self._planner is None:
            return None
        known, arms = self._chosen(state)
        memories = (
            cases.remember(learner, self._arms, arm, self._units.get(learner.path, ""))
            for (learner, _), arm in zip(known, arms, strict=True)
        )
        forecast = summary.forecast(known, state, self._planner.max_loss - state.overhead_share)
        switches = max(
            (schedule.learner.switches for schedule in self._planner.schedules.values()), default=0
        )
        return Case(
            self._case_name(),
            is_named=bool(self._options.case),
            memories=list(filter(None, memories)),
            switches=switches,
            expected_saving_percent=round(forecast.within_bound - 100 * state.overhead_share, 1)
            if forecast
            else None,
        )
