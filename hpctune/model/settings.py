"""A setting is a frequency on each of a node's named axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple

# Function names from the outermost caller inwards. It names a region across ranks and runs.
CallPath = tuple[str, ...]

# What one knob of an axis serves.
AxisScope = Literal["cpu", "package", "device"]

# The processor's own two clocks. A stored setting lists them first, and by position.
FIRST_AXES = ("core", "uncore")


class Setting(Mapping[str, int]):
    """Upper limits in MHz, by axis. An axis that is left out stays at the node's own value."""

    __slots__ = ("_hash", "_mhz")

    def __init__(self, mhz: Mapping[str, int | None] | None = None, /, **more: int | None) -> None:
        self._mhz = {axis: value for axis, value in {**(mhz or {}), **more}.items() if value is not None}
        self._hash = hash(frozenset(self._mhz.items()))

    def __getitem__(self, axis: str) -> int:
        return self._mhz[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mhz)

    def __len__(self) -> int:
        return len(self._mhz)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self._mhz == other._mhz

    def __repr__(self) -> str:
        return f"Setting({self._mhz})"

    def fields(self) -> dict[str, int]:
        """As JSON spells it: {"core_mhz": 2400, "uncore_mhz": 1800}."""
        return {f"{axis}_mhz": mhz for axis, mhz in self._mhz.items()}


OWN_SETTING = Setting()


@dataclass(frozen=True)
class Axis:
    name: str
    steps_mhz: tuple[int, ...]  # ascending; the last is the node's own value
    scope: AxisScope = "package"
    switch_s: float = 0.0  # how late the clock follows a write, where that is over a few milliseconds

    def nearest_mhz(self, wanted_mhz: int | None) -> int:
        if wanted_mhz is None:
            return self.steps_mhz[-1]
        return min(reversed(self.steps_mhz), key=lambda mhz: abs(mhz - wanted_mhz))


@dataclass(frozen=True)
class Grid:
    """The settings that a node offers."""

    axes: tuple[Axis, ...] = ()

    @cached_property
    def top(self) -> Setting:
        """The node's own setting, spelled out."""
        return self.nearest(OWN_SETTING)

    @cached_property
    def switch_s(self) -> float:
        return max((axis.switch_s for axis in self.axes), default=0.0)

    def nearest(self, setting: Setting) -> Setting:
        return Setting({axis.name: axis.nearest_mhz(setting.get(axis.name)) for axis in self.axes})

    def settings(self) -> list[Setting]:
        """All of them, in ascending order."""
        names = [axis.name for axis in self.axes]
        return [
            Setting(dict(zip(names, values, strict=True)))
            for values in product(*(axis.steps_mhz for axis in self.axes))
        ]

    def fields(self) -> dict[str, tuple[int, ...]]:
        """As JSON spells it: {"core_mhz": [1200, 2400]}."""
        return {f"{axis.name}_mhz": axis.steps_mhz for axis in self.axes}


class WorstCase(NamedTuple):
    """A clock at f instead of f₀ stretches a program's time by f₀/f at most, whatever the program does."""

    core_scale: float = 1.0  # of the lowest core clock that a waiting rank gets, against the one asked for
    boost: float = 1.0  # how much faster the node's own setting has proved to be than its top steps say

    def loss(self, grid: Grid, setting: Setting) -> float:
        """The largest share of the time at this setting that can be extra."""
        if not setting:
            return 0.0
        ratios = [1.0]
        for axis in grid.axes:
            mhz = setting.get(axis.name, axis.steps_mhz[-1]) * (
                self.core_scale if axis.scope == "cpu" else 1.0
            )
            ratios.append(max(mhz, axis.steps_mhz[0]) / axis.steps_mhz[-1])
        return 1 - min(ratios) / self.boost if min(ratios) < 1 else 0.0
