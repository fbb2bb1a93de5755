"""GPU tuning: on measured tables (replayed), live on the virtual GPU node (simulated), and under faults.

python benchmarks/gpus.py tables SURFACES_FOLDER [--count N]
python benchmarks/gpus.py live [--seconds S]
python benchmarks/gpus.py faults [--count N]      # as root
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from statistics import fmean

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.live_tuning import own_account
from hpctune.analysis.job import JobSummary
from hpctune.model.settings import Setting
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.oracle import best_fixed
from hpctune.simulation.scenario import Conditions, ModelledRegion
from hpctune.simulation.surfaces import Surface, gpu_surface
from hpctune.simulation.tables import read_workloads
from tests.support import gpus
from tests.support.jobs import records, run, wrap

BOUND = 5.0
HOST_W = 75.0  # for each GPU: a host of 300 W with four
EVERY_NTH_KERNEL = 4
SIDE_BY_SIDE = 4  # nodes under faults, which mostly wait


def with_host(surface):
    """The tables call a GPU's clock `core`. Its memory stays at the highest clock."""
    top = surface.grid.top
    points = {
        Setting(gpu=setting["core"]): (time, watts + HOST_W)
        for setting, (time, watts) in surface.points.items()
        if setting.get("uncore") == top.get("uncore")
    }
    return Surface(points, switch_s=0.2)


def tables(folder, count):
    print("| GPU | Runs | Best | Saved | Share | In bound | Worst slowdown | Interval holds | Too high |")
    print("|---" + "|--:" * 8 + "|")
    for path in sorted(folder.glob("gpu*.csv")):
        for machine, workloads in groupby(read_workloads(path), lambda workload: workload.machine):
            loops = [[ModelledRegion("loop", (with_host(w.surface),), 1.0, 0.2)] for w in workloads]
            loops = loops[::EVERY_NTH_KERNEL]
            live = {
                "meter_tick_s": 0.1,
                "meter_lag_s": 0.1,
                "warming": 0.04,
                "found_after_s": 8,
                "overhead": 0.001,
            }
            results = [
                run_job(loop, PolicyOptions(), Conditions(turns=600, seed=1000 * seed + place, **live))
                for seed in range(count)
                for place, loop in enumerate(loops)
            ]
            best = fmean(best_fixed(loop, BOUND).saving_percent for loop in loops)
            saved, slowdowns = fmean(r.saving_percent for r in results), [r.slowdown_percent for r in results]
            claims = [
                (r.reported.energy, r.saving_percent) for r in results if r.reported and r.reported.energy
            ]
            holds = sum(claim.low <= truth <= claim.high for claim, truth in claims)
            print(
                f"| {machine} | {len(results)} | {best:.1f}% | {saved:.1f}% | {saved / best:.0%} | "
                f"{fmean(s <= BOUND for s in slowdowns):.0%} | {max(slowdowns):.1f}% | "
                f"{holds} of {len(claims)} | {sum(claim.low > truth for claim, truth in claims)} |",
                flush=True,
            )


def live(seconds):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"], out = folder, Path(folder, "run")
        program = gpus.build_program(folder)[0]
        run(
            *wrap(out, "--virtual-gpu", "--power-offset", 70),
            program,
            round(10 * seconds),
            "steps",
            check=True,
        )
        job = JobSummary(nodes := records(out))
    best = best_fixed([ModelledRegion("", (gpu_surface(1.0),))], BOUND).saving_percent
    saving, slowdown, _ = own_account(nodes)
    print(f"best {best:.1f}%; saved {saving:.1f}% ({saving / best:.0%}), {slowdown:.1f}% slower")
    print(f"reported {job.saved}, slower by {job.slowdown}; chose {job.regions[0].chosen}")


def faults(count):
    def trials(first):
        with gpus.gpu_node() as node:
            return [gpus.fault_trial(node, seed) for seed in range(first, count, SIDE_BY_SIDE)]

    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        results = [result for some in pool.map(trials, range(SIDE_BY_SIDE)) for result in some]
    print(dict(Counter(fault for fault, _ in results)))
    print("harms:", [result for result in results if result[1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["tables", "live", "faults"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--count", type=int, help="runs of each workload (2), or faults (200)")
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    if options.part == "tables":
        with threadpool_limits(1):
            tables(options.folder, options.count or 2)
    elif options.part == "live":
        live(options.seconds)
    else:
        faults(options.count or 200)


if __name__ == "__main__":
    main()
