"""Finds a loop's long step that recurs every so many steps, so that windows can hold whole cycles.

A loop that queues work for a GPU runs ahead of it, and catches up when it prints a result. Its counter
then says little of the work that is done, except at the end of that wait. A brief evaluation is similar.
"""

import math
from collections import Counter, deque
from itertools import combinations

LONG_STEP = 2.5  # times the mean
KEPT, AGREEING = 5, 4  # of the latest long steps
LONGEST_CYCLE_S = 2.0  # Longer windows would slow the tuning more than they help it.
LEAST_SHARE = 0.2  # of a cycle, that its long step takes


class Cycles:
    def __init__(self, step_s: float) -> None:
        self.steps = 1
        self._step_s, self._phase = step_s, 0
        self._long_steps: deque[tuple[int, float]] = deque(maxlen=KEPT)  # each one's number and length
        self._value: int | None = None
        self._since_s = self._seen_s = 0.0

    def whole(self, value: int) -> int:
        """The count as it was when the latest cycle began."""
        return value - (value - self._phase) % self.steps

    def add(self, value: int, now_s: float) -> bool:
        """Takes a reading of the count. True if `whole` now means something else."""
        before = self.steps, self._phase
        if value != self._value:
            length_s = self._seen_s - self._since_s
            if self._value is not None and value < self._value:
                self._long_steps.clear()
            elif self._value is not None and length_s > LONG_STEP * self._step_s:
                self._long_steps.append((self._value, length_s))
                self._choose()
            self._value, self._since_s = value, now_s
        self._seen_s = now_s
        return before != (self.steps, self._phase)

    def _choose(self) -> None:
        numbers = [number for number, _ in self._long_steps]
        if len(numbers) < AGREEING:
            return
        fitting = [number for number in numbers if (number + 1) % self.steps == self._phase]
        if self.steps > 1 and len(fitting) >= AGREEING - 1:
            return
        longest_s = max(length_s for _, length_s in self._long_steps)
        most_steps = min(LONGEST_CYCLE_S, longest_s / LEAST_SHARE) / self._step_s
        lengths = {
            math.gcd(*(other - one for other in rest)) for one, *rest in combinations(numbers, AGREEING)
        }
        self.steps = max((length for length in lengths if length <= most_steps), default=1) or 1
        self._phase = Counter((number + 1) % self.steps for number in numbers).most_common(1)[0][0]
