"""`paper`: one published Q-learner for each rank and region, with no bound and no messages."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from hpctune.model.events import VISIT
from hpctune.model.outcome import Cell, Outcome, RegionMap
from hpctune.model.settings import FIRST_AXES, OWN_SETTING, CallPath, Grid, Setting
from hpctune.policies.options import PolicyOptions
from hpctune.policies.policy import Measurement, Policy
from hpctune.policies.q_learner import QLearner
from hpctune.store.learned.records import Case, QMap, case_for

MIN_SHARE = 0.5  # of a window, at one setting
MIN_VISIT_S = 0.5  # shorter windows of a long visit are added up to this
SETTLED_VISITS = 50
TRAIL_LENGTH = 300


@dataclass
class _Sums:
    visits: int = 0
    work: float = 0.0
    time_s: float = 0.0
    metered_j: float = 0.0


@dataclass
class _Walk:
    learner: QLearner
    unit: str = ""
    open: _Sums = field(default_factory=_Sums)
    sums: dict[Setting, _Sums] = field(default_factory=dict)
    trail: list[Setting] = field(default_factory=list)
    recent: deque[Setting] = field(default_factory=lambda: deque(maxlen=SETTLED_VISITS))

    def chosen(self) -> Setting:
        """The learner never stops, so its choice is taken to be where it has lately been most."""
        return Counter(self.recent).most_common(1)[0][0] if self.recent else self.learner.wanted

    def cells(self, offset_w: float) -> list[Cell]:
        return [
            Cell(setting, s.visits, (s.metered_j + offset_w * s.time_s) / s.work, s.time_s / s.work)
            for setting, s in self.sums.items()
        ]


class PaperPolicy(Policy):
    is_ready = needs_meter = True

    def __init__(self, options: PolicyOptions, grid: Grid, leads: bool, stored: list[Case]) -> None:
        self._options, self._leads = options, leads
        self._grid = Grid(tuple(axis for axis in grid.axes if axis.name in FIRST_AXES))
        self._case = case_for(stored, options.case, lambda case: case.q_maps)
        self._stored = {(q_map.local_rank, q_map.path): q_map for q_map in self._case.q_maps}
        self._ranks: set[int] = set()
        self._walks: dict[tuple[int, CallPath], _Walk] = {}
        self._offset_w: float | None = (
            None  # the first, since the learner compares its energies with old ones
        )

    def _local_rank(self, rank: int) -> int:
        return sum(other < rank for other in self._ranks)

    def _walk(self, rank: int, region: CallPath) -> _Walk:
        if (rank, region) not in self._walks:
            stored = self._stored.get((self._local_rank(rank), region)) or self._stored.get((0, region))
            start = stored.last if stored and self._options.restart == "continue" else self._options.start
            chance = random.Random(ascii((self._options.seed, rank, region)))
            learner = QLearner(self._grid, self._options, self._grid.nearest(start), chance)
            learner.adopt(stored.states if stored else [])
            self._walks[rank, region] = _Walk(learner)
        return self._walks[rank, region]

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        self._ranks.add(rank)
        return OWN_SETTING if region is None else self._walk(rank, region).learner.wanted

    def observe(self, measurement: Measurement) -> None:
        window, shares = measurement.window, measurement.applied_shares
        if not measurement.watts or max(shares.values(), default=0) < MIN_SHARE:
            return
        if self._offset_w is None:
            self._offset_w = measurement.offset_w
        walk, state = (
            self._walk(window.rank, window.region),
            self._grid.nearest(max(shares, key=shares.__getitem__)),
        )
        if walk.unit not in ("", window.unit):
            walk.learner.forget_energies()
            walk.open, walk.sums = _Sums(), {}
        walk.unit, duration_s = window.unit, window.end_s - window.start_s
        for sums in walk.open, walk.sums.setdefault(state, _Sums()):
            sums.visits += 1
            sums.work += window.work
            sums.time_s += duration_s
            sums.metered_j += measurement.watts * duration_s
        if window.unit == VISIT or walk.open.time_s >= MIN_VISIT_S:
            visit, walk.open = walk.open, _Sums()
            walk.learner.learn(state, (visit.metered_j + self._offset_w * visit.time_s) / visit.work)
            walk.recent.append(state)
            if len(walk.trail) < TRAIL_LENGTH:
                walk.trail.append(state)

    def outcome(self, offset_w: float) -> Outcome:
        maps = [
            RegionMap(path, rank, walk.chosen(), walk.cells(offset_w), list(walk.trail))
            for (rank, path), walk in self._walks.items()
        ]
        return Outcome(maps, case=self._case.name, earlier_runs=self._case.runs)

    def export(self) -> Case | None:
        q_maps = [
            QMap(path, self._local_rank(rank), walk.learner.wanted, walk.chosen(), walk.learner.export())
            for (rank, path), walk in self._walks.items()
            if walk.recent
        ]
        return Case(self._case.name, self._case.is_named, q_maps=q_maps) if self._leads else None
