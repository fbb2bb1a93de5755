"""The control core of one node: events and a time go in, and commands come out."""

import math
from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpctune.control.arbiter import Arbiter, KnobGroups
from hpctune.control.cap.node import NodeCap
from hpctune.control.energy import EnergyHistory
from hpctune.control.overhead import Overhead
from hpctune.control.pooling import Pool
from hpctune.control.ranks import RankState, Switch
from hpctune.control.slack import Slack
from hpctune.control.totals import NodeTotals
from hpctune.model import events
from hpctune.model.account import Entry, NodeAccount
from hpctune.model.cap import Needs
from hpctune.model.events import Command, Event, Restore, TimelineRow
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Down, JobState, Message, Observation, PowerSpan, Report, beat_s
from hpctune.model.settings import OWN_SETTING, CallPath, Grid, Setting, WorstCase
from hpctune.policies.policy import Measurement, Policy
from hpctune.policies.tuner import Tuner

if TYPE_CHECKING:
    from hpctune.control.account.job import Account
    from hpctune.control.rounds import Rounds

SIDE_BY_SIDE_SHARE = 0.25  # of the beats, with observed ranks in different regions
MIN_METER_LAGS = 3.0  # The power of a shorter span is mostly the luck of the meter's ticks.
LOSS_REPORT_S = 5.0


