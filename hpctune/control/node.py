"""The control core of one node: events and a time go in, and commands come out."""

import math
from collections import Counter

from msgspec.structs import replace

from hpctune.control.account import EnergyAccount
from hpctune.control.arbiter import Arbiter, KnobGroups
from hpctune.control.energy import MIN_LAGS, EnergyHistory
from hpctune.control.overhead import Overhead
from hpctune.control.pooling import Pool
from hpctune.control.ranks import RankState, Switch
from hpctune.control.slack import Slack
from hpctune.model import events
from hpctune.model.account import NodeAccount, job_saving
from hpctune.model.events import Command, Event, Restore, TimelineRow
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Down, Message, Report
from hpctune.model.settings import OWN_SETTING, Grid, Setting
from hpctune.policies.policy import JobState, Measurement, Policy
from hpctune.store.learned_records import Case

PROMPT_METER_S = 0.02
SIDE_BY_SIDE_SHARE = 0.25  # of the beats, with observed ranks in different regions


class NodeControl:
    """`grid` has the axes whose knobs are held. `number` is 0 on the first node, and rises with rank."""

    def __init__(
        self,
        grid: Grid,
        groups: KnobGroups,
        start_s: float,
        *,
        meter_lag_s: float = 0.0,
        number: int = 0,
        wall_offset_s: float = 0.0,
    ) -> None:
        self.policy = Policy()
        self.holds_knobs = bool(grid.axes)
        self.ranks: dict[int, RankState] = {}
        self.offset_w = 0.0
        self.job_report = Report()
        self._grid, self._start_s, self._leads = grid, start_s, number == 0
        self._energy = EnergyHistory(start_s, meter_lag_s)
        self.account = EnergyAccount(start_s, self._energy)
        self._arbiter, self._slack = Arbiter(grid, groups), Slack(grid)
        self._earlier_s = 0.0  # lost under an earlier policy
        self._overhead, self._pool = Overhead(start_s), Pool(number, wall_offset_s)
        self._observed: list[RankState] = []
        self._cpus: dict[int | None, frozenset[int]] = {}  # of each leader and its followers
        self._commands: list[Command] = []
        self._is_tuning = self._is_unsettled = False
        self._tuning_since_s = self._counted_s = start_s
        self._beats = self._side_by_side_beats = 0

    def handle(self, event: Event, now_s: float) -> None:
        match event:
            case events.MeterRead():
                self._energy.add(now_s, event.total_j)
                self.offset_w = event.offset_w
            case events.Window() if event.rank in self.ranks:
                self._measure(event, self.ranks[event.rank])
            case events.RegionEntered() if event.rank in self.ranks:
                self._enter(self.ranks[event.rank], event, now_s)
            case events.Beat():
                self._beat(now_s)
            case Message():
                self._pool.receive(event, now_s)
            case events.Waited() if self.policy.is_bounded:
                self._is_unsettled |= self._slack.add(
                    event.rank, event.region, event.duration_s, event.wait_share
                )
            case events.RankSeen() | events.RankLeft():
                self._change_ranks(event, now_s)
            case events.Interrupted():
                self._overhead.add(event, now_s, self._pool.node_count)
            case events.NodesFound():
                self._pool.place(event.numbers, event.own)
                self._leads = self._leads if event.own is None else event.own == 0
            case events.Suspended():
                self._leave_out(event.since_s, now_s)
            case events.AxisLost():
                self._lose(event, now_s)
            case events.Stop() if self.holds_knobs:
                self.holds_knobs, self.account.unsure_s = False, event.unsure_s
                self._commands += filter(None, [event.notice])
                self._commands.append(Restore())
                self._is_unsettled = True

    def commands(self, now_s: float) -> list[Command]:
        """Call this after each batch of events, and at `next_switch_s`."""
        self._count_tuned_time(now_s)
        for rank in self._observed:
            asked = self.policy.request(rank.number, rank.region, now_s) if self._is_tuning else OWN_SETTING
            self._is_unsettled |= asked != rank.asked
            rank.asked = asked
        if self._is_unsettled:
            self._settle(now_s)
        commands, self._commands = self._commands, []
        return commands

    def next_switch_s(self, now_s: float) -> float:
        if not self._is_tuning:
            return math.inf
        times_s = [self.policy.next_switch_s(rank.region, now_s) for rank in self._observed]
        if self._energy.lag_s > PROMPT_METER_S:  # it must be read once it has caught up with an entry
            times_s += [rank.power_from_s for rank in self._observed if rank.power_from_s > now_s]
        return min(times_s, default=math.inf)

    def results(self, now_s: float) -> tuple[NodeAccount, Outcome]:
        self._count_tuned_time(now_s)
        self._book(now_s)
        account = self.account.close(now_s, self.policy.entries(), self._overhead.total_s)
        outcome = self.policy.outcome(self._state(now_s))
        if saving := job_saving([(account, self.offset_w)]):
            outcome = replace(outcome, saving=saving.energy, slowdown=saving.slowdown)
        return account, outcome

    def export(self, now_s: float) -> Case | None:
        return self.policy.export(self._state(now_s))

    def _lose(self, event: events.AxisLost, now_s: float) -> None:
        self._count_tuned_time(now_s)
        self._book(now_s)
        entries = self.policy.entries()
        self._earlier_s += max(0.0, sum(entry.lost_s for entry in entries))
        self.account.keep(entries, event.unsure_s)
        self._grid = Grid(tuple(axis for axis in self._grid.axes if axis.name != event.axis))
        self._arbiter.narrow(self._grid)
        for rank in self.ranks.values():  # the next policy knows none of these settings
            rank.switches.clear()
        self.policy, self._slack, self._is_unsettled = Policy(), Slack(self._grid), True

    def _count_tuned_time(self, now_s: float) -> None:
        """Tuning rests while it cannot be measured, or the other nodes cannot be followed."""
        self.account.tuned_s += (now_s - self._counted_s) * self._is_tuning
        self._counted_s, policy = now_s, self.policy
        may_tune = self.holds_knobs and policy.is_ready and not (policy.needs_meter and self._energy.is_dead)
        if may_tune and not self._is_tuning:
            self._tuning_since_s = now_s
        self._is_tuning = may_tune

    def _change_ranks(self, event: events.RankSeen | events.RankLeft, now_s: float) -> None:
        self._book(now_s)
        rank = self.ranks.get(event.rank)
        if rank and rank.region is not None and getattr(event, "leader", None) != rank.number:
            self._enter(rank, events.RegionEntered(rank.number, now_s, None), now_s)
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

    def _enter(self, rank: RankState, event: events.RegionEntered, now_s: float) -> None:
        self.account.book(rank, event.time_s, self.policy)
        # What the meters show just after the entry is still the power from before it.
        rank.region, rank.power_from_s = event.region, event.time_s + self._energy.lag_s
        applied = rank.switches[-1].applied if rank.switches else self._grid.top
        self._commands.append(TimelineRow(event.time_s - self._start_s, rank.number, rank.region, applied))
        self._is_unsettled |= self._slack.has_lowered
        if self._is_tuning and event.region is not None:
            self.policy.enter(rank.number, event.region, self._state(now_s))

    def _measure(self, window: events.Window, rank: RankState) -> None:
        self.account.count(window)
        start_s, end_s = window.start_s, window.end_s
        if not (self._is_tuning and self._tuning_since_s <= start_s < end_s and 0 < window.work < math.inf):
            return
        late_s, lag_s = self._grid.switch_s, self._energy.lag_s
        # A slow meter needs several short windows for one figure.
        from_s = max(rank.power_from_s, start_s - 2 * MIN_LAGS * lag_s) if lag_s else start_s
        if watts := self._energy.watts(from_s, end_s):
            rank.power_from_s = max(rank.power_from_s, end_s)
        measurement = Measurement(
            window,
            shares=rank.shares(start_s - late_s, end_s - late_s),
            applied_shares=rank.shares(start_s, end_s, applied=True) if not self.policy.is_bounded else {},
            watts=watts,
            power_shares=self._power_shares(rank, from_s, end_s) if watts else {},
            offset_w=self.offset_w,
        )
        self.policy.observe(measurement)
        if (self.policy.is_bounded and OWN_SETTING not in measurement.shares) or not self._slack.has_lowered:
            self.handle(events.Waited(rank.number, window.region, end_s - start_s, window.wait_share), end_s)

    def _power_shares(self, rank: RankState, start_s: float, end_s: float) -> dict[Setting, float]:
        """The meters are read at each switch. Power that moves later is spread up to the next reading."""
        late_s = self._grid.switch_s + self._energy.lag_s / 2
        if self._grid.switch_s + self._energy.lag_s <= PROMPT_METER_S:
            return rank.shares(start_s - late_s, end_s - late_s)
        shares: dict[Setting, float] = {}
        for since_s, until_s, weight in self._energy.sources(start_s, end_s):
            for setting, share in rank.shares(since_s - late_s, until_s - late_s).items():
                shares[setting] = shares.get(setting, 0.0) + weight * share
        return {setting: round(share, 9) for setting, share in shares.items()}  # so that equal rows are equal

    def _beat(self, now_s: float) -> None:
        # A region's entry is heard of a little after it happened, so the latest time is not booked yet.
        self._book(now_s - 0.2)
        self._beats += 1
        self._side_by_side_beats += len({rank.region for rank in self._observed} - {None}) > 1
        policy, pool = self.policy, self._pool
        if not policy.is_bounded:
            return
        if not self._leads:
            in_touch = pool.latest if pool.is_in_touch(now_s) else None
            policy.follow(in_touch.plan if in_touch else None, pool.plan_offset_s)
            self._slack.job_busiest = dict(in_touch.busiest if in_touch else ())
        own = policy.report(self._state(now_s))
        own.trials = [replace(trial, end_s=trial.end_s - pool.plan_offset_s) for trial in own.trials]
        own.following, own.overhead_s, own.busiest = (
            int(self._is_tuning),
            self._overhead.total_s,
            self._slack.busiest(),
        )
        report = self.job_report = pool.gather(own, now_s)
        if self._leads:
            self._slack.job_busiest = dict(report.busiest)
            plan = policy.lead(report, self._state(now_s))
            # A first node that has stopped measuring cannot keep the bound for the others.
            if plan and self._is_tuning:
                pool.latest = Down(pool.wall_offset_s, plan, report.busiest)
        else:
            self._commands += pool.pass_up(report, now_s)
        self._commands += pool.pass_down()

    def _state(self, now_s: float) -> JobState:
        side_by_side = self._side_by_side_beats > SIDE_BY_SIDE_SHARE * self._beats + 4
        return JobState(
            now_s=now_s,
            elapsed_s=self.account.elapsed_s(now_s),
            mean_w=self.account.mean_w(now_s),
            offset_w=self.offset_w,
            overhead_s=max(self._overhead.total_s, self.job_report.overhead_s) + self._earlier_s,
            overhead_share=self._overhead.recent_share,
            blur_s=self._grid.switch_s + self._energy.lag_s,
            lead_s=self._pool.lead_s,
            following_share=max(1, self.job_report.following) / self._pool.node_count,
            side_by_side=side_by_side,
            lowers_waiting_ranks=self._slack.has_lowered
            or any(
                share > 1.3 * dict(self._slack.busiest()).get(path, 1)
                for path, share in self.job_report.busiest
            ),
        )

    def _book(self, until_s: float) -> None:
        for rank in self._observed:
            self.account.book(rank, until_s, self.policy)

    def _leave_out(self, since_s: float, now_s: float) -> None:
        since_s = max(since_s, self._counted_s)
        self._count_tuned_time(since_s)
        self._book(since_s)
        for rank in self._observed:
            rank.booked_s = now_s
        self.account.leave_out(since_s, now_s)
        self._counted_s = self._tuning_since_s = now_s

    def _settle(self, now_s: float) -> None:
        self._is_unsettled = False
        if self.holds_knobs:
            self._commands += self._arbiter.apply(self._requests())
        for rank in self._observed:
            applied = self._arbiter.applied(rank.cpus) if self.holds_knobs else OWN_SETTING
            before = rank.switches[-1] if rank.switches else None
            if before is None or (before.asked, before.applied) != (rank.asked, applied):
                rank.switches.append(Switch(now_s, rank.asked, applied))
            if before is None or before.applied != applied:
                self._commands.append(TimelineRow(now_s - self._start_s, rank.number, rank.region, applied))

    def _requests(self) -> dict[Setting, frozenset[int]]:
        """Each setting that is asked for, with the CPUs that it is for."""
        if not self._cpus:
            for rank in self.ranks.values():
                self._cpus[rank.leader] = self._cpus.get(rank.leader, frozenset()) | rank.cpus
        # Ranks that follow nobody get what the policy gives outside regions.
        elsewhere = self.policy.elsewhere if self._is_tuning else OWN_SETTING
        asked = {rank.number: rank.asked for rank in self._observed}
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
        return self._slack.lowered(leader.asked, rank.number, leader.region)
