"""Makes the job's rounds under a power cap, and the ladder that goes with them.

In a *holding* round the governors pick the clocks, and one reference measures what the cap costs. In a
*learning* round all nodes stay on one rung, so that trials are compared with a known setting. The account
books the base of both under one label.
"""

import math

import numpy as np
from msgspec.structs import replace

from hpctune.control.account.job import Account
from hpctune.control.cap.governor import PLANNED_EXCESS
from hpctune.control.cap.keeper import CapKeeper
from hpctune.control.cap.ladder import rung_for, setting_on, speed_at
from hpctune.control.planner import Planner
from hpctune.model.cap import WINDOW_S, Ladder, governed_label, is_governed
from hpctune.model.outcome import RegionMap
from hpctune.model.plan import JobState, RegionSettings, Round
from hpctune.model.settings import CallPath, Grid
from hpctune.policies.guarded.capped import CappedTuner
from hpctune.policies.guarded.tuner import GuardedTuner
from hpctune.policies.tuner import Outlook, RegionOutlook, Settings

TRIAL_SLOTS = (1, 3, 5)
CHECK_SLOTS = 6  # The reference is the last but one, so that the base has saved up for it.
FREE_LEARNING_ROUNDS = 6  # After so many in a phase, learning takes at most
LEARNING_SHARE = 0.05  # this share of the time.
MIN_HOLDING_S, MAX_HOLDING_S = 5.0, 60.0
AGE_SHARE = 0.1  # A holding round lasts this share of the time since the demand last shifted,
REFERENCE_COST = 0.004  # or longer if references would cost more than this share of the time.
CHECK_COST = 0.03  # Those that look for a new phase may cost this share.


