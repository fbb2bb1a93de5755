"""The leader's job: to keep the bound, and to decide each region's next step.

The job earns time to lose as it runs. All regions buy it at one price, so it goes where it saves most.
"""

import math

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.books import INTERVAL_SIGMAS, SIDE_BY_SIDE, Books
from hpctune.policies.guarded.chapter import Sum
from hpctune.policies.guarded.learner import Market, RegionLearner
from hpctune.policies.guarded.messages import MIN_STEP_S, Plan, Report
from hpctune.policies.guarded.surface import priors
from hpctune.policies.guarded.track import Delays, Track
from hpctune.policies.options import OBJECTIVES, PolicyOptions
from hpctune.store.learned_records import Learned, RegionMemory
from hpctune.store.records import CallPath, Estimate

MAX_REGIONS = 64  # further ones stay at the defaults

# Doubt about the time lost so far counts against the bound.
PLAN_SIGMAS = 2.1  # this much when the price of time is set
VETTING_SIGMAS = 1.6  # and this much when one step is vetted
BOOKING_ERROR = 0.025  # of the time lost: windows that span a switch are booked to one setting
MILD_SHARE = 0.7  # settings that lose this share of the allowance pay doubt off, so they stay open
RESERVE_STEPS = 0.3  # the time kept back for trials
SPENDING_STEPS = 30  # spare time or debt is spread over this many steps,
SPENDING_SHARE = 0.5  # or this share of the job so far, which keeps the price steady
FREED_SHARE = 0.2  # how much of the time that doubt holds back is credited to a reading that removes it

WANTED_MARGIN = 0.019  # half the width of the saving's interval
MARGIN_DUE_STEPS = 250  # by when that is wanted
REFERENCE_GAPS = (8, 25, 110)  # steps between references: at first, while the margin is wider, and at most
GAP_GROWTH = 3


