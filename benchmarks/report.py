"""Time and memory of `hpctune report` and `phases` on synthetic runs of 1,000 nodes and of 48 hours.

    python benchmarks/report.py [NODES [HOURS]]

Each of the many nodes has 128 ranks, 500 stacks 15 calls deep, 8 regions with full maps, and ten minutes of
power. The long run has one node, whose 8 ranks each change region ten times a second.
"""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1]))

from hpctune.model.outcome import Cell
from hpctune.model.settings import OWN_SETTING, Setting
from hpctune.store.records import StackRecord
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import node_data

RANKS = 128


def write_run(folder: Path, nodes: int) -> None:
    chance = random.Random(0)
    turn = [(("main", "Solver::run", f"Solver::stage_{n}"), 7.5, 150.0 + 10 * n) for n in range(8)]
    record, power, timeline = node_data(turns=10, turn=turn, noise_w=3)
    cells = [
        Cell(Setting(core=c, uncore=u), 5, 100.0, 1.0)
        for c in range(1200, 2500, 100)
        for u in range(1200, 2500, 200)
    ]
    outcome = replace(record.outcome, maps=[replace(m, cells=cells) for m in record.outcome.maps])
    library = [f"numerics::Kernel<double, {n}>::apply" for n in range(400)]
    paths = [(*turn[n % 8][0], *chance.choices(library, k=12)) for n in range(5000)]
    for index in range(nodes):
        own = replace(
            record,
            node=f"n{index:04}",
            node_count=nodes,
            ranks=list(range(index * RANKS, (index + 1) * RANKS)),
            stacks=[StackRecord(path, chance.expovariate(1 / 150)) for path in chance.sample(paths, 500)],
            energy_j=record.energy_j * chance.gauss(1, 0.02),
            outcome=outcome,
        )
        RunWriter(folder, own).flush(own, power, timeline)


def write_long_run(folder: Path, hours: int) -> None:
    chance = random.Random(0)
    record = replace(node_data(ranks=range(8))[0], runtime_s=hours * 3600.0)
    regions = [region.path for region in record.regions]
    writer = RunWriter(folder, record)
    for start in range(0, hours * 36_000, 3000):
        ticks = [(start + n + 1) / 10 for n in range(3000)]
        power = [(tick, 0.1, domain.name, chance.gauss(90, 5)) for tick in ticks for domain in record.domains]
        timeline = [(tick, rank, chance.choice(regions), OWN_SETTING) for tick in ticks for rank in range(8)]
        writer.flush(record, power, timeline)


def time_commands(folder: Path, commands: list[list[str]]) -> None:
    for name, *options in commands:
        began_s = time.perf_counter()
        command = [sys.executable, "-m", "hpctune", name, folder, *options]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{name} failed")
        print(
            f"{name} {''.join(options[:1]):8} {time.perf_counter() - began_s:4.1f} s, "
            f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"
        )


def main(nodes: int = 1000, hours: int = 48) -> None:
    for write, size, unit in (write_run, nodes, "nodes"), (write_long_run, hours, "hours"):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            # In a process of its own: a child's peak memory starts from its parent's.
            writing = multiprocessing.Process(target=write, args=(folder, size))
            writing.start()
            writing.join()
            print(f"{size} {unit}, {sum(path.stat().st_size for path in folder.glob('*/*')) / 1e6:.0f} MB")
            commands = [["report"], ["report", "--json"], ["report", "--html", f"{folder}.html"]]
            if unit == "hours":
                commands += [["phases"], ["phases", "--json"], ["phases", "--export", f"{folder}.csv"]]
            time_commands(folder, commands)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
