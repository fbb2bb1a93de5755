"""Hands events to the control core, and carries out its commands. After any fault it restores the node."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpctune.agent.power_cap import CapSource
from hpctune.agent.power_log import PowerLog
from hpctune.agent.recorder import in_background
from hpctune.control.node import NodeControl
from hpctune.hardware.recovery.restore import repair
from hpctune.hardware.roots import Roots
from hpctune.hardware.session.held_knobs import AxisError, HeldKnobs
from hpctune.model import events
from hpctune.model.account import NodeAccount, offset_range_w
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify, clock_lost
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Message
from hpctune.model.settings import Grid
from hpctune.policies.policy import Policy
from hpctune.protocol.stderr import describe
from hpctune.store.learned.records import Case

if TYPE_CHECKING:
    from hpctune.protocol.peers import Peers

CHECK_S = 0.9  # The knobs are checked about once a second, at a beat.


def _stopped(error: Exception) -> Notice:
    return Notice("stopped", f"tuning stopped early: {describe(error)}.")


class Driver:
    def __init__(
        self,
        knobs: HeldKnobs | None,
        power: PowerLog,
        start_s: float,
        notify: Notify,
        cap: CapSource | None = None,
    ) -> None:
        self.grid = knobs.grid if knobs else Grid()
        self.core = NodeControl(
            self.grid, knobs.groups if knobs else {}, start_s, meter_lag_s=power.meters.lag_s
        )
        self.peers: Peers | None = None
        self._starting: Future[tuple[Policy, Peers | None]] | None = None
        self._make_policy: Callable[[Grid], Policy] = lambda grid: Policy()
        self.next_switch_s = math.inf
        self._knobs, self._power, self._notify = knobs, power, notify
        self._waiting: Policy | None = None  # A policy waits here until the other nodes are found.
        self._checked_s = self._obeyed_s = start_s
        # Where and when a restore failed, for as long as the node is still changed.
        self._failed_restore: tuple[Roots, float] | None = None
        self._stuck_s = 0.0
        self._cap = cap
        self._rows: list[events.TimelineRow] = []

    @property
    def is_starting(self) -> bool:
        return bool(self._starting or self._waiting)

    def start(self, make_policy: Callable[[Grid], Policy], find_peers: Callable[[], "Peers | None"]) -> None:
        """Making the policy and finding the other nodes are slow, so both run in the background."""
        self._make_policy, grid = make_policy, self.grid

        def make() -> tuple[Policy, "Peers | None"]:
            peers = find_peers()  # This comes first, so that the other nodes can look for this one meanwhile.
            return make_policy(grid), peers

        self._starting = in_background(make)

    def tell(self, news: Iterable[events.Event], now_s: float, beat_s: float | None = None) -> None:
        """`beat_s` is when a beat was due, if one is. Plans count from there, to keep to the grid."""
        for reading, time_s in self._power.take_readings(now_s):
            self.core.handle(reading, time_s)
        try:
            self._follow_cap(now_s, is_beat=beat_s is not None)
            self._start_policy()
            for event in (*news, *self._from_peers(beat_s is not None)):
                self.core.handle(event, now_s)
            if beat_s is not None:
                self._carry_out(now_s)  # A switch that is due must not wait for the planning.
                self.core.handle(events.Beat(), beat_s)
            self._carry_out(now_s)
            if beat_s is not None:
                self._check_knobs(now_s)
        except Exception as error:
            self._drop_policy(now_s, error)

    def settle(self, now_s: float) -> None:
        """For a program that waits until its clocks are set."""
        try:
            if self._knobs:
                self._knobs.settle()
        except AxisError as error:
            self._lose(error, now_s)
            self._carry_out(now_s)

    def results(self, now_s: float) -> tuple[NodeAccount, Outcome]:
        try:
            account, outcome = self.core.results(now_s)
        except Exception as error:
            self._drop_policy(now_s, error)
            account, outcome = self.core.results(now_s)
        if self._stuck_s:
            outcome = replace(outcome, remark="a setting could not be taken back")
        offset_w, source = self._power.offset
        guess_w = offset_range_w(offset_w) if source == "estimated" else None
        return replace(account, stuck_s=self._stuck_s, offset_range_w=guess_w), outcome

    def export(self, now_s: float) -> Case | None:
        try:
            return self.core.policy.export()
        except Exception as error:
            self._drop_policy(now_s, error)
            return None

    def stop(self, now_s: float, notice: Notice | None = None) -> None:
        self._starting = self._waiting = None
        self.restore()  # This comes first, since the core may be in any state.
        self.core.handle(events.Stop(notice), now_s)
        self._carry_out(now_s)

    def restore(self) -> None:
        """What made a restore fail may pass, so a later call tries again."""
        if self._failed_restore:
            (roots, failed_s), now_s = self._failed_restore, time.monotonic()
            self._stuck_s += now_s - failed_s
            self._failed_restore = (roots, now_s) if repair(roots) else None
        knobs, self._knobs = self._knobs, None
        if knobs and (failures := knobs.restore()):
            self._failed_restore = knobs.roots, time.monotonic()
            for failure in failures:
                self._notify(Notice("restore", f"{failure.rstrip('.')}. Run `hpctune restore` on that node."))

    def take_rows(self) -> list[events.TimelineRow]:
        rows, self._rows = self._rows, []
        return rows

    def _drop_policy(self, now_s: float, error: Exception) -> None:
        self.core.use(Policy())
        self._notify(_stopped(error))
        self._tell_cap_is_not_held()
        self.stop(now_s)

    def _follow_cap(self, now_s: float, *, is_beat: bool) -> None:
        if self._cap and is_beat:
            self._cap.refresh()
        if self._cap and self._cap.watts != self.core.cap.watts:
            self.core.set_power_cap(self._cap.watts, now_s)
            if not self.core.holds_knobs:
                self._tell_cap_is_not_held()

    def _tell_cap_is_not_held(self) -> None:
        if self._cap and self._cap.watts:
            self._notify(self._cap.not_held(has_meter=bool(self._power.meters.choice.total)))

    def _start_policy(self) -> None:
        if self._starting and self._starting.done():
            self._waiting, self.peers = self._starting.result()
            self._starting = None

    def _from_peers(self, is_beat: bool) -> list[events.Event]:
        news: list[events.Event] = []
        if self.peers:
            news += self.peers.advance()
            news += self.peers.receive() if is_beat else ()
            if self.peers.problem:
                self._notify(Notice("network", self.peers.problem))
        if self._waiting and (self.peers is None or self.peers.numbers):
            self.core.use(self._waiting)
            self._waiting = None
        return news

    def _check_knobs(self, now_s: float) -> None:
        if self._knobs and now_s - self._checked_s > CHECK_S:
            if self._knobs.is_stuck:
                self._stuck_s += now_s - self._checked_s
            self._checked_s = now_s
            try:
                self._knobs.check()
            except AxisError as error:
                self._lose(error, now_s)
                self._carry_out(now_s)
            except HpctuneError as error:
                self.core.handle(events.Stop(_stopped(error), now_s - self._obeyed_s), now_s)
                self._carry_out(now_s)
            if self._knobs and not self._knobs.may_be_overruled:
                self._obeyed_s = now_s

    def _carry_out(self, now_s: float) -> None:
        refusals: dict[str, AxisError] = {}
        began_s, written_s = time.monotonic(), now_s
        for command in self.core.commands(now_s):
            match command:
                case events.SetKnob() if self._knobs and command.axis not in refusals:
                    try:
                        self._knobs.set(*command)
                        written_s = now_s + time.monotonic() - began_s
                    except AxisError as error:
                        refusals[error.axis] = error
                case events.Restore():
                    self.restore()
                case events.TimelineRow():
                    self._rows.append(command)
                case Message() if self.peers:
                    self.peers.send(command)
                case Notice():
                    self._notify(command)
                    if command.kind == "stopped":
                        self._tell_cap_is_not_held()
        self.core.switched_at(now_s, written_s)
        self.next_switch_s = self.core.next_switch_s(now_s)
        for refusal in refusals.values():
            self._lose(refusal, now_s)
        if refusals:
            self._carry_out(now_s)

    def _lose(self, error: AxisError, now_s: float) -> None:
        unsure_s = now_s - self._obeyed_s if error.was_overruled else 0.0
        peers = self.peers
        if not self._knobs or len(self.grid.axes) == 1:
            self.core.handle(events.Stop(_stopped(error), unsure_s), now_s)
            return
        self._knobs.drop(error.axis)
        self._notify(clock_lost(error.axis, describe(error)))
        self.core.handle(events.AxisLost(error.axis, unsure_s), now_s)
        self.grid, self._waiting = self._knobs.grid, None
        self.start(self._make_policy, lambda: peers)