class Planner:
    def __init__(self, options: PolicyOptions, arms: Arms, stored: Learned, delays: Delays) -> None:
        self._arms, self._delays = arms, delays
        self._max_loss = 1 - 1 / (1 + options.max_slowdown_percent / 100)
        self._time_exponent = OBJECTIVES[options.objective]
        self._stored = {memory.path: memory for memory in stored.memories}
        self._tracks: dict[CallPath, Track] = {}
        self._books = Books()
        self._rung = 0
        self._shared = False  # regions have been seen to run side by side
        priors(arms.grid, False)  # built now, before any region waits for an answer

    @property
    def _learners(self) -> list[RegionLearner]:
        return [track.learner for track in self._tracks.values()]

    @property
    def _allowed_loss(self) -> float:
        """The share of the job's time that tuning may add."""
        return self._max_loss - self._books.overhead

    def take(self, report: Report, now_s: float) -> None:
        self._books.take(report)
        for region in report.regions:
            if region.path not in self._tracks and len(self._tracks) < MAX_REGIONS:
                learner = RegionLearner(self._arms, region, self._stored.get(region.path))
                self._tracks[region.path] = Track(learner, self._delays)
            if track := self._tracks.get(region.path):
                track.learner.take(region, self._shared)
                track.heard(now_s)

    def fit_one(self, now_s: float) -> None:
        """Do the heavy work for at most one region."""
        for track in self._tracks.values():
            track.settle(now_s)
        if due := [learner for learner in self._learners if learner.needs_fit]:
            self._shared |= self._books.overlap(self._learners) > SIDE_BY_SIDE
            market = Market(self._books.power_w, self._time_exponent, self._rung, self._shared)
            max(due, key=lambda learner: len(learner.untold)).fit(market)

    def advance(self, path: CallPath, now_s: float) -> None:
        """On a single node: the present step has been measured, so start the next at once."""
        track = self._tracks.get(path)
        if track and now_s >= max(track.held_until_s, track.steps[-1].start_s + MIN_STEP_S):
            self._add_step(track, now_s, now_s)

    def schedule(self, now_s: float) -> bool:
        """On many nodes: keep each running region's steps decided far enough ahead. True if one was added."""
        added, start_s = False, now_s + self._delays.lead_s
        for track in self._tracks.values():
            if max(track.held_until_s, self._end_s(track)) <= start_s and track.is_running(now_s):
                self._add_step(track, start_s, now_s)
                added = True
        return added

    def plan(self, now_s: float) -> Plan:
        regions = [(path, list(track.steps), track.busiest) for path, track in self._tracks.items()]
        return Plan(now_s, self._arms.checksum, regions)

    def _step_s(self, track: Track) -> float:
        return track.step_s(by_clock=bool(self._delays.lead_s) or self._shared)

    def _end_s(self, track: Track) -> float:
        return track.steps[-1].start_s + self._step_s(track)

    def _add_step(self, track: Track, start_s: float, now_s: float) -> None:
        running = [other for other in self._tracks.values() if other is track or other.is_running(now_s)]
        arm = (
            REFERENCE
            if self._needs_reference(track, now_s)
            else self._next_arm(track, running, start_s, now_s)
        )
        if arm == REFERENCE and self._shared:  # one meter sees them all, so they go to the default together
            for member in running:
                member.add_step(arm, start_s)
                member.held_until_s = start_s + max(map(self._step_s, running))
        else:
            track.add_step(arm, start_s)

    def _needs_reference(self, track: Track, now_s: float) -> bool:
        learner, step = track.learner, track.steps[-1].number + 1
        gap, (least, hurried, most) = step - track.last_reference_step, REFERENCE_GAPS
        most = min(most, max(least, GAP_GROWTH * (track.last_reference_step - learner.chapter.first_step)))
        if not learner.is_ready or learner.doubts_reference or self._allowed_loss <= 0 or gap >= most:
            return True
        if gap < hurried:
            return False
        variance = sum(other.saving_variance for other in self._learners)
        wanted_j = WANTED_MARGIN * math.sqrt(max(1, MARGIN_DUE_STEPS / step)) * self._books.power_w * now_s
        is_a_cause = learner.saving_variance * len(self._tracks) >= variance / 2
        return is_a_cause and INTERVAL_SIGMAS * math.sqrt(variance) > wanted_j

    def _next_arm(self, track: Track, running: list[Track], start_s: float, now_s: float) -> int:
        allowed = self._allowed_loss
        losses = {other: other.learner.lost() for other in self._tracks.values()}
        lost = sum(losses.values(), Sum())
        doubt_s = math.hypot(math.sqrt(lost.variance), BOOKING_ERROR * lost.value)
        spare_s = allowed * start_s - lost.value
        for other in running:
            spare_s -= other.promised_s(
                now_s, start_s if other is track else max(start_s, self._end_s(other))
            )

        pace_s = sum(self._step_s(other) * other.share for other in running) / sum(
            other.share for other in running
        )
        surplus_s = spare_s - PLAN_SIGMAS * doubt_s - RESERVE_STEPS * pace_s
        spending_s = max(SPENDING_STEPS * pace_s, SPENDING_SHARE * now_s)
        self._rung = _cheapest_rung(
            [(other, other.share) for other in running], allowed + surplus_s / spending_s
        )
        # The lowest price that keeps the bound leaves some time over; the next lower one spends it.
        rung = max(0, self._rung - (surplus_s > 0))

        busy_s = self._step_s(track) * track.share
        affordable_loss = allowed + (spare_s - VETTING_SIGMAS * doubt_s) / busy_s
        if spare_s > 0:
            affordable_loss = max(affordable_loss, MILD_SHARE * allowed)
        held_back_s = PLAN_SIGMAS * losses[track].variance / (doubt_s or 1.0)
        return track.learner.choose(rung, affordable_loss, FREED_SHARE * held_back_s / busy_s)

    def chosen(self, now_s: float) -> dict[CallPath, int]:
        """One measured arm for each region, such that together they keep the bound."""
        whole_s = max(now_s, self._books.spent_s, MIN_STEP_S)
        ready = {path: track for path, track in self._tracks.items() if track.learner.is_ready}
        shares = {track: track.learner.spent_s / whole_s for track in ready.values()}
        rung = _cheapest_rung(list(shares.items()), self._allowed_loss)
        losses = {track: float(track.learner.outlook.best_loss[rung]) for track in shares}
        left = max(0.0, self._allowed_loss - sum(shares[track] * losses[track] for track in shares))

        def gain(track: Track) -> float:
            best_tried = track.learner.outlook.best_tried
            return shares[track] * (
                best_tried(losses[track])[0] - best_tried(losses[track] + left / shares[track])[0]
            )

        arms = {}
        for track in sorted(
            shares, key=gain, reverse=True
        ):  # what the price leaves over goes to these in turn
            arms[track] = track.learner.outlook.best_tried(losses[track] + left / shares[track])[1]
            left -= shares[track] * (track.learner.outlook.loss[arms[track]] - losses[track])
        return {path: arms[track] for path, track in ready.items()}

    def estimates(self, now_s: float) -> tuple[Estimate, Estimate] | None:
        return self._books.estimates(self._learners, now_s)

    def why_unmeasured(self) -> str:
        if not self._tracks:
            return "no region gave a measure of work"
        if self._allowed_loss <= 0:
            return "the bound on slowdown leaves no time for trials"
        return "too few windows to tell"

    def export(self, now_s: float) -> list[RegionMemory]:
        memories = (self._tracks[path].learner.export(path, arm) for path, arm in self.chosen(now_s).items())
        return [memory for memory in memories if memory]


def _cheapest_rung(shares: list[tuple[Track, float]], allowed_loss: float) -> int:
    """The lowest price of time at which the regions' best arms lose no more than is allowed."""
    losses = np.atleast_1d(sum(share * track.learner.outlook.best_loss for track, share in shares))
    return int(np.append(losses[:-1] <= allowed_loss, True).argmax())
