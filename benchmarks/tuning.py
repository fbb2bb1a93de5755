"""The accuracy tables of docs/benchmarks/tuning.md. Every figure is replayed or modelled.

python benchmarks/tuning.py SURFACES_FOLDER [PART...] [--seeds N] [--plot FILE.svg]

The parts are: measured modelled harsh scale paper. `--seeds` multiplies the runs of each.
"""

import argparse
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean, median

from threadpoolctl import threadpool_limits

from hpctune.policies.options import PolicyOptions
from hpctune.simulation.job import run_job
from hpctune.simulation.oracle import best_fixed, best_per_region
from hpctune.simulation.scenario import Conditions, Region
from hpctune.simulation.study import MODELS, one_job_each, one_job_per_machine
from hpctune.simulation.surfaces import dense_surface
from hpctune.simulation.tables import read_workloads
from hpctune.model.settings import Setting

BOUND = 5.0
GUARDED, PAPER = PolicyOptions("guarded"), PolicyOptions("paper")
USUAL = Conditions()
TWO_REGIONS = [Region("compute", (dense_surface(0.05),)), Region("memory", (dense_surface(0.95),))]
RUNS_PER_SET = 30  # at least; every workload gets as many as the others
FIRST_SEED = 100_000


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def saving(results):
    return fmean(result.saving_percent for result in results)


def slowdown(results):
    return fmean(result.slowdown_percent for result in results)


def runs(jobs, options, conditions=USUAL, stored=None):
    seeded = zip(jobs, stored or [None] * len(jobs), count(FIRST_SEED * (2 if stored else 1)))
    return [
        run_job(job, replace(options, seed=seed), replace(conditions, seed=seed), maps)
        for job, maps, seed in seeded
    ]


def safety_row(name, results):
    measured = [(result.outcome.saving, result.saving_percent) for result in results if result.outcome.saving]
    margins = [estimate.high - estimate.percent for estimate, _ in measured]
    row(
        name,
        len(results),
        f"{fmean(result.slowdown_percent <= BOUND for result in results):.1%}",
        f"{max(result.slowdown_percent for result in results):.2f}%",
        f"{fmean(s <= BOUND for result in results for s in result.slowdown_by_turn):.1%}",
        f"{fmean(estimate.low <= truth <= estimate.high for estimate, truth in measured):.1%}",
        f"±{fmean(margins):.1f}",
        f"±{max(margins):.1f}",
    )


def safety_header():
    header("", "runs", "in bound", "worst", "in bound at any end", "interval holds", "mean", "widest")


