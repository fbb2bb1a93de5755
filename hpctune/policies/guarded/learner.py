"""All that the leader knows about one region."""

import math
from dataclasses import dataclass

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE, TOP, Arms
from hpctune.policies.guarded.change import ChangeWatch
from hpctune.policies.guarded.chapter import Chapter, Reading, Sum
from hpctune.policies.guarded.measure import Measured, Noise
from hpctune.policies.guarded.memory import NO_MEMORY, Memory, Recollection, doubted, recall, to_evidence
from hpctune.policies.guarded.messages import RegionReport
from hpctune.policies.guarded.outlook import PRICES, Outlook
from hpctune.policies.guarded.surface import Belief, priors
from hpctune.store.learned_records import RegionMemory
from hpctune.store.records import CallPath

STEPS_PER_FIT = 12  # a fit is due once the steps have grown by one part in this many
MAX_STEPS_BETWEEN_FITS = 20
MAX_UNTOLD_STEPS = 600  # a region that never gives a clean reference is never fitted
REFUSAL_STEPS = 60  # how long an arm that shared hardware refused is taken to stay refused
SAME_INPUT = (0.15, 0.08)  # how far log time and log power at the reference may be from the stored ones
OPTIMISM_SIGMAS = (1.3, 0.5)  # how much doubt counts in an arm's favour, at first and in the end
OPTIMISM_STEPS = 50  # until it is halfway between
CARRIED_FREEDOM = 6.0  # how many readings the last chapter's noise counts for in the next


@dataclass(frozen=True, slots=True)
class Market:
    """The job-wide facts that a region's outlook depends on."""

    power_w: float = 0.0
    time_exponent: int = 0  # of the objective
    rung: int = 0  # of the price of time
    shared: bool = False  # regions run side by side, so each one's power includes the others' savings


