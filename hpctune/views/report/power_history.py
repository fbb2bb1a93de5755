"""Power over time, with its phases, on the node that best stands for the job.

Only that node's samples are read, so a report's time does not grow with the job's node-hours.
"""

from functools import partial
from typing import NamedTuple

from hpctune.analysis.job import JobSummary
from hpctune.analysis.phases_reading import Labeller, label_nodes, read_node
from hpctune.model.text import plain
from hpctune.phases.job import JobPhases, NodePhases
from hpctune.store.run_folder.reader import Run
from hpctune.views import units

MIN_GAP_S = 2.0  # less may be only the time before the first reading


class PowerHistory(NamedTuple):
    title: str
    caption: str
    job_phases: JobPhases
    node: NodePhases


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
    caption = plain(f"{job.coverage[0].upper()}{job.coverage[1:]} of {name}{which}, in {phases}.")
    summary = found.typical.summary
    unlogged_s = summary.gap_s + max(0.0, job.nodes[name].runtime_s - found.typical.phases[-1].end_s)
    if unlogged_s >= MIN_GAP_S:
        caption += f" The log has no power for {units.duration(unlogged_s)}."
    return PowerHistory(units.marked("Power over time", job.simulated), caption, found, found.typical)
