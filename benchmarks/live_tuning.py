"""Real MPI programs under `hpctune run`: the truth beside hpctune's claim. All energy here is simulated.

Usage: python benchmarks/live_tuning.py [PROGRAM...] [--runs 3] [--seconds S] [--results FILE]

Every run is a first run, and is appended to the results file as it ends. The runs that are there already
count towards --runs, so the same command goes on with a series that was interrupted. With no program, it
only sums the file up. lammps and gromacs need root and Slurm.
"""

import argparse
import contextlib
import json
import os
import queue
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import agreement
from hpctune.analysis.job import JobSummary, virtual_percentages
from hpctune.config.virtual_profile import Profile
from hpctune.simulation.node_model import UNMETERED_W
from hpctune.simulation.oracle import best_per_region
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import dense_surface
from hpctune.store.records import NodeRecord
from tests.support.jobs import MELT, as_json, compile_c, records, wrap
from tests.support.paced.runs import BOUND_PERCENT, PROGRAMS, Truth, ranks_of, run_paced
from tests.support.slurm import cluster

REAL_CODES = {
    "lammps": ("lmp", "-in", MELT, "-log", "none", "-var", "steps"),
    "gromacs": ("gmx_mpi", "-nobackup", "mdrun", "-ntomp", 1, "-notunepme", "-nsteps"),
}
PACED_S, REAL_CODE_S = 180.0, 300.0
TRIAL_STEPS_PER_S = 10  # A trial of so many steps for each second of the run finds the speed of a real code.
SRUN = "srun", "-N2", "--mpi=pmix"

Result = dict[str, Any]


class Series(NamedTuple):
    """Runs of one series differ only in their random numbers."""

    program: str
    seconds: float
    ranks: int


def own_account(nodes: list[NodeRecord]) -> tuple[float, float, float]:
    """The virtual nodes' saving and slowdown in percent, with hpctune's overhead added, and its share."""
    overhead = fmean(node.account.overhead_s / node.account.seconds for node in nodes)
    truth = Truth(*virtual_percentages(JobSummary(nodes).virtual), 0.0).with_overhead(100 * overhead)
    return truth.saving, truth.slowdown, overhead


def lost_s(first: np.ndarray, second: np.ndarray) -> float:
    """How much longer the job took for its ranks' delays, with the time that they waited for each other.

    The arguments are the two ranks' notes from mpi_meetings.c, a row for each start and end of a meeting.
    """
    assert len(first) == len(second), "the ranks did not make the same MPI calls"
    wall_s, taken_s = np.stack([first, second]).transpose(2, 0, 1)

    def job_s(clock_s: np.ndarray) -> float:
        """The ranks meet when the slower has done its work, and the meeting lasts as long as it stays."""
        spans_s = np.diff(clock_s)
        return spans_s[:, 1::2].max(axis=0).sum() + spans_s[:, ::2].min(axis=0).sum()

    return float(job_s(wall_s) - job_s(wall_s - taken_s))


def run_real_code(home: Path, series: Series) -> tuple[Truth, Result]:
    """One rank on each of two Slurm nodes with virtual hardware, which share this machine."""
    source, line = Path(__file__).with_name("mpi_meetings.c"), REAL_CODES[series.program]
    preload = f"LD_PRELOAD={compile_c(source, home, '-shared', '-fPIC', compiler='mpicc')}"
    with contextlib.chdir(home), cluster() as slurm, tempfile.TemporaryDirectory() as run_dir:
        if series.program == "gromacs":
            agreement.gromacs()
        environment = {"HPCTUNE_RUN_DIR": run_dir, "XDG_STATE_HOME": str(home / "state")}

        def launch(steps: int, *prefix: str) -> float:
            began_s = time.monotonic()
            result = slurm.run(*SRUN, *prefix, *line, steps, env=environment, timeout=None)
            assert result.returncode == 0, result.stderr
            return time.monotonic() - began_s

        trial_steps = round(TRIAL_STEPS_PER_S * series.seconds)
        steps = round(series.seconds * trial_steps / (launch(trial_steps + 1) - launch(1)))
        launch(steps, *wrap("out", "--virtual-node", "--power-offset", UNMETERED_W), "env", preload)

    nodes = records(home / "out")
    regions = [
        ModelledRegion("", (dense_surface(Profile("").memory_share(region.path)),), region.time_s)
        for region in nodes[0].regions
    ]
    own = JobSummary(nodes).virtual
    meetings = [np.fromfile(file).reshape(-1, 2) for file in sorted(home.glob("meetings-*"))]
    noted_s = fmean(notes[-1, 1] for notes in meetings)
    assert noted_s >= 0.5 * (own.time_s - own.untuned_time_s), "the ranks' notes miss the nodes' delays"
    untuned_s = own.time_s - lost_s(*meetings)
    untuned_j = untuned_s * (own.untuned_energy_j / own.untuned_time_s + own.unmetered_w)
    truth = Truth(
        saving=100 * (1 - (own.energy_j + own.unmetered_w * own.time_s) / untuned_j),
        slowdown=100 * (own.time_s / untuned_s - 1),
        best_saving=best_per_region(regions, BOUND_PERCENT).saving_percent,
    )
    return truth, as_json("report", home / "out")


