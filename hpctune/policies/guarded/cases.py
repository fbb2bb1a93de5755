"""Evidence from earlier runs. One program serves many inputs, and each is a case of its own."""

import math

import numpy as np

from hpctune.policies.guarded.arms import Arms
from hpctune.policies.guarded.evidence import Evidence
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.store.learned_records import Case, RegionMemory, StoredEvidence

SAME_INPUT = (
    0.3,
    0.1,
)  # how far log time per work and log power at the reference may be from the stored ones
MAX_STORED_ARMS = 48
HINT = 0.01  # the weight of another case's evidence: it says where to look first, and is soon overruled
RUN_AGEING = 0.95  # the weight that evidence keeps from one run to the next
MIN_STORED_SIGMA = 0.002  # so that no evidence is ever final


def distance(memory: RegionMemory, learner: RegionLearner, unit: str) -> float:
    """Up to 1 for what seems the same input."""
    if (now := learner.at_reference) is None or memory.unit not in ("", unit):
        return math.inf
    pairs = zip(now, memory.reference, SAME_INPUT, strict=True)
    return max((abs(new - old) / limit for new, old, limit in pairs if old), default=0.0)


def nearest_case(cases: list[Case], learner: RegionLearner, unit: str) -> tuple[Case, bool] | None:
    """The case that this region resembles most, and whether it seems the same."""
    found = [
        (distance(memory, learner, unit), -case.used_unix_s, place)
        for place, case in enumerate(cases)
        for memory in case.memories
        if memory.path == learner.path
    ]
    return (cases[min(found)[2]], min(found)[0] <= 1) if found else None


def recall(memory: RegionMemory, arms: Arms, is_same: bool) -> tuple[Evidence, Evidence]:
    """Settings that this node lacks are left out."""
    numbers = np.array([arms.numbers.get(setting, 0) for setting in memory.settings], np.intp)
    order = numbers.argsort()

    def restored(stored: StoredEvidence) -> Evidence:
        precision = np.array(stored.precision).reshape(len(order), len(order))[np.ix_(order, order)]
        strengths, shapes = np.linalg.eigh(
            precision
        )  # rounding, or a damaged file, must not leave it negative
        evidence = Evidence(
            numbers[order], shapes * np.maximum(strengths, 0) @ shapes.T, np.array(stored.pull)[order]
        )
        return evidence.only(evidence.arms > 0) * (RUN_AGEING if is_same else HINT)

    return restored(memory.time), restored(memory.power)


def remember(learner: RegionLearner, arms: Arms, chosen: int, unit: str) -> RegionMemory | None:
    time, power = learner.knowledge()
    if (reference := learner.at_reference) is None or not len(time.arms):
        return None
    kept = np.sort(time.arms[np.argsort(-time.precision.diagonal())[:MAX_STORED_ARMS]])
    blank = Evidence(kept, np.zeros((len(kept), len(kept))), np.zeros(len(kept)))

    def stored(evidence: Evidence) -> StoredEvidence:
        evidence = evidence.only(np.isin(evidence.arms, kept)) + blank
        evidence = evidence.blurred(np.full(len(kept), MIN_STORED_SIGMA**2))
        return StoredEvidence(evidence.precision.round(2).ravel().tolist(), evidence.pull.round(3).tolist())

    settings = [arms.settings[arm] for arm in kept]
    return RegionMemory(
        learner.path, arms.settings[max(chosen, 1)], reference, unit, settings, stored(time), stored(power)
    )
