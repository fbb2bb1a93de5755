"""Drives the policy and moves the knobs. After any fault it restores the node and only watches."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Concatenate, ParamSpec

from hpctune.agent.arbiter import Arbiter
from hpctune.agent.ranks import RankState
from hpctune.agent.tuner import Tuner
from hpctune.hardware.control import Control
from hpctune.policies.policy import Policy, Window
from hpctune.protocol.messages import Worked
from hpctune.protocol.stderr import describe
from hpctune.model.settings import CallPath
from hpctune.model.settings import Grid
from hpctune.model.settings import Setting

CHECK_S = 1.0

TimelineRow = tuple[float, int, CallPath | None, Setting]
Arguments = ParamSpec("Arguments")


def _guarded(
    method: Callable[Concatenate["Steering", Arguments], None],
) -> Callable[Concatenate["Steering", Arguments], None]:
    @functools.wraps(method)
    def guarded(self: "Steering", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        try:
            if self.is_active:
                method(self, *arguments, **named)
        except Exception as error:
            self.notify(f"tuning stopped early: {describe(error)}.")
            self.release()

    return guarded


class Steering:
    """Times count from the start of the run. `ranks` is the agent's own list of those still running."""

    def __init__(
        self,
        control: Control | None,
        ranks: list[RankState],
        clock: Callable[[], float],
        notify: Callable[[str], None],
    ) -> None:
        self.grid = control.grid if control else Grid()
        self.tuner = Tuner(Policy())
        self.notify = notify
        self._control = control
        self._arbiter = Arbiter(control) if control else None
        self._ranks = ranks
        self._clock = clock
        self._coming: Future[Tuner] | None = None
        self._unsettled = False
        self._checked_s = 0.0
        self._rows: list[TimelineRow] = []

    @property
    def is_active(self) -> bool:
        return self._control is not None

    def expect(self, tuner: Future[Tuner]) -> None:
        self._coming = tuner

    def moved(self, rank: RankState, time_s: float) -> None:
        """The rank has joined, changed region or CPUs, or ended."""
        if not rank.applied:
            rank.applied.append((time_s, self.grid.default if self.is_active else Setting()))
        self._rows.append((time_s, rank.number, rank.region, rank.applied[-1][1]))
        self._ask(rank)

    def reseat(self) -> None:
        self._unsettled = True

    @_guarded
    def worked(self, rank: RankState, window: Worked, energy_j: float | None) -> None:
        held = rank.main_setting(window.start_s, window.end_s)
        if energy_j is None or held is None:
            return
        duration_s = window.end_s - window.start_s
        measured = Window(
            rank.number,
            window.region,
            window.end_s,
            duration_s,
            window.work,
            energy_j,
            *held,
            window.wait_share,
        )
        self._ask(*self._ranks if self.tuner.policy.observe(measured) else [rank])

    @_guarded
    def tick(self, now_s: float, energy_j: float, overhead_share: float) -> None:
        changed = False
        if self._coming and self._coming.done():
            self.tuner, self._coming, changed = self._coming.result(), None, True
        policy, peers = self.tuner
        for letter in peers.receive() if peers else ():
            changed |= policy.receive(letter, now_s)
        changed |= policy.tick(now_s, energy_j, overhead_share)
        if peers:
            peers.send(policy.outbox())
            if peers.problem:
                self.notify(peers.problem)
        if changed:
            self._ask(*self._ranks)
        if self._control and now_s - self._checked_s > CHECK_S:
            self._checked_s = now_s
            self._control.check()

    @_guarded
    def settle(self) -> None:
        """Write the settings, once for all the messages that came together."""
        if self._unsettled and self._arbiter:
            self._unsettled = False
            self._note_applied(self._arbiter.apply(self._ranks))

    def release(self) -> None:
        control, self._control = self._control, None
        if control:
            for failure in control.restore():
                self.notify(f"{failure.rstrip('.')}. Run `hpctune restore` on that node.")
            self._note_applied([Setting()] * len(self._ranks))

    def take_rows(self) -> list[TimelineRow]:
        rows, self._rows = self._rows, []
        return rows

    @_guarded
    def _ask(self, *ranks: RankState) -> None:
        now_s = self._clock()
        for rank in ranks:
            request = self.tuner.policy.request(rank.number, rank.region, now_s)
            self._unsettled |= request != rank.request
            rank.request = request

    def _note_applied(self, settings: list[Setting]) -> None:
        now_s = self._clock()
        for rank, setting in zip(self._ranks, settings, strict=True):
            if not rank.applied or setting != rank.applied[-1][1]:
                rank.applied.append((now_s, setting))
                self._rows.append((now_s, rank.number, rank.region, setting))
