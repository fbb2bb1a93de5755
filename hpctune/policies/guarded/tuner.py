"""`guarded`'s tuner: it looks for the settings that save most within the time that the account allows."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean

import numpy as np

from hpctune.model.outcome import Outcome
from hpctune.model.settings import CallPath, Grid
from hpctune.policies.guarded import memory
from hpctune.policies.guarded.arms import REFERENCE, TOP, Arms
from hpctune.policies.guarded.evidence import Floats
from hpctune.policies.guarded.known_phases import KnownPhases
from hpctune.policies.guarded.phase import MIN_GAIN, PhaseBeliefs, Prospects, prospects
from hpctune.policies.guarded.summary import region_map
from hpctune.policies.guarded.surface import priors
from hpctune.policies.guarded.trials import worthwhile_trials
from hpctune.policies.options import OBJECTIVES, PolicyOptions
from hpctune.policies.tuner import Outlook, RoundResult, Settings, Tuner
from hpctune.store.learned.records import Case

# The share of the node's energy that a setting must save for each share of time that it adds.
PRICES = (0.0, *np.geomspace(0.04, 30, 40).tolist())
FIRST_SLOTS_LEFT = 200  # A job is expected to go on for this many slots, and as long again as it has run.

Choice = dict[CallPath, int]  # an arm for each region


class GuardedTuner(Tuner):
    def __init__(self, options: PolicyOptions, grid: Grid, stored: list[Case]) -> None:
        super().__init__(options.max_slowdown_percent, options.seed)
        self._options, self._arms = options, Arms(grid)
        self._phases = KnownPhases(self._arms, stored, options.case)
        self._prospects: dict[CallPath, Prospects] = {}  # These three are of the latest outlook.
        self._savings = [(0.0, 0.0)]  # for each loss
        self._outlook: Outlook | None = None
        self._turn = 0
        priors(self._arms.grid, False)  # They are built now, before any region waits for an answer.

    def learn(self, region: CallPath, result: RoundResult) -> None:
        self._phases.learn(region, result)

    def leave_phase(self, region: CallPath) -> None:
        self._phases.leave(region)

    def bases(self, outlook: Outlook) -> Iterator[Settings]:
        """All regions buy time at one price: the lowest at which they keep within the allowed loss."""
        self.assess(outlook, OBJECTIVES[self._options.objective])
        choices = [choice for choice, _ in groupby(self.choices_at(PRICES, outlook, tried_only=True))]
        losses = [self._loss(choice, outlook) for choice in choices]
        savings = [self._saving(choice, outlook) for choice in choices]
        self._savings = sorted([(0.0, 0.0), *zip(np.maximum(losses, 1e-6).tolist(), savings, strict=True)])
        first = next((n for n, loss in enumerate(losses) if loss <= outlook.allowed_loss), len(choices) - 1)
        # That choice leaves time over. Once enough is saved up, a round at the next bolder one spends it.
        if first and losses[first - 1] <= outlook.bold_loss:
            first -= 1
        return (self._settings(choice) for choice in choices[first:])

    def savings_within(self, losses: Floats) -> Floats:
        known_losses, savings = np.array(self._savings).T
        return np.interp(losses, known_losses, savings)

    def trials(self, outlook: Outlook, base: Settings, count: int, max_loss: float) -> list[Settings]:
        # Trials are priced as time will be, once every setting that seems good has been tried.
        price = self._lowest_price(outlook, tried_only=False)
        return self.trials_at(price, outlook, base, count, max_loss)

    def trials_at(
        self, price: float, outlook: Outlook, base: Settings, count: int, max_loss: float
    ) -> list[Settings]:
        """A power cap sets the price of time itself. Under a low cap it is negative, down to -1."""
        arms = self._arms
        affordable = arms.worst_losses(outlook.worst_case) <= max_loss
        affordable[REFERENCE] = False
        affordable[TOP] &= self._top_differs(outlook)
        price *= self._mean_w()

        def within_reach(path: CallPath) -> list[int]:
            """A trial need only beat the settings that the job can run now."""
            measured = {each: arms.numbers[each] for each in outlook.regions[path].measured}
            return [arm for each, arm in measured.items() if affordable[arm] or each == base.get(path)]

        wanted = {
            path: worthwhile_trials(
                each,
                [REFERENCE, *within_reach(path)],
                price,
                affordable,
                self._slots_left(each.phase, outlook),
                count,
            )
            for path, each in self._prospects.items()
            if outlook.regions[path].is_running
        }
        if outlook.are_coupled:
            return self._in_turns(wanted, base, count)
        longest = max(map(len, wanted.values()), default=0)
        return [
            self._settings({p: each[n] for p, each in wanted.items() if n < len(each)})
            for n in range(longest)
        ]

    def _in_turns(self, wanted: dict[CallPath, list[int]], base: Settings, count: int) -> list[Settings]:
        """Coupled regions try one at a time, to show which slows the job. Shared clocks move together."""
        self._turn += 1
        paths = list(wanted)
        queue = sorted(
            (place, (number - self._turn) % len(paths), path, arm)
            for number, path in enumerate(paths)
            for place, arm in enumerate(wanted[path])
        )
        return [
            {other: self._arms.with_shared_clocks(base.get(other), arm) for other in paths}
            | {path: self._arms.settings[arm]}
            for _, _, path, arm in queue[:count]
        ]

    def choices_at(self, prices: Sequence[float], outlook: Outlook, *, tried_only: bool) -> list[Choice]:
        """What is believed best at each price of time. Call `assess` first."""
        prices_w = np.array(prices)[:, None] * self._mean_w()
        scores = {
            path: each.scores(prices_w) + self._costs(each, outlook, tried_only)
            for path, each in self._prospects.items()
        }
        coupled = [
            scores[path] for path in scores if outlook.are_coupled and outlook.regions[path].is_running
        ]
        if coupled:
            # They take the kind of arm whose best arms score least together.
            kinds, together = self._arms.kinds, np.array(coupled)
            totals = [
                together[:, :, kinds == kind].min(axis=2).sum(axis=0) for kind in range(kinds.max() + 1)
            ]
            is_other_kind = kinds != np.argmin(totals, axis=0)[:, None]
            for each in coupled:
                each[is_other_kind] = np.inf
        best = {path: each.argmin(axis=1).tolist() for path, each in scores.items()}
        return [{path: arms[place] for path, arms in best.items()} for place in range(len(prices))]

    @property
    def arms(self) -> Arms:
        return self._arms

    def assess(self, outlook: Outlook, exponent: int) -> dict[CallPath, Prospects]:
        """The objective is energy times time to the power of `exponent`."""
        worst_losses = self._arms.worst_losses(outlook.worst_case)
        self._outlook = outlook
        self._prospects = {
            path: prospects(
                phase,
                self._top_differs(outlook),
                outlook.offset_w,
                exponent,
                outlook.regions[path].unmeasured_loss(worst_losses),
            )
            for path, phase in self._phases.current.items()
        }
        return self._prospects

    def _top_differs(self, outlook: Outlook) -> bool:
        return outlook.are_coupled or outlook.worst_case.core_scale < 1

    def _mean_w(self) -> float:
        return fmean(each.watts for each in self._prospects.values()) if self._prospects else 0.0

    def _costs(self, each: Prospects, outlook: Outlook, tried_only: bool) -> Floats:
        """What each arm must earn to be chosen, in watts. It is infinite for one that is ruled out."""
        costs = np.full(len(self._arms), np.inf if tried_only else MIN_GAIN * each.watts)
        costs[list(each.phase.comparisons)] = MIN_GAIN * each.watts
        costs[REFERENCE] = 0.0
        if not self._top_differs(outlook):
            costs[TOP] = np.inf
        return costs

    def _loss(self, choice: Choice, outlook: Outlook) -> float:
        return max(
            sum(
                shares.get(path, 0.0) * float(self._prospects[path].loss[arm]) for path, arm in choice.items()
            )
            for shares in outlook.shares
        )

    def _saving(self, choice: Choice, outlook: Outlook) -> float:
        return sum(
            outlook.share(path) * (1 - float(self._prospects[path].objective[arm]))
            for path, arm in choice.items()
        )

    def _lowest_price(self, outlook: Outlook, *, tried_only: bool) -> float:
        """At which the regions keep within the allowed loss."""
        for price, choice in zip(
            PRICES, self.choices_at(PRICES, outlook, tried_only=tried_only), strict=True
        ):
            if self._loss(choice, outlook) <= outlook.allowed_loss:
                return price
        return PRICES[-1]

    def _slots_left(self, phase: PhaseBeliefs, outlook: Outlook) -> float:
        """For which what a trial teaches may serve. An earlier run, or Slurm's time limit, says more."""
        left_s = FIRST_SLOTS_LEFT * outlook.slot_s + outlook.elapsed_s
        if self._phases.case and self._phases.case.runtime_s > outlook.elapsed_s:
            left_s = max(left_s, self._phases.case.runtime_s - outlook.elapsed_s)
        return max(0.0, min(left_s, self._options.time_limit_s - outlook.elapsed_s)) / outlook.slot_s

    def _settings(self, choice: Choice) -> Settings:
        return {path: self._arms.settings[arm] for path, arm in choice.items()}

    def _final_choices(self) -> dict[PhaseBeliefs, int]:
        """For each phase, a tried setting. Together they keep the bound by the tuner's own estimate."""
        if self._outlook is None:
            return {}
        outlook = self._outlook._replace(allowed_loss=1 - 1 / (1 + self.max_slowdown_percent / 100))
        self.assess(outlook, OBJECTIVES[self._options.objective])
        price = self._lowest_price(outlook, tried_only=True) * self._mean_w()
        choices = {}
        for phase in (phase for phases in self._phases.by_region.values() for phase in phases):
            each = next((each for each in self._prospects.values() if each.phase is phase), None)
            each = each or prospects(
                phase, phase.top_differs, outlook.offset_w, OBJECTIVES[self._options.objective], np.zeros(1)
            )
            scores = each.scores(price)
            scores[REFERENCE] -= MIN_GAIN * each.watts
            choices[phase] = min({REFERENCE, *phase.comparisons}, key=lambda arm: scores[arm])
        return choices

    def outcome(self, offset_w: float) -> Outcome:
        choices, maps = self._final_choices(), []
        for path, phases in self._phases.by_region.items():
            phase = max(phases, key=lambda each: each.seconds)
            if phase in choices:
                fitted = prospects(phase, phase.top_differs, offset_w, 0, np.zeros(1))
                maps.append(region_map(path, fitted, self._arms, choices[phase], offset_w))
        earlier = self._phases.case or Case("")
        return Outcome(
            maps, case=self._phases.case_name, started_from=earlier.name, earlier_runs=earlier.runs
        )

    def export(self) -> Case | None:
        choices = self._final_choices()
        memories = [
            memory.remember(path, phase, self._arms, choices[phase])
            for path, phases in self._phases.by_region.items()
            for phase in phases
            if phase in choices and phase.comparisons
        ]
        runtime_s = self._outlook.elapsed_s if self._outlook else 0.0
        return Case(self._phases.case_name, bool(self._options.case), memories=memories, runtime_s=runtime_s)
