"""The accuracy tables of docs/benchmarks/tuning.md. Every figure is replayed or modelled.

python benchmarks/tuning.py SURFACES_FOLDER [PART...] [--seeds N] [--plot FILE.svg]

The parts are: measured modelled harsh recorded short_jobs scale paper constants.
`--seeds` multiplies the runs.
"""

import argparse
import contextlib
import importlib
import json
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean, median
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from hpctune.analysis.verdict import decide
from hpctune.model.plan import beat_s
from hpctune.model.settings import Setting
from hpctune.policies.guarded.surface import priors
from hpctune.policies.options import PolicyOptions
from hpctune.rank.observer import SHORT_WINDOW_S, WINDOW_S
from hpctune.simulation.job import run_job
from hpctune.simulation.oracle import best_fixed, best_per_region
from hpctune.simulation.programs import LIVE
from hpctune.simulation.scenario import Conditions, Episodes, ExtraSteps, ModelledRegion
from hpctune.simulation.study import MODELS, one_job_each, one_job_per_machine
from hpctune.simulation.surfaces import dense_surface
from hpctune.simulation.tables import read_workloads

BOUND = 5.0
GUARDED, PAPER = PolicyOptions("guarded"), PolicyOptions("paper")
USUAL = Conditions()
TWO_REGIONS = [ModelledRegion(name, (dense_surface(m),)) for name, m in (("compute", 0.05), ("memory", 0.95))]
QUICK_VISITS = [replace(region, visit_s=0.2) for region in TWO_REGIONS]
LOOP = ModelledRegion("loop", (dense_surface(0.7),), visit_s=1.0, window_s=0.1)
HARSH = {
    "tidy": (QUICK_VISITS, replace(LIVE, turns=450, noise=0.01)),
    "speed jumps by up to 15%, 3% outliers": (
        QUICK_VISITS,
        replace(LIVE, turns=450, jump=0.15, outlier_chance=0.03),
    ),
    "one loop, whose steps grow a third dearer": ([LOOP], replace(LIVE, turns=160, growth=0.33)),
    "visits of unequal length, counted within": (
        [replace(region, window_s=0.1, length_spread=0.5) for region in TWO_REGIONS],
        replace(LIVE, turns=180),
    ),
    "visits of unequal length, not counted": (
        [replace(region, length_spread=0.2) for region in QUICK_VISITS],
        replace(LIVE, turns=450),
    ),
    "a meter that ticks every 100 ms": ([LOOP], replace(LIVE, turns=180, meter_tick_s=0.1, meter_lag_s=0.05)),
    "10% noise, 3% outliers, 3% drift": (
        TWO_REGIONS,
        Conditions(noise=0.1, outlier_chance=0.03, drift=0.03, turns=420),
    ),
    "30 windows": (TWO_REGIONS, Conditions(turns=30)),
    "memory-bound, compute-bound, memory-bound": (
        [replace(LOOP, surfaces=(dense_surface(1),), episodes=Episodes(dense_surface(0), period_s=120))],
        replace(LIVE, turns=180, noise=0.01),
    ),
    "counted rebuilds in a drifting loop": (
        [replace(LOOP, extra=ExtraSteps(dense_surface(0.2), 0.4, 0.02, is_counted=True))],
        replace(LIVE, turns=150, noise=0.01, growth=0.3),
    ),
    "rare long steps of another nature": (
        [replace(LOOP, surfaces=(dense_surface(1),), extra=ExtraSteps(dense_surface(0), 0.058, 0.4))],
        replace(LIVE, turns=132, noise=0.01),
    ),
}
# Other values of the constants that trade saving against saving. The first group takes a part out.
WITHOUT = {
    "less weight for outliers": {"policies.guarded.phase.FREEDOM": 1e3},
    "several slots for a trial": {"policies.guarded.trials.REPEATS": (1,)},
    "returning to an earlier phase": {"policies.guarded.known_phases.SAME_PHASE_POWER": 0},
    "the advance for trials": {"control.budget.ADVANCE_S": 0},
    "less weight where neighbours disagree": {"policies.guarded.phase.GAP_SHARE": 0},
    "the uncore's knee in the prior": {"policies.guarded.surface.UNCORE_KNEE_SHARE": 0},
    "doubting a single slow trial": {"policies.guarded.phase.MAX_DOUBT": 0},
}
OTHER_VALUES = {
    "control.planner.AGE_SHARE": (0.1, 0.25),
    "control.planner.SPENDING_SHARE": (0.3, 1.5),
    "control.planner.MIN_SPACING": (8,),
    "policies.guarded.trials.SWITCH_COST": (0.015,),
    "policies.guarded.tuner.FIRST_SLOTS_LEFT": (600,),
}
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


def best_saving(job):
    """A loop that changes its nature, for a third of its time, may have a setting for each."""
    if episodes := job[0].episodes:
        job = [replace(job[0], visit_s=2.0), replace(job[0], visit_s=1.0, surfaces=(episodes.surface,))]
    return best_per_region(job, BOUND).saving_percent


