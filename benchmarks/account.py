"""Sets the bound and the reported intervals against the truth, in simulated jobs.

python benchmarks/account.py programs [--jobs 2002]    # the wide family of programs
python benchmarks/account.py faults [--jobs 2000]      # jobs in which things go wrong
"""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.programs import KINDS, draw_program, run_program
from tests.support.tuning import troubled_job

BOUND = 5.0


def wide_job(seed):
    kind = list(KINDS)[seed % len(KINDS)]
    result = run_program(draw_program(kind, seed), PolicyOptions())
    return [kind], (result.saving_percent, result.slowdown_percent, result.reported)


def faulty_job(seed):
    regions, conditions = troubled_job(seed)
    result = run_job(regions, PolicyOptions(), conditions)
    kinds = [fault.kind for fault in conditions.faults]
    return kinds, (result.saving_percent, result.slowdown_percent, result.reported)


def row(name, jobs):
    savings, slowdowns, _ = zip(*jobs, strict=True)
    energies = [(truth, claim.energy) for truth, _, claim in jobs if claim and claim.energy]
    times = [(truth, claim.slowdown) for _, truth, claim in jobs if claim]
    cells = [name, len(jobs), f"{fmean(savings):.1f}%"]
    cells += f"{fmean(each <= BOUND for each in slowdowns):.1%}", f"{max(slowdowns):.2f}%", len(energies)
    for told in energies, times:
        holds = fmean([claim.low <= truth <= claim.high for truth, claim in told] or [float("nan")])
        margin = median([(claim.high - claim.low) / 2 for _, claim in told] or [float("nan")])
        cells.append(f"{holds:.1%} (±{margin:.1f})")
    print("| " + " | ".join(map(str, cells)) + " |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=["programs", "faults"])
    parser.add_argument("--jobs", type=int, default=2002)
    parser.add_argument("--first-seed", type=int, default=100_000)
    given = parser.parse_args()
    by_kind = defaultdict(list)
    seeds = range(given.first_seed, given.first_seed + given.jobs)
    with ProcessPoolExecutor() as pool:
        for kinds, job in pool.map(
            wide_job if given.family == "programs" else faulty_job, seeds, chunksize=8
        ):
            for name in ("all", *kinds):
                by_kind[name].append(job)
    print("| Kind | Jobs | Saved | In bound | Worst | With a figure | Saving held | Slowdown held |")
    print("|---" + "|--:" * 7 + "|")
    for name, jobs in sorted(by_kind.items()):
        row(name, jobs)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
