"""What hpctune itself costs the job."""

from dataclasses import dataclass

from hpctune.protocol.messages import Costs


@dataclass
class _Account:
    costs: Costs
    agent_cpu_s: float = 0.0
    elapsed_s: float = 0.0
    taken_s: float = 0.0
    simulated_s: float = 0.0


class Overhead:
    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}
        self.time_share = 0.0  # of the worst-hit rank, which the others wait for

    def add(self, rank: int, costs: Costs, agent_cpu_s: float, elapsed_s: float, simulated_s: float) -> None:
        """hpctune's CPU time delays a rank only if the rank was kept from its CPU for that long.

        `simulated_s` is the waiting so far by which a virtual node stands for lower frequencies.
        """
        account = self._accounts.setdefault(rank, _Account(Costs(0, 0, 0, 0)))
        before = account.costs
        own_s = costs.watcher_cpu_s - before.watcher_cpu_s + agent_cpu_s - account.agent_cpu_s
        if costs.queued_s is not None:
            own_s = min(own_s, max(0.0, costs.queued_s - simulated_s + account.simulated_s))
        account.taken_s += own_s + costs.interrupted_s - before.interrupted_s
        account.costs, account.agent_cpu_s, account.elapsed_s = costs, agent_cpu_s, elapsed_s
        account.simulated_s = simulated_s
        self.time_share = max(each.taken_s / max(each.elapsed_s, 1.0) for each in self._accounts.values())

    def cpu_percent(self, agent_cpu_s: float) -> float | None:
        """hpctune's CPU time against the job's, both as measured. A rank that sleeps counts as one core."""
        accounts = self._accounts.values()
        job_s = sum(max(account.elapsed_s, account.costs.job_cpu_s) for account in accounts)
        own_s = agent_cpu_s + sum(account.costs.watcher_cpu_s for account in accounts)
        return 100 * own_s / job_s if job_s else None
