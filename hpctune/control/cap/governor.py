"""Feedback on the meter. It has the last word on how much power the node may draw next."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpctune.control.energy import EnergyHistory
from hpctune.model.cap import TOLERANCE, WINDOW_S

TICK_S, SLOW_METER_TICK_S = 0.25, 0.5
PROMPT_METER_S = 0.02
# These three are shares of the cap.
MEAN_MARGIN = 0.002  # The whole job aims this far under it.
PLANNED_EXCESS = 0.5 * TOLERANCE  # No window is planned to be further over it than this,
MAX_EXCESS = 0.75 * TOLERANCE  # and the clocks drop at once before one gets further over it than this.
UNSEEN_LAGS = 2.0  # A rise in power goes unanswered for this many times the meter's lag.
REPAYMENT_S = 5.0  # The mean's debt or credit is spread over this time.
MAX_CREDIT_S, MAX_DEBT_S = 0.1, 1.0  # at the cap's power
MIN_SPREAD_S = 1.0  # A window's excess is spread over at least this time.
RECENT_S, STEADY_S = 1.5, 15.0  # Demand has shifted when its means over these two spans differ
MIN_SHIFT, SHIFT_DEVIATIONS = 0.03, 4.0  # by this share, and by this many times their usual difference.


class FixedSpan(NamedTuple):
    """A time for which the plan has set the clocks, such as a reference slot."""

    start_s: float
    end_s: float
    power: float


class Governor:
    """Powers are relative, as on a ladder. The node's demand, which is measured, turns them into watts."""

    def __init__(self, energy: EnergyHistory, switch_s: float, now_s: float) -> None:
        self.tick_s = TICK_S if energy.lag_s <= PROMPT_METER_S else SLOW_METER_TICK_S
        self.demand_w: float | None = None
        self.affordable_power = math.inf  # as a lasting mean
        self.power = math.inf  # for now, while no span is fixed
        self.shifted_s = now_s
        self._energy, self._expected = energy, EnergyHistory(now_s, 0.0)
        self._delay_s = switch_s + energy.lag_s / 2
        self._reaction_s = self.tick_s + switch_s + energy.lag_s
        self._latest_span_s = max(self.tick_s, 3 * energy.lag_s)
        self._excesses: deque[tuple[float, float]] = (
            deque()
        )  # Each tick's start, and its joules over the cap.
        self._ticked_s = self._noted_s = self._metered_since_s = now_s
        self._applied_power = 1.0
        self._credit_j = self._usual_shift = self._room_w = self._latest_demand_w = 0.0
        self._spare_j, self._peak_demand_w = math.inf, 0.0

    def note(self, now_s: float, power: float | None = None) -> None:
        """From now on, the clocks are expected to draw this power, or else as much as before."""
        passed_s, self._noted_s = max(0.0, now_s - self._noted_s), max(now_s, self._noted_s)
        self._expected.add(now_s, self._expected.total_j + self._applied_power * passed_s)
        self._applied_power = power or self._applied_power

    @property
    def window_excess_j(self) -> float:
        return sum(excess_j for _, excess_j in self._excesses)

    def allows(self, power: float, seconds: float) -> bool:
        """Whether every window can still be kept after that long at this power."""
        excess_w = power * self._latest_demand_w - self._room_w
        return excess_w * min(seconds, self._reaction_s) <= self._spare_j

    def skip(self, now_s: float) -> None:
        """The time since the last tick says nothing about the job. The clocks stay as they are."""
        self._ticked_s = self._metered_since_s = now_s

    def tick(
        self, now_s: float, cap_w: float, offset_w: float, lowest_power: float, fixed: Sequence[FixedSpan]
    ) -> None:
        self.note(now_s)
        since_s, self._ticked_s = self._ticked_s, now_s
        watts = self._energy.watts(since_s, now_s)
        if watts is None:
            self.skip(now_s)
            return
        self._room_w = cap_w - offset_w - self._headroom_w(cap_w, offset_w)
        self._book(since_s, now_s, (watts - self._room_w) * (now_s - since_s), cap_w)
        if not self._measure_demand(now_s):
            return
        assert self.demand_w
        # Should the latest demand last, the excess must be repayable at half of what the clocks can shed.
        shed_w = max(0.0, self._room_w - lowest_power * self._latest_demand_w) / 2
        self._spare_j = min(
            room_j + shed_w * max(0.0, ahead_s - self._reaction_s)
            for ahead_s, room_j in self._windows(now_s, MAX_EXCESS * cap_w)
        )
        limit = (self._room_w + self._spare_j / self._reaction_s) / self._latest_demand_w
        mean_w = self._credit_j / REPAYMENT_S - MEAN_MARGIN * cap_w
        planned_w = self._planned_excess_w(now_s, PLANNED_EXCESS * cap_w, fixed, self.demand_w)
        self.affordable_power = (self._room_w + mean_w) / self.demand_w
        self.power = min(self.affordable_power, (self._room_w + planned_w) / self.demand_w, limit)

    def _headroom_w(self, cap_w: float, offset_w: float) -> float:
        """A slow meter shows a rise late, so each window leaves room for the highest demand to return."""
        if not self.demand_w:
            return 0.0
        self._peak_demand_w = max(self._peak_demand_w, self.demand_w)
        rise_w = (cap_w - offset_w) * (self._peak_demand_w / self.demand_w - 1)
        return max(0.0, rise_w * UNSEEN_LAGS * self._energy.lag_s / WINDOW_S - PLANNED_EXCESS * cap_w)

    def _book(self, since_s: float, now_s: float, excess_j: float, cap_w: float) -> None:
        self._excesses.append((since_s, excess_j))
        while self._excesses and self._excesses[0][0] < now_s - WINDOW_S + self.tick_s / 2:
            self._excesses.popleft()
        credit_j = self._credit_j - excess_j - MEAN_MARGIN * cap_w * (now_s - since_s)
        self._credit_j = min(MAX_CREDIT_S * cap_w, max(-MAX_DEBT_S * cap_w, credit_j))

    def _measure_demand(self, now_s: float) -> bool:
        """The steady demand is a long mean, so that noise does not move the clocks. A shift restarts it."""
        latest_w = self._demand_since(now_s - self._latest_span_s, now_s)
        recent_s = now_s - max(RECENT_S, self._latest_span_s)
        recent_w = self._demand_since(recent_s, now_s)
        steady_w = self._demand_since(min(recent_s, max(now_s - STEADY_S, self.shifted_s)), now_s)
        if not (latest_w and recent_w and steady_w):
            return False
        shift, least = abs(recent_w / steady_w - 1), max(MIN_SHIFT, SHIFT_DEVIATIONS * self._usual_shift)
        self._usual_shift += (min(shift, least) - self._usual_shift) * self.tick_s / STEADY_S
        if shift > least:
            self.shifted_s, steady_w = now_s, recent_w
        self.demand_w, self._latest_demand_w = steady_w, latest_w
        return True

    def _demand_since(self, since_s: float, now_s: float) -> float | None:
        since_s = max(since_s, self._metered_since_s)
        watts = self._energy.watts(since_s, now_s)
        power = self._expected.watts(since_s - self._delay_s, now_s - self._delay_s)
        return watts / (power or self._applied_power) if watts else None

    def _windows(self, now_s: float, allowed_w: float) -> Iterator[tuple[float, float]]:
        """For each window that is still open: the time to its end, and the excess that it can yet take."""
        room_j = allowed_w * WINDOW_S
        yield WINDOW_S, room_j
        for start_s, excess_j in reversed(self._excesses):
            room_j -= excess_j
            yield start_s + WINDOW_S - now_s, room_j

    def _planned_excess_w(
        self, now_s: float, allowed_w: float, fixed: Sequence[FixedSpan], demand_w: float
    ) -> float:
        """The most by which the time outside the fixed spans may pass the cap, with every window kept."""
        most_w = math.inf
        spans = [
            (max(0.0, span.start_s - now_s), span.end_s - now_s, span.power * demand_w - self._room_w)
            for span in fixed
            if span.start_s < now_s + WINDOW_S
        ]
        for ahead_s, room_j in self._windows(now_s, allowed_w):
            free_s, left_j = ahead_s, room_j
            for start_s, end_s, excess_w in spans:
                if start_s < ahead_s:
                    seconds = min(end_s, ahead_s) - start_s
                    free_s, left_j = free_s - seconds, left_j - seconds * excess_w
            most_w = min(most_w, left_j / max(free_s, MIN_SPREAD_S))
        return most_w
