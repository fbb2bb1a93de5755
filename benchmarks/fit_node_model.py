"""Fit the virtual node's constants to a measured core × uncore table, and print the error.

python benchmarks/fit_node_model.py SURFACES/cuttlefish.csv
"""

import sys

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from hpctune.model.settings import Setting
from hpctune.simulation.node_model import FITTED, Constants, power, slowdown

LOWER = Constants(0.5, 0.0, 0.1, 0.1, 2.0, 0.0, 0.0, 1.0, 0.0, 1.0, 0.0)
UPPER = Constants(1.0, 0.2, 1.0, 1.0, 12.0, 200.0, 200.0, 3.0, 200.0, 3.0, 100.0)
START = Constants(0.9, 0.05, 0.5, 0.5, 4.0, 50.0, 50.0, 2.0, 50.0, 2.0, 20.0)


def errors(table, constants, memory_share):
    """Relative errors of one workload: time against its highest clocks, then package power."""
    settings = [Setting(*point) for point in zip(table.core_mhz, table.uncore_mhz, strict=True)]
    top = settings.index(max(settings))
    times = np.array([slowdown(setting, memory_share, constants) for setting in settings])
    watts = np.array([power(setting, memory_share, 1, constants).package_w for setting in settings])
    time_errors = times / times[top] / (table.time_s / table.time_s.iloc[top]) - 1
    return np.delete(time_errors, top), np.array(watts / (table.energy_j / table.time_s) - 1)


def fit(tables):
    """The shared constants, with one memory share per workload as further unknowns."""
    count = len(START)

    def residuals(x):
        pairs = [errors(t, Constants(*x[:count]), m) for t, m in zip(tables, x[count:], strict=True)]
        return np.concatenate([part for pair in pairs for part in pair])

    shares = np.ones(len(tables))
    found = least_squares(
        residuals, [*START, *shares / 2], bounds=([*LOWER, *shares * 0], [*UPPER, *shares]), x_scale="jac"
    )
    return Constants(*(round(float(x), 3) for x in found.x[:count]))


def describe(table, constants):
    """The best memory share for a workload, and its worst errors in percent."""
    share = min(np.linspace(0, 1, 201), key=lambda m: np.sum(np.hstack(errors(table, constants, m)) ** 2))
    return share, *(100 * np.abs(part).max() for part in errors(table, constants, share))


def main(path):
    tables = dict(list(pd.read_csv(path).groupby("workload")))
    print("fitted: ", fit(list(tables.values())))
    print("shipped:", FITTED, "\n")
    print("| workload | memory share | worst time error | worst power error | left out: time | power |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, table in tables.items():
        share, time_error, power_error = describe(table, FITTED)
        _, unseen_time, unseen_power = describe(table, fit([t for n, t in tables.items() if n != name]))
        cells = [f"{x:.1f}%" for x in (time_error, power_error, unseen_time, unseen_power)]
        print(f"| {name} | {share:.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1])
