"""The inspectable side of a map: what each setting cost, and the order of the trials."""

from hpctune.store.records import CallPath, Cell, RegionMap, Setting

TRAIL_LENGTH = 300


class CellLog:
    """Sums windows by setting."""

    def __init__(self) -> None:
        self._sums: dict[Setting, tuple[int, float, float, float]] = {}
        self._trail: list[Setting] = []

    def add(self, setting: Setting, work: float, time_s: float, energy_j: float) -> None:
        visits, work_sum, time_sum, energy_sum = self._sums.get(setting, (0, 0.0, 0.0, 0.0))
        self._sums[setting] = (visits + 1, work_sum + work, time_sum + time_s, energy_sum + energy_j)
        if len(self._trail) < TRAIL_LENGTH:
            self._trail.append(setting)

    def most_visited(self, otherwise: Setting) -> Setting:
        return max(self._sums, key=self._sums.__getitem__, default=otherwise)

    def region_map(self, path: CallPath, rank: int | None, chosen: Setting) -> RegionMap:
        cells = [
            Cell(setting, visits, energy_j / work, time_s / work)
            for setting, (visits, work, time_s, energy_j) in self._sums.items()
        ]
        return RegionMap(path, rank, chosen, cells, list(self._trail))
