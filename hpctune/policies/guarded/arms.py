"""The choices open to the learner, numbered. An arm is a setting, or the reference."""

import zlib

from hpctune.policies.grid import nearest, settings_of
from hpctune.store.records import Grid, Setting

REFERENCE = 0  # the node's own setting, on every rank
TOP = 1  # the same clocks for this region, while waiting ranks or other regions run lower
MAX_SETTINGS = 640  # the model's memory grows with the square of this


def _thinned(grid: Grid) -> Grid:
    """Drop every other clock from the lower end of the longer axis, until the grid is small enough."""
    axes = [grid.core_mhz, grid.uncore_mhz]
    while max(1, len(axes[0])) * max(1, len(axes[1])) > MAX_SETTINGS:
        longer = int(len(axes[1]) > len(axes[0]))
        cut = len(axes[longer]) * 2 // 3
        axes[longer] = axes[longer][:cut:2] + axes[longer][cut:]
    return Grid(*axes)


class Arms:
    def __init__(self, grid: Grid) -> None:
        self.grid = _thinned(grid)
        self.settings = [self.grid.default, *reversed(settings_of(self.grid))]
        self.checksum = zlib.crc32(repr(self.settings).encode())
        self._numbers = {setting: arm for arm, setting in enumerate(self.settings)}

    def __len__(self) -> int:
        return len(self.settings)

    def number_of(self, setting: Setting) -> int:
        """The nearest arm other than the reference."""
        return self._numbers.get(setting) or self._numbers[nearest(self.grid, setting)]
