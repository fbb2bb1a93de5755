"""The choices open to the learner, numbered. An arm is a setting, or the reference."""

import math
from dataclasses import replace

import numpy as np

from hpctune.model.settings import OWN_SETTING, Grid, Setting, WorstCase
from hpctune.policies.guarded.evidence import Floats, Ints

REFERENCE = 0  # the node's own setting, on every rank
TOP = 1  # the same clocks for this region, while waiting ranks or other regions run lower
MAX_SETTINGS = 400  # the model's memory grows with the square of this
DEVICE_WEIGHT = 2  # GPUs draw most of their node's power, so their axis keeps this many times the steps


def _thinned(grid: Grid) -> Grid:
    """Drop every other step from the lower end of the longest axis, until the grid is small enough."""
    axes = list(grid.axes)
    while math.prod(len(axis.steps_mhz) for axis in axes) > MAX_SETTINGS:
        longest = max(
            axes, key=lambda axis: len(axis.steps_mhz) / (DEVICE_WEIGHT if axis.scope == "device" else 1)
        )
        steps, cut = longest.steps_mhz, len(longest.steps_mhz) * 2 // 3
        axes[axes.index(longest)] = replace(
            longest, steps_mhz=steps[:cut:2] + steps[cut:] if cut > 1 else steps[1:]
        )
    return Grid(tuple(axes))


class Arms:
    def __init__(self, grid: Grid) -> None:
        self.grid = _thinned(grid)
        self.settings = [OWN_SETTING, *reversed(self.grid.settings())]
        self.numbers = {setting: arm for arm, setting in enumerate(self.settings)}
        # Arms of one kind agree on the axes that all ranks share. The reference is a kind of its own.
        self.kinds = self._grouped([axis.name for axis in grid.axes if axis.scope != "cpu"])
        self._worst_losses: dict[WorstCase, Floats] = {}

    def _grouped(self, names: list[str]) -> Ints:
        groups: dict[tuple[int, ...] | None, int] = {}
        keys = (tuple(setting[name] for name in names) if setting else None for setting in self.settings)
        return np.array([groups.setdefault(key, len(groups)) for key in keys])

    def __len__(self) -> int:
        return len(self.settings)

    def worst_losses(self, case: WorstCase) -> Floats:
        if case not in self._worst_losses:
            self._worst_losses = {
                case: np.array([case.loss(self.grid, setting) for setting in self.settings])
            }
        return self._worst_losses[case]

    def with_shared_clocks(self, setting: Setting | None, arm: int) -> Setting:
        """The setting's own core clock, with the arm's value on the clocks that all ranks share."""
        own = {
            axis.name: (setting or self.grid.top)[axis.name] for axis in self.grid.axes if axis.scope == "cpu"
        }
        return Setting({**self.settings[arm], **own})