class RegionLearner:
    def __init__(self, arms: Arms, report: RegionReport, stored: RegionMemory | None) -> None:
        self._arms = arms
        self.report = report  # the latest
        self.eases = False
        self.spent_s = 0.0
        self.settled_step = -1  # the readings of the steps up to this one are all in
        self.untold: dict[int, int] = {}  # by step, the arms that the outlook does not know about
        self.doubts_reference = False
        self._age = 2 * OPTIMISM_STEPS if stored else 0  # in steps, of what is remembered
        self._baseline = report.baseline
        self._stored = stored
        self._memory = recall(stored.evidence, stored.shared_variances, arms) if stored else NO_MEMORY
        self._noise = (Noise(), Noise())
        self._closed_lost, self._closed_account = Sum(), (Sum(), Sum())
        self._open_chapter()
        self.fit(Market())

    def _open_chapter(self) -> None:
        self.chapter = Chapter(len(self._arms), self.settled_step + 1, self.spent_s)
        self._measured: tuple[Measured, Measured] | None = None
        self._watches = (ChangeWatch(), ChangeWatch())
        self._refusals: dict[int, tuple[int, int]] = {}  # asked arm: granted arm and step
        self._suspects: list[float] = []  # the time surprises since the watches were last calm
        self._fitted_step = self.settled_step
        self._must_fit = True

    def take(self, report: RegionReport, shared: bool) -> None:
        self.report = report
        if not any(self._baseline):  # the first report may come before any clean window
            self._baseline = report.baseline
        self.eases |= report.eases
        self.spent_s = max(self.spent_s, report.spent_s)
        for tally in report.tallies:
            if tally.arm == TOP and not (shared or self.eases):
                tally.arm = REFERENCE
            if 0 <= tally.arm < len(self._arms):
                self.chapter.add(tally)

    def settle(self, step: int, asked: int) -> None:
        """Take note that a step's readings are all in."""
        self.settled_step = step
        self.untold.pop(step - MAX_UNTOLD_STEPS, None)
        readings = self.chapter.readings(step)
        if not readings:
            return
        reading = next((reading for reading in readings if reading.arm == asked), readings[0])
        self._refusals.pop(asked, None)
        if reading.arm != asked != REFERENCE:
            self._refusals[asked] = reading.arm, step
            self._must_fit = True
        self._watch(reading)
        if reading.arm == REFERENCE:
            self.chapter.note_reference(step)
            self._must_fit |= not self.is_ready or self.chapter.reference_spells <= 2

    def _watch(self, reading: Reading) -> None:
        if self._measured is None:
            return
        surprises, sigmas = [], []
        for watch, value, found, belief in zip(
            self._watches, reading[1:], self._measured, self._beliefs, strict=True
        ):
            surprises.append(value - found.reference_now - belief.mean[reading.arm])
            doubt = found.noise.sigma**2 * (1 + 6 / found.noise.freedom)
            sigmas.append(math.sqrt(doubt + belief.variance[reading.arm]))
            watch.add(surprises[-1], sigmas[-1])
        self.chapter.note_surprise(self.settled_step, reading.arm, surprises[0] / sigmas[0])
        suspicious = any(watch.is_suspicious for watch in self._watches)
        self._suspects = [*self._suspects, surprises[0]] if suspicious else []
        self.doubts_reference = suspicious and reading.arm == REFERENCE
        self._must_fit |= any(watch.is_alarmed for watch in self._watches)

    def choose(self, rung: int, affordable_loss: float, held_back_steps: float) -> int:
        first, last = OPTIMISM_SIGMAS
        age = self._age + self.settled_step - self.chapter.first_step
        optimism = last + (first - last) * OPTIMISM_STEPS / (OPTIMISM_STEPS + age)
        return self.outlook.choose(
            rung, affordable_loss, held_back_steps, list(self.untold.values()), optimism
        )

    @property
    def is_ready(self) -> bool:
        """Whether this chapter has a reference to compare trials with."""
        return self._measured is not None

    @property
    def needs_fit(self) -> bool:
        steps = min(self.settled_step // STEPS_PER_FIT, (self.settled_step - self.chapter.first_step) // 4)
        interval = min(max(1, steps), MAX_STEPS_BETWEEN_FITS)
        if self._suspects:  # a fit now would explain the change away as drift
            interval += 4
        return self._must_fit or (self.is_ready and self.settled_step - self._fitted_step >= interval)

    def fit(self, market: Market) -> None:
        """Bring the outlook and the books up to date. This takes a millisecond or two."""
        if any(watch.is_alarmed for watch in self._watches):
            self._book_change()
            self._close_chapter()
            self._doubt_memory()
        elif self.chapter.is_full:
            self._age += self.settled_step - self.chapter.first_step
            self._close_chapter()
        self._measured = self.chapter.measure(self.settled_step, self._noise)
        self._check_memory()
        shared = market.shared or self.eases
        fresh = self._measured or (None, None)
        time, power = (
            Belief(prior, known.joined(found))
            for prior, known, found in zip(priors(self._arms.grid, shared), self._memory, fresh, strict=True)
        )
        self._beliefs = time, power
        granted = {
            asked: arm
            for asked, (arm, step) in self._refusals.items()
            if not market.shared or step + REFUSAL_STEPS > self.settled_step
        }
        dearness = market.power_w / self.chapter.power_w if market.power_w and self.chapter.power_w else 1.0
        noise = [found.noise for found in self._measured] if self._measured else self._noise
        # A product of energy and time prices time at their ratio, which tuning lowers to about this.
        prices = dearness * (PRICES + 0.85 * market.time_exponent)
        self.outlook = Outlook(time, power, granted, shared, prices, market.rung, noise)
        self._booked_s = self.chapter.seconds_by_arm(self.spent_s)
        self._lost = self._believed_loss()
        self.saving_variance = self.account()[1].variance
        self.untold = {step: arm for step, arm in self.untold.items() if step > self.settled_step}
        self._fitted_step, self._must_fit = self.settled_step, False

    def _book_change(self) -> None:
        """The steps before the alarm changed pace for an unknown reason. The bound blames the setting."""
        jump_s = sum(-math.expm1(-min(abs(jump), 2.0)) for jump in self._suspects) * self.report.window_s
        self._closed_lost += Sum(jump_s if sum(self._suspects) > 0 else 0.0)
        lost, saved = self._closed_account
        doubt = Sum(0.0, (jump_s / 2) ** 2)
        self._closed_account = lost + doubt, saved + doubt * self.chapter.power_w

    def _believed_loss(self) -> Sum:
        seconds = self.chapter.seconds_by_arm(self.spent_s)
        variance = self._beliefs[0].variance_of(seconds * (1 - self.outlook.loss))
        return Sum(float(seconds @ self.outlook.loss), variance)

    def _check_memory(self) -> None:
        """Demote what is remembered to a hint if the input or the answer looks different now."""
        if self._measured is None:
            return
        changed = any(map(Recollection.conflicts_with, self._memory, self._measured))
        if self._stored is not None:
            changed |= bool(
                (np.abs(np.subtract(self._at_reference(), self._stored.reference)) > SAME_INPUT).any()
            )
            self._stored = None
        if changed:
            self._doubt_memory()

    def _doubt_memory(self) -> None:
        self._memory, self._age = doubted(self._memory), 0

    def _at_reference(self) -> tuple[float, float]:
        assert self._measured is not None
        time, power = self._measured
        return self._baseline[0] + time.reference_now, self._baseline[1] + power.reference_now

    def _remembered(self) -> Memory:
        time, power = self._measured or (None, None)
        return self._memory[0].updated(time), self._memory[1].updated(power)

    def _close_chapter(self) -> None:
        self._closed_lost += self._believed_loss()
        self._closed_account = self.account()
        self._memory = self._remembered()
        if self._measured:
            time, power = (
                Noise(m.noise.sigma, min(m.noise.freedom, CARRIED_FREEDOM)) for m in self._measured
            )
            self._noise = time, power
        self._open_chapter()

    def lost(self) -> Sum:
        """The seconds that tuning has cost so far. Time since the last fit is charged at the worst."""
        unbooked_s = self.chapter.seconds_by_arm(self.spent_s) - self._booked_s
        return self._closed_lost + self._lost + Sum(float(unbooked_s @ self.outlook.worst_loss))

    def account(self) -> tuple[Sum, Sum]:
        """Seconds lost and joules saved, by measurement alone."""
        lost, saved = self.chapter.account(self._measured, self.spent_s)
        return lost + self._closed_account[0], saved + self._closed_account[1]

    def export(self, path: CallPath, chosen: int) -> RegionMemory | None:
        memory = self._remembered()
        if self._measured is None or not memory[0].effects:
            return None
        shared = memory[0].shared_variance, memory[1].shared_variance
        return RegionMemory(
            path, self._arms.settings[chosen], to_evidence(memory, self._arms), shared, self._at_reference()
        )
