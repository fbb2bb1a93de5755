"""Sets the reported saving against the truth, in simulated jobs where things go wrong.

python benchmarks/account.py [--jobs 2000] [--first-seed N]
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from tests.support.tuning import troubled_job


def row(name, jobs):
    """`jobs` are each one's true saving, and reported saving or None."""
    told = [(truth, claim) for truth, claim in jobs if claim]
    if told:
        holds = fmean(claim.low <= truth <= claim.high for truth, claim in told)
        above = max(claim.low - truth for truth, claim in told)
        margin = median((claim.high - claim.low) / 2 for _, claim in told)
        print(f"| {name} | {len(jobs)} | {len(told)} | {holds:.1%} | ±{margin:.1f} | {above:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=100_000)
    given = parser.parse_args()
    by_fault = defaultdict(list)
    for seed in range(given.first_seed, given.first_seed + given.jobs):
        regions, conditions = troubled_job(seed)
        result = run_job(regions, PolicyOptions(), conditions)
        for name in ("all", *(fault.kind for fault in conditions.faults)):
            by_fault[name].append((result.saving_percent, result.reported and result.reported.energy))
    print("| fault | jobs | with a figure | interval holds | median | furthest above the truth, points |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, jobs in sorted(by_fault.items()):
        row(name, jobs)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
