"""One region's figures and settings, over all of a job's nodes."""

from collections import Counter
from dataclasses import dataclass, field

from hpctune.model.outcome import RegionMap
from hpctune.model.settings import OWN_SETTING, CallPath, Setting


@dataclass
class RegionUse:
    path: CallPath
    rank_time_s: float = 0.0  # summed over the job's ranks
    energy_j: float | None = None
    work_unit: str | None = None
    votes: Counter[Setting] = field(default_factory=Counter)  # how many maps chose each setting
    _most_visited: dict[Setting, RegionMap] = field(default_factory=dict)

    def add_map(self, learned: RegionMap) -> None:
        self.votes[learned.chosen] += 1
        self._most_visited[learned.chosen] = max(
            self._most_visited.get(learned.chosen, learned), learned, key=_visits
        )

    @property
    def chosen(self) -> Setting:
        return self.votes.most_common(1)[0][0] if self.votes else OWN_SETTING

    @property
    def map(self) -> RegionMap | None:
        """The most visited of the maps that chose the most common setting.

        Maps are not merged, because ranks count work in different units.
        """
        return self._most_visited.get(self.chosen)


def _visits(learned: RegionMap) -> int:
    return sum(cell.visits for cell in learned.cells)
