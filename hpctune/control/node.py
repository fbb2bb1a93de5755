"""The control core of one node: events and a time go in, and commands come out."""

import math
from typing import TYPE_CHECKING

from hpctune.control import observations
from hpctune.control.arbiter import KnobGroups
from hpctune.control.cap.node import NodeCap
from hpctune.control.coordination import Coordinator
from hpctune.control.energy import EnergyHistory
from hpctune.control.ranks import Ranks, RankState
from hpctune.control.switching import Switcher
from hpctune.control.totals import NodeTotals
from hpctune.model import events
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.events import Command, Event, Restore
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Message, Report
from hpctune.model.settings import OWN_SETTING, CallPath, Grid
from hpctune.policies.policy import Policy
from hpctune.policies.tuner import Tuner

if TYPE_CHECKING:
    from hpctune.control.account.job import Account
    from hpctune.control.rounds import Rounds

LATE_NEWS_S = 0.2  # A region's entry is heard of this much later, so the latest time is not booked yet.


class NodeControl:
    """`grid` has the axes whose knobs are held. `number` is 0 on the first node, and rises with rank."""

    def __init__(
        self, grid: Grid, groups: KnobGroups, start_s: float, *, meter_lag_s: float = 0.0, number: int = 0
    ) -> None:
        self.policy, self.ranks = Policy(), Ranks()
        self.holds_knobs = bool(grid.axes)
        self._energy = EnergyHistory(start_s, meter_lag_s)
        self.totals = NodeTotals(start_s, self._energy)
        self.cap = NodeCap(self._energy, start_s)
        self._switcher = Switcher(grid, groups, self.ranks, start_s)
        self._coordinator = Coordinator(number, start_s, self.ranks, self._switcher, self.cap)
        self._account: Account | None = None
        self._rounds: Rounds | None = None  # while a tuner is the policy
        self._commands: list[Command] = []
        self._is_tuning = False
        self._tuning_since_s = self._counted_s = start_s
        self._throttled_until_s: float | None = None
        self._unsure_s = 0.0  # for which the knobs may not have held what was asked

    @property
    def job_report(self) -> Report:
        return self._coordinator.job_report

    @property
    def is_ready(self) -> bool:
        """Whether the policy may be given the knobs. A node other than the first needs a plan for that."""
        return self._rounds.is_ready if self._rounds else self.policy.is_ready

    @property
    def _number(self) -> int:
        return self._coordinator.pool.number

    def use(self, policy: Policy) -> None:
        """A tuner never reaches the knobs by itself: its wishes pass through the account."""
        self.policy, self._rounds, self.cap.planner, self._switcher.has_news = policy, None, None, True
        if isinstance(policy, Tuner):
            # These import numpy, which the other policies do without.
            from hpctune.control.account.job import Account
            from hpctune.control.planner import Planner
            from hpctune.control.rounds import Rounds

            grid, planner = self._switcher.grid, None
            account = self._account = self._account or Account(policy.max_slowdown_percent)
            if self._number == 0:
                planner = self.cap.make_planner(policy, account, grid) or Planner(policy, account, grid)
            self._rounds = Rounds(account, grid, self._energy.lag_s, planner)

    def set_power_cap(self, watts: float | None, now_s: float) -> None:
        """It holds from now on, even before there is a policy. None lifts it."""
        keeper = self.cap.keeper
        self._count_tuned_time(now_s)
        self._book(now_s)
        self.cap.set(watts, self._switcher.grid if self.holds_knobs else Grid(), now_s)
        if self.cap.keeper is not keeper:
            self._start_phases(now_s)
            self.use(self.policy)

    def handle(self, event: Event, now_s: float) -> None:
        match event:
            case events.MeterRead():
                self._energy.add(now_s, event.total_j)
                self._energy.offset_w, self._throttled_until_s = event.offset_w, event.throttled_until_s
            case events.Window() if event.rank in self.ranks:
                self._measure(event, self.ranks[event.rank])
            case events.RegionEntered() if event.rank in self.ranks:
                self._enter(self.ranks[event.rank], event.region, event.time_s)
            case events.Beat():
                self._beat(now_s)
            case Message():
                self._coordinator.pool.receive(event, now_s)
                self.cap.hear(event)
            case events.Waited():
                self._note_wait(event, now_s)
            case events.RankSeen() | events.RankLeft():
                self._change_ranks(event, now_s)
            case events.Interrupted():
                self._coordinator.overhead.add(event, now_s, self._coordinator.pool.node_count)
            case events.NodesFound():
                self._coordinator.pool.place(event.numbers, event.own)
            case events.Suspended():
                self._leave_out(event.since_s, now_s)
            case events.AxisLost():
                self._lose_axis(event, now_s)
            case events.Stop() if self.holds_knobs:
                self._stop(event, now_s)

    def commands(self, now_s: float) -> list[Command]:
        """Call this after each batch of events, and at `next_switch_s`."""
        self._count_tuned_time(now_s)
        self._commands += self.cap.tick(now_s)
        self._ask_for_settings(now_s)
        if self._switcher.has_news:
            worst_case = self._coordinator.worst_case(self._account.boost if self._account else 1.0)
            self._commands += self._switcher.switch(now_s, worst_case, self.holds_knobs)
        commands, self._commands = self._commands, []
        return commands

    def switched_at(self, asked_s: float, made_s: float) -> None:
        """The writes that `commands` gave at `asked_s` were not done until `made_s`."""
        if self._rounds and made_s > asked_s:
            self._rounds.slots.note_switch(made_s - asked_s)
        for rank in self.ranks.observed:
            if rank.switches and rank.switches[-1].since_s == asked_s:
                rank.switches[-1] = rank.switches[-1]._replace(since_s=made_s)

    def next_switch_s(self, now_s: float) -> float:
        if not (self._is_tuning and self._rounds):
            return self.cap.next_tick_s
        wakes_s = [self._rounds.next_wake_s(rank.number, now_s) for rank in self.ranks.observed]
        return min([self.cap.next_tick_s, *wakes_s])

    def results(self, now_s: float) -> tuple[NodeAccount, Outcome]:
        self._count_tuned_time(now_s)
        self._book(now_s)
        self.cap.meter(now_s)
        if self._rounds and not self.holds_knobs:
            self._rounds.finish()
        spent = [Entry(path, each.time_s, each.energy_j) for path, each in self.totals.regions.items()]
        unsure_share = self._unsure_s / max(self._unsure_s, self.totals.tuned_s, 1e-9)
        entries = self._account.entries(spent, unsure_share) if self._account else []
        if self._rounds and self._number != 0:
            outcome = Outcome(remark="" if self.totals.tuned_s else "no plan came from the first node")
        else:
            outcome = self.cap.with_choices(self.policy.outcome(self._energy.offset_w))
        return self.totals.close(now_s, entries, self._coordinator.overhead.job_s), outcome

    def _ask_for_settings(self, now_s: float) -> None:
        """The policy asks, and a power cap has the last word."""
        observed, asker = self.ranks.observed, self._rounds or self.policy
        asked = self.policy.elsewhere if self._is_tuning else OWN_SETTING
        elsewhere = self.cap.clocks(None, asked, now_s, is_metered=not observed).setting
        # Cores with no rank are left alone, unless a power cap needs their watts.
        self._switcher.set_defaults(elsewhere, elsewhere if self.cap.keeper else OWN_SETTING)
        for rank in observed:
            asked = asker.request(rank.number, rank.region, now_s) if self._is_tuning else OWN_SETTING
            clocks = self.cap.clocks(rank.region, asked, now_s, is_metered=rank is observed[0])
            if clocks != (rank.asked, rank.allowed):
                if clocks.label == rank.asked:
                    self._forget_power(rank.region)
                rank.asked, rank.allowed = clocks
                self._switcher.has_news = True

    def _stop(self, event: events.Stop, now_s: float) -> None:
        self._count_tuned_time(now_s)
        self.cap.stop(now_s)
        self.holds_knobs, self._switcher.has_news = False, True
        self._unsure_s += event.unsure_s
        if event.notice:
            self._commands.append(event.notice)
        self._commands.append(Restore())

    def _lose_axis(self, event: events.AxisLost, now_s: float) -> None:
        self._count_tuned_time(now_s)
        self._book(now_s)
        self._start_phases(now_s)
        self._unsure_s += event.unsure_s
        self._switcher.drop_axis(event.axis)
        self.cap.narrow(self._switcher.grid)
        self.use(Policy())

    def _start_phases(self, now_s: float) -> None:
        """Nothing that the account has measured holds for the time from now on."""
        for region in self._account.regions.values() if self._account else ():
            region.start_phase(now_s)

    def _forget_power(self, path: CallPath | None) -> None:
        """The clocks have changed in a way that the account does not see, and must not take for a phase."""
        if self._account and path and path in self._account.regions:
            self._account.regions[path].forget_power()

    def _count_tuned_time(self, now_s: float) -> None:
        """Tuning rests while it cannot be measured, or the other nodes cannot be followed."""
        if self._is_tuning or self.cap.keeper:
            self.totals.tuned_s += now_s - self._counted_s
        self._counted_s = now_s
        lacks_meter = self.policy.needs_meter and self._energy.is_dead
        may_tune = self.holds_knobs and self.is_ready and not lacks_meter
        if may_tune and not self._is_tuning:
            self._tuning_since_s = now_s
        self._is_tuning = may_tune

    def _change_ranks(self, event: events.RankSeen | events.RankLeft, now_s: float) -> None:
        self._book(now_s)
        rank = self.ranks.get(event.rank)
        stays_observed = isinstance(event, events.RankSeen) and event.leader == event.rank
        if rank and rank.region is not None and not stays_observed:
            self._enter(rank, None, now_s)
        self.ranks.change(event, now_s)
        self._switcher.has_news = True

    def _enter(self, rank: RankState, region: CallPath | None, time_s: float) -> None:
        self._book_rank(rank, time_s)
        # The account keeps that time with the old region, since it ran at the old region's clocks.
        self.totals.move_back(rank, region, time_s)
        rank.region, rank.entered_s = region, time_s
        # What the meters show just after the entry is still the power from before it.
        rank.power_from_s = time_s + self._energy.lag_s
        self._commands.append(self._switcher.row(rank, time_s))
        self._switcher.has_news |= self._switcher.slack.has_lowered
        if self._rounds:
            self._rounds.enter(rank.number, region, time_s)

    def _measure(self, window: events.Window, rank: RankState) -> None:
        self.totals.count(window)
        start_s, end_s = window.start_s, window.end_s
        is_sound = 0 < window.work < math.inf and 0 <= window.extra_calls < math.inf
        if not (self._is_tuning and self._tuning_since_s <= start_s < end_s < math.inf and is_sound):
            return
        if self._throttled_until_s is not None and start_s < self._throttled_until_s:
            return  # It shows the throttle, not the setting. The account charges its time at the worst case.
        if self._rounds is None:
            self.policy.observe(observations.measurement(window, rank, self._energy))
            return
        power = observations.power_spans(window, rank, self._energy, self._rounds.metered_from_s)
        source, delay_s = self._source(rank), self._switcher.grid.switch_s
        observation = observations.observation(window, rank, source, power, delay_s)
        self._rounds.observe(observation)
        if self.cap.planner:
            self.cap.planner.note_power(observation)
        self._note_wait(events.Waited(rank.number, window.region, end_s - start_s, window.wait_share), end_s)

    def _note_wait(self, waited: events.Waited, end_s: float) -> None:
        leader = self.ranks.leader_of(waited.rank)
        if not (self._rounds and leader and waited.duration_s > 0):
            return
        if self.cap.keeper:
            self.cap.keeper.note_wait(waited)
        tuned_share = 1 - leader.shares(end_s - waited.duration_s, end_s).get(OWN_SETTING, 0.0)
        if self._switcher.slack.add(waited, tuned_share):
            self._switcher.has_news = True
            self._forget_power(waited.region)

    def _source(self, rank: RankState) -> str:
        return f"{self._number} {rank.number}"

    def _beat(self, now_s: float) -> None:
        self._book(now_s - LATE_NEWS_S)
        self.cap.beat(now_s)
        elapsed_s, offset_w = self.totals.elapsed_s(now_s), self._energy.offset_w
        self._commands += self._coordinator.beat(self._rounds, now_s, elapsed_s, offset_w, self._is_tuning)

    def _book(self, until_s: float) -> None:
        for rank in self.ranks.observed:
            self._book_rank(rank, until_s)

    def _book_rank(self, rank: RankState, until_s: float) -> None:
        """Charge an observed rank's region with the time since the last call."""
        since_s = rank.booked_s
        if until_s <= since_s:
            return
        rank.booked_s = until_s
        if rank.region is not None:
            self.totals.book(rank.region, rank.share, since_s, until_s)
        if self._account and rank.region and rank.region in self._account.regions:
            worst_s = rank.worst_loss_s(since_s, until_s)
            self._account.spend(self._source(rank), rank.region, until_s - since_s, worst_s, rank.share)
        elif self.cap.keeper:
            self.totals.unmeasured_worst_s += rank.share * rank.worst_loss_s(since_s, until_s)

    def _leave_out(self, since_s: float, now_s: float) -> None:
        since_s = max(since_s, self._counted_s)
        self._count_tuned_time(since_s)
        self._book(since_s)
        for rank in self.ranks.observed:
            rank.booked_s = now_s
        self.totals.leave_out(since_s, now_s)
        self.cap.skip_suspension(now_s)
        self._counted_s = self._tuning_since_s = now_s
