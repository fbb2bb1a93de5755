"""Moving about on a node's grid of frequencies."""

from itertools import product

from hpctune.store.records import Grid, Setting


def settings_of(grid: Grid) -> list[Setting]:
    """Every setting, in ascending order; the last is the default."""
    return [Setting(*pair) for pair in product(grid.core_mhz or [None], grid.uncore_mhz or [None])]


def _nearest_mhz(axis: tuple[int, ...], wanted_mhz: int | None) -> int | None:
    if wanted_mhz is None:
        return max(axis, default=None)
    return min(reversed(axis), key=lambda mhz: abs(mhz - wanted_mhz), default=None)


def nearest(grid: Grid, setting: Setting) -> Setting:
    """The setting on the grid that is closest. A clock left open goes to the top of its axis."""
    return Setting(
        _nearest_mhz(grid.core_mhz, setting.core_mhz), _nearest_mhz(grid.uncore_mhz, setting.uncore_mhz)
    )
