"""Gives each rank its clocks: those of the rank that it follows, or lower ones if it mostly waits."""

from hpctune.control.arbiter import Arbiter, KnobGroups
from hpctune.control.ranks import Ranks, RankState, Switch
from hpctune.control.slack import Slack
from hpctune.model.events import SetKnob, TimelineRow
from hpctune.model.settings import OWN_SETTING, Grid, Setting, WorstCase


class Switcher:
    def __init__(self, grid: Grid, groups: KnobGroups, ranks: Ranks, start_s: float) -> None:
        self.grid, self.slack = grid, Slack(grid)
        self.has_news = False  # Something has changed since the knobs were last written.
        self._ranks, self._start_s, self._arbiter = ranks, start_s, Arbiter(grid, groups)
        self._elsewhere = self._idle = OWN_SETTING

    def drop_axis(self, name: str) -> None:
        self.grid = Grid(tuple(axis for axis in self.grid.axes if axis.name != name))
        self.slack = Slack(self.grid)
        self._arbiter.narrow(self.grid)
        for rank in self._ranks.values():  # The next policy knows none of these settings.
            rank.switches.clear()

    def set_defaults(self, elsewhere: Setting, idle: Setting) -> None:
        """`elsewhere` is for ranks that follow nobody, and `idle` for cores that have no rank."""
        if (elsewhere, idle) != (self._elsewhere, self._idle):
            self._elsewhere, self._idle, self.has_news = elsewhere, idle, True

    def row(self, rank: RankState, time_s: float) -> TimelineRow:
        applied = rank.switches[-1].applied if rank.switches else self.grid.top
        return TimelineRow(time_s - self._start_s, rank.number, rank.region, applied)

    def switch(self, now_s: float, worst_case: WorstCase, holds_knobs: bool) -> list[SetKnob | TimelineRow]:
        self.has_news = False
        commands: list[SetKnob | TimelineRow] = []
        if holds_knobs:
            commands += self._arbiter.apply(self._requests(), self._idle)
        for rank in self._ranks.observed:
            applied = self._arbiter.applied(rank.cpus) if holds_knobs else OWN_SETTING
            before = rank.switches[-1] if rank.switches else None
            switch = Switch(now_s, rank.asked, applied, worst_case.loss(self.grid, rank.allowed))
            if before is None or before[1:] != switch[1:]:
                rank.switches.append(switch)
            if before is None or before.applied != applied:
                commands.append(self.row(rank, now_s))
        return commands

    def _requests(self) -> dict[Setting, frozenset[int]]:
        """Each setting that is asked for, with the CPUs that it is for."""
        if self.slack.has_lowered:
            wishes = [(self._lowered(rank), rank.cpus) for rank in self._ranks.values()]
        else:
            allowed: dict[int | None, Setting] = {rank.number: rank.allowed for rank in self._ranks.observed}
            wishes = [(allowed.get(leader, self._elsewhere), cpus) for leader, cpus in self._ranks.groups()]
        requests: dict[Setting, frozenset[int]] = {}
        for setting, cpus in wishes:
            requests[setting] = requests[setting] | cpus if setting in requests else cpus
        return requests

    def _lowered(self, rank: RankState) -> Setting:
        leader = self._ranks.leader_of(rank.number)
        if leader is None or leader.region is None:
            return self._elsewhere
        return self.slack.lowered(leader.allowed, rank.number, leader.region)
