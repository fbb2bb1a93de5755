"""Records how long each step of a real code takes, on a quiet machine and on a loaded one.

Usage: python benchmarks/record_steps.py FOLDER [CODE...] [--seconds 120]

A step is what hpctune itself would count as a unit of work. The load is another process that, by turns of
some seconds, streams through memory, computes or sleeps. The simulator replays the files as its noise.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.agreement import CODES
from hpctune.regions.rank import RankTracker
from hpctune.sampling.sampler import Hit
from tests.support.jobs import MELT
from tests.support.sampled import SampledJob
from tests.support.slurm import MPI_ENVIRONMENT

# Conjugate gradients on a Poisson problem, solved again and again. It prints the end of each iteration.
SOLVER = """
import sys, time, numpy as np
def laplace(u):
    v = 4 * u
    v[1:] -= u[:-1]; v[:-1] -= u[1:]; v[:, 1:] -= u[:, :-1]; v[:, :-1] -= u[:, 1:]
    return v
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    r = np.random.default_rng(0).random((1000, 1000))
    x, p, size = np.zeros_like(r), r.copy(), (r * r).sum()
    for _ in range(300):
        q = laplace(p)
        step = size / (p * q).sum()
        x += step * p; r -= step * q
        size, before = (r * r).sum(), size
        p = r + size / before * p
        print(time.monotonic())
"""


def command(code: str) -> list[str]:
    """A run that outlasts any recording."""
    if code == "lmp":
        return ["lmp", "-in", str(MELT), "-var", "steps", "10000000", "-log", "none", "-screen", "none"]
    line = CODES[code]().split()
    if code == "pw.x":
        Path("al.in").write_text(Path("al.in").read_text().replace("12 12 12", "36 36 36"))
    return line + ["-nsteps", "10000000"] * (code == "gmx")


def step_ends_s(code: str, seconds: float) -> list[float]:
    if code == "python":
        return list(map(float, subprocess.check_output([sys.executable, "-c", SOLVER, str(seconds)]).split()))
    hits_s = defaultdict(list)
    with SampledJob("perf", ["sh", "-c", 'exec "$@" >output 2>&1', "sh", *command(code)], rate_hz=25) as job:
        rank, end_s = (
            RankTracker(job.sampler.probe_slots, 0.5, 400),
            time.monotonic() + seconds,
        )
        while time.monotonic() < end_s:
            for event in job.sampler.wait(rank.tracker.timeout_s(), ()):
                rank.feed(event)
                if isinstance(event, Hit) and not event.frames:
                    hits_s[event.address].append(event.time_s)
            if rank.lead:
                rank.tracker.review(time.monotonic(), has_instructions=False)
                job.sampler.arm(*rank.lead, rank.tracker.probes())
    return max(hits_s.values(), key=len)


def disturb() -> None:
    chance, block = random.Random(0), np.ones(16 << 20)
    while True:
        work = chance.choice([block.copy, lambda: sum(range(100_000)), lambda: time.sleep(0.05)])
        until_s = time.monotonic() + chance.expovariate(1 / 6)
        while time.monotonic() < until_s:
            work()


def record(code: str, is_loaded: bool, seconds: float) -> np.ndarray:
    load = multiprocessing.Process(target=disturb, daemon=True)
    if is_loaded:
        load.start()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        ends_s = step_ends_s(code, seconds)
    if is_loaded:
        load.kill()
    return np.diff(ends_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("codes", nargs="*", default=["lmp", "gmx", "pw.x", "python"])
    parser.add_argument("--seconds", type=float, default=120)
    given = parser.parse_args()
    os.environ |= MPI_ENVIRONMENT | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    given.folder.mkdir(exist_ok=True)
    for code in given.codes:
        for state in ("quiet", "loaded"):
            steps_s = record(code, state == "loaded", given.seconds)
            path = given.folder / f"{code.removesuffix('.x')}-{state}.npz"
            np.savez_compressed(path, steps_us=np.rint(steps_s * 1e6).astype(np.int32))
            print(f"{path.name}: {len(steps_s)} steps, median {1000 * np.median(steps_s):.1f} ms", flush=True)


if __name__ == "__main__":
    main()
