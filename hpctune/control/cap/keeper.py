"""Keeps one node's power cap: it turns what a policy asks for into what the governor allows."""

import math
from typing import NamedTuple

from hpctune.control.cap.governor import FixedSpan, Governor
from hpctune.control.cap.ladder import general_ladder, level_for, setting_on
from hpctune.control.cap.rank_loads import RankLoads
from hpctune.control.cap.sharing import Sharing
from hpctune.control.energy import EnergyHistory
from hpctune.model.cap import TOLERANCE, Ladder, Needs, Period, governed_label, is_governed
from hpctune.model.events import Waited
from hpctune.model.plan import Round
from hpctune.model.settings import CallPath, Grid, Setting

# Between two levels, a node alternates with this period. It divides a window, so windows see no ripple.
# All nodes alternate in step, since a job runs at the pace of whichever is on the lower level.
ALTERNATION_S = 2.5
EARLY_S = 0.03  # A tick that is this near is made now, which spares a wake-up.
EARLY_SLOT_S = 0.003
UNKNOWN_CODE_S = 3.0  # After this long outside the ladder's regions, the general ladder takes over.
UNREACHABLE_S = 2.0  # After this long over the cap at the lowest clocks, the user is told.
TYPICAL_S = 60.0  # The slots beside a reference run at the mean power of this much time.


class Clocks(NamedTuple):
    label: Setting  # under which the account books the time
    setting: Setting


