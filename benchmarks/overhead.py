"""What `hpctune run` costs a job, beside bare runs, `perf record` and py-spy, in alternation.

Usage: python benchmarks/overhead.py [lammps] [python] [delay] [switch] [ranks] [agent] [endurance]

The node is a tree of plain files whose counters move, so the tuner decides and writes as it would on
hardware, while the program's speed stays its own.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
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

from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.config.run_options import RunOptions
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Meeting
from hpctune.rank import agent_link as link
from hpctune.rank.observer import PROFILE_S, RANKS_AT_FULL_PACE, WINDOW_S
from hpctune.slurm.placement import Placement
from tests.support import fake_node
from tests.support.jobs import MELT, records
from tests.support.slurm import MPI_ENVIRONMENT

PR_SET_CHILD_SUBREAPER = 36
RATE_HZ = 50
RANKS = 128
WARM_S = 25.0  # by then the sampling rate has settled, and the tuner fits less often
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
while time.process_time() < 30:
    smooth(grid), multiply(matrix)
print("own", time.process_time())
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
                    if (name := Path(f"/proc/{child}/comm").read_text().strip()).startswith("hpctune"):
                        found[child] = name
    return found


def cpu_s(pid: int) -> float:
    return (
        sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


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


def lammps(rounds: int) -> None:
    program = f"bash -c 'lmp -in {MELT} -var steps 4000 -log none; times'"
    perf = f"perf record -q -F {RATE_HZ} -e task-clock:u --call-graph dwarf -o perf.$OMPI_COMM_WORLD_RANK --"
    tools = {
        "bare": "",
        "hpctune": "hpctune run --out r --",
        "ptrace": "hpctune run --out r --sampler ptrace --",
    }
    tools["perf"] = perf
    wall, own, steady = defaultdict(list), defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for name in list(tools)[:: 1 if number % 2 else -1]:
            Path("rank").write_text(f"exec {tools[name]} {program}\n")
            before_s, began_s = tree_cpu_s(), time.monotonic()
            job = start(f"mpirun --oversubscribe --bind-to core -n {CORES} sh rank")
            seen = list(usage(job, WARM_S, 1.0))[:-1]
            output = job.communicate()[0]
            wall[name].append(time.monotonic() - began_s)
            if name == "perf":
                start("for data in perf.?; do perf report -i $data --stdio; done").communicate()
            job_s = sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", output))
            own[name].append(tree_cpu_s() - before_s - job_s)
            if len(seen) > 1:
                spent_s = sum(seen[-1][1].values()) - sum(seen[0][1].values())
                steady[name].append(100 * spent_s / (CORES * (seen[-1][0] - seen[0][0])))
    show(f"LAMMPS on all {CORES} cores, bare", interval(wall["bare"], "s"))
    for name in list(tools)[1:]:
        pairs = zip(wall[name], wall["bare"], strict=True)
        show(
            f"  {name}: wall time over bare, whole run", interval([100 * (a / b - 1) for a, b in pairs], "%")
        )
        pairs = zip(own[name], own["bare"], strict=True)
        show(f"  {name}: its own CPU time, whole run", interval([a - b for a, b in pairs], "s"))
        if steady[name]:
            show(f"  {name}: share of the cores after {WARM_S:g} s", interval(steady[name], "%"))


def python(rounds: int) -> None:
    Path("program.py").write_text(NUMPY_PROGRAM)
    tools = {
        "hpctune": f"hpctune run --out r --sample-rate {RATE_HZ} --",
        "py-spy --native": f"py-spy record --native -r {RATE_HZ} -f raw -o spy --",
    }
    own = defaultdict(list)
    for _ in range(max(2, rounds // 3)):
        for name, tool in tools.items():
            before_s = tree_cpu_s()
            output = start(f"OPENBLAS_NUM_THREADS=1 {tool} {sys.executable} program.py").communicate()[0]
            own[name].append(tree_cpu_s() - before_s - float(re.search(r"own ([\d.]+)", output)[1]))
    for name, values in own.items():
        show(f"30 s of numpy, own CPU time of {name}", f"{statistics.fmean(values):.2f} s")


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
    libc, written_s = ctypes.CDLL(None), []
    watch = libc.inotify_init()
    libc.inotify_add_watch(watch, bytes(node.path(f"{fake_node.UNCORE}/package_00_die_00/max_freq_khz")), 2)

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


def ranks() -> None:
    """More ranks than cores, so each is mostly asleep."""
    source = """#include <unistd.h>
    int main(void) { for (int s = 0; s < 1000; s++) {
        for (volatile int n = 0; n < 2e5; n++); usleep(60000); } }"""
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", "rank"], input=source, text=True, check=True)
    slurm = f"SLURM_JOB_ID=1 SLURM_NNODES=1 SLURM_NTASKS={RANKS} SLURM_PROCID=$n SLURM_LOCALID=$n"
    limits = "ulimit -n 1024 -l 8192; " + ("setpriv --bounding-set -ipc_lock" if os.geteuid() == 0 else "")
    loop = (
        f"for n in $(seq 0 {RANKS - 1}); do {slurm} hpctune run --out many -- ./rank & sleep 0.1; done; wait"
    )
    job = start(f"{limits} bash -c '{loop}'")
    memory = next(usage(job, 45, 10))[2]
    job.communicate()
    (record,) = records(Path("many"))
    show(f"{len(record.ranks)} real ranks, sampled by {record.sampler}", f"notices: {record.notices}")
    agent_mb = memory.pop("hpctune-agent")
    show("  memory", f"{sum(memory.values()) / RANKS:.1f} MB a rank, agent {agent_mb:.0f} MB")


def agent() -> None:
    """The real agent, with the messages that 128 busy ranks would send: this machine cannot run them."""
    pace, stacks = RANKS / RANKS_AT_FULL_PACE, [(("main", "run", f"f{n}"), 0.1) for n in range(40)]
    cases = {"one endless region": (["run"], WINDOW_S * pace), "two regions of 200 ms": (["a", "b"], 0.2)}
    for title, (names, window_s) in cases.items():
        channels, due_s, chance = [], time.monotonic(), random.Random(0)
        for rank in range(RANKS):
            place = Placement(rank, RANKS, rank, RANKS, "node", 0, 1, None, names[0])
            channels.append(link.connect(Meeting(place)))
            channels[-1].queue(
                messages.Hello(due_s, place, ["app"], RunOptions(), os.fsencode(names[0]), "perf", [rank])
            )
            channels[-1].queue(messages.Program("build", "app"))
            channels[-1].queue(messages.InRegion(due_s, ("main", names[0])))
        marks = []
        for turn in range(round(50 / window_s)):
            began_s, due_s = due_s, due_s + window_s
            for channel in channels:
                channel.flush()
            time.sleep(max(0, due_s - time.monotonic()))
            region, following = (("main", names[(turn + step) % len(names)]) for step in (0, 1))
            for channel in channels:
                channel.queue(messages.Worked(region, "visit", began_s, due_s, chance.gauss(1, 0.02), 0))
                if following != region:
                    channel.queue(messages.InRegion(due_s, following))
                if turn % round(PROFILE_S * pace / window_s) == 0:
                    channel.queue(
                        messages.Sampled(stacks, [region], messages.Costs(turn * window_s, 0, 0, 0))
                    )
            if turn * window_s > 10:
                (pid,) = helpers()
                marks.append((time.monotonic(), cpu_s(pid)))
        share = 100 * (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
        show(f"Agent of {RANKS} stand-in ranks, {title}", f"{share:.2f}% of a core, {pss_mb(pid):.0f} MB")
        for channel in channels:
            channel.connection.close()
        tree_cpu_s()


def endurance(minutes: float) -> None:
    """The program mostly sleeps, and is sampled at a rate that makes up for it."""
    source = """#include <unistd.h>
    __attribute__((noipa)) void step(void) { for (volatile int n = 0; n < 2e6; n++); }
    int main(void) { for (;; usleep(50000)) step(); }"""
    subprocess.run(["gcc", "-O2", "-xc", "-", "-o", "slow"], input=source, text=True, check=True)
    job = start(f"exec timeout {minutes}m hpctune run --out long --sample-rate 1000 -- ./slow")
    seen = list(usage(job, 60, 30))
    job.communicate()
    for moment_s, _, memory in seen[0], seen[len(seen) // 2], seen[-1]:
        agent_mb, minute = memory.pop("hpctune-agent"), (moment_s - seen[0][0]) / 60 + 1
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
    parser.add_argument("parts", nargs="*", default=["lammps", "python", "delay", "switch", "ranks", "agent"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=60, help="of the endurance run")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        node = fake_node.small(Path(folder, "node"), cpus=max(RANKS, os.cpu_count()))
        os.environ |= (
            node.environ | MPI_ENVIRONMENT | {"XDG_STATE_HOME": folder, "HPCTUNE_RESTART": "discard"}
        )
        parts = {
            "switch": lambda: switch(node),
            "ranks": ranks,
            "agent": agent,
            "endurance": lambda: endurance(options.minutes),
        }
        parts |= {part.__name__: lambda part=part: part(options.rounds) for part in (lammps, python, delay)}
        with node.powered():
            for name in options.parts:
                parts[name]()
                tree_cpu_s()  # reaps the orphans, or the next part would take them for its own


if __name__ == "__main__":
    main()
