"""The paced node's speed and power at each pair of clocks. The figures are made up, and fitted to nothing."""

import itertools

import numpy as np

ACTIVITIES = "idle", "compute", "memory", "wait"  # in the order of shared.h
KERNELS = "compute", "memory"  # in the order of the job's sums
CORE_MHZ, UNCORE_MHZ = range(1000, 2701, 100), range(1100, 2801, 100)
TOP = CORE_MHZ[-1], UNCORE_MHZ[-1]
UNMETERED_W = 60
_SWITCHING = {"idle": 0.15, "compute": 1.0, "memory": 0.75, "wait": 0.65}  # the cores' share of full power


def stretch(activity, core, uncore):
    """The time that work takes, as a multiple of its time at the top clocks."""

    def streaming_time(core, uncore):
        """The slowest of the cores, the cache and the memory sets the pace, with soft corners."""
        return (1 + (1350 / core) ** 4 + (1500 / uncore) ** 6) ** (1 / 4)

    if activity == "memory":
        return streaming_time(core, uncore) / streaming_time(*TOP)
    return 0.94 * TOP[0] / core + 0.06 * TOP[1] / uncore


def package_w(activity, core, uncore):
    """With all ranks in this activity. Otherwise the package draws the mean of their figures."""
    return 45 + _SWITCHING[activity] * (20 + 85 * (core / TOP[0]) ** 2.6) + 42 * (uncore / TOP[1]) ** 2.2


def table():
    """The model as node.c reads it."""
    rows = np.zeros((32, 32, len(ACTIVITIES), 2))
    for core, uncore in itertools.product(CORE_MHZ, UNCORE_MHZ):
        rows[core // 100, uncore // 100] = [
            (stretch(activity, core, uncore), package_w(activity, core, uncore)) for activity in ACTIVITIES
        ]
    return rows.tobytes()


def cost(work_s, cores, uncore):
    """Seconds and joules of a part of a program. `work_s` holds each rank's untuned time in each kernel."""
    busy_s = [
        [seconds * stretch(kernel, core, uncore) for kernel, seconds in zip(KERNELS, work, strict=True)]
        for work, core in zip(work_s, cores, strict=True)
    ]
    seconds = max(map(sum, busy_s))
    rank_joules = [
        np.dot([*busy, seconds - sum(busy)], [package_w(each, core, uncore) for each in (*KERNELS, "wait")])
        for busy, core in zip(busy_s, cores, strict=True)
    ]
    return seconds, sum(rank_joules) / len(cores) + UNMETERED_W * seconds


def best_saving_percent(parts, bound_percent):
    """With the best clocks for each part and rank from the start, and the bound on the job as a whole."""
    ranks = len(parts[0])
    untuned_s, untuned_j = np.sum([cost(part, [TOP[0]] * ranks, TOP[1]) for part in parts], axis=0)
    settings = list(itertools.product(itertools.product(CORE_MHZ, repeat=ranks), UNCORE_MHZ))
    totals = np.zeros((1, 2))
    for part in parts:
        costs = _pareto_front(np.array([cost(part, *setting) for setting in settings]))
        totals = _pareto_front((totals[:, None] + costs).reshape(-1, 2))
    allowed = totals[totals[:, 0] <= untuned_s * (1 + bound_percent / 100)]
    return float(100 * (1 - allowed[:, 1].min() / untuned_j))


def _pareto_front(costs):
    """The rows of seconds and joules that no faster row beats in energy."""
    costs = np.unique(costs, axis=0)
    return costs[costs[:, 1] <= np.minimum.accumulate(costs[:, 1])]
