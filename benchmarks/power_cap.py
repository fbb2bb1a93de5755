"""What a power cap costs in time, and how well it is held. docs/benchmarks/power-cap.md gives the results.

Usage: python benchmarks/power_cap.py programs|family|nodes|live [--runs 3] [--seconds S] [--nodes 1024]

programs  One simulated node: steady programs, phases, slow meters, GPUs, and no measure of work.
family    One or a few simulated nodes, with the widest family of programs and caps drawn at random.
nodes     A simulated job in which every node runs the control core. 1,024 nodes take minutes.
live      Two real MPI ranks on the paced node, under hpctune's cap and then under the firmware's.
          It needs Open MPI and two idle cores.
"""

import argparse
import math
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.model.cap import TOLERANCE, WINDOW_S
from hpctune.policies.options import PolicyOptions
from hpctune.simulation.cap_study import cap_study
from hpctune.simulation.job import run_job
from hpctune.simulation.oracle import least_slowdown_percent, least_time_s
from hpctune.simulation.programs import KINDS, draw_program, run_program
from hpctune.simulation.scenario import Conditions, Episodes, ModelledRegion
from hpctune.simulation.surfaces import Surface, dense_surface, gpu_surface, rugged_surface
from tests.support.paced import model
from tests.support.paced.runs import mean_powers_w, run_paced

# For each live program: its cap, and for each of its parts each rank's share of computing and of streaming.
LIVE_PROGRAMS = {
    "computing": (200, [[(1, 0), (1, 0)]]),
    "streaming": (170, [[(0, 1), (0, 1)]]),
    "waiting": (200, [[(1, 0), (0.5, 0)]]),
    "phases": (200, [[(0, 1), (0, 1)], [(1, 0), (1, 0)], [(0, 1), (0, 1)]]),
}
FIRMWARE_S = 9.0  # The firmware learns nothing, so a short run shows what it costs.


def spread(values: Sequence[float | None], unit: str = "%") -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    middle = f"{median(known):z.1f}{unit}"
    return f"{middle} ({min(known):z.1f} to {max(known):z.1f})" if min(known) < max(known) else middle


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*headings: str) -> None:
    print_row(*headings)
    print("|" + "---|" * len(headings))


def loop(surface: Surface, **fields: Any) -> ModelledRegion:
    return ModelledRegion("loop", (surface,), window_s=0.1, **fields)


def best_percent(regions: list[ModelledRegion], cap_w: float) -> float | None:
    """Phases outlast a window, so each must meet the cap by itself."""
    if regions[0].loads != (1.0,):
        return None
    if episodes := regions[0].episodes:
        each = [least_slowdown_percent([loop(s)], cap_w) for s in (regions[0].surfaces[0], episodes.surface)]
        return sum(percent or 0.0 for percent in each) / 2
    return least_slowdown_percent(regions, cap_w)


def simulated_programs(runs: int, seconds: float) -> None:
    computing, mixed, streaming = dense_surface(0), dense_surface(0.5), dense_surface(1)
    changing = [loop(computing, episodes=Episodes(streaming, 60))]
    visits = [ModelledRegion("a", (computing,)), ModelledRegion("b", (streaming,))]
    cases: dict[str, tuple[list[ModelledRegion], float, dict[str, Any]]] = {
        "Compute-bound": ([loop(computing)], 180, {}),
        "Half memory-bound": ([loop(mixed)], 215, {}),
        "Memory-bound": ([loop(streaming)], 220, {}),
        "A node that the tuner's model does not fit": ([loop(rugged_surface(1))], 230, {}),
        "One rank has half the work": ([loop(computing, loads=(1, 0.5))], 180, {"ranks_per_node": 2}),
        "Two functions in turn, 0.5 s each": (visits, 200, {}),
        "A new phase every 30 s": (changing, 215, {}),
        "The same, with no measure of work": (changing, 215, {"found_after_s": math.inf}),
        "The same, with a meter that is 2 s late": (changing, 215, {"meter_lag_s": 2}),
        "Two GPUs": ([loop(gpu_surface(0.4))], 640, {"meter_tick_s": 0.1}),
    }
    print_headings(
        "Program", "Cap", "Slowdown", "Best clocks", "Spans over the cap", "Reported interval holds the truth"
    )
    for name, (regions, cap_w, fields) in cases.items():
        turns = round(seconds / sum(region.visit_s for region in regions))
        results = [
            run_job(regions, PolicyOptions(power_cap_w=cap_w, seed=n), Conditions(turns, seed=n, **fields))
            for n in range(runs)
        ]
        claims = [(each.reported.slowdown, each.slowdown_percent) for each in results if each.reported]
        held = sum(claim.low <= truth <= claim.high for claim, truth in claims)
        print_row(
            name,
            f"{cap_w} W",
            spread([each.slowdown_percent for each in results]),
            spread([best_percent(regions, cap_w)]),
            f"{sum(each.power.share_over(cap_w) for each in results) / runs:.1%}",
            f"{held} of {len(claims)}" if claims else "not measured",
        )


