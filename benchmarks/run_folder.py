"""What the run folder's writer costs a node: CPU time, memory and bytes, over one modelled hour.

    python benchmarks/run_folder.py [FOLDER]

The rows come as fast as they can be stored, in the agent's batches of five seconds. Each rank changes
region ten times a second, and each record holds 300 stacks. FOLDER picks the file system.
"""

import multiprocessing
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from hpctune.model.settings import Setting
from hpctune.store.records import Domain, NodeRecord, StackRecord
from hpctune.store.run_folder.writer import RunWriter

HOUR_S, FLUSH_S, RATE_HZ = 3600, 5, 10
NODES = ((1, 2), (128, 4), (128, 13))  # ranks and domains


def measure(parent: str | None, ranks: int, domain_count: int) -> None:
    chance = random.Random(0)
    regions = [("main", "solver::run", f"solver::step_{n}") for n in range(8)]
    settings = [
        Setting(core=core, uncore=uncore) for core in range(1200, 3000, 200) for uncore in (1200, 1800, 2400)
    ]
    domains = [Domain(f"package-{n}", "RAPL (powercap)", True) for n in range(domain_count)]
    stacks = [StackRecord((*regions[n % 8], *[f"library::function_{n}"] * 7), 1.0) for n in range(300)]
    record = NodeRecord(run_id="1.0", node="n1", started_unix_s=time.time(), domains=domains, stacks=stacks)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        writer, cpu_s = RunWriter(folder, record), 0.0
        for start_s in range(0, HOUR_S, FLUSH_S):
            ticks = [start_s + n / RATE_HZ + chance.random() / 1000 for n in range(FLUSH_S * RATE_HZ)]
            power = [
                (tick, 0.1 + tick % 0.001, domain.name, chance.gauss(150, 10))
                for tick in ticks
                for domain in domains
            ]
            timeline = [
                (tick + chance.random() / 20, rank, chance.choice(regions), chance.choice(settings))
                for tick in ticks
                for rank in range(ranks)
            ]
            before_s = time.process_time()
            writer.flush(record, power, timeline)
            cpu_s += time.process_time() - before_s
        sizes = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
    pss_kb = int(re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0])
    print(
        f"{ranks:3} ranks, {domain_count:2} domains: {cpu_s / HOUR_S:.3%} of a core, "
        f"{pss_kb / 1000:.0f} MB PSS, {sum(sizes) / 1e6:.1f} MB in {len(sizes)} files"
    )


if __name__ == "__main__":
    for node in NODES:  # each in a process of its own, for a true figure of memory
        process = multiprocessing.get_context("spawn").Process(
            target=measure, args=([*sys.argv, None][1], *node)
        )
        process.start()
        process.join()
