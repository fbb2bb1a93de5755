"""A node's power cap over the whole run. The site may set it, change it or lift it at any time."""

import math
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpctune.control.cap.compliance import Compliance
from hpctune.control.cap.keeper import CapKeeper, Clocks
from hpctune.control.energy import EnergyHistory
from hpctune.model.cap import Needs, is_governed
from hpctune.model.notices import Notice
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Down, Message, Plan, Up
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting
from hpctune.policies.tuner import Tuner
from hpctune.store.records import PowerCapRecord

if TYPE_CHECKING:
    from hpctune.control.account.job import Account
    from hpctune.control.cap.planner import CapPlanner


class NodeCap:
    """With no cap, it lets everything pass unchanged."""

    def __init__(self, energy: EnergyHistory, start_s: float) -> None:
        self.watts: float | None = None
        self.keeper: CapKeeper | None = None  # while there is a cap, and clocks to keep it with
        self.planner: CapPlanner | None = None  # on the first node, under `guarded`
        self._energy, self._compliance = energy, Compliance()
        self._metered_s = start_s
        self._advice_given: set[str] = set()  # The user hears each piece once for each cap.
        self._children_ladders_s: dict[int, float | None] = {}

    def set(self, watts: float | None, grid: Grid, now_s: float) -> None:
        self.meter(now_s)
        self.watts = watts
        self._advice_given.clear()
        if watts:
            self._compliance.set_cap(watts)
        if self.keeper and watts:
            self.keeper.watts = watts
        else:
            self.keeper = CapKeeper(watts, grid, self._energy, now_s) if watts and grid.axes else None

    def stop(self, now_s: float) -> None:
        """The clocks can no longer be set. The record still shows how the node fares against the cap."""
        self.meter(now_s)
        self.keeper = None

    def narrow(self, grid: Grid) -> None:
        if self.keeper:
            self.keeper.narrow(grid)

    def make_planner(self, tuner: Tuner, account: "Account", grid: Grid) -> "CapPlanner | None":
        if self.keeper:
            from hpctune.control.cap.planner import CapPlanner  # These two import numpy.
            from hpctune.policies.guarded.tuner import GuardedTuner

            if isinstance(tuner, GuardedTuner):
                self.planner = CapPlanner(tuner, account, grid, self.keeper)
        return self.planner

    @property
    def next_tick_s(self) -> float:
        return self.keeper.next_tick_s if self.keeper else math.inf

    def tick(self, now_s: float) -> list[Notice]:
        if not self.keeper:
            return []
        lowest_w, offset_w = self.keeper.tick(now_s), self._energy.offset_w
        if self._energy.is_dead:
            cause = "the meter gives no readings, so the clocks stay as they are"
            return self._tell(cause, "run `hpctune doctor --probe` there")
        if lowest_w:
            offset = f", of which {offset_w:.0f} W is the power offset" if offset_w else ""
            return self._tell(
                f"the node draws {lowest_w:.0f} W at its lowest clocks{offset}", "raise the cap"
            )
        return []

    def _tell(self, cause: str, advice: str) -> list[Notice]:
        if advice in self._advice_given:
            return []
        self._advice_given.add(advice)
        return [Notice("power-cap", f"the power cap of {self.watts:g} W cannot be held: {cause}: {advice}.")]

    def clocks(self, region: CallPath | None, asked: Setting, now_s: float, *, is_metered: bool) -> Clocks:
        if self.keeper:
            return self.keeper.clocks(region, asked, now_s, is_metered=is_metered)
        # The first node may plan for a cap that this node does not have, or no longer has.
        return Clocks(asked, OWN_SETTING if is_governed(asked) else asked)

    def beat(self, now_s: float) -> None:
        self.meter(now_s)
        if self.keeper:
            self.keeper.beat_s = now_s

    def needs(self, ranks: list[int]) -> Needs:
        return self.keeper.needs(ranks) if self.keeper else Needs()

    def gather(self, job_needs: Needs, now_s: float, lead_s: float, beat_s: float) -> None:
        """On the first node, before it plans. `lead_s` is zero if it is the only one."""
        if self.planner:
            self.planner.affordable_power = job_needs.affordable_power
        if self.keeper and lead_s:
            self.keeper.sharing.lead(now_s, job_needs, lead_s, beat_s)

    def lead(self, plan: Plan) -> None:
        if self.keeper:
            self.keeper.follow(plan.rounds, self.planner.ladder if self.planner else None, 0.0)

    def follow(self, down: Down | None, offset_s: float, now_s: float) -> None:
        if self.keeper and down:
            self.keeper.follow(down.plan.rounds, down.ladder, offset_s)
            self.keeper.sharing.follow(down.periods, offset_s, now_s)
        elif self.keeper:
            self.keeper.follow([], None, offset_s)

    def hear(self, message: Message) -> None:
        if self.keeper and isinstance(message.body, Up):
            self._children_ladders_s[message.node] = message.body.ladder_s
            if message.body.bid:
                self.keeper.sharing.hear(message.node, message.body.bid)

    def with_shares(self, messages: list[Message]) -> list[Message]:
        """Adds this node's bid, or a child's grants. A ladder is large, so it is sent only where lacking."""
        if not self.keeper:
            return messages
        sharing, ladder, amended = self.keeper.sharing, self.keeper.learned, []
        ladder_s = ladder.made_s if ladder else None
        for node, body, *_ in messages:
            if isinstance(body, Up):
                amended.append(Message(node, replace(body, bid=sharing.bid_for(node), ladder_s=ladder_s)))
            else:
                news = None if self._children_ladders_s.get(node) == ladder_s else ladder
                amended.append(Message(node, replace(body, periods=sharing.periods_for(node), ladder=news)))
        return amended

    def meter(self, now_s: float) -> None:
        """Enters the time since the last call in the record."""
        since_s, self._metered_s = self._metered_s, max(now_s, self._metered_s)
        if self.watts and (watts := self._energy.watts(since_s, now_s)) is not None:
            share_w = self.keeper.share_w((since_s + now_s) / 2) if self.keeper else self.watts
            self._compliance.add(now_s - since_s, watts + self._energy.offset_w, share_w)

    def skip_suspension(self, now_s: float) -> None:
        self._metered_s = now_s
        if self.keeper:
            self.keeper.governor.skip(now_s)

    def record(self) -> PowerCapRecord | None:
        return self._compliance.record()

    def with_choices(self, outcome: Outcome) -> Outcome:
        if not self.planner:
            return outcome
        return replace(outcome, maps=[self.planner.with_choice(each) for each in outcome.maps])
