"""The agents of a modelled job: production policies, the clocks they get, and the letters between them."""

import heapq
import random
from dataclasses import dataclass, field
from itertools import count

from hpctune.model.tree import parent_of
from hpctune.policies.choose import make_policy
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Letter, Policy
from hpctune.simulation.scenario import Conditions
from hpctune.store.learned_records import Learned
from hpctune.store.records import Grid

MAX_START_SKEW_S = 0.5
MAX_LATENESS_S = 1.0


@dataclass
class Agent:
    index: int
    policy: Policy
    ranks: range
    clock_offset_s: float  # nodes do not start at the same moment
    energy_j: float = 0.0
    inbox: list[tuple[float, int, Letter]] = field(default_factory=list)


def _chosen_nodes(conditions: Conditions, chance: random.Random) -> list[int]:
    """The nodes that run a policy: whole branches of the real tree, so that letters go as far."""
    if conditions.nodes <= conditions.agents:
        return list(range(conditions.nodes))
    chosen, node = {0}, conditions.nodes - 1
    while len(chosen) < conditions.agents:
        while node not in chosen:
            chosen.add(node)
            node = parent_of(node)
        node = chance.randrange(conditions.nodes)
    return sorted(chosen)


class Cluster:
    def __init__(
        self, options: PolicyOptions, grid: Grid, conditions: Conditions, stored: Learned | None
    ) -> None:
        self._conditions = conditions
        self._chance = random.Random(conditions.seed)
        self._serial = count()
        self.silenced: tuple[int, ...] = ()
        self.agents = []
        for index in _chosen_nodes(conditions, self._chance):
            ranks = range(index * conditions.ranks_per_node, (index + 1) * conditions.ranks_per_node)
            policy = make_policy(options, grid, NodeContext(index, conditions.nodes, tuple(ranks)), stored)
            self.agents.append(
                Agent(index, policy, ranks, self._chance.uniform(0, MAX_START_SKEW_S) if index else 0.0)
            )
        self._by_index = {agent.index: agent for agent in self.agents}

    def tick(self, now_s: float) -> list[int]:
        """One beat of every agent's loop. Returns the places in `agents` of those that must ask again."""
        changed = []
        for place, agent in enumerate(self.agents):
            own_s, asks = now_s + agent.clock_offset_s, False
            while agent.inbox and agent.inbox[0][0] < now_s:
                asks |= agent.policy.receive(heapq.heappop(agent.inbox)[2], own_s)
            if agent.policy.tick(own_s, agent.energy_j, self._conditions.overhead) or asks:
                changed.append(place)
            for letter in agent.policy.outbox():
                self._post(agent.index, letter, now_s)
        return changed

    def _post(self, sender: int, letter: Letter, now_s: float) -> None:
        luck = self._chance.random()
        if (
            luck < self._conditions.message_loss
            or sender in self.silenced
            or letter.node not in self._by_index
        ):
            return
        if luck < 2 * self._conditions.message_loss:
            now_s += self._chance.uniform(0, MAX_LATENESS_S)
        heapq.heappush(
            self._by_index[letter.node].inbox, (now_s, next(self._serial), Letter(sender, letter.body))
        )
