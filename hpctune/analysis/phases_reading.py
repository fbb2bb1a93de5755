"""Reads a run folder or a log node by node, and finds its phases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpctune.analysis.phases_workers import map_in_workers
from hpctune.model.errors import HpctuneError
from hpctune.phases.job import JobPhases, NodePhases
from hpctune.phases.model import PhaseModel
from hpctune.phases.naming.likeness import name_by_likeness
from hpctune.phases.naming.regions import name_by_region, short_names
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.segmentation.detectors import DETECTORS
from hpctune.phases.series import Indices, PowerTrace
from hpctune.phases.table import tabulate
from hpctune.power_logs.options import LogOptions
from hpctune.store.run_folder.reader import NodeFiles, is_run_folder, open_run
from hpctune.store.run_folder.series import read_overview, read_total, regions_at


class NodeTrace(NamedTuple):
    node: str
    series: PowerTrace
    simulated: bool = False
    region: Indices | None = None  # for each sample, an index into the names, or -1
    region_names: Sequence[str] = ()
    averaged_s: float = 0.0  # the step, where a long run was averaged down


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
        else:
            detector = self.options.detector or ("wild" if self.method == "paper" else "merge")
            edges = DETECTORS[detector](series.watts)
            if trace.region is None:
                spans, named_by = name_by_likeness(series.watts, edges), "likeness"
            else:
                spans, named_by = name_by_region(edges, trace.region, trace.region_names), "regions"
        phases = NodePhases.of(trace.node, series, tabulate(trace.node, series, spans))
        return _Labelled(phases, named_by, trace.simulated, trace.averaged_s)


def read_node(node: str, files: NodeFiles, origin_unix_s: float, overview_s: float = 0.0) -> NodeTrace:
    """A run's node: its total power, and the region at the middle of each sample.

    Given the run's length as `overview_s`, it keeps only enough detail for a picture.
    """
    simulated = any(record.simulated for record in files.read_records())
    if overview_s:
        power, averaged = read_overview(files, origin_unix_s, overview_s).total, False
    else:
        power, averaged = read_total(files, origin_unix_s)
    if np.isnan(power.watts).all():
        return NodeTrace(node, PowerTrace.clean([], []), simulated)
    start_s = power.time_s - power.interval_s
    series = PowerTrace.clean(start_s, power.watts, power.interval_s)
    region, paths = regions_at(files, origin_unix_s, start_s.min() + series.time_s + series.held_s / 2)
    named = region if region.max() >= 0 else None
    return NodeTrace(node, series, simulated, named, short_names(paths), series.period_s * averaged)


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
        from hpctune.power_logs.log import read_power_logs  # pandas takes half a second

        logs = read_power_logs(path, log_options or LogOptions())
        notices += [f"{notice.rstrip('.')}." for notice in logs[0].notices]
        readers, of_series = {}, logs[0].is_series
        for log in logs:
            silent = len(logs) > 1 and np.isnan(log.watts).all()  # one dead meter must not cost the others
            series = PowerTrace.clean([], []) if silent else PowerTrace.clean(log.time_s, log.watts)
            readers[log.node] = partial(NodeTrace, log.node, series, log.simulated)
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
            f"The run is long, so its power is averaged to a sample every {averaged_s:.3g} s.",
        ]
    nodes = [result.phases for result in results]
    kinds = {result.named_by for result in results}
    named_by = next(kind for kind in ("model", "regions", "likeness") if kind in kinds)
    simulated = any(result.simulated for result in results)
    return JobPhases(source, named_by, simulated, nodes, notices + _shortfalls(nodes))


def _shortfalls(nodes: list[NodePhases]) -> list[str]:
    """What the data lacked."""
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
