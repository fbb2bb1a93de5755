"""`guarded` through `hpctune run`, on real programs and the virtual node. All energy here is simulated.

Usage: python benchmarks/live_tuning.py tidy|jumping|drifting|unequal|unequal-apart... [--seconds 180]
       python benchmarks/live_tuning.py lammps|gromacs... [--seconds 300] [--runs 1]    (root and Slurm)

Each run after the first starts from what those before it learned.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import agreement
from hpctune.analysis.job import JobSummary, virtual_percentages
from hpctune.config.virtual_profile import Profile
from hpctune.simulation.oracle import best_per_region
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import dense_surface
from hpctune.store.records import NodeRecord
from tests.support.jobs import MELT, as_json, compile_c, records, run, wrap
from tests.support.slurm import cluster

BOUND_PERCENT = 5
FLAGS = "--virtual-node", "--power-offset", 70
PACES = "tidy", "jumping", "drifting", "unequal", "unequal-apart"
TRIAL_STEPS = 3000


def own_account(nodes: list[NodeRecord]) -> tuple[float, float, float]:
    """The virtual nodes' saving and slowdown in percent, with hpctune's overhead added, and its share."""
    saving, slowdown = virtual_percentages(JobSummary(nodes).virtual)
    overhead = fmean(node.account.overhead_s / node.account.seconds for node in nodes)
    return 100 - (100 - saving) / (1 - overhead), (100 + slowdown) / (1 - overhead) - 100, overhead


def describe(folder: Path) -> None:
    nodes, report = records(folder), as_json("report", folder)
    regions = [
        ModelledRegion("", (dense_surface(Profile("").memory_share(region.path)),), region.time_s)
        for region in nodes[0].regions
    ]
    best = best_per_region(regions, BOUND_PERCENT).saving_percent
    saving, slowdown, overhead = own_account(nodes)
    claim = JobSummary(nodes).saving
    shown = (
        f"{claim.energy.percent:.1f}% ({claim.energy.low:.1f} to {claim.energy.high:.1f})" if claim else ""
    )
    print(
        f"| {folder.name} | {best:.1f}% | {saving:.1f}% | {saving / best:.0%} | {slowdown:.1f}% | "
        f"{overhead:.1%} | {shown or 'not measured'} | {report['verdict']['action']} |",
        flush=True,
    )


def paced(kind: str, seconds: float, runs: int) -> None:
    """Where functions share cache lines with a tight loop, no probe can count their calls."""
    pace, _, apart = kind.partition("-")
    program = compile_c(
        Path(__file__).with_name("paces.c"), Path.cwd(), *["-falign-functions=64"] * bool(apart)
    )
    for number in range(1, runs + 1):
        folder = Path(f"{kind}-{number}")
        run(*wrap(folder, *FLAGS, "--case", kind), program, pace, seconds, check=True)
        describe(folder)


def real_code(code: str, seconds: float, runs: int) -> None:
    """One rank on each of two nodes, which share this machine."""
    if code == "gromacs":
        agreement.gromacs()
    line = {
        "lammps": ("lmp", "-in", MELT, "-log", "none", "-var", "steps"),
        "gromacs": ("gmx_mpi", "-nobackup", "mdrun", "-ntomp", 1, "-notunepme", "-nsteps"),
    }[code]
    with cluster() as slurm:

        def launch(steps: int, *prefix: str) -> float:
            began_s = time.monotonic()
            slurm.run("srun", "-N2", "--mpi=pmix", *prefix, *line, steps, timeout=None, check=True)
            return time.monotonic() - began_s

        steps = round(seconds * TRIAL_STEPS / (launch(TRIAL_STEPS + 1) - launch(1)))
        for number in range(1, runs + 1):
            launch(steps, *wrap(folder := Path(f"{code}-{number}"), *FLAGS))
            describe(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=[*PACES, "lammps", "gromacs"])
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    options = parser.parse_args()
    print("| run | best | saved | share | slowdown | of it overhead | reported saving | verdict |")
    print("|---|--:|--:|--:|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(options.keep or folder):
        os.environ["XDG_STATE_HOME"] = folder
        for part in options.parts:
            tune, usual_s = (paced, 180) if part in PACES else (real_code, 300)
            tune(part, options.seconds or usual_s, options.runs)


if __name__ == "__main__":
    main()
