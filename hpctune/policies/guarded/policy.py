"""One node's `guarded` policy. Every node measures and follows the plan; node 0 also writes it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from hpctune.policies.cells import CellLog
from hpctune.policies.guarded.arms import Arms
from hpctune.policies.guarded.gauge import MIN_PURITY, Gauge
from hpctune.policies.guarded.messages import Plan, Report
from hpctune.policies.guarded.planner import Planner
from hpctune.policies.guarded.relay import Relay
from hpctune.policies.guarded.track import Delays
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Letter, Policy, Window
from hpctune.store.learned_records import Learned
from hpctune.store.records import CallPath, Grid, Outcome, Setting

BRIEF_WINDOW_S = 0.05  # regions that never last this long share one setting
BRIEF_AFTER_WINDOWS = 3
BRIEF_REGIONS: CallPath = ("[brief regions]",)
SILENCE_S = 5.0  # a rank with no window for this long, and for four usual ones, goes back to the defaults
_DEFAULTS = Setting()


class GuardedPolicy(Policy):
    def __init__(self, options: PolicyOptions, grid: Grid, node: NodeContext, stored: Learned) -> None:
        self._grid, self._arms = grid, Arms(grid)
        self._relay = Relay(node.node_index) if node.node_count > 1 else None
        delays = Delays.for_job(node.node_count)
        self._skew_s = delays.skew_s
        self._planner = Planner(options, self._arms, stored, delays) if node.node_index == 0 else None
        self._gauges: dict[CallPath, Gauge] = {}
        self._gauge_paths: dict[CallPath, CallPath] = {}  # by region: itself, or BRIEF_REGIONS
        self._brief_windows: Counter[CallPath] = Counter()
        self._logs: dict[CallPath, CellLog] = {}
        self._places: dict[int, tuple[CallPath, float]] = {}  # by rank: its region, and its last news
        self._logged: dict[CallPath, tuple[int, float]] = {}  # whose windows, and until when at least
        self._silent: set[int] = set()
        self._spent_s: defaultdict[int, float] = defaultdict(float)
        self._news = Report()
        self._now_s = self._energy_j = self._ticked_s = 0.0
        self._is_following = self._relay is None
        self._most_nodes = 1

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        if region is None or rank not in self._places or self._places[rank][0] != region:
            self._silent.discard(rank)
            self._places.pop(rank, None)
            if region is None:
                return _DEFAULTS
            self._places[rank] = region, now_s
        if region not in self._gauge_paths or not self._is_following or rank in self._silent:
            return _DEFAULTS
        return self._gauges[self._gauge_paths[region]].setting(rank, region)

    def observe(self, window: Window) -> bool:
        if not window.is_usable or (path := self._gauge_path(window)) is None:
            return False
        now_s = self._now_s = max(self._now_s, window.end_s)
        self._places[window.rank] = window.region, now_s
        self._silent.discard(window.rank)
        self._spent_s[window.rank] += window.duration_s
        gauge = self._gauges[path]
        self._log(window, is_on_plan=gauge.add(window))
        if self._relay or not self._planner or not gauge.is_measured:
            return False
        self._planner.take(self._collect_news(), now_s)
        self._planner.advance(path, now_s)
        return self._follow(self._planner.plan(now_s), now_s, now_s)

    def _log(self, window: Window, is_on_plan: bool) -> None:
        """The map shows one rank, since ranks count work differently: if it can, one that is not eased."""
        rank, good_until_s = self._logged.get(window.region, (window.rank, 0.0))
        if window.rank == rank or (is_on_plan and window.end_s > good_until_s):
            self._logged[window.region] = (
                window.rank,
                is_on_plan * (window.end_s + SILENCE_S + window.duration_s),
            )
            if window.purity >= MIN_PURITY:
                self._logs[window.region].add(window.setting, window.work, window.duration_s, window.energy_j)

    def _gauge_path(self, window: Window) -> CallPath | None:
        """Under which name the window's region is tuned; None until that is clear."""
        if window.region not in self._gauge_paths:
            path = window.region
            if window.duration_s < BRIEF_WINDOW_S:
                self._brief_windows[path] += 1
                if self._brief_windows[path] < BRIEF_AFTER_WINDOWS * max(1, len(self._places)):
                    return None
                path = BRIEF_REGIONS
            self._gauge_paths[window.region] = path
            self._logs[window.region] = CellLog()
            if path not in self._gauges:
                self._gauges[path] = Gauge(path, self._arms, self._skew_s)
        return self._gauge_paths[window.region]

    def tick(self, now_s: float, energy_j: float, overhead_share: float) -> bool:
        passed_s = now_s - self._ticked_s
        self._news.node_seconds += passed_s
        self._news.overhead_share = max(self._news.overhead_share, min(overhead_share, 0.5))
        self._news.energy_j += energy_j - self._energy_j
        changed = int(now_s) > int(self._ticked_s) and self._find_silent(now_s)
        self._now_s, self._ticked_s, self._energy_j = max(self._now_s, now_s), now_s, energy_j
        if self._planner:
            self._planner.fit_one(now_s)
        if self._relay:
            self._correspond(self._relay, now_s)
            changed |= self._keep_in_step(self._relay, now_s)
        return changed

    def _find_silent(self, now_s: float) -> bool:
        """Time without windows cannot be charged to the bound, so it is not tuned."""
        before = len(self._silent)
        for rank, (region, since_s) in self._places.items():
            if now_s - since_s > SILENCE_S and region in self._gauge_paths:
                usual_s = self._gauges[self._gauge_paths[region]].window_s
                if now_s - since_s > 4 * usual_s:
                    self._silent.add(rank)
        return len(self._silent) > before

    def _collect_news(self) -> Report:
        own = [report for gauge in self._gauges.values() if (report := gauge.report())]
        news = Report(own, max(self._spent_s.values(), default=0.0))
        news.merge(self._news)
        self._news = Report()
        return news

    def _correspond(self, relay: Relay, now_s: float) -> None:
        is_due = relay.is_due(now_s)
        if self._planner is None:
            if is_due:
                news = self._collect_news()
                if not self._is_following:  # its windows belong to no step of the job's
                    for region in news.regions:
                        region.tallies.clear()
                relay.send_up(news, now_s)
            return
        if is_due:
            self._planner.take(self._collect_news(), now_s)
            self._most_nodes = max(self._most_nodes, relay.nodes)
        # Alone, the leader would slow the whole job to save energy on one node.
        if relay.nodes > 1 and (self._planner.schedule(now_s) or is_due):
            relay.publish(self._planner.plan(now_s), now_s)

    def _keep_in_step(self, relay: Relay, now_s: float) -> bool:
        was_following, plan = self._is_following, relay.plan
        self._is_following = relay.is_in_touch(now_s) and bool(
            plan and plan.grid_checksum == self._arms.checksum
        )
        changed = bool(plan and self._is_following and self._follow(plan, now_s + relay.offset_s, now_s))
        return changed or was_following != self._is_following

    def _follow(self, plan: Plan, leader_s: float, now_s: float) -> bool:
        changed = False
        for path, steps, critical_busy_share in plan.regions:
            if gauge := self._gauges.get(path):
                gauge.critical_busy_share = critical_busy_share
                for step in reversed(steps):
                    if step.start_s <= leader_s + 1e-6:
                        changed |= 0 <= step.arm < len(self._arms) and gauge.follow(step, now_s)
                        break
        return changed

    def receive(self, letter: Letter, now_s: float) -> bool:
        if self._relay and (report := self._relay.receive(letter, now_s)):
            self._news.merge(report)
        return False

    def outbox(self) -> Sequence[Letter]:
        if not self._relay or not self._relay.outbox:
            return ()
        letters, self._relay.outbox = self._relay.outbox, []
        return letters

    def outcome(self) -> Outcome:
        maps, arms = [], self._planner.chosen(self._now_s) if self._planner else {}
        for region, log in self._logs.items():
            arm = arms.get(self._gauge_paths[region])
            chosen = log.most_visited(self._grid.default) if arm is None else self._arms.settings[arm]
            maps.append(log.region_map(region, None, chosen))
        if self._planner is None:
            unheard = self._relay is not None and self._relay.plan is None
            return Outcome(maps, remark="no plan came from the first node" if unheard else "")
        if self._relay and self._most_nodes == 1:
            return Outcome(maps, remark="no other node was heard: see peer_interface in the [site] table")
        if estimates := self._planner.estimates(self._ticked_s):
            return Outcome(maps, *estimates, nodes_pooled=self._most_nodes)
        return Outcome(maps, nodes_pooled=self._most_nodes, remark=self._planner.why_unmeasured())

    def export(self) -> Learned | None:
        return Learned(self._grid, memories=self._planner.export(self._now_s)) if self._planner else None
