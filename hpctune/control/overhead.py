"""The time that hpctune's own work takes from the job."""

import math

from hpctune.model.events import Interrupted
from hpctune.model.plan import Report, beat_s

STEP_S = 0.01  # A job's nodes are assumed to wait for each other this often. Shorter steps would lose more.
RECENT_S = 20.0
# Nodes report their starts at different moments, so until then only their totals are compared.
START_S = 15.0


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
    """A job waits for whichever node is interrupted longest, so it loses more than any one node does."""

    def __init__(self, start_s: float) -> None:
        self.own_s = self.job_s = self._further_s = 0.0
        self.latest_share = 0.0  # of this node's time, in its latest report
        self.recent_share = 0.0  # of the job's time; it forgets the start-up
        self._start_s = self._until_s = self._pooled_s = start_s

    def add(self, event: Interrupted, now_s: float, nodes: int) -> None:
        elapsed_s, self._until_s = now_s - self._until_s, now_s
        if elapsed_s > 0:
            delay_s = min(job_delay_s(event, elapsed_s, nodes), elapsed_s / 2)
            self.own_s += delay_s
            self.latest_share = delay_s / elapsed_s
            if nodes == 1:
                self._note(self.latest_share, elapsed_s)
            self.job_s = max(self.job_s, self.own_s)

    def pool(self, report: Report, now_s: float) -> None:
        """Called at each beat on the first of several nodes, with the report of all."""
        elapsed_s, self._pooled_s = min(now_s - self._pooled_s, beat_s(math.inf)), now_s
        self._note(report.overhead_share, elapsed_s)
        if now_s - self._start_s > START_S:
            self._further_s += max(0.0, report.overhead_share - self.latest_share) * elapsed_s
        self.job_s = max(self.job_s, report.overhead_s, self.own_s + self._further_s)

    def _note(self, share: float, elapsed_s: float) -> None:
        rise = (share - self.recent_share) * min(1.0, elapsed_s / RECENT_S)
        self.recent_share = min(share, self.recent_share + rise) if rise < 0 else self.recent_share + rise
