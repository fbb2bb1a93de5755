"""A node's work at each beat: the first node plans for the job, and the others follow it and report."""

from typing import TYPE_CHECKING

from hpctune.control.cap.node import NodeCap
from hpctune.control.overhead import Overhead
from hpctune.control.pooling import Pool
from hpctune.control.ranks import Ranks
from hpctune.control.switching import Switcher
from hpctune.model.plan import Down, JobState, Message, Report, beat_s
from hpctune.model.settings import WorstCase

if TYPE_CHECKING:
    from hpctune.control.rounds import Rounds

SIDE_BY_SIDE_SHARE = 0.25  # Ranks run side by side if they are in different regions at this share of beats,
SIDE_BY_SIDE_BEATS = 4  # and at this many more.
LOSS_REPORT_S = 5.0
AGE_SPREAD_S = 5.0  # Other nodes may be this much older, and so have the longer beat already.


class Coordinator:
    def __init__(self, number: int, start_s: float, ranks: Ranks, switcher: Switcher, cap: NodeCap) -> None:
        self.pool, self.overhead = Pool(number), Overhead(start_s)
        self.job_report = Report()  # of this node and those below it
        self._start_s, self._ranks, self._switcher, self._cap = start_s, ranks, switcher, cap
        self._reported_s, self._surely_lost_s = start_s, 0.0
        self._beats = self._side_by_side_beats = 0

    def worst_case(self, boost: float) -> WorstCase:
        return WorstCase(min(self._switcher.slack.lowest_scale, self.job_report.lowest_scale), boost)

    def beat(
        self, rounds: "Rounds | None", now_s: float, elapsed_s: float, offset_w: float, is_tuning: bool
    ) -> list[Message]:
        self._beats += 1
        if len({rank.region for rank in self._ranks.observed} - {None}) > 1:
            self._side_by_side_beats += 1
        if rounds is None:
            return []
        self.pool.beat_s = beat_s(now_s - self._start_s + AGE_SPREAD_S)
        if self.pool.number != 0:
            return self._follow(rounds, self._state(rounds, now_s, elapsed_s, offset_w), is_tuning)
        self._gather(rounds, now_s, is_tuning)
        return self._lead(rounds, self._state(rounds, now_s, elapsed_s, offset_w), is_tuning)

    def _gather(self, rounds: "Rounds", now_s: float, is_tuning: bool) -> None:
        pool = self.pool
        report = self.job_report = pool.gather(self._own_report(rounds, is_tuning), now_s)
        self._switcher.slack.job_busiest = dict(report.busiest)
        if pool.node_count > 1:
            self.overhead.pool(report, now_s)
        self._cap.gather(report.needs, now_s, pool.lead_s, pool.beat_s)

    def _lead(self, rounds: "Rounds", state: JobState, is_tuning: bool) -> list[Message]:
        plan = rounds.lead(self.job_report.observations, state)
        self._cap.lead(plan)
        # A first node that has stopped measuring cannot keep the bound for the others.
        if is_tuning:
            self.pool.latest = Down(plan, self.job_report.busiest, self.overhead.job_s)
        return self._cap.with_shares(self.pool.pass_down())

    def _follow(self, rounds: "Rounds", state: JobState, is_tuning: bool) -> list[Message]:
        pool, now_s = self.pool, state.now_s
        down = pool.latest if pool.is_in_touch(now_s) else None
        rounds.follow(down.plan if down else None, pool.plan_offset_s, state)
        self._cap.follow(down if rounds.is_ready else None, pool.plan_offset_s, now_s)
        self._switcher.slack.job_busiest = dict(down.busiest) if down else {}
        if down:
            self.overhead.job_s = max(self.overhead.job_s, down.overhead_s)
        if now_s - self._reported_s > LOSS_REPORT_S:
            self._reported_s, self._surely_lost_s = now_s, rounds.account.surely_lost_s()
        self.job_report = pool.gather(self._own_report(rounds, is_tuning), now_s)
        return self._cap.with_shares(pool.pass_up(self.job_report, now_s) + pool.pass_down())

    def _own_report(self, rounds: "Rounds", is_tuning: bool) -> Report:
        return Report(
            following=int(is_tuning),
            overhead_s=self.overhead.own_s,
            overhead_share=self.overhead.latest_share,
            surely_lost_s=self._surely_lost_s,
            lowest_scale=self._switcher.slack.lowest_scale,
            busiest=self._switcher.slack.busiest(),
            observations=[each.moved(-self.pool.plan_offset_s) for each in rounds.take_unsent()],
            needs=self._cap.needs(list(self._ranks)),
        )

    def _state(self, rounds: "Rounds", now_s: float, elapsed_s: float, offset_w: float) -> JobState:
        return JobState(
            now_s=now_s,
            elapsed_s=elapsed_s,
            offset_w=offset_w,
            overhead_s=self.overhead.job_s,
            overhead_share=self.overhead.recent_share,
            lead_s=self.pool.lead_s,
            surely_lost_s=self.job_report.surely_lost_s,
            worst_case=self.worst_case(rounds.account.boost),
            side_by_side=self._side_by_side_beats > SIDE_BY_SIDE_SHARE * self._beats + SIDE_BY_SIDE_BEATS,
        )
