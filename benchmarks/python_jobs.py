"""Unmodified Python jobs on the virtual node: what is saved, what is covered, and what watching them costs.

python benchmarks/python_jobs.py saving [--runs 3] [--seconds 180]
python benchmarks/python_jobs.py cost   [--runs 3] [--seconds 60] [--python PYTHON_WITH_TORCH] [--py-spy PATH]

All energy is simulated, and every run is a first run. CPU times are measured.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.live_tuning import own_account, spread
from hpctune.config.virtual_profile import Profile
from hpctune.proc_stat import TICK_S, read_status
from hpctune.simulation.node_model import UNMETERED_W
from hpctune.simulation.oracle import best_fixed
from hpctune.simulation.scenario import ModelledRegion
from hpctune.simulation.surfaces import dense_surface, gpu_surface
from tests.support import gpus
from tests.support.jobs import EXAMPLES, descendants, records, wrap

BOUND_PERCENT = 5.0
# Each loop ends after so many seconds, which the first argument gives.
PURE = """
import sys, time
end = time.monotonic() + float(sys.argv[1])
for step in range(10**9):
    total = 0
    for number in range(300_000):
        total += number * number
    print("step", step, flush=True)
    if time.monotonic() > end:
        break
"""
GPU = """
import ctypes, sys, time
runtime, launches, microseconds = ctypes.CDLL(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
def train_memory_bound(end):
    for step in range(10**9):
        for _ in range(launches):
            runtime.cudaLaunchKernel(microseconds)
        runtime.cudaDeviceSynchronize()
        if time.monotonic() > end:
            break
train_memory_bound(time.monotonic() + float(sys.argv[1]))
"""


def start(folder, flags, command):
    environment = os.environ | {"XDG_STATE_HOME": str(folder / "state"), "OMP_NUM_THREADS": "1"}
    line = [*wrap(folder / "run", "--power-offset", UNMETERED_W, *flags), *map(str, command)]
    with (folder / "out").open("w") as output:
        return subprocess.Popen(line, stdout=output, stderr=subprocess.DEVNULL, env=environment)


def saving(scratch, options):
    pure, gpu = scratch / "pure.py", scratch / "gpu.py"
    pure.write_text(PURE)
    gpu.write_text(GPU)
    on_cpu, on_gpu = dense_surface(Profile("").memory_share(("pure.py",))), gpu_surface(1.0)
    gpu_line = gpu, options.seconds, gpus.build_program(scratch)[1]
    jobs = {
        "Pure Python": (on_cpu, ["--virtual-node"], (pure, options.seconds)),
        "Pure Python, `--progress`": (
            on_cpu,
            ["--virtual-node", "--progress", r"step (\d+)"],
            (pure, options.seconds),
        ),
        "GPU, 300 launches and one wait in each step of 0.1 s": (
            on_gpu,
            ["--virtual-gpu"],
            (*gpu_line, 300, 330),
        ),
    }
    print("| Loop | Best | Share of the best | Slower | Overhead |\n|---|---|---|---|---|")
    for name, (surface, flags, arguments) in jobs.items():
        best = best_fixed([ModelledRegion("", (surface,))], BOUND_PERCENT).saving_percent
        results = []
        for _ in range(options.runs):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            assert start(folder, flags, (sys.executable, *arguments)).wait() == 0
            saved, slower, overhead = own_account(records(folder / "run"))
            results.append((100 * saved / best, slower, 100 * overhead))
        shares, slowdowns, overheads = zip(*results, strict=True)
        print(
            f"| {name} | {best:.1f}% | {spread(shares, 0)} | {spread(slowdowns)} | {spread(overheads)} |",
            flush=True,
        )


def hpctune_cost(folder, command, seconds):
    """The CPU time of hpctune's own processes, and the share of the time after the first line in regions."""
    job, began_s = start(folder, ["--virtual-node"], command), time.monotonic()
    while not (folder / "out").stat().st_size and job.poll() is None:
        time.sleep(0.05)
    first_line_s = time.monotonic() - began_s
    time.sleep(max(0.0, seconds - first_line_s))
    helpers = descendants(job.pid)
    own = [job.pid, *(helpers[f"hpctune-{name}"] for name in ("watcher", "agent", "signals"))]
    cpu_s = TICK_S * sum(read_status(pid).cpu_ticks for pid in own)
    elapsed_s = time.monotonic() - began_s
    job.terminate()
    job.wait()
    (record,) = records(folder / "run")
    tuned_s = sum(region.time_s for region in record.regions if region.windows)
    return 100 * cpu_s / elapsed_s, 100 * min(1.0, tuned_s / (record.runtime_s - first_line_s))


def py_spy_cost(py_spy, command, seconds):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment) as job:
        try:
            time.sleep(0.5)
            line = [py_spy, "record", "--native", "-f", "raw", "-o", os.devnull, "-p", str(job.pid)]
            with subprocess.Popen(line, stdout=subprocess.DEVNULL) as spy:
                time.sleep(seconds)
                status = read_status(spy.pid)
                spy.send_signal(signal.SIGINT)
            assert status.state != b"Z", "py-spy failed"
            return 100 * TICK_S * status.cpu_ticks / seconds
        finally:
            job.kill()


def cost(scratch, options):
    (scratch / "pure.py").write_text(PURE)
    jobs = {"Pure Python": (sys.executable, scratch / "pure.py", 1e6)}
    if options.python:
        training = EXAMPLES / "pytorch/train.py", "--steps", 10**9, "--log-every", 1, "--eval-every", 100
        jobs["PyTorch on the CPU"] = options.python, *training
    print("| Job | In tuned regions, from its first step | hpctune | `py-spy --native` |\n|---|---|---|---|")
    for name, command in jobs.items():
        results = [
            (
                *hpctune_cost(Path(tempfile.mkdtemp(dir=scratch)), command, options.seconds),
                py_spy_cost(options.py_spy, command, options.seconds),
            )
            for _ in range(options.runs)
        ]
        own, covered, spy = zip(*results, strict=True)
        print(f"| {name} | {spread(covered, 0)} | {spread(own)} | {spread(spy)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["saving", "cost"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--python", help="one that has PyTorch")
    parser.add_argument("--py-spy", default=shutil.which("py-spy"))
    options = parser.parse_args()
    if options.part == "cost" and not options.py_spy:
        parser.error("install py-spy, or give its path with --py-spy")
    options.seconds = options.seconds or (180.0 if options.part == "saving" else 60.0)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        (saving if options.part == "saving" else cost)(Path(scratch), options)


if __name__ == "__main__":
    main()
