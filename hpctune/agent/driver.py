"""Hands events to the control core, and carries out its commands. After any fault it restores the node."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpctune.agent.power_log import PowerLog
from hpctune.control.node import NodeControl
from hpctune.hardware.holding import HeldKnobs
from hpctune.hardware.restoring import repair
from hpctune.hardware.roots import Roots
from hpctune.model import events
from hpctune.model.account import NodeAccount
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Message
from hpctune.model.settings import Grid
from hpctune.policies.policy import Policy
from hpctune.protocol.stderr import describe
from hpctune.store.learned_records import Case

if TYPE_CHECKING:
    from hpctune.protocol.peers import Peers

CHECK_S = 0.9  # so every other beat
FRESH_S = 0.002  # RAPL moves once a millisecond


def _stopped(error: Exception) -> Notice:
    return Notice("stopped", f"tuning stopped early: {describe(error)}.")


class Driver:
    def __init__(
        self, knobs: HeldKnobs | None, power: PowerLog, start_s: float, wall_offset_s: float, notify: Notify
    ) -> None:
        self.grid = knobs.grid if knobs else Grid()
        self.core = NodeControl(
            self.grid,
            knobs.groups if knobs else {},
            start_s,
            meter_lag_s=power.meters.lag_s,
            wall_offset_s=wall_offset_s,
        )
        self.peers: Peers | None = None
        self.coming: Future[tuple[Policy, Peers | None]] | None = None
        self.next_switch_s = math.inf
        self._knobs, self._power, self._notify = knobs, power, notify
        self._waiting: Policy | None = None  # for the other nodes to be found
        self._read_s = self._checked_s = self._obeyed_s = start_s
        self._failed: tuple[Roots, float] | None = None  # where and when, while the node is still changed
        self._stuck_s = 0.0
        self._rows: list[events.TimelineRow] = []

    def tell(self, news: Iterable[events.Event], now_s: float, beat_s: float | None = None) -> None:
        """`beat_s` is when a beat was due, if one is. Plans count from there, to keep to the grid."""
        if now_s - self._read_s > FRESH_S:
            self._read_s = now_s
            self.core.handle(self._power.read(now_s), now_s)
        try:
            self._start_policy()
            for event in (*news, *self._from_peers(beat_s is not None)):
                self.core.handle(event, now_s)
            if beat_s is not None:
                self._check_knobs(now_s)
                self.core.handle(events.Beat(), beat_s)
            self._carry_out(now_s)
        except Exception as error:
            self._drop_policy(now_s, error)

    def results(self, now_s: float) -> tuple[NodeAccount, Outcome]:
        try:
            account, outcome = self.core.results(now_s)
        except Exception as error:
            self._drop_policy(now_s, error)
            account, outcome = self.core.results(now_s)
        if self._stuck_s:
            outcome = replace(outcome, saving=None, slowdown=None, remark="a setting could not be taken back")
        return replace(account, stuck_s=self._stuck_s), outcome

    def export(self, now_s: float) -> Case | None:
        try:
            return self.core.export(now_s)
        except Exception as error:
            self._drop_policy(now_s, error)
            return None

    def stop(self, now_s: float, notice: Notice | None = None) -> None:
        self.coming = self._waiting = None
        self.restore()  # first, whatever state the core is in
        self.core.handle(events.Stop(notice), now_s)
        self._carry_out(now_s)

    def restore(self) -> None:
        """What made a restore fail may pass, so a later call tries again."""
        if self._failed:
            (roots, failed_s), now_s = self._failed, time.monotonic()
            self._stuck_s += now_s - failed_s
            self._failed = (roots, now_s) if repair(roots) else None
        knobs, self._knobs = self._knobs, None
        if knobs and (failures := knobs.restore()):
            self._failed = knobs.roots, time.monotonic()
            for failure in failures:
                self._notify(Notice("restore", f"{failure.rstrip('.')}. Run `hpctune restore` on that node."))

    def take_rows(self) -> list[events.TimelineRow]:
        rows, self._rows = self._rows, []
        return rows

    def _drop_policy(self, now_s: float, error: Exception) -> None:
        """What a policy that has failed believes is not reported either."""
        self.core.policy = Policy()
        self._notify(_stopped(error))
        self.stop(now_s)

    def _start_policy(self) -> None:
        if self.coming and self.coming.done():
            self._waiting, self.peers = self.coming.result()
            self.coming = None

    def _from_peers(self, is_beat: bool) -> list[events.Event]:
        news: list[events.Event] = []
        if self.peers:
            news += self.peers.advance()
            news += self.peers.receive() if is_beat else ()
            if self.peers.problem:
                self._notify(Notice("network", self.peers.problem))
        if self._waiting and (self.peers is None or self.peers.numbers):
            self.core.policy, self._waiting = self._waiting, None
        return news

    def _check_knobs(self, now_s: float) -> None:
        if self._knobs and now_s - self._checked_s > CHECK_S:
            self._checked_s = now_s
            try:
                self._knobs.check()
            except HpctuneError as error:
                self.core.handle(events.Stop(_stopped(error), now_s - self._obeyed_s), now_s)
            if not self._knobs.may_be_overruled:
                self._obeyed_s = now_s

    def _carry_out(self, now_s: float) -> None:
        refusal = None
        for command in self.core.commands(now_s):
            match command:
                case events.SetKnob() if self._knobs and not refusal:
                    try:
                        self._knobs.set(*command)
                    except HpctuneError as error:
                        refusal = _stopped(error)
                case events.Restore():
                    self.restore()
                case events.TimelineRow():
                    self._rows.append(command)
                case Message() if self.peers:
                    self.peers.send(command)
                case Notice():
                    self._notify(command)
        self.next_switch_s = self.core.next_switch_s(now_s)
        if refusal:
            self.stop(now_s, refusal)
