"""How busy a node's ranks are, and so how much less power than the job's busiest node it can do with."""

from hpctune.control.cap.ladder import power_with_slack
from hpctune.model.cap import Ladder, Period
from hpctune.model.events import Waited

MEMORY_S = 10.0
MARGIN = 0.1  # This share of the busiest rank's work is not lent, since waiting is known from samples.
MIN_WORK = 0.4  # Where even the busiest rank works less, the ranks wait for something other than each other.


class RankLoads:
    """Work is in seconds at the top clocks for each second, so nodes at different clocks can be compared."""

    def __init__(self) -> None:
        self.discount = 1.0  # the power that this node needs, against the job's
        self._work: dict[int, float] = {}  # by rank

    def set_ranks(self, ranks: list[int], stretch: float) -> None:
        """A rank starts as fully busy, so a few looks at it cannot make the node lend watts."""
        self._work = {rank: self._work.get(rank, 1 / stretch) for rank in ranks}

    def add(self, waited: Waited, stretch: float) -> None:
        if waited.rank in self._work:
            change = (1 - waited.wait_share) / stretch - self._work[waited.rank]
            self._work[waited.rank] += change * min(1.0, waited.duration_s / MEMORY_S)

    @property
    def busiest(self) -> float:
        return max(self._work.values(), default=0.0)

    def compare(self, period: Period, ladder: Ladder) -> None:
        load = self.busiest / period.busiest_work + MARGIN if period.busiest_work > MIN_WORK else 1.0
        self.discount = power_with_slack(ladder, period.power, 1 / load) / period.power if load < 1 else 1.0
