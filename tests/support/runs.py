"""Synthetic run folders: a program that alternates between a compute and a memory region."""

import random

from msgspec.structs import replace

from hpctune.model.account import Entry, NodeAccount
from hpctune.model.outcome import Cell, Outcome, RegionMap
from hpctune.model.settings import Axis, Grid, Setting
from hpctune.store.records import Domain, NodeRecord, RegionRecord, StackRecord
from hpctune.store.run_folder.writer import RunWriter

COMPUTE, MEMORY = ("main", "solve", "compute"), ("main", "solve", "stream")
STARTED_UNIX_S = 1_750_000_000.0
GRID = Grid((Axis("core", (1200, 1600, 2000, 2400)), Axis("uncore", (1200, 1800, 2400))))
OFFSET_W = 50.0
DOMAINS = [Domain("package-0", "RAPL (powercap)", True), Domain("dram-0", "RAPL (powercap)", True)]
# (region, seconds, watts): one turn of the program. The package draws four fifths of the watts.
TURN = ((COMPUTE, 6.0, 200.0), (MEMORY, 4.0, 150.0))
CHOSEN = (Setting(core=2400, uncore=1200), Setting(core=1600, uncore=2400))


def make_record(node="n1", **fields):
    return NodeRecord(**{"run_id": "42.0", "node": node, "started_unix_s": STARTED_UNIX_S} | fields)


def region_map(path, chosen):
    trail = [GRID.top, Setting(core=2000, uncore=2400), Setting(core=2000, uncore=1800), chosen]
    cells = [Cell(setting, 3 * (step + 1), 100.0 - 5 * step, 1.0) for step, setting in enumerate(trail)]
    return RegionMap(path, None, chosen, cells, trail)


def tuned_account(seconds, joules, saved=10.0, margin=2.0, overhead_s=0.0, tuned_share=1.0, **fields):
    """While it was tuned the node saved `saved` percent, give or take `margin`, and was 2% slower."""
    tuned_s, tuned_j = seconds * tuned_share, joules * tuned_share
    watts, lost_s = joules / seconds + OFFSET_W, tuned_s * 2 / 102 - overhead_s
    untuned_j = watts * tuned_s * 100 / (100 - saved)
    saved_j = untuned_j * saved / 100 + OFFSET_W * lost_s + watts * overhead_s
    sigma_j = untuned_j * margin / 2 / (100 - saved) * 0.975  # `job_saving` adds a little doubt of its own
    entries = [Entry(COMPUTE, tuned_s, tuned_j, lost_s, saved_j, 0.0, sigma_j)]
    entries.append(Entry(None, seconds - tuned_s, joules - tuned_j))
    return NodeAccount(entries, True, tuned_s, overhead_s, **fields)


def node_data(
    node="n1", turns=3, turn=TURN, ranks=(0,), scale=1.0, noise_w=0.0, metered=True, figures=None, **fields
):
    """(record, power rows, timeline rows) of one node at 10 Hz.

    `figures` are the arguments of `tuned_account`, and `fields` replace the record's own.
    """
    noise = random.Random(node)
    power, timeline, tick = [], [], 0
    for _ in range(turns):
        for index, (path, seconds, watts) in enumerate(turn):
            timeline += [(tick / 10, rank, path, CHOSEN[index % 2]) for rank in ranks]
            for _ in range(round(seconds * 10)):
                tick += 1
                now_w = watts * scale + noise.gauss(0, noise_w)
                power += [(tick / 10, 0.1, "package-0", 0.8 * now_w), (tick / 10, 0.1, "dram-0", 0.2 * now_w)]
    regions = [
        RegionRecord(path, turns * seconds, turns * seconds * watts * scale, "visit", turns, turns)
        for path, seconds, watts in turn
    ]
    stacks = [
        StackRecord((*region.path, *leaf), share * region.time_s * len(ranks))
        for region in regions
        for leaf, share in (((), 0.9), (("[wait]",), 0.1))
    ]
    record = make_record(
        node,
        job_id="42",
        ranks=list(ranks),
        command=["./app", "input"],
        cpu_model="Example CPU",
        sampler="perf",
        runtime_s=tick / 10,
        finished=True,
        exit_status=0,
        overhead_percent=0.4,
        regions=[replace(region, energy_j=None) for region in regions],
        stacks=stacks,
    )
    if metered:
        energy_j = sum(watts * interval_s for _, interval_s, _, watts in power)
        maps = [region_map(region.path, CHOSEN[index % 2]) for index, region in enumerate(regions)]
        record = replace(
            record,
            policy="guarded",
            tuned=True,
            grid=GRID.fields(),
            domains=DOMAINS,
            energy_j=energy_j,
            power_offset_w=OFFSET_W,
            regions=regions,
            outcome=Outcome(maps),
            account=tuned_account(tick / 10, energy_j, **figures or {}),
        )
    return replace(record, **fields), power if metered else [], timeline


def write_node(folder, node="n1", **options):
    record, power, timeline = node_data(node, **options)
    RunWriter(folder, record).flush(record, power, timeline)
    return record


def write_run(folder, nodes=1, **options):
    """A finished run on nodes n1, n2, ... By default each runs 30 s and uses 5400 J."""
    for index in range(nodes):
        write_node(folder, f"n{index + 1}", **{"ranks": (index,), "node_count": nodes} | options)
    return folder
