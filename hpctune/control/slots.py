"""How long a slot is. Short ones give many comparisons, and long ones give exact ones with few switches."""

import math
from collections import deque
from statistics import median

from hpctune.control.account.region import RegionAccount
from hpctune.model.events import VISIT
from hpctune.model.plan import SLOT_S

PROMPT_S = 0.02  # A clock or a meter that follows within this time is taken to follow at once.
BLURS_PER_SLOT = 3.0
CYCLES_PER_SLOT = 1.1  # where each visit is one window
# A slot's edges blur the windows that they cut. That can hide a seventh of the loss in slots of two windows,
# and less in longer ones. So a slot has one window for each so many standard deviations in the measured loss.
FEWEST_WINDOWS, MOST_WINDOWS, SIGMAS_PER_WINDOW = 2.0, 10.0, 5.0
# A young job makes many trials while it has no time to spare, so it can afford fewer switches.
YOUNG_S, YOUNG_SLOT_S = 60.0, 2 * SLOT_S
# A slot lasts as long as so many switches, up to a limit. On a large node, one takes milliseconds.
SWITCHES_PER_SLOT, SLOW_SWITCH_SLOT_S = 40.0, 0.5
RECENT_SWITCHES = 15


class SlotLength:
    def __init__(self, clock_delay_s: float, meter_lag_s: float) -> None:
        blur_s = clock_delay_s + meter_lag_s
        # This is how long after a switch the meters show all of it.
        self.blur_s = math.ceil(blur_s / SLOT_S - 0.1) * SLOT_S if blur_s > PROMPT_S else 0.0
        self.side_by_side = False  # Ranks run different regions at once.
        self._switches_s: deque[float] = deque([0.0], maxlen=RECENT_SWITCHES)

    def note_switch(self, seconds: float) -> None:
        """Writing the knobs took so long."""
        self._switches_s.append(seconds)

    def holds_visits(self, region: RegionAccount) -> bool:
        """Whether a visit keeps the setting of the slot in which it began."""
        return region.log.unit == VISIT and not self.blur_s and not self.side_by_side

    def choose_s(self, regions: list[RegionAccount], age_s: float, *, is_even: bool) -> float:
        """Long enough for the regions that take three quarters of the time. Even slots stay as at first."""
        needs = sorted((self._needed_s(region, is_even), region.seconds) for region in regions)
        left_s = 0.75 * sum(seconds for _, seconds in needs)
        while len(needs) > 1 and left_s > needs[0][1]:
            left_s -= needs.pop(0)[1]
        shortest_s = YOUNG_SLOT_S
        if not is_even:
            for_switches_s = min(SWITCHES_PER_SLOT * median(self._switches_s), SLOW_SWITCH_SLOT_S)
            shortest_s = max(for_switches_s, YOUNG_SLOT_S if age_s < YOUNG_S else SLOT_S)
        slot_s = max(needs[0][0], BLURS_PER_SLOT * self.blur_s, shortest_s)
        return round(slot_s / SLOT_S) * SLOT_S if self.blur_s else slot_s

    def _needed_s(self, region: RegionAccount, is_even: bool) -> float:
        if self.holds_visits(region):
            return CYCLES_PER_SLOT * region.log.cycle_s
        windows = FEWEST_WINDOWS if is_even else region.loss_sigmas / SIGMAS_PER_WINDOW
        return min(max(FEWEST_WINDOWS, windows), MOST_WINDOWS) * region.log.window_s
