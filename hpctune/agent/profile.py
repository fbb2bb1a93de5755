"""Where the node's ranks spent their time: by stack, as the watchers say, and by region."""

from collections import defaultdict
from collections.abc import Mapping

from hpctune.control.account import RegionTotals
from hpctune.model.settings import CallPath
from hpctune.protocol.messages import Sampled
from hpctune.store.records import RegionRecord, StackRecord

MAX_STACKS = 20_000  # past this, a new stack counts for its nearest known caller


class NodeProfile:
    def __init__(self) -> None:
        self._stacks: dict[CallPath, float] = defaultdict(float)
        self._regions: dict[int, list[CallPath]] = {}  # by rank

    def add(self, rank: int, sampled: Sampled) -> None:
        self._regions[rank] = sampled.regions
        self.add_stacks(sampled.stacks)

    def add_stacks(self, stacks: list[tuple[CallPath, float]]) -> None:
        for path, time_s in stacks:
            while len(self._stacks) >= MAX_STACKS and path not in self._stacks and len(path) > 1:
                path = path[:-1]
            self._stacks[path] += time_s

    def stacks(self) -> list[StackRecord]:
        return [StackRecord(path, time_s) for path, time_s in self._stacks.items()]

    def regions(
        self, totals: Mapping[CallPath, RegionTotals], running: set[CallPath | None], metered: bool
    ) -> list[RegionRecord]:
        """Leaves out what passed for a region only while the program started."""
        current = running.union(*self._regions.values())
        return [
            RegionRecord(path, t.time_s, t.energy_j if metered else None, t.unit, t.work, t.windows, t.work_s)
            for path, t in totals.items()
            if t.windows or path in current
        ]