def run_once(series: Series, seed: int, cpus: list[int], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(
            tempfile.mkdtemp(prefix=f"{series.program}-{seed}-", dir=options.keep or scratch)
        ).resolve()
        if series.program in REAL_CODES:
            clocks_alone, report = run_real_code(home, series)
        else:
            clocks_alone, report = run_paced(home, series.program, series.seconds, cpus, seed)
    result = series._asdict() | {
        "seed": seed,
        "truth": clocks_alone.with_overhead(report["overhead_percent"])._asdict(),
        "clocks_alone": clocks_alone._asdict(),
        "claim": {
            key: report[key]
            for key in ("saving", "slowdown", "overhead_percent", "own_cpu_percent", "verdict")
        },
    }
    with options.results.open("a") as file:
        file.write(json.dumps(result) + "\n")
    print(row(series, [result]), file=sys.stderr)


def run_all(runs: list[tuple[Series, int]], options: argparse.Namespace) -> None:
    """Programs of one rank run side by side, each on its own CPU and node."""
    cpus = sorted(os.sched_getaffinity(0))
    free_cpus: queue.SimpleQueue[int] = queue.SimpleQueue()
    for cpu in cpus:
        free_cpus.put(cpu)

    def run_on_a_free_cpu(run: tuple[Series, int]) -> None:
        cpu = free_cpus.get()
        try:
            run_once(*run, [cpu], options)
        finally:
            free_cpus.put(cpu)

    with ThreadPoolExecutor(len(cpus)) as pool:
        list(pool.map(run_on_a_free_cpu, [(series, seed) for series, seed in runs if series.ranks == 1]))
    for series, seed in runs:
        if series.ranks == 2:
            run_once(series, seed, cpus[:2], options)


def read_results(file: Path) -> dict[Series, list[Result]]:
    found: dict[Series, list[Result]] = {}
    for result in map(json.loads, file.read_text().splitlines() if file.exists() else []):
        found.setdefault(Series(*(result[name] for name in Series._fields)), []).append(result)
    return found


def spread(values: list[float], digits: int = 1) -> str:
    middle = f"{median(values):.{digits}f}%"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def row(series: Series, results: list[Result]) -> str:
    truths = [Truth(**result["truth"]) for result in results]
    cells = [
        f"{series.program}, {series.seconds:g} s, {'1 rank' if series.ranks == 1 else '2 ranks'}",
        f"{median(truth.best_saving for truth in truths):.1f}%",
        spread([100 * truth.saving / truth.best_saving for truth in truths], 0),
        f"{sum(truth.slowdown <= BOUND_PERCENT for truth in truths)} of {len(truths)}",
    ]
    for figure in "saving", "slowdown":
        pairs = [(result["truth"][figure], result["claim"][figure]) for result in results]
        cells.append(spread([true for true, _ in pairs]))
        if claims := [claim for _, claim in pairs if claim]:
            margin = median((claim["high"] - claim["low"]) / 2 for claim in claims)
            held = sum(claim["low"] <= true <= claim["high"] for true, claim in pairs if claim)
            cells += [f"{spread([c['percent'] for c in claims])} ±{margin:.1f}", f"{held} of {len(claims)}"]
        else:
            cells += ["not measured", ""]
    cells.append(spread([result["claim"]["overhead_percent"] for result in results]))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    names = [*PROGRAMS, *REAL_CODES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(names))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, help=f"{PACED_S:g}, or {REAL_CODE_S:g} for a real code")
    parser.add_argument(
        "--ranks", type=int, choices=[1, 2], default=1, help="of a program that needs only one"
    )
    parser.add_argument("--results", type=Path, default=Path("live-tuning.jsonl"))
    parser.add_argument("--keep", type=Path, help="an existing folder to keep the runs in")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(names):
        parser.error(f"there is no program {min(unknown)}: choose from {', '.join(names)}")
    options.results = options.results.resolve()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    wanted = [
        Series(name, options.seconds or REAL_CODE_S, 2)
        if name in REAL_CODES
        else Series(name, options.seconds or PACED_S, max(options.ranks, ranks_of(name)))
        for name in options.programs
    ]
    done = {(series, run["seed"]) for series, runs in read_results(options.results).items() for run in runs}
    runs = [(series, seed) for seed in range(options.runs) for series in wanted]
    run_all([run for run in runs if run not in done], options)

    print(
        "| Program | Best | Share of the best | In bound | Saved | Claimed | Interval held "
        "| Slower | Claimed | Interval held | Overhead |\n" + "|---" * 11 + "|"
    )
    for series, results in read_results(options.results).items():
        print(row(series, results))


if __name__ == "__main__":
    main()
