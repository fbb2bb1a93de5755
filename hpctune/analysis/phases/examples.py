"""Reads labelled sets and run folders as training data."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hpctune.analysis.phases.labelling import read_node
from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.phases.series import PowerTrace
from hpctune.phases.training.examples import ExampleSet, Recording
from hpctune.power_logs.labelled import read_labelled
from hpctune.power_logs.options import LogOptions
from hpctune.store.run_folder.reader import is_run_folder, open_run

MAX_NODES = 8  # The nodes of one job are alike, so more of them would add little.


def read_examples(paths: Sequence[Path], options: LogOptions, notify: Callable[[str], None]) -> ExampleSet:
    """`notify` is told about anything in the files that had to be assumed or repaired."""
    recordings: list[Recording] = []
    simulated = False
    for path in dict.fromkeys(paths):
        if is_run_folder(path):
            found, is_simulated = _read_run(path)
            simulated |= is_simulated
        else:
            found = []
            for trace in read_labelled(path, options, notify):
                simulated |= trace.simulated
                series = PowerTrace.clean(trace.time_s, trace.watts)
                found.append(
                    Recording(trace.trace_id, series, trace.labels[np.isfinite(trace.watts)], trace.machine)
                )
        recordings += found
    return ExampleSet.of(recordings, simulated)


def _read_run(folder: Path) -> tuple[list[Recording], bool]:
    """A recording for each of a few nodes, labelled with its regions."""
    run = open_run(folder)
    nodes = sorted(run.nodes)[:: math.ceil(len(run.nodes) / MAX_NODES)]
    traces = [read_node(node, run.nodes[node], run.started_unix_s) for node in nodes]
    recordings = [
        Recording(
            plain(folder),
            trace.series,
            np.array([*trace.sampled.names, ""], object)[trace.sampled.region],
        )
        for trace in traces
        if trace.sampled and trace.sampled.region_count
    ]
    if not recordings:
        raise HpctuneError(f"{folder} lacks power samples or regions, and training needs both: leave it out.")
    return recordings, any(trace.simulated for trace in traces)
