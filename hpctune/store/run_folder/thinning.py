"""Keeps the timeline small on a node with many ranks, by following fewer of them."""

from collections.abc import Sequence

from hpctune.model.events import TimelineRow

ROWS_PER_S = 100  # about 2 MB an hour
BURST_ROWS = 6_000


class Thinner:
    """Drops every second rank whenever the rows outrun their allowance.

    Whole ranks go, and not single rows, so that the ranks which stay keep their true boundaries.
    """

    def __init__(self) -> None:
        self._followed: set[int] = set()
        self.dropped: set[int] = set()
        self._allowance = float(BURST_ROWS)
        self._time_s = 0.0

    def thin(self, rows: Sequence[TimelineRow]) -> tuple[list[TimelineRow], dict[int, float]]:
        """The rows to keep, and for each newly dropped rank the time at which its timeline ends."""
        kept = [row for row in rows if row[1] not in self.dropped]
        if not kept:
            return [], {}
        self._followed.update(row[1] for row in kept)
        first_s, last_s = min(row[0] for row in kept), max(row[0] for row in kept)
        self._allowance = min(self._allowance, BURST_ROWS) + max(0.0, last_s - self._time_s) * ROWS_PER_S
        ended: dict[int, float] = {}
        while len(kept) > self._allowance and len(self._followed) > 1:
            ended |= dict.fromkeys(sorted(self._followed)[1::2], first_s)
            self._followed.difference_update(ended)
            kept = [row for row in kept if row[1] in self._followed]
        self.dropped.update(ended)
        self._allowance = max(0.0, self._allowance - len(kept))
        self._time_s = max(self._time_s, last_s)
        return kept, ended
