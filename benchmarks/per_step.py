"""`--policy per-step` on measured tables: ten steps of one case, with 2% noise. Every figure is replayed.

python benchmarks/per_step.py SURFACES_FOLDER [--seeds N]
"""

import argparse
import math
import random
from itertools import groupby
from pathlib import Path
from statistics import fmean

from threadpoolctl import threadpool_limits

from hpctune.policies.per_step import StepSeries
from hpctune.simulation.tables import read_workloads
from hpctune.store.step_series import StepRecord

BOUND, NOISE, STEPS, LAST = 5.0, 0.02, 10, 3


def core_curve(surface):
    """Slurm sets only the cores, so the other clocks stay at their highest."""
    top = surface.grid.top
    return {
        setting["core"]: (time, time * watts / surface.points[top][1])
        for setting, (time, watts) in surface.points.items()
        if all(setting[axis] == top[axis] for axis in top if axis != "core")
    }


def series(curve, luck, node_count):
    """The true time and energy of each step. Nodes differ by 1% in speed and 4% in power."""
    nodes = [(luck.gauss(0, 0.01), luck.gauss(0, 0.04)) for _ in range(node_count)]
    history, truth = [], []
    for _ in range(STEPS):
        asked = StepSeries(history, ["core"]).choose(BOUND) if history else {}
        time, energy = curve[asked.get("core", max(curve))]
        node = luck.randrange(node_count)
        seen_s, seen_w = (
            value * math.exp(bias + luck.gauss(0, NOISE))
            for value, bias in zip((time, energy / time), nodes[node], strict=True)
        )
        fields = {"time_per_work_s": {"step": seen_s}, "watts": seen_w, "asked": asked, "node": str(node)}
        history.append(StepRecord(steps_mhz={"core": tuple(curve)}, runtime_s=seen_s, **fields))
        truth.append((time, energy))
    return truth


def row(name, curves, seeds, node_count):
    best = fmean(1 - min(e for t, e in curve.values() if t <= 1 + BOUND / 100) for curve in curves)
    runs = [
        series(curve, random.Random(f"{name} {place} {seed}"), node_count)
        for place, curve in enumerate(curves)
        for seed in range(math.ceil(seeds / len(curves)))
    ]
    last = fmean(1 - energy for run in runs for _, energy in run[-LAST:])
    whole = fmean(1 - energy for run in runs for _, energy in run)
    slowdowns = [100 * (fmean(time for time, _ in run) - 1) for run in runs]
    in_bound = fmean(slowdown <= BOUND for slowdown in slowdowns)
    share = f"{last / best:.0%}" if best > 0.01 else ""
    cells = f"{best:.1%}", f"{last:.1%}", share, f"{whole:.1%}", f"{in_bound:.0%}", f"{max(slowdowns):.1f}%"
    print("|", " | ".join((name, str(node_count), *cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100, help="series for each table, at least")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 8], help="that steps are dealt among")
    arguments = parser.parse_args()
    print("| Table | Nodes | Best | Last three steps | Share | Whole series | In bound | Worst slowdown |")
    print("|---" + "|--:" * 7 + "|")
    for node_count in arguments.nodes:
        for path in sorted(arguments.folder.glob("*.csv")):
            for machine, workloads in groupby(read_workloads(path), lambda workload: workload.machine):
                curves = [curve for each in workloads if len(curve := core_curve(each.surface)) > 1]
                if curves:
                    row(f"{path.stem}, {machine}", curves, arguments.seeds, node_count)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
