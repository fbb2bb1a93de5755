"""Counts the calls of a function that only some steps call, such as a rebuild of neighbour lists.

Such calls make windows of the same number of steps differ in length. Their number explains the difference.
"""

from collections.abc import Iterable

from hpctune.regions.callee_probe import CalleeProbe
from hpctune.regions.tree import CallNode
from hpctune.sampling.sampler import Hit

MAX_CALLS_PER_STEP = 0.7  # A function that is called more often is a part of every step.
CALLS_TO_REJECT = 5
TRIAL_STEPS = 10
MAX_REJECTED = 24
HEAVIER = 2.0  # Another callee must take this many times as long to replace the one that is counted.


class ExtraCalls:
    """Tries the region's callees, heaviest first, until one proves rare."""

    def __init__(self, step: CallNode) -> None:
        self.probe: CalleeProbe | None = None
        self._rejected = {step}
        self._has_just_rejected = False
        self._was_armed = False  # since the last reading of the steps
        self._new_calls = 0
        self._total_calls = self._total_steps = 0

    @property
    def is_searching(self) -> bool:
        return self._has_just_rejected or (self.probe is not None and self._total_steps < TRIAL_STEPS)

    def choose(self, candidates: Iterable[CallNode]) -> None:
        """`candidates` are the region's short callees that have run of late."""
        counted = self.probe.callee if self.probe else None
        if counted and counted.long and not counted.outlined:
            self.reject()  # It may become a region, whose entry needs another kind of probe.
        self._has_just_rejected = False
        untried = [callee for callee in candidates if callee not in self._rejected and not callee.gpu_call]
        if not untried or len(self._rejected) > MAX_REJECTED:
            return
        heaviest = max(untried, key=lambda callee: callee.working_s)
        if self.probe is None or heaviest.working_s > HEAVIER * self.probe.callee.working_s:
            self.probe = CalleeProbe(heaviest)
            self._total_calls = self._total_steps = 0
            self.pause()

    def reject(self) -> None:
        if self.probe:
            self._rejected.add(self.probe.callee)
        self.probe, self._has_just_rejected = None, True

    def pause(self) -> None:
        """The probe is not armed, so the calls up to the next reading of the steps are not all known."""
        self._was_armed = False

    def count(self, hit: Hit) -> None:
        if self.probe and hit.address == self.probe.address:
            self._new_calls += hit.calls or 1

    def take(self, steps: int) -> int:
        """The calls during the `steps` that have just been read; 0 unless they are known to be extra."""
        calls, self._new_calls = self._new_calls, 0
        was_armed, self._was_armed = self._was_armed, True
        if not (self.probe and was_armed and steps):
            return 0
        self._total_calls += calls
        self._total_steps += steps
        if self._total_calls <= MAX_CALLS_PER_STEP * self._total_steps:
            return calls
        if self._total_calls >= CALLS_TO_REJECT:
            self.reject()
        return 0
