"""Reads a folder of real power logs, and compares each with the answer that its README states.

    python benchmarks/power_logs.py FOLDER

The README has a table with the columns File, Time, Power, Samples, Duration (s) and Mean (W). No option
is given to the reader, except the period of a log that holds no times.
"""

import re
import sys
from pathlib import Path

import numpy as np

from hpctune.power_logs.log import read_power_logs
from hpctune.power_logs.options import LogOptions

ROW = re.compile(r"^\| `(.+?)` \| (.+?) \| .+? \| (\d+) \| ([\d.]+) \| ([\d.]+) \|$", re.MULTILINE)


def main(folder: Path) -> int:
    rows = ROW.findall((folder / "README.md").read_text())
    right = 0
    for name, time, samples, duration_s, mean_w in rows:
        period = re.match(r"none; ([\d.]+) s", time)
        (log,) = read_power_logs(folder / name, LogOptions(period_s=float(period[1]) if period else None))
        found = (len(log.watts), round(log.time_s[-1], 3), round(np.nanmean(log.watts), 2))
        stated = (int(samples), float(duration_s), float(mean_w))
        right += found == stated
        verdict = "as stated" if found == stated else f"WRONG, stated {stated}"
        print(f"{name:22}{found[0]:5} samples{found[1]:10.3f} s{found[2]:9.2f} W  {verdict}  ({log.source})")
    print(f"{right} of {len(rows)} logs give their stated answer")
    return 0 if rows and right == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
