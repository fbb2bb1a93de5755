"""Turns the ranks' requests into knob writes. Where ranks share a clock, the highest request wins."""

from collections.abc import Mapping, Sequence

from hpctune.model.events import SetKnob
from hpctune.model.settings import OWN_SETTING, Grid, Setting

# For each axis, the CPUs behind each group of knobs that move together. No CPUs stands for all.
KnobGroups = Mapping[str, Sequence[frozenset[int]]]


class Arbiter:
    def __init__(self, grid: Grid, groups: KnobGroups) -> None:
        self._grid, self._groups = grid, groups
        self._held_mhz = {axis.name: [axis.steps_mhz[-1]] * len(groups[axis.name]) for axis in grid.axes}
        self._touched: dict[tuple[str, frozenset[int]], list[int]] = {}

    def narrow(self, grid: Grid) -> None:
        self._grid, self._held_mhz = grid, {axis.name: self._held_mhz[axis.name] for axis in grid.axes}

    def apply(self, requests: Mapping[Setting, frozenset[int]], idle: Setting = OWN_SETTING) -> list[SetKnob]:
        """Each request comes with the CPUs of the ranks that make it. `idle` is for cores with no rank."""
        writes = []
        for axis in self._grid.axes:
            top_mhz, wanted_mhz = axis.steps_mhz[-1], dict[int, int]()
            asked = sorted(
                ((s.get(axis.name, top_mhz), cpus) for s, cpus in requests.items()), key=lambda a: a[0]
            )
            for mhz, cpus in asked:
                wanted_mhz |= dict.fromkeys(self._groups_of(axis.name, cpus), mhz)
            # A package with no rank may still hold the memory of any of them.
            unused_mhz = idle.get(axis.name, top_mhz) if axis.scope == "cpu" or not asked else asked[-1][0]
            held_mhz = self._held_mhz[axis.name]
            for group, old_mhz in enumerate(held_mhz):
                if (mhz := wanted_mhz.get(group, unused_mhz)) != old_mhz:
                    held_mhz[group] = mhz
                    writes.append(SetKnob(axis.name, group, mhz))
        return writes

    def applied(self, cpus: frozenset[int]) -> Setting:
        """What a rank on these CPUs runs at."""
        return Setting(
            {
                name: max(
                    map(held_mhz.__getitem__, self._groups_of(name, cpus)), default=self._grid.top[name]
                )
                for name, held_mhz in self._held_mhz.items()
            }
        )

    def _groups_of(self, axis: str, cpus: frozenset[int]) -> list[int]:
        if (axis, cpus) not in self._touched:
            if len(self._touched) > 4096:
                self._touched.clear()
            self._touched[axis, cpus] = [
                group for group, served in enumerate(self._groups[axis]) if not served or served & cpus
            ]
        return self._touched[axis, cpus]
