"""What `hpctune run` costs a job, beside bare runs and py-spy, in alternation.

Usage: python benchmarks/overhead.py [PART...]

The parts are ranks, follower, noise, lammps, python, delay and switch, and if named, endurance and
interruptions. The last rewrites interruptions.json, which the simulation of many nodes replays.

The node is a tree of plain files whose counters move, so the tuner decides and writes as it would on
hardware, while the program's speed stays its own.
"""

import argparse
import contextlib
import ctypes
import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.hardware.roots import cpu_model
from hpctune.model.plan import SLOT_S
from hpctune.store.records import NodeRecord
from tests.support import fake_node
from tests.support.jobs import MELT, records
from tests.support.slurm import MPI_ENVIRONMENT

LIBC = ctypes.CDLL(None)
PR_SET_CHILD_SUBREAPER = 36
INTERRUPTIONS = Path(__file__).resolve().with_name("interruptions.json")
GCC = "gcc", "-O2", "-falign-functions=64"  # calls beside a tight loop cannot be counted, and so not tuned
METER_TICK_S = 0.1  # the thread that moves the counters takes time from the job too
RECORDING_GRID_S = 30.0  # A settled node's beats and flushes repeat with this period.
CORES = len(os.sched_getaffinity(0))
NUMPY_PROGRAM = """
import time, numpy
def smooth(grid):
    for _ in range(40):
        grid[1:-1] = 0.5 * (grid[2:] + grid[:-2])
def multiply(matrix):
    for _ in range(40):
        matrix @ matrix
grid, matrix = numpy.ones(3_000_000), numpy.ones((500, 500))
while time.process_time() < 60:
    smooth(grid), multiply(matrix)
print("own", time.process_time())
"""
SLEEPY_RANK = """
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
__attribute__((noipa)) void step(void) { for (volatile long n = 0; n < 20000000; n++); }
__attribute__((noipa)) void solve(time_t end, int pause_us) {
  while (time(0) < end) step(), pause_us && usleep(pause_us); }
int main(int argc, char **argv) {
  solve(time(0) + atoi(argv[1]), atoi(getenv("SLURM_PROCID")) ? 40000 * atoi(getenv("SLURM_NTASKS")) : 0); }
"""
TWO_REGIONS = r"""
#include <stdio.h>
#include <time.h>
static double now(void) {
  struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec * 1e-9; }
#define REGION(name) __attribute__((noipa)) void name(void) { \
  for (volatile long step = 0; step < STEPS; step++); printf(#name " %.6f\n", now()); }
#define STEPS 300000000
REGION(first) REGION(second)
int main(void) { for (double end = now() + 30; now() < end;) first(), second(); }
"""


def show(title: str, text: str) -> None:
    print(f"{title:<58}{text}", flush=True)


def interval(values: list[float], unit: str) -> str:
    margin = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{statistics.fmean(values):.2f} ± {margin:.2f} {unit}"


