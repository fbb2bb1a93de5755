"""Jobs from run folders, with a row for each run's part on one node."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hpctune.analysis.job import JobSummary
from hpctune.analysis.usage.parts import SCHEMA, JobParts
from hpctune.model.errors import HpctuneError
from hpctune.store.run_folder import layout
from hpctune.store.run_folder.reader import NodeFiles, Run, is_run_folder, open_run
from hpctune.store.run_folder.series import read_overview

Row = dict[str, Any]


class _Span(NamedTuple):
    """The time for which one run metered a whole node."""

    start_unix_s: float
    end_unix_s: float
    files: NodeFiles
    row: Row


class RunRows:
    """Runs that shared a node each metered all of it, so their overlap is counted once."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._spans: dict[tuple[str, str], list[_Span]] = defaultdict(list)  # by node and processor
        self._simulated = False

    def add(self, run: Run, job: JobSummary) -> None:
        self._simulated |= job.simulated
        for node, row in zip(job.nodes.values(), _rows(run, job), strict=True):
            self._rows.append(row)
            # A virtual node is one run's own, and so are the GPUs that a job was given on a shared node.
            if node.energy_j and not job.simulated and job.host_share is None:
                span = _Span(node.start_unix_s, node.end_unix_s, run.files_of(node.name), row)
                self._spans[node.name, job.first.cpu_model].append(span)

    def parts(self) -> JobParts:
        """Call it once, after the last `add`."""
        for spans in self._spans.values():
            until_s = -math.inf
            for span in sorted(spans, key=lambda span: (span.start_unix_s, -span.end_unix_s)):
                if until_s > span.start_unix_s:
                    span.row["energy_j"] *= _share_after(span, until_s)
                    span.row["shared"] = True
                until_s = max(until_s, span.end_unix_s)
        table, has_overlap = (
            pa.Table.from_pylist(self._rows, SCHEMA),
            any(row["shared"] for row in self._rows),
        )
        return JobParts("run folders", [table], self._simulated, has_overlap)


def read_folders(paths: list[Path], with_simulated: bool) -> JobParts:
    rows, seen, skipped, left_out = RunRows(), set(), 0, 0
    for folder in _run_folders(paths):
        try:
            run = open_run(folder)
            job = JobSummary(run.records())
        except HpctuneError:
            skipped += 1
            continue
        if (run.run_id, run.started_unix_s) in seen:  # The folder is a copy.
            continue
        seen.add((run.run_id, run.started_unix_s))
        if job.simulated and not with_simulated:
            left_out += 1
        else:
            rows.add(run, job)
    if not seen and not skipped:
        raise HpctuneError(
            f"there is no ledger or run folder below {paths[0]}: give the folder that holds them."
        )
    parts = rows.parts()
    parts.skipped, parts.simulated_left_out = skipped, left_out
    return parts


def _run_folders(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        for name, inside, _ in os.walk(path):
            if is_run_folder(folder := Path(name)):
                inside[:] = set(inside) - set(layout.SUBFOLDERS)
                # Another program may have a folder called nodes/ too.
                if any(layout.files_in(folder / layout.NODES)):
                    yield folder
            inside.sort()


def _rows(run: Run, job: JobSummary) -> Iterator[Row]:
    """The saving and the slowdown are measured for the whole run, so its nodes get equal shares."""
    first, saved = job.first, (job.saving and job.saving.saved_j) or ()
    owner = str(run.folder.stat().st_uid)
    with contextlib.suppress(KeyError):
        owner = run.folder.owner()
    name = first.job_id or run.run_id
    shares = {key: j / len(job.nodes) for key, j in zip(("saved_j", "low_j", "high_j"), saved, strict=False)}
    of_job = shares | {
        "id": f"{name} {first.user} {first.cluster}",
        "job": name,
        "user": first.user or owner.encode(errors="replace").decode(),
        "account": first.slurm_account,
        "partition": first.partition,
        "program": first.program or os.path.basename("".join(first.command[:1])),
        "name": "",
        "covers": "" if job.energy_j is None else job.coverage,
        "end_unix_s": job.started_unix_s + job.runtime_s,
        "slowdown": job.slowdown.percent if job.slowdown else None,
        "bound": job.bound_percent,
        "shared": False,
        "partial": job.energy_partial,
        "tuned": job.changed_clocks,
    }
    for node in job.nodes.values():
        yield of_job | {"node": node.name, "energy_j": node.energy_j, "slowed_s": node.runtime_s}


def _share_after(span: _Span, unix_s: float) -> float:
    """The share of the span's energy that came after this time. The mean power fills gaps in its log."""
    if unix_s >= span.end_unix_s:
        return 0.0
    edges_s = np.array([span.start_unix_s, unix_s, span.end_unix_s]) - span.start_unix_s
    joules, read_s = read_overview(span.files, span.start_unix_s, edges_s[-1]).total.integrate(edges_s)
    joules += (np.diff(edges_s) - read_s) * span.row["energy_j"] / edges_s[-1]
    return float(joules[1] / joules.sum()) if joules.sum() > 0 else 1.0
