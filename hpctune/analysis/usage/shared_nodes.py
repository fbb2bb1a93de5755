"""The energy that several runs metered at once, because they shared a node."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hpctune.analysis.job import JobSummary
from hpctune.store.run_folder.reader import Run


class MeteredSpan(NamedTuple):
    """One run's time on one node."""

    node: tuple[str, str]  # with its processor, since clusters reuse names
    start_unix_s: float
    end_unix_s: float
    energy_j: float
    run: Run


def metered_spans(run: Run, job: JobSummary) -> list[MeteredSpan]:
    """There are none where the nodes are simulated, or where only the job's own GPUs were metered."""
    starts = {r.node: r for r in sorted(job.records, key=lambda record: -record.started_unix_s)}
    ends = {
        r.node: r.started_unix_s + r.runtime_s for r in sorted(job.records, key=lambda r: r.started_unix_s)
    }
    return [
        MeteredSpan(
            (name, starts[name].cpu_model), starts[name].started_unix_s, ends[name], node.energy_j, run
        )
        for name, node in job.nodes.items()
        if node.energy_j and not job.simulated and starts[name].host_share is None
    ]


def counted_twice(spans: Iterable[MeteredSpan]) -> Iterator[tuple[MeteredSpan, float]]:
    """The joules to take off some spans, so that each counts once."""
    until_s: dict[tuple[str, str], float] = defaultdict(lambda: -math.inf)
    for span in sorted(spans, key=lambda span: (span.start_unix_s, -span.end_unix_s)):
        if until_s[span.node] >= span.end_unix_s:
            yield span, span.energy_j
        elif until_s[span.node] > span.start_unix_s:
            yield span, span.energy_j * _share_before(span, until_s[span.node])
        until_s[span.node] = max(until_s[span.node], span.end_unix_s)


def _share_before(span: MeteredSpan, unix_s: float) -> float:
    """Of the span's energy. Where its power log has gaps, the mean power stands in."""
    import numpy as np  # most tables have no overlap, and need no Parquet reader

    from hpctune.store.run_folder.series import read_overview

    edges_s = np.array([span.start_unix_s, unix_s, span.end_unix_s]) - span.start_unix_s
    power = read_overview(span.run.files_of(span.node[0]), span.start_unix_s, edges_s[-1])
    joules, read_s = power.total.integrate(edges_s)
    joules += (np.diff(edges_s) - read_s) * span.energy_j / edges_s[-1]
    return float(joules[0] / joules.sum()) if joules.sum() > 0 else 0.0
