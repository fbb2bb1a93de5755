"""All that a node knows about one region: its comparisons, its beliefs, and its part of the account."""

import math
from collections import Counter, deque
from statistics import median

import numpy as np

from hpctune.model.account import Entry
from hpctune.model.plan import Trial
from hpctune.model.settings import CallPath
from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.changes import ChangeWatch
from hpctune.policies.guarded.comparisons import Comparisons
from hpctune.policies.guarded.evidence import UNKNOWN_SIGMA, Evidence, Floats
from hpctune.policies.guarded.surface import Belief, priors

PERIOD_S = 900.0  # of the region's time. Then its account is closed and its evidence aged
AGEING = 0.5  # the weight that evidence keeps at the end of a period
CONTRADICTION_SIGMAS = 4.0  # between this period's evidence and older, which is then dropped
HINT_TRIALS = 6  # as is another input's after this many
LUCK_SIGMAS = 1.2
TRAIL_LENGTH = 300
SMOOTHING = 0.2


class RegionLearner:
    """Pairs are of time per unit of work and of metered power."""

    time: Belief
    power: Belief

    def __init__(self, path: CallPath, arms: Arms, top_differs: bool) -> None:
        self.path, self._arms, self.top_differs = path, arms, top_differs
        self.comparisons = Comparisons(), Comparisons(adds_up=True)
        self.memory = Evidence(), Evidence()  # from earlier periods and runs
        self.memory_is_hint = False
        self.windows: Counter[int] = Counter()
        self.trail: list[int] = []
        self.source = ""
        self.window_s = self.cycle_s = self.heard_s = 0.0
        self.unmeasured_s = 0.0  # spent since the last window
        self.unfitted = 0  # windows that followed a switch
        self.watch = ChangeWatch()
        self.switches = 0  # behind the beliefs, earlier runs included
        self.total_s = self._closed_s = 0.0
        self._levels: deque[tuple[float, float]] = deque(maxlen=64)
        self._seconds = np.zeros(len(arms))  # in this period
        self._joules = 0.0
        # Times, each with the seconds spent by then: of the last windows, and the last before any change.
        self._marks = deque([(0.0, self._seconds.copy())], maxlen=3)
        self._unchanged = self._marks[0]
        self._doubt: tuple[float, float, Floats] | None = None
        self._closed_entries: list[Entry] = []
        self._closed_loss = 0.0, 0.0
        self._last_shares: dict[int, float] = {}
        self.fit()

    def add(self, trial: Trial) -> None:
        self._time(trial)
        arm = max(trial.time_shares, key=trial.time_shares.__getitem__)
        self.windows[arm] += 1
        if len(self.trail) < TRAIL_LENGTH and self.trail[-1:] != [arm]:
            self.trail.append(arm)
        self.unfitted += trial.time_shares != self._last_shares
        self._last_shares = trial.time_shares
        time, power = self.comparisons
        time.add(trial.source, trial.end_s, trial.log_time, trial.time_shares)
        level = trial.log_time - sum(
            float(self.time.mean[a]) * share for a, share in trial.time_shares.items()
        )
        if trial.log_power is not None:
            power.add("", trial.end_s, trial.log_power, trial.power_shares)
            self._levels.append((level, trial.log_power - float(self.power.mean[arm])))
        self._marks.append((trial.end_s, self._seconds.copy()))
        if self.watch.add(level, math.sqrt(time.variance + self.time.variance[arm]), arm == REFERENCE):
            self._unchanged = self._marks[0]
        if self.watch.has_changed:
            self._close_period(*self._unchanged, kept=0.0)
        elif self.total_s - self._closed_s > PERIOD_S:
            self._close_period(*self._marks[-1], kept=AGEING)
        elif (time.is_full or power.is_full) and not self.watch.is_suspicious:
            self.fit()

    def _time(self, trial: Trial) -> None:
        if trial.source != self.source:
            self.source, self.window_s, self.cycle_s = trial.source, trial.duration_s, trial.duration_s
            self._levels.clear()
            self.watch = ChangeWatch()
        else:  # capped, since a pause between phases is not a cycle
            self.window_s += SMOOTHING * (min(trial.duration_s, 2 * self.window_s) - self.window_s)
            gap_s = min(trial.end_s - self.heard_s, 4 * self.cycle_s)
            self.cycle_s = max(self.window_s, self.cycle_s + SMOOTHING * (gap_s - self.cycle_s))
        self.heard_s, self.unmeasured_s = trial.end_s, 0.0

    def spend(self, shares: dict[int, float], seconds: float, joules: float) -> None:
        for arm, share in shares.items():
            self._seconds[arm] += share * seconds
        self._seconds[REFERENCE] += (1 - sum(shares.values())) * seconds
        self._joules += joules
        self.total_s += seconds
        self.unmeasured_s += seconds

    def fit(self) -> None:
        """Bring the beliefs up to date. This takes a millisecond or two."""
        if self.windows:
            for comparisons, belief in zip(self.comparisons, (self.time, self.power), strict=True):
                comparisons.fit(belief.mean, belief.variance)
            pairs = zip(self.memory, self.comparisons, strict=True)
            apart = max(old.sigmas_from(new.evidence) for old, new in pairs)
            if apart > CONTRADICTION_SIGMAS or (self.memory_is_hint and len(self.trail) > HINT_TRIALS):
                self.memory_is_hint = False
                self.memory, self.switches = (Evidence(), Evidence()), min(self.switches, len(self.trail))
        self.time, self.power = map(Belief, priors(self._arms.grid, self.top_differs), self.knowledge())
        self.loss: Floats = -np.expm1(-self.time.mean)  # the share of the time on an arm that is extra
        self.unfitted, self._doubt = 0, None

    def knowledge(self) -> tuple[Evidence, Evidence]:
        time, power = (old + new.evidence for old, new in zip(self.memory, self.comparisons, strict=True))
        return time, power

    @property
    def at_reference(self) -> tuple[float, float] | None:
        """Log seconds per unit of work, and log watts, lately."""
        if not self._levels:
            return None
        times, powers = zip(*self._levels, strict=True)
        return float(median(times)), float(median(powers))

    @property
    def watts(self) -> float:
        """As metered, at the reference."""
        return math.exp(self._levels[-1][1]) if self._levels else 0.0

    @property
    def lost_s(self) -> float:
        """What tuning has cost so far. Arms are kept for having looked quick, which is in part luck."""
        own_sigma_s = math.sqrt(max(0.0, self.doubt()[0] - self._closed_loss[1]))
        return self._closed_loss[0] + float(self._seconds @ self.loss) + LUCK_SIGMAS * own_sigma_s

    def doubt(self) -> tuple[float, Floats]:
        """The variance of that, and its covariance with each arm's effect."""
        if self._doubt is None or self.total_s > 1.02 * self._doubt[0]:
            untuned_s = self._seconds * (1 - self.loss)
            covariance = self.time.covariance_with(untuned_s)
            self._doubt = (
                self.total_s,
                self._closed_loss[1] + max(0.0, float(untuned_s @ covariance)),
                covariance,
            )
        return self._doubt[1:]

    def entries(self) -> list[Entry]:
        return self._closed_entries + self._entry(self._seconds, self._joules)

    def _entry(self, seconds: Floats, joules: float) -> list[Entry]:
        """From this period's own comparisons, with no shape assumed."""
        if not seconds[1:].any() or joules <= 0:
            return []
        effects, covariances, tried = np.zeros((2, len(seconds))), [], []
        for quantity, comparisons in enumerate(self.comparisons):
            evidence = comparisons.evidence
            effects[quantity, evidence.arms], covariance = evidence.alone()
            covariances.append(covariance)
            tried.append(evidence.arms)

        def relative_sigma(quantity: int, weights: Floats) -> float:
            untried = weights[1:].sum() - weights[tried[quantity]].sum()
            variance = weights[tried[quantity]] @ covariances[quantity] @ weights[tried[quantity]]
            return float(math.sqrt(variance + (UNKNOWN_SIGMA * untried) ** 2) / weights.sum())

        untuned_s, drawn = seconds * np.exp(-effects[0]), seconds * np.exp(effects[1])
        untuned_j = float(joules * untuned_s.sum() / drawn.sum())
        return [
            Entry(
                self.path,
                float(seconds.sum()),
                joules,
                lost_s=float(seconds.sum() - untuned_s.sum()),
                saved_j=untuned_j - joules,
                sigma_s=float(untuned_s.sum() * relative_sigma(0, untuned_s)),
                sigma_j=untuned_j * relative_sigma(1, drawn),
            )
        ]

    def _close_period(self, until_s: float, seconds: Floats, kept: float) -> None:
        """`seconds` belong to the period that ends, and the rest to the next."""
        joules = self._joules * float(seconds.sum() / self._seconds.sum()) if seconds.any() else 0.0
        self._closed_entries += self._entry(seconds, joules)
        rest, self._seconds, self._doubt = self._seconds - seconds, seconds, None
        self._closed_loss, self._closed_s = (
            (self.lost_s, self.doubt()[0]),
            self._closed_s + float(seconds.sum()),
        )
        self._seconds, self._joules = rest, self._joules - joules
        self._unchanged = until_s, np.zeros(len(seconds))
        self._marks, self.watch = deque([self._unchanged], maxlen=3), ChangeWatch()
        time, power = self.knowledge()
        self.memory = (time * kept, power * kept) if kept else (Evidence(), Evidence())
        self.switches = int(self.switches * kept)
        for comparisons in self.comparisons:
            comparisons.restart(until_s)
        self.time, self.power = map(Belief, priors(self._arms.grid, self.top_differs), self.memory)
        self.fit()
