"""`paper`: one published Q-learner for each rank and region, with no bound and no messages."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from hpctune.policies.cells import CellLog
from hpctune.policies.grid import nearest
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Policy, Window
from hpctune.policies.q_learner import QLearner, moves_on
from hpctune.store.learned_records import Learned, QMap
from hpctune.store.records import CallPath, Grid, Outcome, Setting

MIN_PURITY = 0.5
SETTLED_VISITS = 50


@dataclass
class _Walk:
    learner: QLearner
    log: CellLog = field(default_factory=CellLog)
    recent: deque[Setting] = field(default_factory=lambda: deque(maxlen=SETTLED_VISITS))

    def chosen(self) -> Setting:
        """The learner never stops, so its choice is taken to be where it has lately been most."""
        return Counter(self.recent).most_common(1)[0][0] if self.recent else self.learner.wanted


class PaperPolicy(Policy):
    def __init__(self, options: PolicyOptions, grid: Grid, node: NodeContext, stored: Learned) -> None:
        self._options, self._grid, self._node = options, grid, node
        self._states = moves_on(grid)
        self._stored = {(q_map.local_rank, q_map.path): q_map for q_map in stored.q_maps}
        self._ranks = set(node.ranks)
        self._walks: dict[tuple[int, CallPath], _Walk] = {}

    def _local_rank(self, rank: int) -> int:
        return sum(other < rank for other in self._ranks)

    def _walk(self, rank: int, region: CallPath) -> _Walk:
        if (rank, region) not in self._walks:
            self._ranks.add(rank)
            stored = self._stored.get((self._local_rank(rank), region)) or self._stored.get((0, region))
            start = stored.last if stored and self._options.restart == "continue" else self._options.start
            chance = random.Random(ascii((self._options.seed, self._node.node_index, rank, region)))
            learner = QLearner(self._grid, self._options, nearest(self._grid, start), chance)
            learner.adopt(stored.states if stored else [])
            self._walks[rank, region] = _Walk(learner)
        return self._walks[rank, region]

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        return Setting() if region is None else self._walk(rank, region).learner.wanted

    def observe(self, window: Window) -> bool:
        if window.purity >= MIN_PURITY and window.is_usable:
            state = window.setting if window.setting in self._states else nearest(self._grid, window.setting)
            walk = self._walk(window.rank, window.region)
            walk.learner.learn(state, window.energy_j / window.work)
            walk.log.add(state, window.work, window.duration_s, window.energy_j)
            walk.recent.append(state)
        return False

    def outcome(self) -> Outcome:
        maps = [walk.log.region_map(path, rank, walk.chosen()) for (rank, path), walk in self._walks.items()]
        return Outcome(maps, remark="`paper` runs no reference windows")

    def export(self) -> Learned | None:
        if self._node.node_index != 0:
            return None
        q_maps = [
            QMap(path, self._local_rank(rank), walk.learner.wanted, walk.chosen(), walk.learner.export())
            for (rank, path), walk in self._walks.items()
            if walk.recent
        ]
        return Learned(self._grid, q_maps=q_maps)