def family(runs: int, seconds: float) -> None:
    """Each cap lies at random between the least power that any phase can reach and the program's own."""
    print_headings("Kind", "Spans over the cap", "Worst run", "Cost reported", "Interval holds the truth")
    for kind in KINDS:
        overs, holds = [], []
        for seed in range(runs):
            program = draw_program(kind, seed, seconds)
            parts = [part for each in program.regions for part in (each.extra, each.episodes) if part]
            surfaces = [s for each in program.regions for s in each.surfaces] + [p.surface for p in parts]
            watts = [[watts for _, watts in surface.points.values()] for surface in surfaces]
            lowest_w, own_w = 1.1 * max(map(min, watts)), max(map(max, watts))
            cap_w = random.Random(seed).uniform(lowest_w, own_w)
            result = run_program(program, PolicyOptions(power_cap_w=cap_w))
            overs.append(result.power.share_over(cap_w))
            if claim := result.reported and result.reported.slowdown:
                holds.append(claim.low <= result.slowdown_percent <= claim.high)
        shares = f"{sum(overs) / runs:.2%}", f"{max(overs):.1%}"
        print_row(kind, *shares, f"{len(holds)} of {runs}", f"{sum(holds)} of {len(holds)}")


def many_nodes(runs: int, seconds: float, nodes: int) -> None:
    region, cap_w = ModelledRegion("loop", (dense_surface(0.5),), window_s=0.25), 235
    findings = [
        cap_study(
            ("", "", [region]),
            PolicyOptions(power_cap_w=cap_w, seed=seed),
            Conditions(round(seconds / region.visit_s), nodes, agents=nodes, noise=0.01, seed=seed),
        )
        for seed in range(runs)
    ]
    slowdowns = [
        (f.equal_caps_slowdown_percent, f.slowdown_percent, f.best_slowdown_percent) for f in findings
    ]
    won = [100 * (equal - own) / (equal - best) if equal and best else None for equal, own, best in slowdowns]
    print_headings("Nodes", "Equal caps", "hpctune", "Perfect sharing", "Share won", "Spans over the cap")
    over = sum(each.share_over for each in findings) / runs
    print_row(nodes, *map(spread, zip(*slowdowns, strict=True)), spread(won), f"{over:.1%}")


def best_live_percent(parts: list[list[tuple[float, float]]], cap_w: float) -> float:
    settings = list(product(product(model.CORE_MHZ, repeat=2), model.UNCORE_MHZ))
    times_s = [least_time_s([[model.cost(part, *each) for each in settings]], cap_w) for part in parts]
    return 100 * (sum(time_s or math.inf for time_s in times_s) / len(parts) - 1)


def live(runs: int, seconds: float, programs: list[str]) -> None:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    print_headings(
        "Program", "Cap", "hpctune", "It reported", "Firmware", "Best clocks", "Spans over the cap"
    )
    for program in programs:
        cap_w, parts = LIVE_PROGRAMS[program]
        own, claimed, firmware, means_w = [], [], [], []
        for seed in range(runs):
            with tempfile.TemporaryDirectory() as home:
                truth, report = run_paced(Path(home), program, seconds, cpus, seed, ("--power-cap", cap_w))
                means_w += mean_powers_w(Path(home), WINDOW_S)[round(10 * WINDOW_S) :].tolist()
            own.append(truth.slowdown)
            claimed.append((report["slowdown"] or {}).get("percent"))
            with tempfile.TemporaryDirectory() as home:
                flags = "--policy", "monitor"
                truth, _ = run_paced(Path(home), program, FIRMWARE_S, cpus, seed, flags, cap_w)
                firmware.append(truth.slowdown)
        over = sum(watts > (1 + TOLERANCE) * cap_w for watts in means_w)
        figures = own, claimed, firmware, [best_live_percent(parts, cap_w)]
        print_row(program, f"{cap_w} W", *map(spread, figures), f"{over} of {len(means_w)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["programs", "family", "nodes", "live"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=180, help="of the job, with no cap")
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--programs", nargs="+", choices=LIVE_PROGRAMS, default=list(LIVE_PROGRAMS))
    arguments = parser.parse_args()
    with threadpool_limits(1):
        if arguments.part == "programs":
            simulated_programs(arguments.runs, arguments.seconds)
        elif arguments.part == "family":
            family(arguments.runs, arguments.seconds)
        elif arguments.part == "nodes":
            many_nodes(arguments.runs, arguments.seconds, arguments.nodes)
        else:
            live(arguments.runs, arguments.seconds, arguments.programs)


if __name__ == "__main__":
    main()
