"""Power and clocks over time, with the phases, on the node that best stands for the job.

Only that node's samples are read, so a report's time does not grow with the job's node-hours.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hpctune.analysis.job import JobSummary
from hpctune.analysis.phases.labelling import Labeller, label_nodes, read_node
from hpctune.model.coverage import kind_of
from hpctune.model.text import plain
from hpctune.phases.job import JobPhases, NodePhases
from hpctune.store.run_folder.clocks import limits_at
from hpctune.store.run_folder.reader import Run
from hpctune.store.run_folder.series import Floats, PowerSeries
from hpctune.views import units

MIN_GAP_S = 2.0  # A shorter gap may be only the time before the first reading.
MAX_POINTS = 40_000  # of one line in a plot; an hour at 10 Hz keeps every sample
CLOCK_STEP_S = 0.02
# A GPU's energy counter moves about as often as it is read, so one row may hold no tick or two.
GPU_STEP_S = 1.0


class PowerHistory(NamedTuple):
    title: str
    caption: str
    job_phases: JobPhases
    node: NodePhases
    step_s: float  # Power is drawn as means over at least this long.
    clock_s: Floats
    clocks_mhz: dict[str, Floats]  # each axis's upper limit from those times on; empty if none was set


def power_history(run: Run, job: JobSummary) -> PowerHistory | None:
    ranked = sorted((node for node in job.nodes.values() if node.mean_w), key=lambda node: node.mean_w or 0)
    if not ranked:
        return None
    name = ranked[(len(ranked) - 1) // 2].name
    read = partial(read_node, name, run.files_of(name), run.started_unix_s, job.runtime_s)
    found = label_nodes(str(run.folder), [read], Labeller(), [])
    if not found.typical:
        return None
    which = f", the median of {len(ranked):,} nodes" if len(ranked) > 1 else ""
    phases = units.counted(len(found.phases), "phase")
    caption = plain(f"The power of {job.coverage} on {name}{which}. The strip below it marks {phases}.")
    summary = found.typical.summary
    unlogged_s = summary.gap_s + max(0.0, job.nodes[name].runtime_s - found.typical.phases[-1].end_s)
    if unlogged_s >= MIN_GAP_S:
        caption += f" The log has no power for {units.duration(unlogged_s)}."
    node, step_s = found.typical, 0.0
    if any(kind_of(domain.name) == "gpu" for record in job.records for domain in record.domains):
        node, step_s = _smoothed(node, GPU_STEP_S), GPU_STEP_S
        caption += f" Power is averaged over {GPU_STEP_S:g} s, as a GPU's meter moves in jumps."
    clock_s = np.linspace(0, job.runtime_s, min(MAX_POINTS, math.ceil(job.runtime_s / CLOCK_STEP_S)) + 1)
    clocks_mhz = _clocks_mhz(run, job, name, clock_s)
    if clocks_mhz:
        caption += " The clocks are the upper limits that hpctune set for the node's first rank."
    title = units.marked("Power and clocks over time" if clocks_mhz else "Power over time", job.simulated)
    return PowerHistory(title, caption, found, node, step_s, clock_s, clocks_mhz)


def _smoothed(node: NodePhases, width_s: float) -> NodePhases:
    edges_s = np.append(node.curve_s, node.phases[-1].end_s)
    series = PowerSeries(edges_s[1:], np.diff(edges_s), node.curve_w)
    joules, seconds = series.integrate(np.arange(0, edges_s[-1] + width_s, width_s))
    steps = np.minimum(node.curve_s // width_s, len(joules) - 1).astype(int)
    return replace(node, curve_w=joules[steps] / np.maximum(seconds[steps], 1e-9))


def _clocks_mhz(run: Run, job: JobSummary, node: str, time_s: Floats) -> dict[str, Floats]:
    """While hpctune sets no limit, the node's own one holds: the highest step of the axis."""
    if not job.changed_clocks:
        return {}
    grid = {key: steps for r in job.records if r.node == node for key, steps in r.grid.items() if steps}
    return {
        axis: np.nan_to_num(mhz, nan=max(grid[f"{axis}_mhz"]))
        for axis, mhz in limits_at(run.files_of(node), run.started_unix_s, time_s).items()
        if f"{axis}_mhz" in grid
    }
