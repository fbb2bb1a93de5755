"""What hpctune's own processes cost the job, from the watchers' reports."""

from collections import Counter
from dataclasses import dataclass

from hpctune.model.events import Interrupted
from hpctune.protocol.messages import Costs

INTERRUPT_S = 20e-6  # of one sample or probe


@dataclass
class _RankCosts:
    costs: Costs
    agent_cpu_s: float = 0.0
    elapsed_s: float = 0.0
    displaced_s: float = 0.0  # from its CPU, by a process of ours
    simulated_s: float = 0.0
    displacing_share: float = 1.0  # of our CPU time, when the rank's waiting was last known


class OwnCosts:
    def __init__(self) -> None:
        self._ranks: dict[int, _RankCosts] = {}
        self._followers: Counter[int] = Counter()  # both by the rank that they follow
        self._followers_queued_s: dict[int, float] = {}
        self._told_s = 0.0, 0.0

    def add_followers(self, rank: int, joined: int, queued_s: float) -> None:
        """A job waits for whichever rank is kept from its CPU, so their waits add up."""
        self._followers[rank] += joined
        self._followers_queued_s[rank] = self._followers_queued_s.get(rank, 0.0) + queued_s

    def add(self, rank: int, costs: Costs, agent_cpu_s: float, elapsed_s: float, simulated_s: float) -> None:
        """hpctune's CPU time delays a rank only if the rank was kept from its CPU for that long.

        `simulated_s` is the waiting so far by which a virtual node stands for lower frequencies.
        """
        before = self._ranks.get(rank) or _RankCosts(Costs(0, 0, 0, 0))
        own_s = costs.watcher_cpu_s - before.costs.watcher_cpu_s + agent_cpu_s - before.agent_cpu_s
        queued_s = self._followers_queued_s.pop(rank, 0.0)
        share = before.displacing_share  # It stands in for a rank that has ended, as in every last report.
        if costs.queued_s is not None and own_s > 0:
            queued_s += costs.queued_s - (simulated_s - before.simulated_s)
            share = min(1.0, max(0.0, queued_s) / own_s)
        displaced_s = before.displaced_s + share * own_s
        self._ranks[rank] = _RankCosts(costs, agent_cpu_s, elapsed_s, displaced_s, simulated_s, share)

    def take_news(self) -> Interrupted:
        """Of the worst-hit rank, which the others wait for."""
        displaced_s = max((rank.displaced_s for rank in self._ranks.values()), default=0.0)
        interrupted_s = max((rank.costs.interrupted_s for rank in self._ranks.values()), default=0.0)
        before_s, self._told_s = self._told_s, (displaced_s, max(interrupted_s, self._told_s[1]))
        return Interrupted(displaced_s - before_s[0], self._told_s[1] - before_s[1], INTERRUPT_S)

    def cpu_percent(self, agent_cpu_s: float) -> float | None:
        """hpctune's CPU time against the job's, both as measured. A rank that sleeps counts as one core."""
        job_s = sum(
            max(rank.elapsed_s, rank.costs.job_cpu_s) * (1 + self._followers[number])
            for number, rank in self._ranks.items()
        )
        own_s = agent_cpu_s + sum(rank.costs.watcher_cpu_s for rank in self._ranks.values())
        return 100 * own_s / job_s if job_s else None
