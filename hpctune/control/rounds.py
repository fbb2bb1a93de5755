"""Runs the plan's rounds on one node, and measures them for the account. The first node also plans them."""

import math
import zlib
from bisect import bisect_right

from msgspec.structs import replace

from hpctune.control.account.contrasts import Timing
from hpctune.control.account.job import Account
from hpctune.control.account.windows import WindowLog
from hpctune.control.planner import MIN_SLOTS, Planner
from hpctune.control.slots import PROMPT_S, SlotLength
from hpctune.model.plan import (
    MAX_REPORTED_WINDOWS,
    JobState,
    Observation,
    Plan,
    RegionSettings,
    Round,
)
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting

EARLY_S = 0.002  # A switch that is this near is made now, which spares a wake-up.
SILENCE_S = 5.0  # A region with no window for this long, and for four usual ones, is left alone.
LATE_WINDOWS_S = 2.0  # how long the end of a round waits for its windows


class _LocalRound:
    """A round in this node's time."""

    def __init__(self, round_: Round, offset_s: float) -> None:
        self.planned, self.round = round_, replace(round_, start_s=round_.start_s + offset_s)
        self.regions = {region.path: region for region in round_.regions}
        self.is_measured = False
        edges = sorted({0, *round_.probe_slots, *(slot + 1 for slot in round_.probe_slots)})
        self.switches_s = [self.round.start_s + edge * round_.slot_s for edge in edges]

    def setting(self, path: CallPath, now_s: float) -> Setting:
        if path not in self.regions:
            return OWN_SETTING
        return self.round.setting_in(
            int((now_s - self.round.start_s) / self.round.slot_s), self.regions[path]
        )