def compare(sets, seeds):
    header(
        "set",
        "best fixed",
        "best per region",
        "`guarded`",
        "share",
        "second run",
        "slowdown",
        "`paper`",
        "slowdown",
    )
    first, second, barren = [], [], []
    for name, jobs in sets.items():
        jobs = jobs * (-(-RUNS_PER_SET // len(jobs)) * seeds)
        fixed = fmean(best_fixed(job, BOUND).saving_percent for job in jobs)
        bests = [best_per_region(job, BOUND).saving_percent for job in jobs]
        cold, paper = runs(jobs, GUARDED), runs(jobs, PAPER)
        warm = runs(jobs, GUARDED, stored=[result.learned for result in cold])
        percents = [
            f"{x:.1f}%"
            for x in (fixed, fmean(bests), saving(cold), slowdown(cold), saving(paper), slowdown(paper))
        ]
        row(
            name,
            *percents[:3],
            *(f"{saving(some) / fmean(bests):.0%}" for some in (cold, warm)),
            *percents[3:],
        )
        first, second = first + cold, second + warm
        barren += [result for result, best in zip(cold, bests, strict=True) if best < 0.1]
    safety_header()
    safety_row("first runs", first)
    safety_row("second runs", second)
    if barren:
        costs = [-result.saving_percent for result in barren]
        print(f"\nIn {len(costs)} first runs no fixed setting within the bound saves 0.1%.")
        print(f"The worst of them uses {max(costs):.2f}% more energy.")


def measured(arguments):
    sets = {}
    for path in sorted(arguments.folder.glob("*.csv")):
        for machine, _, regions in one_job_each(read_workloads(path)):
            if len(regions[0].surfaces[0].points) > 1:
                sets.setdefault(f"{path.stem}, {machine}", []).append(regions)
    compare(sets, arguments.seeds)


def modelled(arguments):
    sets = {name: [regions for _, _, regions in one_job_each(make())] for name, make in MODELS.items()}
    compare(sets | {"dense, two regions": [TWO_REGIONS]}, arguments.seeds)


def harsh(arguments):
    cases = {
        "3% outliers, 2% drift, 1 ms switches": Conditions(outlier_chance=0.03, drift=0.02, switch_s=0.001),
        "6% noise, 3% outliers, 3% drift": Conditions(
            noise=0.06, outlier_chance=0.03, drift=0.03, windows=420
        ),
        "10% noise, 3% outliers, 3% drift": Conditions(
            noise=0.1, outlier_chance=0.03, drift=0.03, windows=420
        ),
        "30 windows": Conditions(windows=30),
    }
    results = {
        name: runs([TWO_REGIONS] * 20 * arguments.seeds, GUARDED, case) for name, case in cases.items()
    }
    swapping = [replace(a, changes_to=b) for a, b in (TWO_REGIONS, TWO_REGIONS[::-1])]
    results["the regions swap natures halfway"] = runs([swapping] * 20 * arguments.seeds, GUARDED)
    header("two regions", "saving", "share of the best", "slowdown")
    for name, some in results.items():
        share = saving(some) / best_per_region(TWO_REGIONS, BOUND).saving_percent
        row(name, f"{saving(some):.1f}%", f"{share:.0%}", f"{slowdown(some):.1f}%")
    safety_header()
    for name, some in results.items():
        safety_row(name, some)
    for path in arguments.folder.glob("*regions*.csv"):
        ((_, name, regions),) = one_job_per_machine(read_workloads(path))
        some = runs([regions] * 2 * arguments.seeds, GUARDED)
        fixed, each = (best(regions, BOUND).saving_percent for best in (best_fixed, best_per_region))
        print(
            f"\n{path.stem} as one job of {name}: saves {saving(some):.1f}% for {slowdown(some):.1f}% time;"
        )
        print(f"best fixed {fixed:.1f}%, best per region {each:.1f}%.")


def scale(arguments):
    jobs, curves = [TWO_REGIONS] * 6 * arguments.seeds, {"guarded": {}, "paper": {}}
    header("nodes", "`guarded`", "of one node's", "worst slowdown", "`paper`", "slowdown")
    for nodes in (1, 2, 8, 24, 256, 4096):
        guarded, paper = (runs(jobs, options, Conditions(nodes=nodes)) for options in (GUARDED, PAPER))
        curves["guarded"][nodes], curves["paper"][nodes] = saving(guarded), saving(paper)
        worst = max(result.slowdown_percent for result in guarded)
        kept = saving(guarded) / curves["guarded"][1]
        row(
            nodes,
            f"{saving(guarded):.1f}%",
            f"{kept:.0%}",
            f"{worst:.1f}%",
            f"{saving(paper):.1f}%",
            f"{slowdown(paper):.1f}%",
        )
    if arguments.plot:
        plot(curves, arguments.plot)


def plot(curves, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hpctune"})
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=name)
    for name, best, style in (("best per region", best_per_region, "--"), ("best fixed", best_fixed, ":")):
        axes.axhline(best(TWO_REGIONS, BOUND).saving_percent, color="grey", linestyle=style, label=name)
    axes.set(xscale="log", xlabel="nodes", ylabel="energy saved, % (modelled)")
    axes.set_xticks(list(curves["guarded"]), map(str, curves["guarded"]))
    axes.minorticks_off()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def paper(arguments):
    surface = dense_surface(1.0)
    energies = {setting: time * watts for setting, (time, watts) in surface.points.items()}
    jobs = [[Region("memory", (surface,))]] * 40 * arguments.seeds
    header("noise", "median steps from 1.9/2.1 GHz to within 1% of the minimum")
    for noise in (0.002, 0.02):
        walks = runs(jobs, replace(PAPER, start=Setting(1900, 2100)), Conditions(noise=noise))
        near = [
            [energies[s] <= 1.01 * min(energies.values()) for s in walk.outcome.maps[0].trail]
            for walk in walks
        ]
        row(f"{noise:.1%}", f"{median([*flags, True].index(True) for flags in near):.0f}")

    jobs = [TWO_REGIONS] * 20 * arguments.seeds
    header("`paper`, two regions", "saving", "slowdown")
    published = runs(jobs, PAPER)
    row("as published", f"{saving(published):.1f}%", f"{slowdown(published):.1f}%")
    sweeps = {"alpha": (0.02, 0.3, 0.7), "gamma": (0, 0.25, 0.9), "epsilon": (0, 0.1, 0.5)}
    for name, value in ((name, value) for name, values in sweeps.items() for value in values):
        some = runs(jobs, replace(PAPER, **{name: value}))
        row(f"`--{name} {value}`", f"{saving(some):.1f}%", f"{slowdown(some):.1f}%")
    for restart in ("discard", "continue", "reuse"):
        some = runs(jobs, replace(PAPER, restart=restart), stored=[result.learned for result in published])
        row(f"second run, `--restart {restart}`", f"{saving(some):.1f}%", f"{slowdown(some):.1f}%")


PARTS = {part.__name__: part for part in (measured, modelled, harsh, scale, paper)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    with threadpool_limits(1):
        for part_name in given.parts:
            print(f"\n## {part_name}")
            PARTS[part_name](given)
