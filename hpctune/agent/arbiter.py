"""Turns the ranks' requests into the node's settings. Where ranks share a clock, the highest wins."""

from collections.abc import Sequence

from hpctune.agent.ranks import RankState
from hpctune.hardware.control import Control
from hpctune.model.settings import Setting


class Arbiter:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._top = control.grid.default
        self._groups: dict[RankState, tuple[list[int], frozenset[int]]] = {}
        self._core_mhz: dict[int, int] = {}  # by clock group

    def apply(self, ranks: Sequence[RankState]) -> list[Setting]:
        """Write what changed. Returns the setting that each rank now runs at."""
        top_core, top_uncore = self._top.core_mhz or 0, self._top.uncore_mhz or 0
        seats = [self._groups_of(rank) for rank in ranks]
        by_seat: dict[frozenset[int], int] = {}
        for rank, seat in zip(ranks, seats, strict=True):
            by_seat[seat] = max(by_seat.get(seat, 0), min(rank.request.core_mhz or top_core, top_core))
        by_group: dict[int, int] = {}
        for seat, mhz in by_seat.items():
            for group in seat:
                by_group[group] = max(by_group.get(group, 0), mhz)
        for group in by_group.keys() | self._core_mhz.keys():
            if by_group.get(group, top_core) != self._core_mhz.get(group, top_core):
                self._control.set_core([group], by_group.get(group))
        self._core_mhz = by_group
        uncore = min(
            top_uncore, max((rank.request.uncore_mhz or top_uncore for rank in ranks), default=top_uncore)
        )
        if uncore:
            self._control.set_uncore(uncore)
        core = {seat: max((by_group[group] for group in seat), default=top_core) for seat in by_seat}
        return [Setting(core[seat] or None, uncore or None) for seat in seats]

    def _groups_of(self, rank: RankState) -> frozenset[int]:
        known = self._groups.get(rank)
        if known is None or known[0] is not rank.cpus:
            known = self._groups[rank] = rank.cpus, self._control.core_groups(rank.cpus)
        return known[1]
