"""What `guarded` costs an agent, against the modelled job's time. Takes about a minute on an idle machine.

python benchmarks/tuning_cost.py
"""

import time
from collections import defaultdict
from statistics import quantiles

from threadpoolctl import threadpool_limits

from hpctune.policies.choose import make_policy
from hpctune.policies.options import PolicyOptions
from hpctune.simulation import cluster
from hpctune.simulation.job import run_job
from hpctune.simulation.scenario import Conditions, Region
from hpctune.simulation.surfaces import dense_surface

REGIONS = [Region("compute", (dense_surface(0.05),), 0.2), Region("memory", (dense_surface(0.95),), 0.2)]
CASES = {
    "1 node, 1 rank": Conditions(windows=450),
    "1 node, 128 ranks": Conditions(windows=450, ranks_per_node=128),
    "leader of 9 nodes": Conditions(windows=450, nodes=9),
    "leader of 4,096 nodes, each with its own agent": Conditions(windows=40, nodes=4096, agents=4096),
}


class Timed:
    """Passes calls on to a policy, and notes the time of each."""

    def __init__(self, policy):
        self.calls_s = defaultdict(list)
        for name in ("request", "observe", "tick", "receive", "outbox", "outcome", "export"):
            setattr(self, name, self._timed(name, getattr(policy, name)))

    def _timed(self, name, method):
        def call(*arguments):
            start_s = time.perf_counter()
            answer = method(*arguments)
            self.calls_s[name].append(time.perf_counter() - start_s)
            return answer

        return call


def main():
    leaders = []

    def timed_leader(options, grid, node, stored):
        policy = make_policy(options, grid, node, stored)
        if node.node_index:
            return policy
        leaders.append(Timed(policy))
        return leaders[-1]

    cluster.make_policy = timed_leader
    print("| agent | share of a core | `request`, 99th percentile | `observe` | `tick` |")
    print("|---|--:|--:|--:|--:|")
    for name, conditions in CASES.items():
        result = run_job(REGIONS, PolicyOptions(), conditions)
        calls_s = leaders[-1].calls_s
        share = sum(map(sum, calls_s.values())) / sum(result.seconds_at[0].values())
        tails = [
            f"{1e6 * quantiles(calls_s[call], n=100)[-1]:,.0f} µs" for call in ("request", "observe", "tick")
        ]
        print(f"| {name} | {share:.2%} | {' | '.join(tails)} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
