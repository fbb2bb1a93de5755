"""Reads a run folder or a log node by node, and finds its phases."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hpctune.model.errors import HpctuneError
from hpctune.phases.detectors import DETECTORS
from hpctune.phases.from_regions import name_by_region, short_names
from hpctune.phases.grouping import name_by_likeness
from hpctune.phases.job import JobPhases, NodePhases
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import LabelOptions, TrainOptions
from hpctune.phases.series import Indices, PowerTrace
from hpctune.phases.table import tabulate
from hpctune.store.power_logs.options import LogOptions
from hpctune.store.run_folder.reader import NodeFiles, is_run_folder, open_run
from hpctune.store.run_folder.series import read_overview, regions_at

MIN_NODES_FOR_WORKERS = 16  # fewer are done before the workers have started


class NodeTrace(NamedTuple):
    node: str
    series: PowerTrace
    simulated: bool = False
    region: Indices | None = None  # for each sample, an index into the names, or -1
    region_names: Sequence[str] = ()


class _Labelled(NamedTuple):
    phases: NodePhases
    named_by: str
    simulated: bool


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
        return _Labelled(phases, named_by, trace.simulated)


def read_node(node: str, files: NodeFiles, origin_unix_s: float, overview_s: float = 0.0) -> NodeTrace:
    """A run's node: its total power, and the region at the middle of each sample.

    Given the run's length as `overview_s`, it averages a long series down.
    """
    simulated = any(record.simulated for record in files.read_records())
    power = read_overview(files, origin_unix_s, overview_s).total
    if np.isnan(power.watts).all():
        return NodeTrace(node, PowerTrace.clean([], []), simulated)
    start_s = power.time_s - power.interval_s
    series = PowerTrace.clean(start_s, power.watts, power.interval_s)
    region, paths = regions_at(files, origin_unix_s, start_s.min() + series.time_s + series.held_s / 2)
    if region.max() < 0:
        return NodeTrace(node, series, simulated)
    return NodeTrace(node, series, simulated, region, short_names(paths))


def find_phases(
    path: Path,
    labeller: Labeller | None = None,
    log_options: LogOptions | None = None,
    node: str | None = None,
) -> JobPhases:
    """The phases of a run folder or a power log; of all its nodes unless one is named."""
    notices: list[str] = []
    readers: dict[str, Callable[[], NodeTrace]]
    if is_run_folder(path):
        run = open_run(path)
        readers = {
            name: partial(read_node, name, files, run.started_unix_s) for name, files in run.nodes.items()
        }
    else:
        from hpctune.store.power_logs.log import read_power_logs  # pandas takes half a second

        logs = read_power_logs(path, log_options or LogOptions())
        notices += [f"{notice.rstrip('.')}." for notice in logs[0].notices]
        readers = {}
        for log in logs:
            silent = len(logs) > 1 and np.isnan(log.watts).all()  # one dead meter must not cost the others
            series = PowerTrace.clean([], []) if silent else PowerTrace.clean(log.time_s, log.watts)
            readers[log.node] = partial(NodeTrace, log.node, series, log.simulated)
    if node is not None:
        if node not in readers:
            raise HpctuneError(f"{path} has no node {node!r}: give one such as {next(iter(readers))!r}.")
        readers = {node: readers[node]}
    return label_nodes(str(path), list(readers.values()), labeller or Labeller(), notices)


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
    results = _label_all(readers, labeller)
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


_workers_labeller = Labeller()


def _start_worker(labeller: Labeller) -> None:
    """A model is megabytes, so each worker gets it once."""
    global _workers_labeller
    _workers_labeller = labeller
    threadpool_limits(1)


def _label_in_worker(read: Callable[[], NodeTrace]) -> _Labelled:
    return _workers_labeller(read)


def _label_all(readers: Sequence[Callable[[], NodeTrace]], labeller: Labeller) -> list[_Labelled]:
    workers = min(len(os.sched_getaffinity(0)), len(readers) // 4)
    if workers < 2 or len(readers) < MIN_NODES_FOR_WORKERS:
        with threadpool_limits(1):
            return [labeller(read) for read in readers]
    with ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (labeller,)) as pool:
        return list(pool.map(_label_in_worker, readers, chunksize=4))
