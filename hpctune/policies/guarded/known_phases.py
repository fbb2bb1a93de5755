"""The phases that each region has shown in this run, and the stored case that the run belongs to."""

import math

from hpctune.model.settings import CallPath
from hpctune.policies.guarded import memory
from hpctune.policies.guarded.arms import Arms
from hpctune.policies.guarded.phase import PhaseBeliefs
from hpctune.policies.tuner import RoundResult
from hpctune.store.learned.merging import MAX_PHASES, unused_name
from hpctune.store.learned.records import Case

SAME_PHASE_POWER = 0.025  # Phases whose untuned power is this close are taken for the same.


class KnownPhases:
    def __init__(self, arms: Arms, stored: list[Case], case_name: str | None) -> None:
        self._arms, self._stored, self._given_name = arms, stored, case_name
        self.by_region: dict[CallPath, list[PhaseBeliefs]] = {}
        self.current: dict[CallPath, PhaseBeliefs] = {}
        self._left: dict[CallPath, PhaseBeliefs] = {}
        self.case = next((case for case in stored if case.name == case_name), None)
        self._has_looked_for_case = bool(case_name)

    @property
    def case_name(self) -> str:
        return self._given_name or (self.case.name if self.case else unused_name(self._stored))

    def learn(self, region: CallPath, result: RoundResult) -> None:
        if region not in self.current:
            if result.base:  # A phase is known by its power at the node's own setting.
                return
            self.current[region] = self._recognise(region, result)
        phase = self.current[region]
        phase.learn(result)
        phase.seconds += result.seconds

    def leave(self, region: CallPath) -> None:
        if region in self.current:
            self._left[region] = self.current.pop(region)

    def _recognise(self, region: CallPath, result: RoundResult) -> PhaseBeliefs:
        """An earlier phase of this run with the same power, or a new one with what earlier runs learned."""
        phase = PhaseBeliefs(self._arms, result.unit, (math.log(result.pace), math.log(result.watts)))
        known = self.by_region.setdefault(region, [])
        nearest = min(known, key=lambda each: abs(each.reference[1] - phase.reference[1]), default=None)
        if nearest and abs(nearest.reference[1] - phase.reference[1]) <= SAME_PHASE_POWER:
            if nearest is self._left.get(region):
                nearest.discount()
            return nearest
        if len(known) == MAX_PHASES:
            known.remove(min(known, key=lambda each: each.seconds))
        known.append(phase)
        self._recall(region, phase, is_first=len(known) == 1)
        return phase

    def _recall(self, region: CallPath, phase: PhaseBeliefs, *, is_first: bool) -> None:
        if not self._has_looked_for_case:
            found = memory.nearest_memory([case for case in self._stored if not case.is_named], region, phase)
            self._has_looked_for_case = found is not None
            self.case = found.case if found and found.is_same_input else None
        found = memory.nearest_memory([self.case] if self.case else self._stored, region, phase)
        if found and (found.is_same_input or (found.case.name == self._given_name and is_first)):
            phase.recalled = memory.recall(found.memory, self._arms)
