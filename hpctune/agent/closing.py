"""The lines that a run prints when it ends: once per job, by the node of rank 0."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from hpctune.model.errors import HpctuneError
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.reader import open_run

MAX_NODES_READ = 32  # a larger job is summed up by `hpctune report`, not while it holds its nodes
PATIENCE_S = 0.6

Summarise = Callable[[Iterable[NodeRecord], Path | str], list[str]]

_NO_METER, _NO_KNOB = "this node has no power meter", "this node has no frequency control"


def closing_lines(own: NodeRecord, notices: list[str], folder: Path, summarise: Summarise) -> list[str]:
    records = [own, *_other_nodes(own, folder)]
    lines = list(dict.fromkeys(notices + [line for record in records for line in record.notices]))
    missing = [line for line in lines if _NO_METER in line or _NO_KNOB in line]
    if len(missing) == 2:
        lines = [line for line in lines if line not in missing]
        lines.append(
            f"{_NO_METER} and no frequency control, so the job was only profiled: see `hpctune doctor`."
        )
    with contextlib.suppress(OSError, ValueError):
        folder = folder.relative_to(os.getcwd())
    return lines + summarise(records, folder)


def _other_nodes(own: NodeRecord, folder: Path) -> list[NodeRecord]:
    others: list[NodeRecord] = []
    deadline_s = time.monotonic() + PATIENCE_S
    while 1 < own.node_count <= MAX_NODES_READ and time.monotonic() < deadline_s:
        with contextlib.suppress(HpctuneError):
            records = open_run(folder).records()
            others = [r for r in records if r.run_id == own.run_id and r.node != own.node and r.finished]
        if len(others) + 1 >= own.node_count:
            break
        time.sleep(0.05)
    return others
