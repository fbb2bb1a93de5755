"""Evidence from earlier chapters and earlier runs, and how far to believe it."""

from dataclasses import dataclass, field, replace

import numpy as np

from hpctune.policies.guarded.arms import Arms
from hpctune.policies.guarded.measure import Effects, Measured
from hpctune.store.learned_records import Evidence

MAX_ARMS = 40
AGEING_VARIANCE = 0.002**2  # added whenever evidence is handed on, so that none is ever final
DOUBT_VARIANCE = (0.10**2, 0.04**2)  # of time and of power, once the region seems to have changed
CONFLICT_SIGMAS = 4.0


@dataclass(frozen=True)
class Recollection:
    """Effects on one quantity, by arm. Their errors are their own, plus one that all share."""

    effects: dict[int, tuple[float, float]] = field(default_factory=dict)  # value and variance
    shared_variance: float = 0.0

    def joined(self, fresh: Measured | None) -> Effects:
        """These effects and the fresh ones side by side; an arm may appear twice."""
        arms = np.fromiter(self.effects, np.intp, len(self.effects))
        values, variances = np.array(list(self.effects.values())).reshape(-1, 2).T
        own = np.diag(variances) + self.shared_variance
        if fresh is None:
            return Effects(arms, values, own)
        count = len(arms)
        covariance = np.zeros((count + len(fresh.effects.arms),) * 2)
        covariance[:count, :count], covariance[count:, count:] = own, fresh.effects.covariance
        return Effects(
            np.hstack([arms, fresh.effects.arms]), np.hstack([values, fresh.effects.values]), covariance
        )

    def conflicts_with(self, fresh: Measured) -> bool:
        for arm, (value, variance) in _by_arm(fresh).items():
            if arm in self.effects:
                old_value, old_variance = self.effects[arm]
                spread = variance + old_variance + self.shared_variance + fresh.reference_variance
                if (value - old_value) ** 2 > CONFLICT_SIGMAS**2 * spread:
                    return True
        return False

    def updated(self, fresh: Measured | None) -> "Recollection":
        """One value for each arm, from these effects and the fresh ones."""
        if fresh is None:
            return self
        if not self.effects:
            merged, shared = _by_arm(fresh), fresh.reference_variance
        else:
            both = self.joined(fresh)
            arms, column = np.unique(both.arms, return_inverse=True)
            design = np.eye(len(arms))[column]
            weighted = np.linalg.solve(both.covariance, design).T
            covariance = np.linalg.inv(weighted @ design)
            values = covariance @ (weighted @ both.values)
            shared = 1 / (1 / self.shared_variance + 1 / fresh.reference_variance)
            own = np.maximum(covariance.diagonal() - shared, 0)
            merged = {int(a): (float(v), float(w)) for a, v, w in zip(arms, values, own, strict=True)}
        surest = sorted(merged.items(), key=lambda item: item[1][1])[:MAX_ARMS]
        aged = {arm: (value, variance + AGEING_VARIANCE) for arm, (value, variance) in surest}
        return Recollection(aged, shared + AGEING_VARIANCE)


def _by_arm(fresh: Measured) -> dict[int, tuple[float, float]]:
    own = fresh.effects.covariance.diagonal() - fresh.reference_variance
    pairs = zip(fresh.effects.values.tolist(), own.tolist(), strict=True)
    return dict(zip(fresh.effects.arms.tolist(), pairs, strict=True))


Memory = tuple[Recollection, Recollection]  # of time and of power
NO_MEMORY = (Recollection(), Recollection())


def doubted(memory: Memory) -> Memory:
    """The same evidence as a mere hint: it says where to look first, and a few readings overrule it."""

    def doubt(known: Recollection, variance: float) -> Recollection:
        # Many agreeing hints would add up to a certainty, so each gets weaker with their number.
        own = variance * len(known.effects)
        effects = {arm: (value, old + own) for arm, (value, old) in known.effects.items()}
        return replace(known, effects=effects, shared_variance=known.shared_variance + variance)

    return doubt(memory[0], DOUBT_VARIANCE[0]), doubt(memory[1], DOUBT_VARIANCE[1])


def recall(evidence: list[Evidence], shared_variances: tuple[float, float], arms: Arms) -> Memory:
    """From the stored form. Settings that this node lacks are left out."""
    known = {arms.number_of(item.setting): item for item in evidence[:MAX_ARMS]}
    known = {arm: item for arm, item in known.items() if arms.settings[arm] == item.setting}
    return (
        Recollection({arm: (e.log_time, e.time_variance) for arm, e in known.items()}, shared_variances[0]),
        Recollection({arm: (e.log_power, e.power_variance) for arm, e in known.items()}, shared_variances[1]),
    )


def to_evidence(memory: Memory, arms: Arms) -> list[Evidence]:
    time, power = (known.effects for known in memory)
    return [Evidence(arms.settings[arm], *time[arm], *power[arm]) for arm in time if arm in power]