class NodeControl:
    """`grid` has the axes whose knobs are held. `number` is 0 on the first node, and rises with rank."""

    def __init__(
        self, grid: Grid, groups: KnobGroups, start_s: float, *, meter_lag_s: float = 0.0, number: int = 0
    ) -> None:
        self.policy = Policy()
        self.holds_knobs = bool(grid.axes)
        self.ranks: dict[int, RankState] = {}
        self.offset_w = 0.0
        self.job_report = Report()
        self._grid, self._start_s, self._number = grid, start_s, number
        self._energy = EnergyHistory(start_s, meter_lag_s)
        self.totals = NodeTotals(start_s, self._energy)
        self.cap = NodeCap(self._energy, start_s)
        self._elsewhere = OWN_SETTING  # for ranks that follow nobody
        self._account: Account | None = None
        self._rounds: Rounds | None = None  # while a tuner is the policy
        self._arbiter, self._slack = Arbiter(grid, groups), Slack(grid)
        self._overhead, self._pool = Overhead(start_s), Pool(number)
        self._observed: list[RankState] = []
        self._cpus: dict[int | None, frozenset[int]] = {}  # of each leader and its followers
        self._commands: list[Command] = []
        self._is_tuning = self._is_unsettled = False
        self._tuning_since_s = self._counted_s = self._reported_s = start_s
        self._throttled_until_s: float | None = None
        self._unsure_s = self._surely_lost_s = 0.0
        self._beats = self._side_by_side_beats = 0

    def use(self, policy: Policy) -> None:
        """A tuner never reaches the knobs by itself: its wishes pass through the account."""
        self.policy, self._rounds, self._is_unsettled = policy, None, True
        self.cap.planner = None
        if isinstance(policy, Tuner):
            # These import numpy, which the other policies do without.
            from hpctune.control.account.job import Account
            from hpctune.control.cap.planner import CapPlanner
            from hpctune.control.planner import Planner
            from hpctune.control.rounds import Rounds
            from hpctune.policies.guarded.tuner import GuardedTuner

            self._account = self._account or Account(policy.max_slowdown_percent)
            planner = Planner(policy, self._account, self._grid) if self._number == 0 else None
            if planner and self.cap.keeper and isinstance(policy, GuardedTuner):
                planner = self.cap.planner = CapPlanner(policy, self._account, self._grid, self.cap.keeper)
            self._rounds = Rounds(self._account, self._grid, self._energy.lag_s, planner)

    def set_power_cap(self, watts: float | None, now_s: float) -> None:
        """It holds from now on, even before there is a policy. None lifts it."""
        self.cap.meter(now_s, self.offset_w)
        keeper = self.cap.keeper
        self.cap.set(watts, self._grid if self.holds_knobs else Grid(), now_s)
        if self.cap.keeper is not keeper:
            self._start_phases(now_s)
            self.use(self.policy)

    def _start_phases(self, now_s: float) -> None:
        """Nothing that the account has measured holds for the time from now on."""
        self._count_tuned_time(now_s)
        self._book(now_s)
        for region in self._account.regions.values() if self._account else ():
            region.start_phase(now_s)

    @property
    def is_ready(self) -> bool:
        """To be given the knobs. A node other than the first needs a plan for that."""
        return self._rounds.is_ready if self._rounds else self.policy.is_ready

    def handle(self, event: Event, now_s: float) -> None:
        match event:
            case events.MeterRead():
                self._energy.add(now_s, event.total_j)
                self.offset_w, self._throttled_until_s = event.offset_w, event.throttled_until_s
            case events.Window() if event.rank in self.ranks:
                self._measure(event, self.ranks[event.rank])
            case events.RegionEntered() if event.rank in self.ranks:
                self._enter(self.ranks[event.rank], event)
            case events.Beat():
                self._beat(now_s)
            case Message():
                self._pool.receive(event, now_s)
                self.cap.hear(event)
            case events.Waited():
                self._note_wait(event, now_s)
            case events.RankSeen() | events.RankLeft():
                self._change_ranks(event, now_s)
            case events.Interrupted():
                self._overhead.add(event, now_s, self._pool.node_count)
            case events.NodesFound():
                self._pool.place(event.numbers, event.own)
                self._number = self._number if event.own is None else event.own
            case events.Suspended():
                self._leave_out(event.since_s, now_s)
            case events.AxisLost():
                self._lose(event, now_s)
            case events.Stop() if self.holds_knobs:
                self._count_tuned_time(now_s)
                self.cap.meter(now_s, self.offset_w)
                self.cap.restart(Grid(), now_s)
                self.holds_knobs = False
                self._unsure_s += event.unsure_s
                self._commands += filter(None, [event.notice])
                self._commands.append(Restore())
                self._is_unsettled = True

    def commands(self, now_s: float) -> list[Command]:
        """Call this after each batch of events, and at `next_switch_s`."""
        self._count_tuned_time(now_s)
        self._commands += self.cap.tick(now_s, self.offset_w)
        asker = self._rounds or self.policy
        asked = self.policy.elsewhere if self._is_tuning else OWN_SETTING
        elsewhere = self.cap.clocks(None, asked, now_s, is_metered=not self._observed).setting
        self._is_unsettled |= elsewhere != self._elsewhere
        self._elsewhere = elsewhere
        for rank in self._observed:
            asked = asker.request(rank.number, rank.region, now_s) if self._is_tuning else OWN_SETTING
            clocks = self.cap.clocks(rank.region, asked, now_s, is_metered=rank is self._observed[0])
            if clocks != (rank.asked, rank.allowed):
                if clocks.label == rank.asked:
                    self._forget_power(rank.region)
                (rank.asked, rank.allowed), self._is_unsettled = clocks, True
        if self._is_unsettled:
            self._settle(now_s)
        commands, self._commands = self._commands, []
        return commands

    def switched_at(self, asked_s: float, made_s: float) -> None:
        """The writes that `commands` gave at `asked_s` were not done until `made_s`."""
        for rank in self._observed:
            if rank.switches and rank.switches[-1].since_s == asked_s:
                rank.switches[-1] = rank.switches[-1]._replace(since_s=made_s)

    def next_switch_s(self, now_s: float) -> float:
        if not (self._is_tuning and self._rounds):
            return self.cap.next_tick_s
        wakes_s = [self._rounds.next_wake_s(rank.number, now_s) for rank in self._observed]
        return min([self.cap.next_tick_s, *wakes_s])

    def results(self, now_s: float) -> tuple[NodeAccount, Outcome]:
        self._count_tuned_time(now_s)
        self._book(now_s)
        self.cap.meter(now_s, self.offset_w)
        if self._rounds and not self.holds_knobs:
            self._rounds.finish()
        spent = [Entry(path, each.time_s, each.energy_j) for path, each in self.totals.regions.items()]
        unsure_share = self._unsure_s / max(self._unsure_s, self.totals.tuned_s, 1e-9)
        entries = self._account.entries(spent, unsure_share) if self._account else []
        return self.totals.close(now_s, entries, self._overhead.job_s), self._outcome()

    def _outcome(self) -> Outcome:
        if self._rounds and self._number != 0:
            return Outcome(remark="" if self.totals.tuned_s else "no plan came from the first node")
        outcome = self.policy.outcome(self.offset_w)
        if self.cap.watts and self.cap.planner:
            return replace(outcome, maps=[self.cap.planner.with_choice(each) for each in outcome.maps])
        return outcome

    def _lose(self, event: events.AxisLost, now_s: float) -> None:
        self._start_phases(now_s)
        self._unsure_s += event.unsure_s
        self._grid = Grid(tuple(axis for axis in self._grid.axes if axis.name != event.axis))
        self._arbiter.narrow(self._grid)
        for rank in self.ranks.values():  # The next policy knows none of these settings.
            rank.switches.clear()
        self._slack = Slack(self._grid)
        self.cap.narrow(self._grid)
        self.use(Policy())

    def _count_tuned_time(self, now_s: float) -> None:
        """Tuning rests while it cannot be measured, or the other nodes cannot be followed."""
        if self._is_tuning or self.cap.keeper:
            self.totals.tuned_s += now_s - self._counted_s
        self._counted_s = now_s
        may_tune = (
            self.holds_knobs and self.is_ready and not (self.policy.needs_meter and self._energy.is_dead)
        )
        if may_tune and not self._is_tuning:
            self._tuning_since_s = now_s
        self._is_tuning = may_tune

    def _change_ranks(self, event: events.RankSeen | events.RankLeft, now_s: float) -> None:
        self._book(now_s)
        rank = self.ranks.get(event.rank)
        if rank and rank.region is not None and getattr(event, "leader", None) != rank.number:
            self._enter(rank, events.RegionEntered(rank.number, now_s, None))
        if isinstance(event, events.RankLeft):
            self.ranks.pop(event.rank, None)
        elif rank:
            rank.cpus, rank.leader = event.cpus, event.leader
        else:
            self.ranks[event.rank] = RankState(event.rank, event.cpus, event.leader, now_s)
        self._observed = [rank for rank in self.ranks.values() if rank.is_observed]
        followers = Counter(rank.leader for rank in self.ranks.values())
        for rank in self._observed:
            rank.share = followers[rank.number] / len(self.ranks)
        self._cpus, self._is_unsettled = {}, True

    def _enter(self, rank: RankState, event: events.RegionEntered) -> None:
        self._book_rank(rank, event.time_s)
        self.totals.move_back(rank, event.region, event.time_s)
        rank.entered_s = event.time_s
        # What the meters show just after the entry is still the power from before it.
        rank.region, rank.power_from_s = event.region, event.time_s + self._energy.lag_s
        applied = rank.switches[-1].applied if rank.switches else self._grid.top
        self._commands.append(TimelineRow(event.time_s - self._start_s, rank.number, rank.region, applied))
        self._is_unsettled |= self._slack.has_lowered
        if self._rounds:
            self._rounds.enter(rank.number, event.region, event.time_s)

    def _measure(self, window: events.Window, rank: RankState) -> None:
        self.totals.count(window)
        start_s, end_s = window.start_s, window.end_s
        is_sound = 0 < window.work < math.inf and 0 <= window.extra_calls < math.inf
        if not (self._is_tuning and self._tuning_since_s <= start_s < end_s < math.inf and is_sound):
            return
        if self._throttled_until_s is not None and start_s < self._throttled_until_s:
            return  # It shows the throttle, not the setting. The account charges its time at the worst case.
        if self._rounds is None:
            self._tell_policy(window, rank)
            return
        observation = self._observation(window, rank, self._rounds)
        self._rounds.observe(observation)
        if self.cap.planner:
            self.cap.planner.note_power(observation)
        self._note_wait(events.Waited(rank.number, window.region, end_s - start_s, window.wait_share), end_s)

    def _note_wait(self, waited: events.Waited, end_s: float) -> None:
        rank = self.ranks.get(waited.rank)
        leader = self.ranks.get(rank.leader) if rank and rank.leader is not None else None
        if not (self._rounds and leader and waited.duration_s > 0):
            return
        tuned_share = 1 - leader.shares(end_s - waited.duration_s, end_s).get(OWN_SETTING, 0.0)
        if self.cap.keeper:
            self.cap.keeper.note_wait(waited)
        if self._slack.add(waited, tuned_share):
            self._is_unsettled = True
            self._forget_power(waited.region)

    def _forget_power(self, path: CallPath | None) -> None:
        """The clocks have changed in a way that the account does not see, and must not take for a phase."""
        if self._account and path in self._account.regions and path:
            self._account.regions[path].forget_power()

    def _tell_policy(self, window: events.Window, rank: RankState) -> None:
        # A slow meter needs several short windows for one figure.
        shortest_s, watts = MIN_METER_LAGS * self._energy.lag_s, None
        from_s = max(rank.power_from_s, window.start_s - 2 * shortest_s) if shortest_s else window.start_s
        if window.end_s - from_s > shortest_s and (watts := self._energy.watts(from_s, window.end_s)):
            rank.power_from_s = max(rank.power_from_s, window.end_s)
        applied = rank.shares(window.start_s, window.end_s, applied=True)
        self.policy.observe(Measurement(window, applied, watts, self.offset_w))

    def _observation(self, window: events.Window, rank: RankState, rounds: "Rounds") -> Observation:
        start_s, end_s = window.start_s, window.end_s
        power, until_s = [], end_s
        for switch, seconds in rank.spans(start_s, end_s):
            since_s = rounds.metered_from_s(until_s - seconds)
            if (watts := self._energy.watts(since_s, until_s)) is not None:
                power.append(PowerSpan(since_s, until_s, switch.asked, watts))
            until_s -= seconds
        late_s = self._grid.switch_s
        return Observation(
            window.region,
            self._source(rank),
            window.unit,
            start_s,
            end_s,
            window.work,
            window.extra_calls,
            list(rank.shares(start_s - late_s, end_s - late_s).items()),
            power,
            rank.worst_loss_s(start_s, end_s) / (end_s - start_s),
        )

    def _source(self, rank: RankState) -> str:
        return f"{self._number} {rank.number}"

    def _beat(self, now_s: float) -> None:
        # A region's entry is heard of a little after it happened, so the latest time is not booked yet.
        self._book(now_s - 0.2)
        self._beats += 1
        if len({rank.region for rank in self._observed} - {None}) > 1:
            self._side_by_side_beats += 1
        rounds, pool, keeper = self._rounds, self._pool, self.cap.keeper
        self.cap.meter(now_s, self.offset_w)
        if rounds is None:
            if keeper:
                keeper.follow(None, 0.0, now_s)
            return
        # Other nodes may be a little older, and so have the longer beat already.
        pool.beat_s = beat_s(now_s - self._start_s + 5)
        if self._number != 0:
            in_touch = pool.latest if pool.is_in_touch(now_s) else None
            rounds.follow(in_touch.plan if in_touch else None, pool.plan_offset_s, self._state(now_s))
            self._slack.job_busiest = dict(in_touch.busiest if in_touch else ())
            self._overhead.job_s = max(self._overhead.job_s, in_touch.overhead_s if in_touch else 0.0)
            if keeper:
                keeper.follow(
                    in_touch.plan if in_touch and rounds.is_ready else None, pool.plan_offset_s, now_s
                )
                keeper.sharing.follow(in_touch.periods if in_touch else [], pool.plan_offset_s, now_s)
        report = self.job_report = pool.gather(self._own_report(rounds, now_s), now_s)
        if self._number == 0:
            self._slack.job_busiest = dict(report.busiest)
            if pool.node_count > 1:
                self._overhead.pool(report, now_s)
            if keeper:
                keeper.job_needs = report.needs
            plan = rounds.lead(report.observations, self._state(now_s))
            if keeper:
                plan = replace(plan, ladder=self.cap.planner.ladder if self.cap.planner else None)
                keeper.follow(plan, 0.0, now_s)
                if pool.node_count > 1:
                    keeper.sharing.lead(now_s, report.needs, pool.lead_s, pool.beat_s)
            # A first node that has stopped measuring cannot keep the bound for the others.
            if self._is_tuning:
                pool.latest = Down(plan, report.busiest, self._overhead.job_s)
        else:
            self._commands += self.cap.with_shares(pool.pass_up(report, now_s))
        self._commands += self.cap.with_shares(pool.pass_down())

    def _own_report(self, rounds: "Rounds", now_s: float) -> Report:
        if self._number != 0 and now_s - self._reported_s > LOSS_REPORT_S:
            self._reported_s, self._surely_lost_s = now_s, rounds.account.surely_lost_s()
        return Report(
            following=int(self._is_tuning),
            overhead_s=self._overhead.own_s,
            overhead_share=self._overhead.latest_share,
            surely_lost_s=self._surely_lost_s,
            lowest_scale=self._slack.lowest_scale,
            busiest=self._slack.busiest(),
            observations=[each.moved(-self._pool.plan_offset_s) for each in rounds.take_unsent()],
            needs=self.cap.keeper.needs(list(self.ranks)) if self.cap.keeper else Needs(),
        )

    def _state(self, now_s: float) -> JobState:
        return JobState(
            now_s=now_s,
            elapsed_s=self.totals.elapsed_s(now_s),
            offset_w=self.offset_w,
            overhead_s=self._overhead.job_s,
            overhead_share=self._overhead.recent_share,
            lead_s=self._pool.lead_s,
            surely_lost_s=self.job_report.surely_lost_s,
            worst_case=self._worst_case,
            side_by_side=self._side_by_side_beats > SIDE_BY_SIDE_SHARE * self._beats + 4,
        )

    @property
    def _worst_case(self) -> WorstCase:
        core_scale = min(self._slack.lowest_scale, self.job_report.lowest_scale)
        return WorstCase(core_scale, self._account.boost if self._account else 1.0)

    def _book(self, until_s: float) -> None:
        for rank in self._observed:
            self._book_rank(rank, until_s)

    def _book_rank(self, rank: RankState, until_s: float) -> None:
        """Charge an observed rank's region with the time since the last call."""
        since_s = rank.booked_s
        if until_s <= since_s:
            return
        rank.booked_s = until_s
        if self.cap.keeper and not (self._account and rank.region in self._account.regions):
            self.totals.unmeasured_worst_s += rank.share * rank.worst_loss_s(since_s, until_s)
        if rank.region is not None:
            self.totals.book(rank.region, rank.share, since_s, until_s)
            if self._account:
                worst_s = rank.worst_loss_s(since_s, until_s)
                self._account.spend(self._source(rank), rank.region, until_s - since_s, worst_s, rank.share)

    def _leave_out(self, since_s: float, now_s: float) -> None:
        since_s = max(since_s, self._counted_s)
        self._count_tuned_time(since_s)
        self._book(since_s)
        for rank in self._observed:
            rank.booked_s = now_s
        self.totals.leave_out(since_s, now_s)
        self.cap.skip_suspension(now_s)
        self._counted_s = self._tuning_since_s = now_s

    def _settle(self, now_s: float) -> None:
        self._is_unsettled = False
        if self.holds_knobs:
            # Under a power cap, no core may draw more than it must.
            idle = self._elsewhere if self.cap.keeper else OWN_SETTING
            self._commands += self._arbiter.apply(self._requests(), idle)
        for rank in self._observed:
            applied = self._arbiter.applied(rank.cpus) if self.holds_knobs else OWN_SETTING
            before = rank.switches[-1] if rank.switches else None
            switch = Switch(now_s, rank.asked, applied, self._worst_case.loss(self._grid, rank.allowed))
            if before is None or before[1:] != switch[1:]:
                rank.switches.append(switch)
            if before is None or before.applied != applied:
                self._commands.append(TimelineRow(now_s - self._start_s, rank.number, rank.region, applied))

    def _requests(self) -> dict[Setting, frozenset[int]]:
        """Each setting that is asked for, with the CPUs that it is for."""
        if not self._cpus:
            for rank in self.ranks.values():
                self._cpus[rank.leader] = self._cpus.get(rank.leader, frozenset()) | rank.cpus
        elsewhere = self._elsewhere
        asked = {rank.number: rank.allowed for rank in self._observed}
        wishes = [
            (asked.get(leader, elsewhere) if leader is not None else elsewhere, cpus)
            for leader, cpus in self._cpus.items()
        ]
        if self._slack.has_lowered:
            wishes = [(self._lowered(rank, elsewhere), rank.cpus) for rank in self.ranks.values()]
        requests: dict[Setting, frozenset[int]] = {}
        for setting, cpus in wishes:
            requests[setting] = requests[setting] | cpus if setting in requests else cpus
        return requests

    def _lowered(self, rank: RankState, elsewhere: Setting) -> Setting:
        leader = None if rank.leader is None else self.ranks.get(rank.leader)
        if leader is None or leader.region is None:
            return elsewhere
        return self._slack.lowered(leader.allowed, rank.number, leader.region)