def share(saved, best):
    return f"{saved / best:.0%}" if best > 0.5 else "–"


def _run(options, conditions, job, maps, seed):
    return run_job(job, replace(options, seed=seed), replace(conditions, seed=seed), maps)


def runs(jobs, options, conditions=USUAL, stored=None):
    seeds = count(FIRST_SEED * (2 + stored[0][0].runs if stored and stored[0] else 1))
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(_run, options, conditions), jobs, stored or [()] * len(jobs), seeds))


def is_wrong_verdict(result):
    account = result.accounts[0]
    overhead_percent = 100 * account.overhead_s / account.seconds
    verdict = decide(result.reported, account.tuned_s, overhead_percent, bound_percent=BOUND)
    return {"keep": result.saving_percent < 0, "drop": result.saving_percent > 2}.get(verdict.action, False)


def safety(results):
    told = [(r.reported.energy, r.saving_percent) for r in results if r.reported and r.reported.energy]
    return (
        len(results),
        f"{fmean(result.slowdown_percent <= BOUND for result in results):.1%}",
        f"{max(result.slowdown_percent for result in results):.2f}%",
        f"{fmean([estimate.low <= truth <= estimate.high for estimate, truth in told] or [np.nan]):.1%}",
        f"±{median([(estimate.high - estimate.low) / 2 for estimate, _ in told] or [np.nan]):.1f}",
        sum(map(is_wrong_verdict, results)),
    )


SAFETY = "runs", "in bound", "worst", "interval holds", "its width", "wrong verdicts"


