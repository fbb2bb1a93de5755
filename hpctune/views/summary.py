"""The few lines that `hpctune run` prints at the end. It imports nothing heavy."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from hpctune.analysis.advice import advise
from hpctune.analysis.job import Job, virtual_percentages
from hpctune.model.text import plain
from hpctune.store.records import NodeRecord
from hpctune.views import units


def summary_lines(records: Iterable[NodeRecord], folder: Path | str) -> list[str]:
    """Two or three plain lines, with no "hpctune:" before them. The records may be of some nodes only."""
    details = f"details: hpctune report {plain(shlex.quote(str(folder)))}"
    records = list(records)
    if not records:
        return [details]
    job = Job(records)
    prefix = "simulated: " if job.simulated else ""
    if job.energy_j is None:  # the notice about the missing meter has said why
        return [f"{prefix}{units.duration(job.runtime_s)}, energy {units.NOT_MEASURED}", details]
    nodes = units.counted(job.node_count, "node")
    if job.metered_nodes < job.node_count:
        nodes = f"{job.metered_nodes} of {nodes}"
    at_least = "at least " if any(record.energy_partial for record in records) else ""
    energy = (
        f"{at_least}{units.joules(job.energy_j)} ({units.kwh(job.energy_j)}) "
        f"in {units.duration(job.runtime_s)}, for {plain(job.coverage)} on {nodes}"
    )
    return [prefix + energy, prefix + _saving(job), details]


def _saving(job: Job) -> str:
    if job.saving:
        slowdown = f", slowdown {job.slowdown.estimate.percent:z.1f}%" if job.slowdown else ""
        return f"saved {units.interval(job.saving.estimate)}{slowdown}"
    if job.tuned_nodes and job.virtual and (own := virtual_percentages(job.virtual)):
        return "saved {:z.1f}%, slowdown {:z.1f}%, by the virtual node's own account".format(*own)
    return f"saving {units.NOT_MEASURED}: {plain(advise(job).why)}"
