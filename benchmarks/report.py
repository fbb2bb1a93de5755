"""Time and memory of `hpctune report` on a synthetic run of 1,000 nodes.

    python benchmarks/report.py [NODES]

Each node has 128 ranks, 500 stacks 15 calls deep, 8 regions with full maps, and ten minutes of power.
Each time is also given against a bare `json.loads` of the same records.
"""

import json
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
from hpctune.model.settings import Setting
from hpctune.store.records import StackRecord
from hpctune.store.run_folder.writer import RunWriter
from tests.support.runs import node_data

RANKS = 128


def write_run(folder: Path, nodes: int) -> None:
    chance = random.Random(0)
    turn = [(("main", "Solver::run", f"Solver::stage_{n}"), 7.5, 150.0 + 10 * n) for n in range(8)]
    record, power, timeline = node_data(turns=10, turn=turn, noise_w=3)
    cells = [
        Cell(Setting(c, u), 5, 100.0, 1.0) for c in range(1200, 2500, 100) for u in range(1200, 2500, 200)
    ]
    outcome = replace(
        record.outcome, maps=[replace(m, cells=cells) for m in record.outcome.maps], nodes_pooled=nodes
    )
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


def main(nodes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        write_run(folder, nodes)
        began_s = time.perf_counter()
        size = sum(
            len(data) for path in (folder / "nodes").iterdir() if json.loads(data := path.read_bytes())
        )
        parse_s = time.perf_counter() - began_s
        print(f"{nodes} nodes, {size / 1e6:.0f} MB of records; json.loads alone takes {parse_s:.1f} s")
        for options in [], ["--json"], ["--html", f"{scratch}/page.html"]:
            began_s = time.perf_counter()
            command = [sys.executable, "-m", "hpctune", "report", folder, *options]
            child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            took_s = time.perf_counter() - began_s
            if status:
                sys.exit("the report failed")
            print(
                f"report {''.join(options[:1]):6} {took_s:4.1f} s ({took_s / parse_s:.1f} times that), "
                f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
