"""Makes the job's rounds under a power cap, and the ladder that goes with them.

In a *holding* round the governors pick the clocks, and one reference measures what the cap costs. In a
*learning* round all nodes stay on one level, so that trials are compared with a known setting. A *check* is
a short round whose reference shows whether the program is in another phase. The account books the base of
all three under a label that stands for whatever the governors have picked.
"""

import math
from typing import Literal

import numpy as np
from msgspec.structs import replace

from hpctune.control.account.job import Account
from hpctune.control.cap.governor import PLANNED_EXCESS
from hpctune.control.cap.keeper import CapKeeper
from hpctune.control.cap.ladder import level_for, setting_on, speed_at
from hpctune.control.planner import Planner
from hpctune.model.cap import WINDOW_S, Ladder, governed_label, is_governed
from hpctune.model.outcome import RegionMap
from hpctune.model.plan import JobState, Observation, RegionSettings, Round
from hpctune.model.settings import CallPath, Grid
from hpctune.policies.guarded.capped import CappedTuner
from hpctune.policies.guarded.tuner import GuardedTuner
from hpctune.policies.tuner import Outlook, RegionOutlook, Settings

TRIAL_SLOTS = (1, 3, 5)
CHECK_SLOTS = 6
ROUGH_ROUNDS = 2  # In the job's first learning rounds, the ladder's errors look like shifts of the demand.
# After this many rounds in a phase, learning takes at most this share of the time.
FREE_LEARNING_ROUNDS, LEARNING_SHARE = 6, 0.05
MIN_HOLDING_S, MAX_HOLDING_S = 5.0, 180.0
AGE_SHARE = 0.1  # A holding round lasts this share of the time since the last check.
# Where references are dear, it lasts the root of this times their cost times the job's age.
REFERENCE_SPACING = 50.0
CHECK_COST = 0.03  # Checks may cost this share of the time.
MAX_PATIENCE_S = 30.0
MAX_LABELS = 64  # The account then sums up the old ones, so that it does not grow with the job.


