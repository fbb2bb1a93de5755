"""A site's ledger, `usage` and the shims.

python -m benchmarks.ledger jobs [--count N]     # as root, on the two-node cluster
python -m benchmarks.ledger shims                # likewise
python -m benchmarks.ledger usage [--count N]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from hpctune.store import ledger
from tests.support.hooked import HPCTUNE, hooked_cluster
from tests.support.mixed_jobs import keep_ledger, read_when_complete, run_jobs, shims_first, shuffled_kinds

ROUNDS = 41
NODE_COUNT, USER_COUNT, MONTH_S = 1000, 2000, 30 * 86400


def jobs(count):
    def counters_j():
        return sum(joules for node in site.nodes.values() for _, joules, *_ in node.counters.values())

    with hooked_cluster() as site:
        folder, kinds = keep_ledger(site), shuffled_kinds(count, seed=1)
        started_unix_s, before_j = time.time(), counters_j()
        job_count, line_count = run_jobs(site, kinds)
        lines = read_when_complete(folder, line_count)
        watts = (counters_j() - before_j) / (time.time() - started_unix_s) / len(site.nodes)
        site.assert_as_before()
        total = json.loads(subprocess.check_output([HPCTUNE, "usage", folder, "--json"]))
    counted_j, whole = 0.0, total["total"]
    for node in site.nodes:
        own = [line for line in lines if line["node"] == node and line["start_unix_s"]]
        counted_j += watts * (max(e["end_unix_s"] for e in own) - min(e["start_unix_s"] for e in own))
    distinct = {(line["job"], line["node"], line["restarts"]) for line in lines}
    print(dict(Counter(kinds)))
    print("no prolog ran for:", [(e["name"], e["restarts"]) for e in lines if not e["start_unix_s"]])
    print(f"{job_count} jobs, {whole['jobs']} in usage; {whole['unmeasured_jobs']} not measured")
    print(f"{line_count} lines expected, {len(lines)} found, {len(distinct)} distinct")
    print(
        f"jobs and idle time / the counters: {(whole['energy_j'] + total['idle_energy_j']) / counted_j:.4f}"
    )


def shims():
    script = """
import subprocess, sys, time
for _ in range(int(sys.argv[1])):
    for path in sys.argv[2:4]:
        began = time.perf_counter()
        subprocess.run(["env", path, "srun", "-N1", *sys.argv[4:]], capture_output=True, check=True)
        print(time.perf_counter() - began)
"""
    with hooked_cluster() as site:
        paths = f"PATH={os.environ['PATH']}", shims_first(site)
        for line in (["hostname"], ["--pty", "bash", "-c", "exit"]):
            job = site.start("salloc", "--quiet", "-N1", "python3", "-c", script, ROUNDS, *paths, *line)
            times_ms = [1000 * float(word) for word in job.communicate()[0].split()]
            bare, shimmed = median(times_ms[::2]), median(times_ms[1::2])
            print(
                f"srun {' '.join(line)}: {bare:.0f} ms bare, {shimmed:.0f} ms shimmed, {shimmed / bare:.2f}×"
            )
        print("left behind:", list(site.work.iterdir()))


def write_month(folder, count):
    """Half of the lines are of four-node jobs. Past a million, lines repeat with new ids and names."""
    luck = random.Random(1)
    for node in range(NODE_COUNT):
        lines = []
        for number in range(min(count, 1_000_000) // NODE_COUNT):
            job = number * NODE_COUNT + (node - node % 4 if number % 2 else node)
            uid, joules = job * 7919 % USER_COUNT, luck.random() * 1e7
            end_s = 1.79e9 + job * 104_729 % MONTH_S
            line = ledger.LedgerLine(
                cluster="cluster", job=job, node=f"node{node}",
                start_unix_s=end_s - 600, end_unix_s=end_s,
                uid=uid, user=f"user{uid}", account=f"project{uid % 300}", partition="batch",
                name=f"case-{job}", energy_j=joules, covers="dram package",
            )  # fmt: skip
            if job % 3:
                line.claimed_program, line.claimed_tuned_s = f"code{job % 200}", 500.0
                line.claimed_saved_low_j, line.claimed_saved_j = 0.04 * joules, 0.05 * joules
                line.claimed_saved_high_j, line.claimed_runtime_s = 0.06 * joules, 550.0
                line.claimed_slowdown_percent, line.claimed_bound_percent = 6 * luck.random(), 5.0
            lines.append(ledger.encode(line))
        data = b"".join(lines)
        with (folder / f"cluster+node{node}.v{ledger.VERSION}.tsv").open("wb") as file:
            for copy in range(100, 100 + max(1, count // 1_000_000)):
                file.write(data.replace(b"cluster\t", b"cluster\t%d" % copy).replace(b"case-", b"%d-" % copy))


def usage(count):
    def measure(*command):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
        assert status == 0
        return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024

    with tempfile.TemporaryDirectory() as folder:
        write_month(Path(folder), count)
        awk_s, _ = measure("awk", "-F\t", "{ sums[$9] += $13 }", *Path(folder).iterdir())
        for by in ("user", "job", "node,day"):
            seconds, mib = measure(HPCTUNE, "usage", folder, "--by", by)
            print(f"--by {by}: {seconds:.1f} CPU s, {mib:.0f} MiB, {seconds / awk_s:.1f}× one sum by awk")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["jobs", "shims", "usage"])
    parser.add_argument("--count", type=int, help="200 jobs on the cluster; a million lines for usage")
    options = parser.parse_args()
    if options.part == "jobs":
        jobs(options.count or 200)
    elif options.part == "usage":
        usage(options.count or 1_000_000)
    else:
        shims()


if __name__ == "__main__":
    main()
