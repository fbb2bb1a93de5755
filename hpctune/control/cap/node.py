"""A node's power cap over the whole run. The site may set it, change it or lift it at any time."""

import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpctune.control.cap.compliance import Compliance
from hpctune.control.cap.keeper import CapKeeper, Clocks
from hpctune.control.energy import EnergyHistory
from hpctune.model.cap import is_governed
from hpctune.model.notices import Notice
from hpctune.model.plan import Down, Message, Up
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting
from hpctune.store.records import PowerCapRecord

if TYPE_CHECKING:
    from hpctune.control.cap.planner import CapPlanner


class NodeCap:
    def __init__(self, energy: EnergyHistory, start_s: float) -> None:
        self.watts: float | None = None
        self.keeper: CapKeeper | None = None  # while there is a cap, and clocks to keep it with
        self.planner: CapPlanner | None = None  # on the first node, under `guarded`
        self._energy, self._compliance = energy, Compliance()
        self._metered_s = start_s
        self._told: set[str] = set()  # The user hears of each trouble once for each cap.

    def set(self, watts: float | None, grid: Grid, now_s: float) -> None:
        self.watts, self._metered_s = watts, now_s
        self._told.clear()
        if watts:
            self._compliance.set_cap(watts)
        if self.keeper and watts:
            self.keeper.watts = watts
        else:
            self.restart(grid, now_s)

    def restart(self, grid: Grid, now_s: float) -> None:
        """With these clocks, which may be none."""
        self.keeper = CapKeeper(self.watts, grid, self._energy, now_s) if self.watts and grid.axes else None

    def narrow(self, grid: Grid) -> None:
        if self.keeper:
            self.keeper.narrow(grid)

    @property
    def next_tick_s(self) -> float:
        return self.keeper.next_tick_s if self.keeper else math.inf

    def tick(self, now_s: float, offset_w: float) -> list[Notice]:
        if not self.keeper:
            return []
        lowest_w = self.keeper.tick(now_s, offset_w)
        if self._energy.is_dead:
            return self._tell("meter", "the meter gives no readings, so the clocks stay as they are")
        if lowest_w:
            offset = f", of which {offset_w:.0f} W is the power offset" if offset_w else ""
            return self._tell("reach", f"the node draws {lowest_w:.0f} W at its lowest clocks{offset}")
        return []

    def _tell(self, trouble: str, cause: str) -> list[Notice]:
        if trouble in self._told:
            return []
        self._told.add(trouble)
        advice = "raise the cap" if trouble == "reach" else "run `hpctune doctor --probe` there"
        return [Notice("power-cap", f"the power cap of {self.watts:g} W cannot be held: {cause}: {advice}.")]

    def clocks(self, region: CallPath | None, asked: Setting, now_s: float, *, is_metered: bool) -> Clocks:
        if self.keeper:
            return self.keeper.clocks(region, asked, now_s, is_metered=is_metered)
        # The first node may plan for a cap that this node does not have, or no longer has.
        return Clocks(asked, OWN_SETTING if is_governed(asked) else asked)

    def with_shares(self, messages: list[Message]) -> list[Message]:
        """Adds this node's bid, or each child's grants."""
        if not self.keeper:
            return messages
        sharing = self.keeper.sharing
        return [
            Message(node, replace(body, bid=sharing.bid_for(node)))
            if isinstance(body, Up)
            else Message(node, replace(body, periods=sharing.periods_for(node)))
            for node, body, *_ in messages
        ]

    def hear(self, message: Message) -> None:
        if self.keeper and not isinstance(message.body, Down) and message.body.bid:
            self.keeper.sharing.hear(message.node, message.body.bid)

    def meter(self, now_s: float, offset_w: float) -> None:
        """Enters the time since the last call in the record."""
        since_s, self._metered_s = self._metered_s, max(now_s, self._metered_s)
        if self.watts and (watts := self._energy.watts(since_s, now_s)) is not None:
            share_w = self.keeper.share_w((since_s + now_s) / 2) if self.keeper else self.watts
            self._compliance.add(now_s - since_s, watts + offset_w, share_w)

    def skip_suspension(self, now_s: float) -> None:
        self._metered_s = now_s
        if self.keeper:
            self.keeper.governor.skip(now_s)

    def record(self) -> PowerCapRecord | None:
        return self._compliance.record()