class CapPlanner(Planner):
    keeps_slots_even = True  # A reference passes the cap, so a longer one could not be paid for.

    def __init__(self, tuner: GuardedTuner, account: Account, grid: Grid, keeper: CapKeeper) -> None:
        self._capped = CappedTuner(tuner)
        super().__init__(self._capped, account, grid)
        self.ladder: Ladder | None = None
        self.affordable_power = math.inf  # on every node of the job
        self._keeper, self._label = keeper, governed_label(grid)
        self._scale = 1.0  # It turns believed watts into the ladder's powers.
        self._previous: Literal["holding", "learning", "check"] = "learning"
        self._checked_cap_w, self._needs_check = keeper.watts, False
        self._patience_s, self._learning_rounds = 0.0, 0
        self._checked_s = self._next_check_s = self._next_learning_s = -math.inf

    def is_overspending(self, state: JobState) -> bool:
        """A holding round ends early when the demand shifts, as in a new phase, or the cap is changed."""
        return self._previous == "holding" and self._is_check_due(state)

    def _is_check_due(self, state: JobState) -> bool:
        has_shifted = self._keeper.governor.shifted_s > self._checked_s
        is_wanted = self._needs_check or has_shifted or self._keeper.watts != self._checked_cap_w
        return is_wanted and state.now_s >= self._next_check_s

    def next_round(self, state: JobState, slot_s: float, running: set[CallPath], is_check: bool) -> Round:
        capped, outlook = self._capped, self._cap_outlook(state, slot_s, running)
        self._update_ladder(outlook, state.now_s)
        ladder = self.ladder or self._keeper.ladder
        power = min(ladder.levels[0].power, self.affordable_power)
        is_binding, cost_s = power < ladder.levels[0].power, _reference_cost_s(ladder, power, slot_s)
        self._needs_check |= is_check or capped.doubts_phase or (is_binding and not capped.knows(running))
        has_left_phase = capped.has_left_phase
        capped.doubts_phase, capped.has_left_phase, capped.base = False, False, {}
        if self._previous == "check":
            self._renew_label(state.now_s)
            # Where shifts of the demand keep proving to be no new phase, they are checked less often.
            self._patience_s = 0.0 if has_left_phase else min(MAX_PATIENCE_S, 2 * self._patience_s + 1)
            self._next_check_s = max(self._next_check_s, state.now_s + self._patience_s)
        if cost_s == math.inf:  # The cap leaves no room for a reference.
            self._next_check_s = state.now_s + MIN_HOLDING_S
        elif self._is_check_due(state):
            return self._check(state, slot_s, ladder, power, cost_s)
        # A program that has changed once may change again, so the cost is measured before any trial.
        elif is_binding and not has_left_phase:
            trials = self._trials(state, outlook, ladder, power)
            if trials:
                return self._learning_round(state, outlook, ladder, power, trials)
        return self._holding_round(state, slot_s, ladder, cost_s)

    def _check(self, state: JobState, slot_s: float, ladder: Ladder, power: float, cost_s: float) -> Round:
        if self._keeper.watts != self._checked_cap_w:
            self._checked_cap_w, self._capped.rounds_learned = self._keeper.watts, 0
        if self._next_check_s > -math.inf:
            self._renew_label(state.now_s)
        base_power = level_for(ladder, power).power
        slot_count = CHECK_SLOTS + round(_saving_up_s(ladder, power, slot_s) / slot_s)
        round_ = self._with_reference(state, slot_s, slot_count, slot_count - 2, ladder, base_power)
        self._capped.base = self._base_at(ladder, base_power)
        self._previous, self._needs_check, self._checked_s = "check", False, round_.end_s
        self._next_check_s = round_.end_s + cost_s / CHECK_COST
        return round_

    def _renew_label(self, now_s: float) -> None:
        """The base is about to change much, and the account must not take that for noise."""
        self._label = governed_label(self._grid, self._label["governed"] + 1)
        if self._label["governed"] % MAX_LABELS == 0:
            for region in self._account.regions.values():
                region.start_phase(now_s)

    def note_power(self, observation: Observation) -> None:
        self._capped.note_power(observation)

    def with_choice(self, region_map: RegionMap) -> RegionMap:
        """The map, with the setting that the governor has settled on."""
        if not self.ladder or region_map.path not in self.ladder.regions:
            return region_map
        level = level_for(self.ladder, self._keeper.governor.affordable_power, alternation=0.5)
        return replace(region_map, chosen=setting_on(self.ladder, level, region_map.path) or self._grid.top)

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

    def _update_ladder(self, outlook: Outlook, now_s: float) -> None:
        """The present clocks keep their power on the new ladder, so that the measured demands still hold."""
        ladder, keeper = self._capped.ladder(outlook), self._keeper
        if ladder:
            present = {path: setting_on(keeper.ladder, keeper.level, path) for path in ladder.regions}
            self._scale = keeper.level.power / self._capped.watts(present, outlook.offset_w)
            levels = [replace(level, power=level.power * self._scale) for level in ladder.levels]
            self.ladder = replace(ladder, levels=levels, made_s=now_s)

    def _base_at(self, ladder: Ladder, power: float) -> Settings:
        return {path: setting_on(ladder, level_for(ladder, power), path) for path in self._account.regions}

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
        self._previous = "learning"
        self._learning_rounds += 1
        slots, slot_count = list(TRIAL_SLOTS[: len(trials)]), 2 * len(trials) + 1
        base = self._base_at(ladder, power)
        probes = {n: self._power_of(base | trial, outlook) for n, trial in zip(slots, trials, strict=True)}
        # The base pays only for what a window cannot absorb. The governor spreads the rest over more time.
        unabsorbed = sum(probes.values()) - power * (len(probes) + PLANNED_EXCESS * WINDOW_S / outlook.slot_s)
        base_power = level_for(ladder, power - max(0.0, unabsorbed) / (slot_count - len(probes))).power
        self._capped.base = base = self._base_at(ladder, base_power)
        regions = self._governed([base | trial for trial in trials])
        powers: dict[int, float | None] = {slot: probes.get(slot, base_power) for slot in range(slot_count)}
        round_ = Round(state.now_s + state.lead_s, outlook.slot_s, slot_count, [], slots, regions, powers)
        if self._learning_rounds <= ROUGH_ROUNDS:
            self._checked_s = round_.end_s
        return round_

    def _holding_round(self, state: JobState, slot_s: float, ladder: Ladder, cost_s: float) -> Round:
        self._previous = "holding"
        if cost_s == math.inf:
            seconds = MIN_HOLDING_S
        elif any(self._label in region.measured_settings for region in self._account.regions.values()):
            spacing_s = math.sqrt(REFERENCE_SPACING * cost_s * state.elapsed_s)
            seconds = max(MIN_HOLDING_S, AGE_SHARE * (state.now_s - self._checked_s), spacing_s)
        else:
            seconds = min(WINDOW_S, cost_s / CHECK_COST)
        slot_count = max(CHECK_SLOTS, round(min(seconds, MAX_HOLDING_S) / slot_s))
        if cost_s == math.inf:
            return Round(state.now_s + state.lead_s, slot_s, slot_count, [], [], self._governed([]))
        # The governor needs time to save up for the reference.
        slot = self._chance.randrange(min(slot_count // 2, math.ceil(WINDOW_S / slot_s)), slot_count - 1)
        return self._with_reference(state, slot_s, slot_count, slot, ladder, None)

    def _with_reference(
        self, state: JobState, slot_s: float, slot_count: int, slot: int, ladder: Ladder, beside: float | None
    ) -> Round:
        """The slots beside it do not help to pay for it, or the cap would seem to cost more than it does."""
        powers = {slot - 1: beside, slot: ladder.levels[0].power, slot + 1: beside}
        return Round(state.now_s + state.lead_s, slot_s, slot_count, [slot], [], self._governed([]), powers)

    def _governed(self, trials: list[Settings]) -> list[RegionSettings]:
        return self._settings_by_region(dict.fromkeys(self._account.regions, self._label), trials)


def _saving_up_s(ladder: Ladder, power: float, slot_s: float) -> float:
    """How long it takes to save what a window cannot absorb of a reference, with half the clocks' range."""
    unabsorbed = (ladder.levels[0].power - power) * slot_s - PLANNED_EXCESS * WINDOW_S * power
    if unabsorbed <= 0:
        return 0.0
    shed = (power - ladder.levels[-1].power) / 2
    return unabsorbed / shed if shed > 0 else math.inf


def _reference_cost_s(ladder: Ladder, power: float, slot_s: float) -> float:
    """The time that the job loses by paying for a reference. It is infinite if the clocks cannot pay."""
    excess, rest_s = (ladder.levels[0].power - power) * slot_s, WINDOW_S - slot_s
    if excess <= 0:
        return 0.0
    if _saving_up_s(ladder, power, slot_s) >= rest_s:
        return math.inf
    absorbed = min(excess, PLANNED_EXCESS * WINDOW_S * power)
    # What a window cannot absorb must be saved both before the reference and after it.
    paying_power = power - (2 * excess - absorbed) / rest_s
    return max(0.0, WINDOW_S - (slot_s + rest_s * speed_at(ladder, paying_power)) / speed_at(ladder, power))
