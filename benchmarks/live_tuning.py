"""`guarded` through `hpctune run`, on real programs and the virtual node. All energy here is simulated.

Usage: python benchmarks/live_tuning.py two-regions|steady [--seconds 180] [--runs 1]
       python benchmarks/live_tuning.py lammps [--seconds 180] [--runs 1]    (root and Slurm)
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.analysis.job import Job, virtual_percentages
from hpctune.config.virtual_profile import Profile
from hpctune.simulation.oracle import best_per_region
from hpctune.simulation.scenario import Region
from hpctune.simulation.surfaces import dense_surface
from hpctune.store.records import NodeRecord
from tests.support.jobs import EXAMPLES, MELT, compile_c, records, run, wrap
from tests.support.slurm import cluster

BOUND_PERCENT = 5
# The virtual node goes by a function's name. Arithmetic in both shuts out a shared host's memory traffic.
STEADY = """
#include <stdlib.h>
#define REGION(name) __attribute__((noipa)) unsigned long name(unsigned long state) { \\
  for (long step = 0; step < 110000000; step++) \\
    state ^= state << 13, state ^= state >> 7, state ^= state << 17; \\
  return state; }
REGION(compute_bound) REGION(memory_bound)
int main(int argc, char **argv) { for (long n = atol(argv[1]); n; n--) memory_bound(compute_bound(n)); }
"""


def describe(nodes: list[NodeRecord]) -> None:
    job = Job(nodes)
    regions = [
        Region(region.path[-1], (dense_surface(Profile("").memory_share(region.path)),), region.time_s)
        for region in nodes[0].regions
    ]
    best = best_per_region(regions, BOUND_PERCENT).saving_percent
    saving, slowdown = virtual_percentages(job.virtual)
    print(f"{job.runtime_s:.0f} s; best saving within the bound {best:.1f}%")
    print(f"  own account: saved {saving:.1f}% ({saving / best:.0%} of the best), slowdown {slowdown:.1f}%")
    for name, estimate in ("saving", nodes[0].outcome.saving), ("slowdown", nodes[0].outcome.slowdown):
        shown = (
            f"{estimate.percent:.1f}% ({estimate.low:.1f} to {estimate.high:.1f})"
            if estimate
            else "not measured"
        )
        print(f"  reported {name}: {shown}")
    print("  chosen:", {found.path[-1]: tuple(found.chosen) for found in nodes[0].outcome.maps}, flush=True)


def flags(seed: int) -> list[object]:
    return ["--virtual-node", "--restart", "discard", "--power-offset", 70, "--seed", seed]


def steady(folder: Path, seconds: float, runs: int) -> None:
    (folder / "steady.c").write_text(STEADY)
    two_regions(folder, seconds, runs, folder / "steady.c")


def two_regions(folder: Path, seconds: float, runs: int, source: Path = EXAMPLES / "c/two_regions.c") -> None:
    program, began_s = compile_c(source, folder), time.monotonic()
    run(program, 30, check=True)
    print(f"{seconds:.0f} s bare, by a trial of 30 rounds")
    rounds = round(30 * seconds / (time.monotonic() - began_s))
    for seed in range(runs):
        run(*wrap(folder / str(seed), *flags(seed)), program, rounds, check=True)
        describe(records(folder / str(seed)))


def lammps(folder: Path, seconds: float, runs: int) -> None:
    """Each tuned run lies between two untuned ones of a third of its length."""

    def melt(name: str, steps: int, *options: object) -> tuple[float, float]:
        command = "lmp", "-in", MELT, "-var", "steps", steps, "-log", "none"
        slurm.run(
            "srun", "-N2", "--mpi=pmix", *wrap(folder / name, *options), *command, timeout=None, check=True
        )
        nodes = records(folder / name)
        energy_j = sum(node.energy_j + node.power_offset_w * node.runtime_s for node in nodes)
        return max(node.runtime_s for node in nodes) / steps, energy_j / steps

    with cluster() as slurm:
        untuned = *flags(0), "--policy", "monitor"
        steps = round(seconds / melt("trial", 1000, *untuned)[0])
        before = melt("before", steps // 3, *untuned)
        for seed in range(runs):
            tuned, after = melt(str(seed), steps, *flags(seed)), melt("after", steps // 3, *untuned)
            describe(records(folder / str(seed)))
            for pair in before, after:
                saving, slowdown = 100 * (1 - tuned[1] / pair[1]), 100 * (tuned[0] / pair[0] - 1)
                print(f"  against an untuned run: saved {saving:.1f}%, slowdown {slowdown:.1f}%")
            before = after


def main() -> None:
    parts = {"two-regions": two_regions, "steady": steady, "lammps": lammps}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        parts[options.part](options.keep or Path(folder), options.seconds, options.runs)


if __name__ == "__main__":
    main()