def helpers() -> dict[int, str]:
    found, pending = {}, [os.getpid()]
    while pending:
        for task in Path(f"/proc/{pending.pop()}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in map(int, task.read_text().split()):
                    pending.append(child)
                    name = Path(f"/proc/{child}/comm").read_text().strip()
                    if (
                        name.startswith("hpctune")
                        or b"hpctune-main" in Path(f"/proc/{child}/cmdline").read_bytes()
                    ):
                        found[child] = name.removeprefix("hpctune-").replace("python", "wrapper")
    return found


def cpu_s(pid: int) -> float:
    """The process's CPU clock also counts its threads that have ended, which /proc no longer lists."""
    clock = ctypes.c_int()
    if error := LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def wake_ups(pid: int) -> int:
    return sum(int(task.read_text().split()[2]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def pss_mb(pid: int) -> float:
    return int(re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024


def usage(job: subprocess.Popen, after_s: float, every_s: float) -> Iterator[tuple[float, dict, dict]]:
    """Time, and CPU seconds and memory of hpctune's processes by name, while all of them live."""
    time.sleep(after_s)
    processes = helpers()
    with contextlib.suppress(OSError, TypeError):
        while job.poll() is None and processes:
            spent, memory = defaultdict(float), defaultdict(float)
            for pid, name in processes.items():
                spent[name] += cpu_s(pid)
                memory[name] += pss_mb(pid) if every_s > 1 else 0
            if Path(f"/proc/{max(processes)}").exists() and all(spent.values()):
                yield time.monotonic(), spent, memory
            time.sleep(every_s)


def tree_cpu_s() -> float:
    """Of every descendant that has ended, orphans included."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def start(command: str, **options: object) -> subprocess.Popen:
    return subprocess.Popen(
        ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, **options
    )


def tuning_of(record: NodeRecord) -> str:
    """The cost of a run that had nothing to tune would flatter."""
    assert record.account.compared, "the job was not tuned"
    return f"{sum(region.windows for region in record.regions)} windows"


def lammps(rounds: int, steps: int) -> None:
    """Bare, monitor, monitor, bare and so on, so that a drift of the host favours neither."""
    program = f"bash -c 'lmp -in {MELT} -var steps {steps} -log none; times'"
    tools = {"bare": "", "monitor": "hpctune run --out r --policy monitor --"}
    wall, own = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for name in list(tools)[:: 1 if number % 2 else -1]:
            before_s, began_s = tree_cpu_s(), time.monotonic()
            output = start(
                f"mpirun --oversubscribe --bind-to core -n {CORES} {tools[name]} {program}"
            ).communicate()[0]
            wall[name].append(time.monotonic() - began_s)
            job_s = sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", output))
            own[name].append(tree_cpu_s() - before_s - job_s)
    show(f"LAMMPS on all {CORES} cores, bare", interval(wall["bare"], "s"))
    pairs = zip(wall["monitor"], wall["bare"], strict=True)
    show("  monitor: wall time over bare", interval([100 * (a / b - 1) for a, b in pairs], "%"))
    own_s = [a - b for a, b in zip(own["monitor"], own["bare"], strict=True)]
    show("  its own CPU time", interval(own_s, "s"))
    show("  that, against the job's time", f"{100 * sum(own_s) / sum(wall['bare']):.2f}%")


def python(rounds: int) -> None:
    Path("program.py").write_text(NUMPY_PROGRAM)
    tools = {
        "hpctune": "hpctune run --out r --",
        "py-spy --native": "py-spy record --native -r 50 -f raw -o spy --",
    }
    own = defaultdict(list)
    for _ in range(max(1, rounds // 2)):
        for name, tool in tools.items():
            before_s = tree_cpu_s()
            output = start(f"OPENBLAS_NUM_THREADS=1 {tool} {sys.executable} program.py").communicate()[0]
            own[name].append(tree_cpu_s() - before_s - float(re.search(r"own ([\d.]+)", output)[1]))
    for name, values in own.items():
        show(f"60 s of numpy, own CPU time of {name}", f"{statistics.fmean(values):.2f} s")


def delay(rounds: int) -> None:
    for seconds in 0, 3:
        delays = defaultdict(list)
        for _ in range(rounds):
            for tool in "", "hpctune run --out r --":
                began_s = time.time()
                output = start(
                    f"exec {tool} sh -c 'date +%s.%N; sleep {seconds}; date +%s.%N'"
                ).communicate()[0]
                first_s, last_s = map(float, output.split())
                delays[tool].append((first_s - began_s, time.time() - last_s))
        bare, wrapped = ([statistics.median(v) for v in zip(*each, strict=True)] for each in delays.values())
        show(
            f"Delay before and after a {seconds} s program",
            f"{wrapped[0] - bare[0]:.3f} s, {wrapped[1] - bare[1]:.3f} s",
        )


def switch(node: fake_node.FakeNode) -> None:
    """The program prints the time just before it changes region. A thread waits for the knob's write."""
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", "two"], input=TWO_REGIONS, text=True, check=True)
    written_s = []
    watch = LIBC.inotify_init()
    LIBC.inotify_add_watch(watch, bytes(node.path(f"{fake_node.UNCORE}/package_00_die_00/max_freq_khz")), 2)

    def listen() -> None:
        while os.read(watch, 4096):
            written_s.append(time.monotonic())

    threading.Thread(target=listen, daemon=True).start()
    regions = [
        {"path": ["main", name], "uncore_mhz": mhz} for name, mhz in (("first", 1500), ("second", 2000))
    ]
    Path("model.json").write_text(json.dumps({"regions": regions}))
    jobs = [start("exec yes >/dev/null") for _ in range(CORES - 1)]
    output = start("hpctune run --out r --policy static --tuning-model model.json -- ./two").communicate()[0]
    for job in jobs:
        job.kill()
        job.wait()
    entered_s = [float(line.split()[1]) for line in output.splitlines()][12:-1]
    lags_ms = [1e3 * min((w - e for w in written_s if w > e), default=9) for e in entered_s]
    high_ms = statistics.quantiles(lags_ms, n=20)[-1]
    show(
        "From entering a region to the write, all cores busy",
        f"median {statistics.median(lags_ms):.2f} ms, 95% {high_ms:.2f} ms",
    )


def start_ranks(count: int, seconds: float) -> subprocess.Popen:
    """More ranks than cores, so all but the first, which is observed, are mostly asleep."""
    subprocess.run([*GCC, "-xc", "-", "-o", "rank"], input=SLEEPY_RANK, text=True, check=True)
    limits = "ulimit -n 1024 -l 8192; " + ("setpriv --bounding-set -ipc_lock" if os.geteuid() == 0 else "")
    slurm = f"SLURM_JOB_ID={count} SLURM_STEP_ID=0 SLURM_NNODES=1 SLURM_NTASKS={count}"
    rank = f"{slurm} SLURM_PROCID=$n SLURM_LOCALID=$n hpctune run --out r{count} -- ./rank {seconds}"
    return start(f"{limits} bash -c 'for n in $(seq 0 {count - 1}); do {rank} & sleep 0.02; done; wait'")


def ranks(counts: list[int], age_s: float, seconds: float) -> None:
    for count in counts:
        job = start_ranks(count, age_s + seconds + 10)
        time.sleep(age_s)
        processes = helpers()
        first = {pid: (cpu_s(pid), wake_ups(pid)) for pid in processes}
        memory_mb = sum(map(pss_mb, processes))
        time.sleep(seconds)
        shares = defaultdict(float)
        for pid, name in processes.items():
            shares[name] += 100 * (cpu_s(pid) - first[pid][0]) / seconds
        wakes_hz = sum(wake_ups(pid) - first[pid][1] for pid in processes) / seconds
        job.communicate()
        (record,) = records(Path(f"r{count}"))
        show(f"{len(record.ranks)} ranks, {len(record.observed_ranks)} sampled", tuning_of(record))
        show("  memory (PSS)", f"{memory_mb:.0f} MB")
        show(
            f"  CPU time in the first {age_s:.0f} s", f"{sum(spent_s for spent_s, _ in first.values()):.2f} s"
        )
        parts = ", ".join(f"{name} {share:.2f}" for name, share in shares.items() if share > 0.005)
        show("  from then on", f"{sum(shares.values()):.2f}% of a core ({parts}), {wakes_hz:.0f} wake-ups/s")
        tree_cpu_s()


def interruptions(age_s: float, seconds: float) -> None:
    """Records the CPU time that all of hpctune takes in each slot of a settled, tuned job.

    That is the most that a rank can be kept waiting by it. Unlike the waits in `noise`, it leaves out the
    machine's other load. Each slot is centred on a multiple of SLOT_S, where beats and switches fall.
    """
    seconds = RECORDING_GRID_S * math.ceil(seconds / RECORDING_GRID_S)
    first_unix_s = RECORDING_GRID_S * math.ceil((time.time() + age_s + 2) / RECORDING_GRID_S)
    job = start_ranks(2, first_unix_s - time.time() + seconds + 5)
    time.sleep(age_s)
    processes = helpers()
    totals_s = []
    for slot in range(round(seconds / SLOT_S) + 1):
        time.sleep(max(0.0, first_unix_s + (slot - 0.5) * SLOT_S - time.time()))
        totals_s.append(sum(map(cpu_s, processes)))
    job.communicate()
    lengths_ms = np.round(1000 * np.diff(totals_s), 2)
    recording = {
        "cpu_model": cpu_model(),
        "age_s": age_s,
        "seconds": seconds,
        "interruptions": [[round(slot * SLOT_S, 1), ms] for slot, ms in enumerate(lengths_ms) if ms],
    }
    show(f"A job after its first {age_s:.0f} s", tuning_of(*records(Path("r2"))))
    INTERRUPTIONS.write_text(json.dumps(recording) + "\n")
    lengths_ms = lengths_ms[lengths_ms > 0]
    show("  hpctune's share of a core", f"{lengths_ms.sum() / seconds / 10:.2f}%")
    show(
        f"  {len(lengths_ms) / seconds:.1f} slots a second are interrupted",
        f"median {np.median(lengths_ms):.2f} ms, longest {lengths_ms.max():.2f} ms",
    )


def follower(count: int = 200) -> None:
    """Ranks follow only a wrapper with the same launcher and the same command line."""
    slurm = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_NNODES=1 SLURM_NTASKS=2"
    job = "sh -c '[ $SLURM_PROCID != 0 ] || read line'"
    wrapped = "hpctune run --out f --observe 1 --"

    def start_rank(rank: int, tool: str) -> subprocess.Popen:
        variables = f"{slurm} SLURM_PROCID={rank} SLURM_LOCALID={rank}"
        return start(f"{variables} exec {tool} {job}", stdin=subprocess.PIPE)

    leader, spent_s = start_rank(0, wrapped), []
    time.sleep(2)
    for tool in "", wrapped:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        for rank in range(1, count + 1):
            start_rank(rank, tool).communicate()
        spent_s.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2]))
    leader.communicate()
    show("CPU time to start one unobserved rank", f"{1000 * (spent_s[1] - spent_s[0]) / count:.1f} ms")


def noise(rounds: int, seconds: float) -> None:
    """One rank on each core times every 1 ms of work. The first minute is left out."""
    subprocess.run([*GCC, Path(__file__).with_name("quanta.c"), "-o", "quanta"], check=True)
    found = defaultdict(list)
    for number in range(rounds):
        for name, tool in [("bare", ""), ("hpctune", "hpctune run --out q --")][:: 1 if number % 2 else -1]:
            skipped_s = 60 if tool else 2
            Path("rank").write_text(
                f"exec {tool} ./quanta {seconds + skipped_s} >quanta.$OMPI_COMM_WORLD_RANK"
            )
            start(f"mpirun --oversubscribe --bind-to core -n {CORES} sh rank").communicate()
            tree_cpu_s()
            tables = [np.loadtxt(f"quanta.{rank}") for rank in range(CORES)]
            found[name].append([rows[rows[:, 0] > rows[0, 0] + skipped_s] for rows in tables])
    show("Fixed work quanta", tuning_of(*records(Path("q"))))
    for name, runs in found.items():
        waits_s = np.concatenate([rows[rows[:, 2] > 0, 2] for run in runs for rows in run])
        queued = [[100 * rows[:, 2].sum() / seconds for rows in run] for run in runs]
        extra = [max(100 * (1 - np.median(rows[:, 1]) / rows[:, 1].mean()) for rows in run) for run in runs]
        show(f"{name}: time that the worst-hit rank was kept waiting", interval(list(map(max, queued)), "%"))
        show("  all ranks' together", interval(list(map(sum, queued)), "%"))
        show("  its time over the median quantum, the host's noise too", interval(extra, "%"))
        median_ms, high_ms = 1000 * np.quantile(waits_s, [0.5, 0.99])
        show(
            f"  {len(waits_s) / seconds / rounds:.0f} interruptions a second on the node",
            f"median {median_ms:.2f} ms, 99% under {high_ms:.2f}, {np.mean(waits_s < 0.001):.1%} under 1",
        )
        show("  modelled: 4,096 such nodes, steps of 10 ms", f"{many_nodes_percent(runs):.2f}% slower")


def many_nodes_percent(runs: list[list[np.ndarray]], nodes: int = 4096, step_s: float = 0.01) -> float:
    """Each stretch of 5 s, from one multiple of the wall clock to the next, stands for another node.

    At each step the job waits for the worst of them. There are far fewer stretches than nodes, so whatever
    is not aligned to the clock counts for too little here: see the simulator for that part.
    """
    offset_s, steps, stretches = time.time() - time.monotonic(), round(5 / step_s), []
    for rows in (rows for run in runs for rows in run):
        step = ((rows[:, 0] - rows[:, 1] + offset_s) / step_s).astype(int)
        waits_s = np.bincount(step - step[0] // steps * steps, rows[:, 2])
        stretches += list(waits_s[steps : len(waits_s) // steps * steps].reshape(-1, steps))
    return 100 * np.max(stretches[: nodes * CORES], axis=0).mean() / step_s


def endurance(minutes: float) -> None:
    """The program mostly sleeps, and is sampled at a rate that makes up for it."""
    source = """#include <unistd.h>
    __attribute__((noipa)) void step(void) { for (volatile int n = 0; n < 2e6; n++); }
    int main(void) { for (;; usleep(50000)) step(); }"""
    subprocess.run([*GCC, "-xc", "-", "-o", "slow"], input=source, text=True, check=True)
    job = start(f"exec timeout {minutes}m hpctune run --out long --sample-rate 1000 -- ./slow")
    seen = list(usage(job, 60, 30))
    job.communicate()
    for moment_s, _, memory in seen[0], seen[len(seen) // 2], seen[-1]:
        agent_mb, minute = memory.pop("agent"), (moment_s - seen[0][0]) / 60 + 1
        show(
            f"One rank, minute {minute:.0f}",
            f"rank {sum(memory.values()):.1f} MB, agent {agent_mb:.1f} MB",
        )
    files = [path for path in Path("long").rglob("*") if path.is_file()]
    size_mb = sum(path.stat().st_size for path in files) / 1e6
    show(
        "  run folder",
        f"{size_mb * 60 / minutes:.2f} MB an hour, {len(files)} files",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "parts", nargs="*", default=["ranks", "follower", "noise", "lammps", "python", "delay", "switch"]
    )
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 32, 128, 256])
    parser.add_argument(
        "--age", type=float, default=60, help="from which a job counts as settled, in seconds"
    )
    parser.add_argument("--seconds", type=float, default=60, help="of a settled job")
    parser.add_argument("--steps", type=int, default=12000, help="of LAMMPS")
    parser.add_argument("--minutes", type=float, default=60, help="of the endurance run")
    options = parser.parse_args()
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        node = fake_node.small(Path(folder, "node"), cpus=max(*options.ranks, os.cpu_count()))
        os.environ |= (
            node.environ | MPI_ENVIRONMENT | {"XDG_STATE_HOME": folder, "HPCTUNE_RESTART": "discard"}
        )
        parts = {
            "switch": lambda: switch(node),
            "ranks": lambda: ranks(options.ranks, options.age, options.seconds),
            "interruptions": lambda: interruptions(options.age, options.seconds),
            "follower": follower,
            "noise": lambda: noise(options.rounds, options.seconds),
            "lammps": lambda: lammps(options.rounds, options.steps),
            "endurance": lambda: endurance(options.minutes),
        }
        parts |= {part.__name__: lambda part=part: part(options.rounds) for part in (python, delay)}
        with node.powered(METER_TICK_S):
            for name in options.parts:
                parts[name]()
                tree_cpu_s()  # reaps the orphans, or the next part would take them for its own


if __name__ == "__main__":
    main()
