"""`guarded`'s beliefs with the roles swapped: the least time for each power."""

import math
from collections import defaultdict
from statistics import fmean

import numpy as np

from hpctune.model.cap import Ladder, PowerLevel
from hpctune.model.plan import Observation
from hpctune.model.settings import OWN_SETTING, CallPath, Setting
from hpctune.policies.guarded.arms import REFERENCE
from hpctune.policies.guarded.phase import Prospects
from hpctune.policies.guarded.tuner import Choice, GuardedTuner
from hpctune.policies.tuner import Outlook, RoundResult, Settings, Tuner

# The least time under a cap is the least energy plus a price times the time, at some price. The price is
# negative where the cap is below the power at which the energy is least.
PRICES = (np.geomspace(30, 0.15, 96) - 1).tolist()
MIN_SHARE = 0.1  # of the time. A smaller region waits for the next reference that comes anyway.
PHASE_CHANGE = 0.04  # Untuned power that differs by this share is another phase's.
PHASE_SIGMAS = 3.0  # So is a slowdown that differs from the belief by that share, and this much noise.


class CappedTuner(Tuner):
    """It shares the tuner of the run, so nothing is forgotten when a cap comes or goes."""

    def __init__(self, tuner: GuardedTuner) -> None:
        super().__init__(tuner.max_slowdown_percent, tuner.seed)
        self.base: Settings = {}  # of the present round, where it is fixed
        self.rounds_learned = 0  # since the latest new phase
        self.doubts_phase = self.has_left_phase = False
        # The watts and the seconds of each span at the node's own setting.
        self._references: defaultdict[CallPath, list[tuple[float, float]]] = defaultdict(list)
        self._tuner = tuner
        self._prospects: dict[CallPath, Prospects] = {}
        self._shares: dict[CallPath, float] = {}
        self._all_shares: list[dict[CallPath, float]] = []
        self._prices: list[tuple[float, float]] = []  # The watts of each level, and the price that gave it.

    def note_power(self, observation: Observation) -> None:
        """The governor holds the power steady, so a phase shows only in the power of the references."""
        for span in observation.power:
            if not span.setting:
                self._references[observation.region].append((span.watts, span.end_s - span.start_s))

    def _check_phase(self, region: CallPath, result: RoundResult) -> None:
        spans = self._references.pop(region, None)
        reference = next((each for each in result.comparisons if not each.setting), None)
        if reference is None:
            return
        watts = (
            fmean(*zip(*spans, strict=True)) if spans else result.watts * math.exp(np.mean(reference.power))
        )
        known = self._prospects.get(region)
        if known and abs(math.log(watts) - known.phase.reference[1]) < PHASE_CHANGE:
            if region not in self.base:
                return
            believed = known.time[self._tuner.arms.numbers[self._on_grid(self.base[region])]]
            least = PHASE_CHANGE + PHASE_SIGMAS * math.sqrt(result.time_variance)
            if abs(math.log(believed) + np.mean(reference.time)) < least:
                return
        if known and not self.base:  # One reference may be off by chance, so a check must confirm it.
            self.doubts_phase = True
            return
        self.has_left_phase |= self._prospects.pop(region, None) is not None
        self.rounds_learned = 0
        self._tuner.leave_phase(region)
        pace = result.pace * math.exp(np.mean(reference.time))
        self._tuner.learn(region, result._replace(base=OWN_SETTING, pace=pace, watts=watts, comparisons=[]))

    def learn(self, region: CallPath, result: RoundResult) -> None:
        result = result._replace(outlier_variance=0.0)  # The governor's moves would pass for outliers.
        self._check_phase(region, result)
        if region in self.base:
            base = self._on_grid(self.base[region])
            others = [each for each in result.comparisons if not each.setting or each.setting != base]
            comparisons = [each._replace(setting=self._on_grid(each.setting)) for each in others]
            self._tuner.learn(region, result._replace(base=base, comparisons=comparisons))

    def _on_grid(self, setting: Setting) -> Setting:
        """The tuner may know fewer steps than the node has."""
        return self._tuner.arms.grid.nearest(setting) if setting else setting

    def knows(self, regions: set[CallPath]) -> bool:
        """Whether it has beliefs about the regions that take most of the time."""
        unknown = regions - self._prospects.keys()
        return not any(shares.get(path, 0.0) > MIN_SHARE for shares in self._all_shares for path in unknown)

    def leave_phase(self, region: CallPath) -> None:
        """The account cannot tell a new phase from the governor's moves, so a check must confirm it."""
        self.doubts_phase = True

    def ladder(self, outlook: Outlook) -> Ladder | None:
        """Its powers are metered watts. None until a running region has been compared with a reference."""
        self._prospects = dict(self._tuner.assess(outlook, 0))
        self._all_shares = outlook.shares
        shares = {path: outlook.share(path) for path in self._prospects}
        regions = sorted(shares, key=lambda path: (outlook.regions[path].is_running, shares[path]))[::-1]
        self._shares = {p: shares[p] for p in regions if outlook.regions[p].is_running and shares[p] > 0}
        if not self._shares:
            return None
        choices = [
            dict.fromkeys(regions, REFERENCE),
            *self._tuner.choices_at(PRICES, outlook, tried_only=False),
        ]
        levels: list[PowerLevel] = []
        self._prices = []
        for price, choice in zip([PRICES[0], *PRICES], choices, strict=True):
            watts, time = self._cost(choice, outlook.offset_w)
            if not levels or watts < levels[-1].power:
                levels.append(
                    PowerLevel(watts, time, [self._tuner.arms.settings[choice[p]] for p in regions])
                )
                self._prices.append((watts, price))
        # Beliefs may be wrong, so the governor must always be able to reach the lowest clocks.
        last = len(self._tuner.arms) - 1
        lowest = [self._tuner.arms.settings[last]] * len(regions)
        if levels[-1].settings != lowest:
            watts, time = self._cost(dict.fromkeys(regions, last), outlook.offset_w)
            levels.append(PowerLevel(min(watts, 0.99 * levels[-1].power), time, lowest))
        return Ladder(regions, levels)

    def _cost(self, choice: Choice, offset_w: float) -> tuple[float, float]:
        """The metered watts and the time of the running regions together."""
        joules = seconds = 0.0
        for path, share in self._shares.items():
            each = self._prospects[path]
            joules += share * each.watts * float(each.objective[choice[path]])
            seconds += share * float(each.time[choice[path]])
        return max(1e-3, joules / seconds - offset_w), seconds / sum(self._shares.values())

    def watts(self, settings: dict[CallPath, Setting], offset_w: float) -> float:
        """As believed, and as metered. The settings must cover the latest ladder's regions."""
        choice = {path: self._tuner.arms.numbers[self._on_grid(settings[path])] for path in self._shares}
        return self._cost(choice, offset_w)[0]

    def trials_near(self, watts: float, outlook: Outlook, base: Settings, count: int) -> list[Settings]:
        """Those that are likely to make the job faster at that metered power."""
        if not self._shares:
            return []
        self.rounds_learned += 1
        # The governor uses whatever is believed best, so a trial must promise to beat that, tried or not.
        base = {path: self._on_grid(setting) for path, setting in base.items()}
        regions = {
            p: each._replace(measured=[*each.measured, base[p]]) for p, each in outlook.regions.items()
        }
        outlook = outlook._replace(regions=regions)
        price = next((price for drawn, price in self._prices if drawn <= watts), self._prices[-1][1])
        return self._tuner.trials_at(price, outlook, base, count, 1.0)[:count]