class Rounds:
    def __init__(self, account: Account, grid: Grid, meter_lag_s: float, planner: Planner | None) -> None:
        self.account, self._grid, self._planner = account, grid, planner
        self.is_ready = planner is not None
        self._clock_delay_s, self.slots = grid.switch_s, SlotLength(grid.switch_s, meter_lag_s)
        self._checksum = zlib.crc32(repr([(axis.name, axis.steps_mhz) for axis in grid.axes]).encode())
        self._rounds: list[_LocalRound] = []
        self._visits: dict[int, tuple[CallPath, Setting]] = {}  # by rank: the setting that its visit keeps
        self._unsent: list[Observation] = []
        self._own_regions: set[CallPath] = set()  # that this node runs
        self._heard_s, self._aged_s = -math.inf, 0.0
        self._core_scale = 1.0

    def _round_at(self, time_s: float) -> _LocalRound | None:
        return next((each for each in reversed(self._rounds) if each.round.start_s <= time_s), None)

    def enter(self, rank: int, path: CallPath | None, time_s: float) -> None:
        self._visits.pop(rank, None)
        if path in self.account.regions and path and self.slots.holds_visits(self.account.regions[path]):
            current = self._round_at(time_s)
            self._visits[rank] = path, current.setting(path, time_s) if current else OWN_SETTING

    def request(self, rank: int, path: CallPath | None, now_s: float) -> Setting:
        region, current = self.account.regions.get(path or ()), self._round_at(now_s + EARLY_S)
        if not (path and region and current) or region.silent_s > max(SILENCE_S, 4 * region.log.window_s):
            return OWN_SETTING
        visited, held = self._visits.get(rank, (None, OWN_SETTING))
        return held if visited == path else current.setting(path, now_s + EARLY_S)

    def next_wake_s(self, rank: int, now_s: float) -> float:
        """For a switch, or to read a slow meter once it shows all of one."""
        if rank in self._visits:
            return math.inf
        times_s = [math.inf]
        for each in self._rounds:
            for delay_s in {0.0, self.slots.blur_s}:
                place = bisect_right(each.switches_s, now_s + EARLY_S - delay_s)
                times_s += [switch_s + delay_s for switch_s in each.switches_s[place : place + 1]]
        return min(times_s)

    def metered_from_s(self, time_s: float) -> float:
        """The first time, from this one on, at which the meters no longer show an earlier slot."""
        if self.slots.blur_s and (current := self._round_at(time_s + EARLY_S)):
            switch_s = current.switches_s[bisect_right(current.switches_s, time_s + EARLY_S) - 1]
            return max(time_s, switch_s + self.slots.blur_s)
        return time_s

    def observe(self, observation: Observation) -> None:
        """A window of one of this node's ranks."""
        self._own_regions.add(observation.region)
        region = self.account.regions.get(observation.region)
        if region and region.is_remote:
            region.is_remote, region.log = False, WindowLog(observation)
        self._add(observation)

    def _add(self, observation: Observation) -> bool:
        """False if another rank speaks for the region."""
        current = self._round_at(observation.start_s)
        settings = current.regions.get(observation.region) if current else None
        if not self.account.add(observation, settings.base if settings else OWN_SETTING):
            return False
        self._heard_s = max(self._heard_s, observation.end_s)
        if not self._planner and (settings is None or settings.needs_windows):
            self._unsent = [*self._unsent[-MAX_REPORTED_WINDOWS:], observation]
        return True

    def finish(self) -> None:
        """Tuning has ended in the middle of a round. What has run of it still counts."""
        if self._rounds:
            self._measure(self._rounds[-1])

    def take_unsent(self) -> list[Observation]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def follow(self, plan: Plan | None, offset_s: float, state: JobState) -> None:
        """Called at each beat on the other nodes. The offset turns the plan's times into this node's."""
        self.slots.side_by_side, self._core_scale = state.side_by_side, state.worst_case.core_scale
        self.is_ready = plan is not None and plan.grid_checksum == self._checksum
        for round_ in plan.rounds if plan and self.is_ready else ():
            if not self._rounds or round_.start_s > self._rounds[-1].planned.start_s:
                self._start_phases(round_.regions, offset_s)
                self._append(round_, offset_s)
        if self._rounds and self._has_ended(self._rounds[-1].round, state.now_s):
            self._measure(self._rounds[-1])

    def _start_phases(self, regions: list[RegionSettings], offset_s: float) -> None:
        known = self._rounds[-1].regions if self._rounds else {}
        for settings in regions:
            is_new = settings.path in known and settings.phase_since_s > known[settings.path].phase_since_s
            if is_new and settings.path in self.account.regions:
                self.account.regions[settings.path].start_phase(settings.phase_since_s + offset_s)

    def lead(self, remote: list[Observation], state: JobState) -> Plan:
        """Called at each beat on the first node, with the windows of regions that only others run."""
        assert self._planner
        account, now_s = self.account, state.now_s
        for observation in remote:
            if observation.region not in self._own_regions and self._add(observation):
                account.regions[observation.region].is_remote = True
                account.spend(
                    observation.source, observation.region, observation.seconds, observation.worst_s
                )
        account.age(state.elapsed_s - self._aged_s, state.elapsed_s)
        self._aged_s = state.elapsed_s
        running = {
            path
            for path, each in account.regions.items()
            if now_s - each.log.heard_s < 2 * each.log.cycle_s + SILENCE_S
        }
        self.slots.side_by_side, self._core_scale = state.side_by_side, state.worst_case.core_scale
        if running and (not self._rounds or self._rounds[-1].round.start_s <= now_s):
            self._plan_if_due(state, running)
        return Plan(now_s, self._checksum, [each.planned for each in self._rounds])

    def _plan_if_due(self, state: JobState, running: set[CallPath]) -> None:
        assert self._planner
        regions, current = self.account.regions, self._rounds[-1] if self._rounds else None
        shifts = {path: regions[path].log.take_shift() for path in running}
        is_check = any(shifts.values())
        for path, shift in shifts.items():
            if shift and shift.kind == "power":  # Other power means another phase.
                regions[path].start_phase(shift.since_s)
        if current:
            is_over = is_check or self._has_ended(current.round, state.now_s)
            has_new_region = (
                current.round.slot_count > 2 * MIN_SLOTS and not running <= current.regions.keys()
            )
            if not (is_over or has_new_region or self._planner.is_overspending(state)):
                return
            self._measure(current)
            for path, shift in shifts.items():
                if shift and shift.kind == "pace":
                    regions[path].note_pace_shift(shift)
            for path, settings in current.regions.items():
                if regions[path].phase_since_s > settings.phase_since_s:
                    self._planner.tuner.leave_phase(path)
            is_check |= any(regions[path].surprises for path in running)
        is_remote = any(regions[path].is_remote for path in running)
        are_coupled = len(running) > 1 and (state.side_by_side or is_remote or self._clock_delay_s > PROMPT_S)
        state = state._replace(side_by_side=are_coupled)
        slot_s = self.slots.choose_s(
            [regions[path] for path in running], state.elapsed_s, is_even=self._planner.keeps_slots_even
        )
        self._append(self._planner.next_round(state, slot_s, running, is_check), 0.0)

    def _has_ended(self, round_: Round, now_s: float) -> bool:
        return self._heard_s >= round_.end_s or now_s > round_.end_s + max(LATE_WINDOWS_S, 2 * round_.slot_s)

    def _append(self, round_: Round, offset_s: float) -> None:
        if self._rounds:
            self._measure(self._rounds[-1])
        self._rounds = [*self._rounds[-1:], _LocalRound(round_, offset_s)]

    def _measure(self, local: _LocalRound) -> None:
        if local.is_measured:
            return
        local.is_measured = True
        for path, region in self.account.regions.items():
            timing = Timing(self.slots.holds_visits(region), self._clock_delay_s)
            unplanned = RegionSettings(path, OWN_SETTING, [OWN_SETTING] * len(local.round.trial_slots), 0.0)
            result = region.measure(local.round, local.regions.get(path, unplanned), timing)
            if result and self._planner:
                self._planner.tuner.learn(path, result)
        self.account.note_placebos()
        self.account.note_stretches(self._grid, self._core_scale)
