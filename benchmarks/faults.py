"""Seeded faults in real runs on a fake node. As root: python -m benchmarks.faults [COUNT] [FIRST_SEED]"""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.faults import FAULTS, Trial, Verdict, build
from tests.support.hooked import public_folder

AT_ONCE = len(os.sched_getaffinity(0))  # on an overloaded machine, trials time out before the first write
COLUMNS = ("landed", "while_tuned", "claimed", "broken_job", "node_changed", "unreadable", "wrong_saving")


def strike(programs: Path, seed: int) -> Verdict:
    """A fault whose target had already ended is drawn again, but still judged."""
    fault = list(FAULTS)[seed % len(FAULTS)]
    while True:
        with public_folder() as folder:
            try:
                verdict = Trial(folder, programs, fault, seed).run()
            except Exception as error:  # such as a run that hangs
                verdict = Verdict(fault, "unknown", landed=True, broken_job=[repr(error)])
            if verdict.harms:
                print(f"seed {seed}: {verdict}\n{(folder / 'stderr').read_text()}", file=sys.stderr)
                return verdict
        if verdict.landed:
            return verdict
        seed += 1_000_000


def main(count: int = 500, first_seed: int = 0) -> int:
    with public_folder() as programs, ThreadPoolExecutor(AT_ONCE) as pool:
        build(programs)
        verdicts = list(pool.map(lambda seed: strike(programs, seed), range(first_seed, first_seed + count)))
    counts = Counter(
        (row, column)
        for one in verdicts
        for row in (one.fault, "all")
        for column in COLUMNS
        if getattr(one, column)
    )
    print("| Fault | Struck | While tuned | Savings claimed | Broken jobs | Nodes left changed |", end="")
    print(" Unreadable runs | Wrong savings |\n|---" + "|--:" * len(COLUMNS) + "|")
    for row in (*FAULTS, "all"):
        print(f"| {row} | {' | '.join(str(counts[row, column]) for column in COLUMNS)} |")
    return int(any(counts["all", column] for column in COLUMNS[3:]))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
