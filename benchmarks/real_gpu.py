"""Runs the PyTorch and JAX examples on a real NVIDIA GPU under `--policy monitor`, which changes no clock.

It checks the energy against NVML's counter, read by this process, and the steps against the printed ones.

    python benchmarks/real_gpu.py PYTHON_WITH_TORCH_AND_JAX FOLDER [--runs 3] [--seconds 40]
"""

import argparse
import re
import statistics
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pynvml

from hpctune.store.run_folder.reader import open_run

EXAMPLES = Path(__file__).parents[1] / "examples"
COLUMNS = (
    "Energy against NVML's",
    "Steps counted",
    "Steps a second against the program's",
    "Loop slower than bare",
)


def commands(python: str, seconds: float) -> dict[str, list[str]]:
    """The numbers of steps take about `seconds` on an H100."""
    train = [f"{EXAMPLES}/pytorch/train.py", "--width=256", "--image-size=64", "--batch=128", "--workers=4"]
    train.append(f"--steps={10 * round(2.4 * seconds)}")
    fit = [f"{EXAMPLES}/jax/fit.py", "--width=8192", "--batch=8192", f"--steps={10 * round(4 * seconds)}"]
    return {
        "PyTorch": [python, *train],
        "PyTorch under `torchrun`": [python, "-m", "torch.distributed.run", "--standalone", *train],
        "JAX": [python, *fit],
    }


def log_counter(readings: list[tuple[float, float]]) -> None:
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    while True:
        readings.append((time.time(), pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000))
        time.sleep(0.1)


def own_count(command: list[str]) -> tuple[int, float]:
    """The last step that the program printed, and its steps a second by the times of those lines."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        steps = [
            (time.time(), int(m[1])) for line in job.stdout or () if (m := re.match(r"step (\d+)", line))
        ]
    (first_s, first), (last_s, last) = steps[0], steps[-1]
    return last, (last - first) / (last_s - first_s)


def measure(command: list[str], folder: Path, readings: list[tuple[float, float]]) -> list[float]:
    _, bare_rate = own_count(command)
    steps, rate = own_count(["hpctune", "run", "--policy", "monitor", "--out", str(folder), "--", *command])
    time.sleep(0.3)
    (record,) = open_run(folder).records()
    span = record.started_unix_s, record.started_unix_s + record.runtime_s
    start_j, end_j = np.interp(span, *np.array(readings).T)
    loop = max(record.regions, key=lambda region: region.work_s)
    energy = (record.energy_j or 0.0) / (end_j - start_j) - 1
    return [
        energy,
        record.work_totals.get("step", 0) / steps,
        loop.work / loop.work_s / rate - 1,
        bare_rate / rate - 1,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40)
    arguments = parser.parse_args()
    readings: list[tuple[float, float]] = []
    threading.Thread(target=log_counter, args=(readings,), daemon=True).start()
    print("| Job |", " | ".join(COLUMNS), "|\n|---|" + "--:|" * len(COLUMNS))
    for job, (name, command) in enumerate(commands(arguments.python, arguments.seconds).items()):
        runs = [
            measure(command, arguments.folder / f"{job}-{run}", readings) for run in range(arguments.runs)
        ]
        columns = zip(*runs, strict=True)
        cells = [f"{statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in columns]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
