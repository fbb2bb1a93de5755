"""The first node's job: to keep the bound, and to decide each region's next steps.

The job earns time to lose as it runs. All regions buy it at one price, so it goes where it saves most.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from hpctune.model.plan import BEAT_S, SLOT_S, Step
from hpctune.model.settings import CallPath
from hpctune.policies.guarded.arms import REFERENCE, TOP, Arms
from hpctune.policies.guarded.evidence import Floats
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.guarded.scores import LASTING_RUNG, PRICES, Scores
from hpctune.policies.policy import JobState

BOUND_SIGMAS = 1.7  # this much of the doubt about the time lost counts against the bound
SPENDING_SHARE = 0.35  # spare time or debt is spread over this share of the job so far,
SPENDING_STEPS = 20  # or this many steps
FUTURE_SHARE = 0.7  # what a trial teaches is taken to serve for this share of the steps so far,
FUTURE_STEPS = 120  # counting this many from the start
TRIALS_IN_A_ROW = 2  # then the best arm runs, so that every trial has a known neighbour
TELLING_WEIGHT = 1.5  # of the time that a reference frees by shrinking the doubt
SWITCH_COST = 0.004  # of a step's energy, which a trial must promise
START_SHARE = 0.25  # of the bound, open to tuning while the cost of starting is still being paid off
MIN_TELLING_PRICE = 0.15  # comparisons are worth something even with time to spare: they measure the saving
REFERENCE_GAP = 4.0  # steps between references are at most this times the root of the steps so far
WINDOWS_PER_STEP = 2.0
BLURS_PER_STEP = 8.0
HOLD_SHARE = 0.01  # the best arm is held for this share of the region's time so far,
MAX_HOLD_S = 2.0  # up to this
SWITCHES_PER_FIT = 10  # a fit is due once the switches have grown by one part in this many
RECENT_S = 20.0
SILENCE_S = 5.0  # a region with no window for this long, and for four usual ones, cannot be tuned


@dataclass(eq=False)
class Schedule:
    """One region's steps."""

    learner: RegionLearner
    by_visit: bool = False  # each visit is a window, and keeps the arm that it began on
    is_remote: bool = False  # its windows come from another node
    steps: list[Step] = field(default_factory=lambda: [Step(-1e9, REFERENCE)])
    end_s: float = 0.0  # of the last
    hold_s: float = 0.0  # no visit before this time needs a decision
    trials_in_a_row: int = 0
    recent_s: float = 0.0
    counted_s: float = 0.0
    reference_due_s: float = 0.0  # of the region's own time
    scores: Scores | None = None

    def is_running(self, now_s: float) -> bool:
        return now_s - self.learner.heard_s < 2 * self.learner.cycle_s + 3 * BEAT_S

    @property
    def is_silent(self) -> bool:
        return self.learner.unmeasured_s > max(SILENCE_S, 4 * self.learner.window_s)

    @property
    def duty(self) -> float:
        """The share of the time that the region runs, while it is running."""
        return self.learner.window_s / self.learner.cycle_s

    def pending(self, arm_count: int) -> Floats:
        """How many steps on each arm the beliefs know nothing of yet."""
        unheard = sum(step.start_s >= self.learner.heard_s for step in self.steps)
        steps = self.steps[max(0, len(self.steps) - unheard - (self.learner.unfitted + 1) // 2) :]
        return np.bincount([step.arm for step in steps], minlength=arm_count).astype(float)


class Planner:
    def __init__(self, arms: Arms, max_slowdown_percent: float, time_exponent: int) -> None:
        self._arms, self._time_exponent = arms, time_exponent
        self.max_loss = 1 - 1 / (1 + max_slowdown_percent / 100)  # as a share of the job's time
        self.schedules: dict[CallPath, Schedule] = {}
        self.surely_lost_s = 0.0  # on the node that has lost most
        self._recent_s = self._beat_s = 0.0
        self._turn = 0

    def scores(self, schedule: Schedule, state: JobState) -> Scores:
        if schedule.scores is None or schedule.scores.is_stale(state.now_s) or not schedule.scores.is_metered:
            schedule.scores = Scores(schedule.learner, state, self._time_exponent)
        return schedule.scores

    def beat(self, state: JobState) -> None:
        """Keep each running region's steps decided until the next beat's plan can have arrived."""
        now_s = state.now_s
        passed_s, self._beat_s = state.elapsed_s - self._beat_s, state.elapsed_s
        kept = math.exp(-passed_s / max(RECENT_S, state.elapsed_s / 5))
        known = bool(self.schedules)
        self._recent_s = kept * self._recent_s + passed_s * known
        for schedule in self.schedules.values():
            total_s = schedule.learner.total_s
            schedule.recent_s, schedule.counted_s = (
                kept * schedule.recent_s + total_s - schedule.counted_s,
                total_s,
            )
            while len(schedule.steps) > 16 and schedule.steps[1].start_s < now_s:
                del schedule.steps[0]
        running = [schedule for schedule in self.schedules.values() if schedule.is_running(now_s)]
        by_clock = [s for s in running if state.side_by_side or state.lead_s or not s.by_visit]
        for together in [by_clock] if state.side_by_side and by_clock else [[each] for each in by_clock]:
            start_s = max(now_s + state.lead_s, *(schedule.end_s for schedule in together))
            while start_s < now_s + state.lead_s + BEAT_S - SLOT_S / 2:
                self._add_steps(together, start_s, state, in_slots=True)
                start_s = together[0].end_s
        for schedule in self.schedules.values():
            if schedule not in running and schedule.end_s > 0:  # it must not come back on a trial
                arm = REFERENCE if schedule.is_silent else self._resting_arm(schedule, state)
                schedule.steps.append(Step(max(now_s + state.lead_s, schedule.end_s), arm))
                schedule.end_s = 0.0

    def enter(self, schedule: Schedule, state: JobState) -> None:
        """With no other node to tell, each visit can be a step."""
        alone = not (state.lead_s or state.side_by_side)
        if (
            alone
            and schedule.by_visit
            and (state.now_s >= schedule.hold_s or schedule.learner.watch.is_suspicious)
        ):
            self._add_steps([schedule], state.now_s, state, in_slots=False)

    def _resting_arm(self, schedule: Schedule, state: JobState) -> int:
        if state.side_by_side:  # it would miss the references of the others
            return REFERENCE
        return int(self.scores(schedule, state).best[self._budget(schedule, state, 1.0)[0]])

    def _step_s(self, schedule: Schedule, state: JobState) -> float:
        """The shortest step that gives a comparison."""
        learner = schedule.learner
        return max(
            learner.cycle_s if schedule.by_visit else WINDOWS_PER_STEP * learner.window_s,
            BLURS_PER_STEP * state.blur_s,
        )

    def _add_steps(
        self, together: list[Schedule], start_s: float, state: JobState, *, in_slots: bool
    ) -> None:
        """Regions that run side by side share the meter and some clocks, so they choose as one."""
        step_s = max(self._step_s(schedule, state) for schedule in together)
        if in_slots:
            step_s = max(1, round(step_s / SLOT_S)) * SLOT_S
        values, resting = zip(*(self._values(s, start_s, step_s, state) for s in together), strict=True)
        if len(together) > 1:
            values = self._agreed(together, values, resting)
        arms = tuple(int(each.argmin()) for each in values)
        hold_s = min(MAX_HOLD_S, HOLD_SHARE * together[0].learner.total_s) * (arms == resting)
        if in_slots:
            step_s = max(step_s, round(hold_s / SLOT_S) * SLOT_S)
        for schedule, arm, best in zip(together, arms, resting, strict=True):
            schedule.trials_in_a_row = (schedule.trials_in_a_row + 1) * (arm != best)
            if arm != schedule.steps[-1].arm or not in_slots:
                schedule.learner.switches += arm != schedule.steps[-1].arm
                schedule.steps.append(Step(start_s, arm))
            schedule.end_s, schedule.hold_s = start_s + step_s, start_s + max(hold_s, SLOT_S / 2)
            if arm == REFERENCE:
                own_s = schedule.learner.total_s + (start_s + step_s - state.now_s) * schedule.duty
                schedule.reference_due_s = own_s + REFERENCE_GAP * math.sqrt(own_s * step_s * schedule.duty)

    def _agreed(
        self, together: list[Schedule], values: tuple[Floats, ...], resting: tuple[int, ...]
    ) -> tuple[Floats, ...]:
        """All take the same shared clocks. They try their own in turn, to tell who slows the job."""
        arms, self._turn = self._arms, self._turn + 1
        by_kind = np.full((len(values), arms.kinds.max() + 1), np.inf)
        for place, (schedule, each) in enumerate(zip(together, values, strict=True)):
            if place != self._turn // TRIALS_IN_A_ROW % len(together):
                best = resting[place]
                held = best if best != REFERENCE and schedule.learner.windows[best] else TOP
                each[1:][arms.own_clocks[1:] != arms.own_clocks[held]] = np.inf
            np.minimum.at(by_kind[place], arms.kinds, each)
        kind = by_kind.sum(axis=0).argmin()
        return tuple(np.where(arms.kinds == kind, each, np.inf) for each in values)

    def _values(
        self, schedule: Schedule, start_s: float, step_s: float, state: JobState
    ) -> tuple[Floats, int]:
        """Each arm's score less what can be learned from it, or infinity; and the arm with the best score."""
        learner, last = schedule.learner, schedule.steps[-1].arm
        top_differs = state.side_by_side or state.lowers_waiting_ranks
        if learner.unfitted > learner.switches // SWITCHES_PER_FIT or top_differs > learner.top_differs:
            learner.top_differs |= top_differs
            learner.fit()
        scores, busy_s = self.scores(schedule, state), step_s * schedule.duty
        rung, spare_s, doubt_s = self._budget(schedule, state, step_s)
        best, values = int(scores.best[rung]), np.full(len(self._arms), np.inf)
        own_s = learner.total_s + (start_s - state.now_s) * schedule.duty
        is_due = own_s >= schedule.reference_due_s or learner.watch.is_suspicious
        if schedule.is_silent or not learner.watts or (is_due and best != REFERENCE != last):
            values[REFERENCE] = 0.0
            return values, best if not schedule.is_silent else REFERENCE

        pending = schedule.pending(len(self._arms))
        worth = FUTURE_SHARE * (learner.total_s / busy_s + FUTURE_STEPS) * scores.hope(rung, pending)
        worth *= schedule.trials_in_a_row < TRIALS_IN_A_ROW
        price = max(float(scores.prices[min(rung, LASTING_RUNG)]), MIN_TELLING_PRICE)
        freed_s = BOUND_SIGMAS * scores.telling(last, pending[REFERENCE]) / (2 * doubt_s or 1.0)
        worth[REFERENCE] += TELLING_WEIGHT * price * freed_s / busy_s
        worth -= SWITCH_COST
        worth[best] = max(0.0, worth[best])
        worth[last] = 0.0  # a step is compared with its neighbours, so one like the last tells nothing
        # Even in debt, the best arm stays open: the price has seen to it that it pays debt off.
        affordable = scores.worst_loss * busy_s <= spare_s - doubt_s + self.max_loss * busy_s
        affordable[[REFERENCE, scores.fallback]] = True
        affordable[best] |= spare_s > 0
        return np.where(affordable, scores.table[rung] - worth, np.inf), best

    def _budget(self, schedule: Schedule, state: JobState, step_s: float) -> tuple[int, float, float]:
        """The rung of the price of time, the seconds that may still be lost, and the doubt about them.

        Regions side by side may hold up different ranks, so each of them keeps the bound by itself.
        """
        sharing = [schedule] if state.side_by_side else list(self.schedules.values())
        elapsed_s = max(schedule.learner.total_s if state.side_by_side else state.elapsed_s, 1e-3)
        lost_s, variance = sum(s.learner.lost_s for s in sharing), sum(s.learner.doubt()[0] for s in sharing)
        if not state.side_by_side:
            lost_s = max(lost_s, self.surely_lost_s)
        lost_s += sum(self._promised_s(each, state) for each in sharing)
        rate = self.max_loss - state.overhead_share
        earned = max(
            self.max_loss - state.overhead_s / max(state.elapsed_s, 1e-3), min(rate, START_SHARE * rate)
        )
        spare_s = earned * elapsed_s - lost_s
        doubt_s, losses = math.sqrt(variance), np.zeros(len(PRICES))
        for each in sharing:
            share = (
                1.0 if state.side_by_side else each.recent_s / self._recent_s if self._recent_s else each.duty
            )
            losses += share * self.scores(each, state).best_loss
        surplus_s = spare_s - BOUND_SIGMAS * doubt_s
        allowed = (rate if earned > START_SHARE * rate else earned) - BOUND_SIGMAS * doubt_s / elapsed_s
        allowed += surplus_s / max(SPENDING_STEPS * step_s, SPENDING_SHARE * elapsed_s)
        rung = int(np.append(losses[:-1] <= allowed, True).argmax())
        # The lowest price that keeps the bound leaves some time over; the next lower one spends it.
        return max(0, rung - int(surplus_s > step_s * losses[max(0, rung - 1)])), float(spare_s), doubt_s

    def _promised_s(self, schedule: Schedule, state: JobState) -> float:
        """What the steps already decided may lose beyond what they earn, and have not yet booked."""
        total_s, end_s, scores = 0.0, schedule.end_s, self.scores(schedule, state)
        for start_s, arm in reversed(schedule.steps):
            if end_s <= state.now_s - BEAT_S:
                break
            total_s += (end_s - max(start_s, state.now_s - BEAT_S)) * max(
                0.0, scores.loss[arm] - self.max_loss
            )
            end_s = start_s
        return float(total_s * schedule.duty)
