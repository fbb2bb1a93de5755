"""The few lines that `hpctune run` prints at the end. It imports nothing heavy."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from hpctune.analysis.advice import advise
from hpctune.analysis.job import JobSummary
from hpctune.model.text import plain
from hpctune.store.records import NodeRecord
from hpctune.views import units, words


def summary_lines(records: Iterable[NodeRecord], folder: Path | str) -> list[str]:
    """Plain lines with no "hpctune:" before them, the verdict first. Some nodes may lack a record."""
    details = f"details: hpctune report {plain(shlex.quote(str(folder)))}"
    records = list(records)
    if not records:
        return [details]
    job = JobSummary(records, is_sample=True)
    verdict = words.verdict_sentence(advise(job).verdict)
    if job.missing.nodes:
        verdict = f"Judged by {len(job.nodes):,} of {job.node_count:,} nodes. {verdict}"
    prefix = "simulated: " if job.simulated else ""
    lines = [verdict, _energy(job)]
    if job.power_cap and job.power_cap.mean_w is not None:
        cost = units.interval(job.slowdown) if job.slowdown else units.NOT_MEASURED
        lines.append(f"power: {words.power_under_cap(job.power_cap)}; time that the cap cost: {cost}")
    if (work := job.work) and work.stretch != "regions":
        lines.append(words.steps(work, job.energy_partial))
    if modelled := job.modelled_saving:
        lines.append(f"by the virtual node's own model, the run {words.modelled(*modelled)}")
    return [*(prefix + line for line in lines), details]


def _energy(job: JobSummary) -> str:
    absent = f"; not counted here: {words.missing_nodes(job)}" if job.missing.nodes else ""
    if job.energy_j is None:
        return f"{units.duration(job.runtime_s)}, energy {units.NOT_MEASURED}{absent}"
    nodes = units.counted(job.node_count, "node")
    if job.metered_nodes < job.node_count:
        nodes = f"{job.metered_nodes:,} of {nodes}"
    at_least = "at least " if any(record.energy_partial for record in job.records) else ""
    return (
        f"{at_least}{units.joules(job.energy_j)} ({units.watt_hours(job.energy_j)}) "
        f"in {units.duration(job.runtime_s)}, for {plain(job.coverage)} on {nodes}"
        f"{words.with_host_share(job)}{absent}"
    )