def compare(sets, seeds):
    header("set", "best", "`guarded`", "share", "second run", "slowdown", "`paper`", "slowdown")
    first, second, barren = [], [], []
    for name, jobs in sets.items():
        jobs = jobs * (-(-RUNS_PER_SET // len(jobs)) * seeds)
        bests = [best_per_region(job, BOUND).saving_percent for job in jobs]
        cold, paper = runs(jobs, GUARDED), runs(jobs, PAPER)
        warm = runs(jobs, GUARDED, stored=[result.learned for result in cold])
        figures = fmean(bests), saving(cold), slowdown(cold), saving(paper), slowdown(paper)
        percents = [f"{figure:.1f}%" for figure in figures]
        shares = (share(saving(some), fmean(bests)) for some in (cold, warm))
        row(name, *percents[:2], *shares, *percents[2:])
        first, second = first + cold, second + warm
        barren += [result for result, best in zip(cold, bests, strict=True) if best < 0.1]
    header("", *SAFETY)
    row("first runs", *safety(first))
    row("second runs", *safety(second))
    if barren:
        costs = [-result.saving_percent for result in barren]
        print(f"\nIn {len(costs)} first runs no fixed setting within the bound saves 0.1%.")
        print(f"The worst of them uses {max(costs):.2f}% more energy.")


def measured_sets(folder):
    sets = {}
    for path in sorted(folder.glob("*.csv")):
        for machine, _, regions in one_job_each(read_workloads(path)):
            if len(regions[0].surfaces[0].points) > 1:
                sets.setdefault(f"{path.stem}, {machine}", []).append(regions)
    return sets


def modelled_sets():
    sets = {name: [regions for _, _, regions in one_job_each(make())] for name, make in MODELS.items()}
    return sets | {"dense, two regions": [TWO_REGIONS]}


def measured(arguments):
    compare(measured_sets(arguments.folder), arguments.seeds)
    for path in arguments.folder.glob("*regions*.csv"):
        ((_, name, regions),) = one_job_per_machine(read_workloads(path))
        some = runs([regions] * 2 * arguments.seeds, GUARDED)
        fixed, each = (best(regions, BOUND).saving_percent for best in (best_fixed, best_per_region))
        print(
            f"\n{path.stem} as one job of {name}: saves {saving(some):.1f}% for {slowdown(some):.1f}% time;"
        )
        print(f"best fixed {fixed:.1f}%, best per region {each:.1f}%.")


def modelled(arguments):
    compare(modelled_sets(), arguments.seeds)


def try_cases(cases, count):
    header("", "share of the best", "slowdown", *SAFETY)
    for name, (job, conditions) in cases.items():
        some = runs([job] * count, GUARDED, conditions)
        row(name, share(saving(some), best_saving(job)), f"{slowdown(some):.1f}%", *safety(some))


def harsh(arguments):
    try_cases(HARSH, 20 * arguments.seeds)


def rebuilds_among(steps_s):
    """The watcher counts them with a probe. In LAMMPS and GROMACS, they are the long steps ten apart."""
    rebuilds, step = np.zeros(len(steps_s), int), int(steps_s[:10].argmax())
    while step < len(steps_s) - 11:
        rebuilds[step], following = 1, steps_s[step + 1 : step + 11]
        step += 10 if following[-1] > 0.6 * following.max() else 1 + int(following.argmax())
    return rebuilds


def recorded_cases(seconds=300):
    """One loop. Each recording is cut into windows as a watcher would cut it."""
    cases = {}
    for path in sorted(Path(__file__).with_name("steps").glob("*.npz")):
        steps_s = np.load(path)["steps_us"] / 1e6
        code = path.stem.partition("-")[0]
        window_s = WINDOW_S if code == "python" else SHORT_WINDOW_S  # A Python loop's counter is polled.
        steps = max(1, round(window_s / np.median(steps_s)))
        rebuilds = rebuilds_among(steps_s) if code in ("lmp", "gmx") else np.zeros(len(steps_s), int)
        windows_s, extra_calls = (
            each[: len(each) // steps * steps].reshape(-1, steps).sum(axis=1) for each in (steps_s, rebuilds)
        )
        usual_s = float(np.median(windows_s))
        conditions = replace(
            LIVE,
            turns=round(seconds / 10 / windows_s.mean()),
            noise=0.005,
            recorded=tuple(windows_s / usual_s),
            recorded_extra_calls=tuple(extra_calls.tolist()),
        )
        cases[path.stem] = [replace(LOOP, visit_s=10 * usual_s, window_s=usual_s)], conditions
    return cases


def recorded(arguments):
    try_cases(recorded_cases(), 10 * arguments.seeds)
    hours = recorded_cases(3600)
    try_cases({f"{name}, an hour": hours[name] for name in ("gmx-quiet", "lmp-quiet")}, 4 * arguments.seeds)


def short_jobs(arguments):
    jobs, stored = [TWO_REGIONS] * 10 * arguments.seeds, None
    best = best_per_region(TWO_REGIONS, BOUND).saving_percent
    header("jobs of 15 s in a row", "share of the best", "slowdown")
    for number in range(1, 21):
        some = runs(jobs, GUARDED, Conditions(turns=15), stored)
        stored = [result.learned for result in some]
        if number in (1, 2, 5, 10, 20):
            row(number, f"{saving(some) / best:.0%}", f"{slowdown(some):.1f}%")


@contextlib.contextmanager
def changed(constants):
    with contextlib.ExitStack() as stack:
        for constant, value in constants.items():
            module, _, name = f"hpctune.{constant}".rpartition(".")
            stack.enter_context(mock.patch.object(importlib.import_module(module), name, value))
        priors.cache_clear()
        yield
    priors.cache_clear()


def constants(arguments):
    """Each set is scored with the variant that does best on all the other sets."""
    count = 6 * arguments.seeds
    sets = {
        name: ((jobs * count)[:: max(1, len(jobs) // count)][:count], USUAL)
        for name, jobs in measured_sets(arguments.folder).items()
    }
    sets |= {name: ([job] * 2 * arguments.seeds, conditions) for name, (job, conditions) in HARSH.items()}
    sets |= {name: ([job] * 2 * arguments.seeds, each) for name, (job, each) in recorded_cases().items()}
    variants = {"as released": {}} | {f"without {name}": each for name, each in WITHOUT.items()}
    for name, values in OTHER_VALUES.items():
        variants |= {f"`{name.rpartition('.')[2]}` = {value}": {name: value} for value in values}
    bests = np.array([fmean(map(best_saving, jobs)) for jobs, _ in sets.values()])
    savings = []
    header("variant", "share of the best, all sets")
    for name, variant in variants.items():
        with changed(variant):
            savings.append([saving(runs(jobs, GUARDED, conditions)) for jobs, conditions in sets.values()])
        row(name, f"{sum(savings[-1]) / bests.sum():.1%}")
    table = np.array(savings)
    header("set left out", "best on the others", "its share here", "as released")
    for place, name in enumerate(sets):
        winner = int((table.sum(axis=1) - table[:, place]).argmax())
        row(name, list(variants)[winner], *(share(table[n, place], bests[place]) for n in (winner, 0)))


def measured_overhead():
    """hpctune's share of a core in each beat of a settled node, from `overhead.py interruptions`."""
    recording = json.loads(Path(__file__).with_name("interruptions.json").read_text())
    times_s, lengths_ms = np.array(recording["interruptions"]).T
    return tuple(
        np.bincount((times_s / beat_s(math.inf)).astype(int), lengths_ms / 1000 / beat_s(math.inf)).tolist()
    )


def scale(arguments):
    jobs, curves = [TWO_REGIONS] * 4 * arguments.seeds, {"guarded": {}, "paper": {}}
    header("nodes", "`guarded`", "of one node's", "worst slowdown", "`paper`", "slowdown")
    for nodes in (1, 2, 8, 24, 256, 4096):
        conditions = replace(LIVE, nodes=nodes, agents=8, overhead=0, recorded_overhead=measured_overhead())
        guarded, paper = (runs(jobs, options, conditions) for options in (GUARDED, PAPER))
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
    jobs = [[ModelledRegion("memory", (surface,))]] * 40 * arguments.seeds
    header("noise", "median steps from 1.9/2.1 GHz to within 1% of the minimum")
    for noise in (0.002, 0.02):
        walks = runs(jobs, replace(PAPER, start=Setting(core=1900, uncore=2100)), Conditions(noise=noise))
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


PARTS = {
    part.__name__: part for part in (measured, modelled, harsh, recorded, short_jobs, scale, paper, constants)
}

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
