"""Reads a run folder or a log node by node, and finds its phases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from hpctune.analysis.phases.sampled_code import label_totals, power_of_parts, sampled_code
from hpctune.analysis.phases.workers import map_in_workers
from hpctune.model.errors import HpctuneError
from hpctune.phases.job import JobPhases, LabelTotal, NodePhases
from hpctune.phases.model import PhaseModel
from hpctune.phases.naming.clustering import add_edges_of_parts, name_by_cluster
from hpctune.phases.naming.regions import SampledCode, join_across_clock_changes, name_by_region
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.segmentation.detectors import DETECTORS
from hpctune.phases.series import Floats, PowerTrace
from hpctune.phases.table import tabulate
from hpctune.power_logs.options import LogOptions
from hpctune.store.run_folder.reader import NodeFiles, is_run_folder, open_run
from hpctune.store.run_folder.series import read_overview, read_total

if TYPE_CHECKING:
    from hpctune.power_logs.averaging import Averaged
    from hpctune.power_logs.log import LoggedPower


class NodeTrace(NamedTuple):
    node: str
    series: PowerTrace
    simulated: bool = False
    sampled: SampledCode | None = None
    totals: Sequence[LabelTotal] = ()
    parts: Sequence[Floats] = ()  # the watts of its packages, DRAM or GPUs, at each sample
    averaged_s: float = 0.0  # the step, where a long run or log was averaged down
    averaged_log: "Averaged | None" = None


class _Labelled(NamedTuple):
    phases: NodePhases
    named_by: str
    simulated: bool
    averaged_s: float


@dataclass(frozen=True)
class Labeller:
    model: PhaseModel | None = None
    options: LabelOptions = field(default_factory=LabelOptions)
    method: str | None = None  # None is the model's own

    def __post_init__(self) -> None:
        TrainOptions(self.method or "default")

    def __call__(self, read: Callable[[], NodeTrace]) -> _Labelled:
        trace = read()
        series = trace.series
        if not len(series):
            spans, named_by = [], "likeness"
        elif self.model:
            spans, named_by = self.model.label(series, self.options), "model"
            if trace.sampled:
                spans = join_across_clock_changes(spans, trace.sampled)
        else:
            detector = self.options.detector or ("wild" if self.method == "paper" else "merge")
            edges = DETECTORS[detector](series.watts)
            if trace.sampled:
                spans, named_by = name_by_region(edges, trace.sampled), "regions"
            else:
                parts = trace.parts if detector == "merge" else ()
                edges = add_edges_of_parts(series.watts, edges, parts)
                spans, named_by = name_by_cluster(series.watts, edges, parts), "likeness"
        phases = NodePhases.of(trace.node, series, tabulate(trace.node, series, spans))
        if named_by == "regions":
            phases = replace(phases, recorded_totals=trace.totals)
        if log := trace.averaged_log:
            summary = msgspec.structs.replace(
                phases.summary,
                samples=log.samples,
                missing=log.missing,
                duration_s=log.last_s,
                mean_w=log.mean_w,
            )
            phases = replace(phases, summary=summary)
        return _Labelled(phases, named_by, trace.simulated, trace.averaged_s)


def read_node(node: str, files: NodeFiles, origin_unix_s: float, overview_s: float = 0.0) -> NodeTrace:
    """A run's node: its total power, and what ran at the middle of each sample.

    Given the run's length as `overview_s`, it keeps only enough detail for a picture.
    """
    records = list(files.read_records())
    simulated = any(record.simulated for record in records)
    if overview_s:
        power, averaged = read_overview(files, origin_unix_s, overview_s).total, False
    else:
        power, averaged = read_total(files, origin_unix_s)
    if np.isnan(power.watts).all():
        return NodeTrace(node, PowerTrace.clean([], []), simulated)
    start_s = power.time_s - power.interval_s
    series = PowerTrace.clean(start_s, power.watts, power.interval_s)
    middle_s = start_s.min() + series.time_s + series.held_s / 2
    trace = NodeTrace(node, series, simulated, averaged_s=series.period_s if averaged else 0.0)
    if sampled := sampled_code(files, records, origin_unix_s, middle_s):
        return trace._replace(
            sampled=sampled, totals=label_totals(records, series, sampled) if records else ()
        )
    return trace._replace(parts=power_of_parts(files, origin_unix_s, middle_s))


def _trace_of(log: "LoggedPower") -> NodeTrace:
    if np.isnan(log.watts).all():  # One dead meter must not stop the other nodes.
        return NodeTrace(log.node, PowerTrace.clean([], []), log.simulated)
    series = PowerTrace.clean(log.time_s, log.watts, log.averaged.held_s if log.averaged else None)
    read_s = log.time_s[~np.isnan(log.watts)]
    parts = [
        np.interp(read_s, log.time_s[known], watts[known])
        for watts in log.parts.values()
        if (known := ~np.isnan(watts)).any()
    ]
    averaged_s = series.period_s if log.averaged and log.averaged.samples > len(series) else 0.0
    return NodeTrace(
        log.node, series, log.simulated, parts=parts, averaged_s=averaged_s, averaged_log=log.averaged
    )


def find_phases(
    path: Path,
    labeller: Labeller | None = None,
    log_options: LogOptions | None = None,
    node: str | None = None,
) -> JobPhases:
    """The phases of a run folder or a power log; of all its nodes unless one is named."""
    notices: list[str] = []
    readers: dict[str, Callable[[], NodeTrace]]
    of_series = False
    if is_run_folder(path):
        run = open_run(path)
        if log_options and log_options.sum:
            notices.append("--sum is for logs: each node of a run is already the total of its meters.")
        readers = {
            name: partial(read_node, name, files, run.started_unix_s) for name, files in run.nodes.items()
        }
    else:
        from hpctune.power_logs.log import read_power_logs  # It imports pandas, which is slow.

        # A model must see the power at its own rate.
        longest_step_s = labeller.model.data.period_s if labeller and labeller.model else math.inf
        logs = read_power_logs(path, log_options or LogOptions(), longest_step_s)
        notices += [f"{notice.rstrip('.')}." for notice in logs[0].notices]
        readers, of_series = {log.node: partial(_trace_of, log) for log in logs}, logs[0].is_series
    if node is not None:
        if node not in readers:
            raise HpctuneError(f"{path} has no node {node!r}: give one such as {next(iter(readers))!r}.")
        readers = {node: readers[node]}
    found = label_nodes(str(path), list(readers.values()), labeller or Labeller(), notices)
    return replace(found, of_series=of_series)


def label_nodes(
    source: str, readers: Sequence[Callable[[], NodeTrace]], labeller: Labeller, notices: list[str]
) -> JobPhases:
    if given := labeller.model:
        first = next((series for read in readers if len(series := read().series) > 1), None)
        model = given.adapted(first.period_s if first else given.data.period_s, labeller.method)
        labeller = replace(labeller, model=model)
        if model is not given:
            notices = [
                *notices,
                f"The model was trained again from its own traces, for the {model.options.method} method "
                f"at a sample every {model.data.period_s:.3g} s.",
            ]
        if given.data.simulated:
            notices = [*notices, "The model was trained on simulated power."]
    results = map_in_workers(labeller, readers)
    if averaged_s := max(result.averaged_s for result in results):
        notices = [
            *notices,
            f"The trace is long, so its power is averaged to a sample every {averaged_s:.3g} s.",
        ]
    nodes = [result.phases for result in results]
    kinds = {result.named_by for result in results}
    named_by = next(kind for kind in ("model", "regions", "likeness") if kind in kinds)
    simulated = any(result.simulated for result in results)
    return JobPhases(source, named_by, simulated, nodes, notices + _shortfalls(nodes))


def _shortfalls(nodes: list[NodePhases]) -> list[str]:
    """Notices about missing samples and gaps."""
    notices = []
    empty = [node.summary.node for node in nodes if not node.phases]
    if len(empty) == len(nodes):
        notices.append(
            "There are no power samples, so no phases. For a run, `hpctune doctor` checks the meters."
        )
    elif empty:
        notices.append(f"No power samples from {len(empty)} of the nodes, such as {empty[0]}.")
    if missing := sum(node.summary.missing for node in nodes):
        notices.append(f"Samples with a missing reading: {missing:,}.")
    if gap_s := sum(node.summary.gap_s for node in nodes):
        notices.append(f"The power has gaps of {gap_s:,.1f} s in all; they add time but no energy.")
    return notices