class CapKeeper:
    def __init__(self, watts: float, grid: Grid, energy: EnergyHistory, now_s: float) -> None:
        self.watts = watts
        self.governor = Governor(energy, grid.switch_s, now_s)
        self.sharing = Sharing(self._wish_w)
        self.ladder = self._general = general_ladder(grid)
        self.level = self.ladder.levels[0]
        self.learned: Ladder | None = None
        self.next_tick_s = now_s + self.governor.tick_s
        self._grid, self._energy, self._label = grid, energy, governed_label(grid)
        self._rounds: list[Round] = []  # in the first node's time
        self._plan_offset_s = 0.0
        self.beat_s = self._reachable_s = now_s
        self._known_code_s = -math.inf
        self._loads = RankLoads()
        self._alternation = 0.0  # It goes from 0 to 1 in each period.
        self._typical_power, self._typical_ticks = 1.0, 0

    def narrow(self, grid: Grid) -> None:
        """A clock can no longer be set. What this node has promised to others still holds."""
        self._grid, self._label, self.learned, self._rounds = grid, governed_label(grid), None, []
        self.ladder = self._general = general_ladder(grid, self.ladder.levels[0].power)
        self.level = level_for(self.ladder, self.governor.power)

    def share_w(self, now_s: float) -> float:
        return self.watts + self.sharing.borrowed_w(now_s)

    def follow(self, rounds: list[Round], ladder: Ladder | None, offset_s: float) -> None:
        """Called at each beat. With no ladder, the last one stays."""
        self._rounds, self._plan_offset_s = rounds, offset_s
        base = rounds[-1].regions[0].base if rounds and rounds[-1].regions else self._label
        if is_governed(base) and base != self._label:
            self._label, self._typical_ticks = base, 0
        if ladder and ladder is not self.learned:
            self.learned, self._general = ladder, general_ladder(self._grid, ladder.levels[0].power)

    def tick(self, now_s: float) -> float | None:
        """It does nothing unless a tick is due. If the lowest clocks pass the cap, it gives their watts."""
        if now_s < self.next_tick_s - EARLY_S:
            return None
        governor, tick_s = self.governor, self.governor.tick_s
        # Ticks fall on the beats and between them, so all nodes wake at the same instants.
        due_s = self.beat_s + tick_s * math.floor((now_s + EARLY_S - self.beat_s) / tick_s + 1e-6)
        self.next_tick_s, offset_w = due_s + tick_s, self._energy.offset_w
        is_known = now_s - self._known_code_s < UNKNOWN_CODE_S
        self.ladder = self.learned if self.learned and is_known else self._general
        governor.tick(
            now_s, self.share_w(now_s), offset_w, self.ladder.levels[-1].power, self._fixed_spans(now_s)
        )
        self._alternation = ((due_s - self._plan_offset_s + tick_s / 2) % ALTERNATION_S) / ALTERNATION_S
        self.level = level_for(self.ladder, governor.power, self._alternation)
        self._typical_ticks = min(self._typical_ticks + 1, round(TYPICAL_S / tick_s))
        power = max(self.ladder.levels[-1].power, min(governor.power, self.ladder.levels[0].power))
        self._typical_power += (power - self._typical_power) / self._typical_ticks
        return self._check_reach(now_s)

    def _fixed_spans(self, now_s: float) -> list[FixedSpan]:
        spans, ends_s = [], math.inf
        for round_ in reversed(self._rounds):
            for slot, power in round_.powers.items():
                start_s = round_.start_s + self._plan_offset_s + slot * round_.slot_s
                if now_s - round_.slot_s < start_s < ends_s:
                    spans.append(FixedSpan(start_s, start_s + round_.slot_s, power or self._typical_power))
            ends_s = round_.start_s + self._plan_offset_s
        return spans

    def _check_reach(self, now_s: float) -> float | None:
        if self.level is not self.ladder.levels[-1]:
            self._reachable_s = now_s
        if now_s - self._reachable_s < UNREACHABLE_S + 2 * self._energy.lag_s:
            return None
        watts = (self._energy.watts(now_s - UNREACHABLE_S / 2, now_s) or 0.0) + self._energy.offset_w
        # A short burst above the cap does no harm while the windows hold.
        is_over = watts > (1 + TOLERANCE) * max(self.watts, self.share_w(now_s))
        return watts if is_over and self.governor.window_excess_j > 0 else None

    def clocks(self, region: CallPath | None, asked: Setting, now_s: float, *, is_metered: bool) -> Clocks:
        """For one rank. The power of the one that `is_metered` is taken for the node's."""
        if self.learned and region in self.learned.regions:
            self._known_code_s = now_s
        power = self._fixed_power(region, asked, now_s)
        if is_metered:
            self.governor.note(now_s, power or self.level.power)
        if power and power > self.level.power:
            self._reachable_s = now_s
        if power and is_governed(asked):
            ladder = self.learned or self._general
            return Clocks(asked, setting_on(ladder, level_for(ladder, power), region))
        if power:
            return Clocks(asked, asked)
        ceiling = setting_on(self.ladder, self.level, region)
        if is_governed(asked):
            return Clocks(asked, ceiling)
        if not asked or any(round_.powers for round_ in self._rounds):
            return Clocks(self._label, ceiling)
        # A policy that knows nothing of the cap gets what it asks for, as far as that is no higher.
        lower = Setting({**asked, **{axis: min(mhz, asked.get(axis, mhz)) for axis, mhz in ceiling.items()}})
        return Clocks(asked if lower == asked else self._label, lower)

    def _fixed_power(self, region: CallPath | None, asked: Setting, now_s: float) -> float | None:
        """If the plan has fixed this setting for now, and the governor allows it."""
        for round_ in reversed(self._rounds):
            slot = math.floor((now_s + EARLY_SLOT_S - self._plan_offset_s - round_.start_s) / round_.slot_s)
            settings = next((each for each in round_.regions if each.path == region), None)
            # A visit keeps the setting of the slot in which it began.
            for each in slot, slot - 1:
                if settings and each in round_.powers and round_.setting_in(each, settings) == asked:
                    typical = level_for(self.learned or self._general, self._typical_power, self._alternation)
                    power = round_.powers[each] or typical.power
                    return power if self.governor.allows(power, round_.slot_s) else None
        return None

    def note_wait(self, waited: Waited) -> None:
        self._loads.add(waited, self.level.time)

    def needs(self, ranks: list[int]) -> Needs:
        self._loads.set_ranks(ranks, self.level.time)
        if not self.governor.demand_w:
            return Needs()
        return Needs(
            self.watts - self._energy.offset_w,
            self.governor.demand_w * self._loads.discount,
            self.governor.affordable_power,
            self._loads.busiest,
        )

    def _wish_w(self, period: Period) -> float:
        """What this node needs beyond its cap, to keep pace with the job's busiest rank."""
        if not self.governor.demand_w or period.power <= 0:
            return 0.0
        # A rank that waits for its GPU looks idle, but its node has no time to spare.
        if all(axis.scope != "device" for axis in self._grid.axes):
            self._loads.compare(period, self.ladder)
        needed_w = self.governor.demand_w * period.power * self._loads.discount
        return needed_w + self._energy.offset_w - self.watts
