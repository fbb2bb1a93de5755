"""A probe that counts the calls of one of a region's callees."""

from collections.abc import Iterable

from hpctune.regions.hot_lines import HotLines
from hpctune.regions.tree import CallNode
from hpctune.sampling.sampler import Hit

MAX_GAPS = 4096


class CalleeProbe:
    """While the callee is on trial, it also keeps the gaps between the hits."""

    def __init__(self, callee: CallNode) -> None:
        self.callee = callee
        self.address = self._entry = self.hits = 0
        self.gaps_s: list[float] = []
        self._last_hit_s: float | None = None

    @property
    def is_at_entry(self) -> bool:
        return self.address == self._entry

    def place(self, hot_lines: HotLines, taken: Iterable[int]) -> bool:
        """At the entry, or where the calls return to if that is beside a loop. False if both are."""
        if self._entry != self.callee.entry or hot_lines.is_hot(self.address):
            places = {0, *taken}
            free = (place for place in (self.callee.entry, self.callee.return_address) if place not in places)
            self._entry = self.callee.entry
            self.address = next((place for place in free if not hot_lines.is_hot(place)), 0)
        return self.address != 0

    def add_hit(self, hit: Hit) -> None:
        if hit.calls == 1 and self._last_hit_s is not None and len(self.gaps_s) < MAX_GAPS:
            self.gaps_s.append(hit.time_s - self._last_hit_s)
        self._last_hit_s, self.hits = hit.time_s, self.hits + 1

    def interrupt(self) -> None:
        self._last_hit_s = None
