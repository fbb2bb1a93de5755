"""Evidence from earlier runs. It tells the tuner where to look, and never reaches the account."""

from typing import NamedTuple

import numpy as np

from hpctune.model.settings import CallPath
from hpctune.policies.guarded.arms import REFERENCE, TOP, Arms
from hpctune.policies.guarded.evidence import Evidence
from hpctune.policies.guarded.phase import PhaseBeliefs
from hpctune.store.learned.merging import MAX_SETTINGS, input_distance
from hpctune.store.learned.records import Case, RegionMemory, StoredEvidence

RUN_TO_RUN_SIGMA = 0.003  # of an effect, so that no earlier run has the last word


class Match(NamedTuple):
    case: Case
    memory: RegionMemory
    distance: float

    @property
    def is_same_input(self) -> bool:
        return self.distance <= 1


def nearest_memory(cases: list[Case], path: CallPath, phase: PhaseBeliefs) -> Match | None:
    found = [
        Match(case, memory, input_distance(memory, phase.unit, phase.reference))
        for case in cases
        for memory in case.memories
        if memory.path == path
    ]
    return min(found, key=lambda each: (each.distance, -each.case.used_unix_s), default=None)


def recall(memory: RegionMemory, arms: Arms) -> tuple[Evidence, Evidence]:
    """Settings that this node lacks are left out."""
    numbers = np.array([arms.numbers.get(setting, REFERENCE) for setting in memory.settings], np.intp)
    order = numbers.argsort()

    def restored(stored: StoredEvidence) -> Evidence:
        precision = np.array(stored.precision).reshape(len(order), len(order))[np.ix_(order, order)]
        # Neither rounding nor a damaged file may leave the precision negative.
        strengths, shapes = np.linalg.eigh(precision)
        precision = shapes * np.maximum(strengths, 0) @ shapes.T
        evidence = Evidence(numbers[order], precision, np.array(stored.pull)[order])
        evidence = evidence.only(evidence.arms != REFERENCE)
        return evidence.blurred(np.full(len(evidence.arms), RUN_TO_RUN_SIGMA**2))

    return restored(memory.time), restored(memory.power)


def remember(path: CallPath, phase: PhaseBeliefs, arms: Arms, chosen: int) -> RegionMemory:
    """This run's own evidence. The store adds it to that of other runs."""
    time, power = phase.doubted()
    kept = np.zeros(len(time.arms), bool)
    kept[np.argsort(-time.precision.diagonal())[:MAX_SETTINGS]] = True

    def stored(evidence: Evidence) -> StoredEvidence:
        evidence = evidence.only(kept)
        return StoredEvidence(evidence.precision.round(2).ravel().tolist(), evidence.pull.round(3).tolist())

    return RegionMemory(
        path,
        arms.settings[max(chosen, TOP)],
        phase.reference,
        phase.unit,
        [arms.settings[arm] for arm in time.arms[kept]],
        stored(time),
        stored(power),
        seconds=phase.seconds,
        supersedes=phase.was_discounted,
    )
