"""The time that hpctune's own work takes from the job."""

import math

from hpctune.model.events import Interrupted

STEP_S = 0.01  # taken for how often a job's nodes wait for each other; shorter steps would lose more
RECENT_S = 20.0


def job_delay_s(event: Interrupted, elapsed_s: float, nodes: int) -> float:
    """A job waits for its slowest node at every step.

    Interruptions that all nodes share cost it once. The others cost it at every step that any node has one.
    """
    if not event.at_random_s or elapsed_s <= 0:
        return event.in_step_s
    steps = elapsed_s / STEP_S
    per_step = nodes * event.at_random_s / event.each_s / steps
    return event.in_step_s + max(event.at_random_s, steps * event.each_s * -math.expm1(-per_step))


class Overhead:
    def __init__(self, start_s: float) -> None:
        self.total_s = 0.0
        self.recent_share = 0.0  # of the job's time; it forgets the start-up
        self._until_s = start_s

    def add(self, event: Interrupted, now_s: float, nodes: int) -> None:
        elapsed_s, self._until_s = now_s - self._until_s, now_s
        if elapsed_s > 0:
            delay_s = min(job_delay_s(event, elapsed_s, nodes), elapsed_s / 2)
            share = delay_s / elapsed_s
            self.total_s += delay_s
            rise = (share - self.recent_share) * min(1.0, elapsed_s / RECENT_S)
            self.recent_share = min(share, self.recent_share + rise) if rise < 0 else self.recent_share + rise