class CapPlanner(Planner):
    def __init__(self, tuner: GuardedTuner, account: Account, grid: Grid, keeper: CapKeeper) -> None:
        self._capped = CappedTuner(tuner)
        super().__init__(self._capped, account, grid)
        self.ladder: Ladder | None = None
        self._keeper, self._label = keeper, governed_label(grid)
        self._scale = 1.0  # It turns believed watts into the ladder's powers.
        self._checked_s = self._next_check_s = self._next_learning_s = -math.inf
        self._is_holding = False
        self._planned_cap_w = keeper.watts

    def is_overspending(self, state: JobState) -> bool:
        """A holding round ends early when the demand shifts, as in a new phase, or the cap is changed."""
        return self._is_holding and (self._is_check_due(state) or self._keeper.watts != self._planned_cap_w)

    def _is_check_due(self, state: JobState) -> bool:
        return self._keeper.governor.shifted_s > self._checked_s and state.now_s >= self._next_check_s

    def next_round(self, state: JobState, slot_s: float, running: set[CallPath], is_check: bool) -> Round:
        if self._keeper.watts != self._planned_cap_w:
            self._planned_cap_w, self._capped.rounds_learned = self._keeper.watts, 0
        outlook = self._cap_outlook(state, slot_s, running)
        self._update_ladder(outlook)
        ladder = self.ladder or self._keeper.ladder
        power = min(ladder.rungs[0].power, self._keeper.job_needs.affordable_power)
        cost_s = _reference_cost_s(ladder, power, slot_s)
        self._is_holding, self._capped.base = False, {}
        if power < ladder.rungs[0].power and cost_s < math.inf:
            is_check = is_check or self._is_check_due(state) or not self._capped.knows(running)
            if is_check and state.now_s >= self._next_check_s:
                self._checked_s = state.now_s + state.lead_s + CHECK_SLOTS * slot_s
                self._next_check_s = state.now_s + cost_s / CHECK_COST
                return self._learning_round(state, outlook, ladder, power, [])
            if trials := self._trials(state, outlook, ladder, power):
                return self._learning_round(state, outlook, ladder, power, trials)
        else:
            self._checked_s = state.now_s
        self._is_holding = True
        return self._holding_round(state, slot_s, ladder.rungs[0].power, cost_s)

    def with_choice(self, region_map: RegionMap) -> RegionMap:
        """The map, with the setting that the governor has settled on."""
        if not self.ladder or region_map.path not in self.ladder.regions:
            return region_map
        rung = rung_for(self.ladder, self._keeper.governor.affordable_power, phase=0.5)
        return replace(region_map, chosen=setting_on(self.ladder, rung, region_map.path) or self._grid.top)

    def _cap_outlook(self, state: JobState, slot_s: float, running: set[CallPath]) -> Outlook:
        regions = {
            path: RegionOutlook(
                path in running,
                [each for each in region.measured_settings if not is_governed(each)],
                np.zeros_like,
            )
            for path, region in self._account.regions.items()
        }
        return Outlook(
            regions,
            self._account.recent_shares(),
            allowed_loss=1.0,
            bold_loss=1.0,
            elapsed_s=state.elapsed_s,
            slot_s=slot_s,
            offset_w=state.offset_w,
            worst_case=state.worst_case,
            are_coupled=state.side_by_side,
        )

    def _update_ladder(self, outlook: Outlook) -> None:
        """The present clocks keep their power on the new ladder, so that the measured demands still hold."""
        ladder, keeper = self._capped.ladder(outlook), self._keeper
        if ladder:
            present = {path: setting_on(keeper.ladder, keeper.rung, path) for path in ladder.regions}
            self._scale = keeper.rung.power / self._capped.watts(present, outlook.offset_w)
            rungs = [replace(rung, power=rung.power * self._scale) for rung in ladder.rungs]
            self.ladder = replace(ladder, rungs=rungs)

    def _base_at(self, ladder: Ladder, power: float) -> Settings:
        return {path: setting_on(ladder, rung_for(ladder, power), path) for path in self._account.regions}

    def _power_of(self, settings: Settings, outlook: Outlook) -> float:
        return self._scale * self._capped.watts(settings, outlook.offset_w)

    def _trials(self, state: JobState, outlook: Outlook, ladder: Ladder, power: float) -> list[Settings]:
        if self._capped.rounds_learned >= FREE_LEARNING_ROUNDS and state.now_s < self._next_learning_s:
            return []
        trials = self._capped.trials_near(
            power / self._scale, outlook, self._base_at(ladder, power), len(TRIAL_SLOTS)
        )
        self._next_learning_s = state.now_s + (2 * len(trials) + 1) * outlook.slot_s / LEARNING_SHARE
        return trials

    def _learning_round(
        self, state: JobState, outlook: Outlook, ladder: Ladder, power: float, trials: list[Settings]
    ) -> Round:
        """With no trials, it checks the phase with a reference."""
        slots, references = list(TRIAL_SLOTS[: len(trials)]), [] if trials else [CHECK_SLOTS - 2]
        slot_count = 2 * len(trials) + 1 if trials else CHECK_SLOTS
        base = self._base_at(ladder, power)
        probes = {n: self._power_of(base | trial, outlook) for n, trial in zip(slots, trials, strict=True)}
        probes |= dict.fromkeys(references, ladder.rungs[0].power)
        # The base pays only for what a window cannot absorb. The governor spreads the rest over more time.
        unabsorbed = sum(probes.values()) - power * (len(probes) + PLANNED_EXCESS * WINDOW_S / outlook.slot_s)
        base_power = rung_for(ladder, power - max(0.0, unabsorbed) / (slot_count - len(probes) - 1)).power
        self._capped.base = base = self._base_at(ladder, base_power)
        return Round(
            state.now_s + state.lead_s,
            outlook.slot_s,
            slot_count,
            references,
            slots,
            self._region_settings([base | trial for trial in trials]),
            dict.fromkeys(range(slot_count), base_power) | probes,
        )

    def _holding_round(self, state: JobState, slot_s: float, top_power: float, cost_s: float) -> Round:
        age_s = state.now_s - self._keeper.governor.shifted_s
        seconds = max(MIN_HOLDING_S, min(AGE_SHARE * age_s, MAX_HOLDING_S))
        if cost_s == math.inf:  # The cap leaves no room for a reference.
            slot_count, references = max(CHECK_SLOTS, round(seconds / slot_s)), []
        else:
            slot_count = max(CHECK_SLOTS, round(max(seconds, cost_s / REFERENCE_COST) / slot_s))
            # The governor needs time to save up for the reference.
            references = [
                self._chance.randrange(min(slot_count // 2, math.ceil(WINDOW_S / slot_s)), slot_count - 1)
            ]
        regions, powers = self._region_settings([]), dict.fromkeys(references, top_power)
        return Round(state.now_s + state.lead_s, slot_s, slot_count, references, [], regions, powers)

    def _region_settings(self, trials: list[Settings]) -> list[RegionSettings]:
        return [
            RegionSettings(
                path, self._label, [each[path] for each in trials], region.phase_since_s, region.is_remote
            )
            for path, region in self._account.regions.items()
        ]


def _reference_cost_s(ladder: Ladder, power: float, slot_s: float) -> float:
    """The time that the job loses by paying for a reference. It is infinite if the clocks cannot pay."""
    excess, rest_s = (ladder.rungs[0].power - power) * slot_s, WINDOW_S - slot_s
    absorbed = min(excess, PLANNED_EXCESS * WINDOW_S * power)
    if excess > 0 and (rest_s <= 0 or excess - absorbed > (power - ladder.rungs[-1].power) / 2 * rest_s):
        return math.inf
    # What a window cannot absorb must be saved both before the reference and after it.
    paying_power = power - (2 * excess - absorbed) / max(rest_s, slot_s)
    return max(0.0, WINDOW_S - (slot_s + rest_s * speed_at(ladder, paying_power)) / speed_at(ladder, power))
