"""The lines that a run prints when it ends: once per job, by the node of rank 0."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from hpctune.agent.claims import add_to_comment
from hpctune.agent.node import NodeRun
from hpctune.model.errors import HpctuneError
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder.reader import open_run

MAX_NODES_READ = 32  # A larger job is summed up by `hpctune report`, not while it holds its nodes.
PATIENCE_S = 0.6
SHORT_JOB_S = 60.0  # After a longer job, what was said on the way may be far up in the output.

Summarise = Callable[[Iterable[NodeRecord], Path | str], list[str]]

_BARE_NODE = (
    "this node has no power meter and no frequency control, so the job was only profiled: "
    "see `hpctune doctor`."
)


def closing_lines(own: NodeRecord, node: NodeRun, summarise: Summarise) -> list[str]:
    folder = node.folder
    records = [own, *_other_nodes(own, folder)]
    kinds: dict[str, str] = {line: kind for kind, line in node.log.notices}
    for record in records:
        kinds |= zip(record.notices, record.notice_kinds, strict=False)
    if own.runtime_s < SHORT_JOB_S:
        kinds = {line: kind for line, kind in kinds.items() if not node.log.was_said(kind, line)}
    # A job that was granted nothing lacks meters and knobs for one reason, and is told it once.
    fixes = [line.rpartition(": ")[2] for line in kinds if kinds[line] != "meter"]
    lines = [line for line in kinds if kinds[line] != "meter" or line.rpartition(": ")[2] not in fixes]
    if {"no-meter", "no-knobs"} <= set(kinds.values()):
        lines = [*(line for line in lines if kinds[line] not in ("no-meter", "no-knobs")), _BARE_NODE]
    with contextlib.suppress(OSError, ValueError):
        folder = folder.relative_to(os.getcwd())
    summary = summarise(records, folder)
    if node.options.slurm_comment and own.job_id:
        add_to_comment(own, summary[0])
    return lines + summary


def _other_nodes(own: NodeRecord, folder: Path) -> list[NodeRecord]:
    """Not every launcher says how many there are, so they are sought until their ranks add up."""
    others: list[NodeRecord] = []

    def are_all_found() -> bool:
        ranks = sum(len(record.ranks) for record in (own, *others))
        return len(others) + 1 >= own.node_count and ranks >= (own.rank_count or 0)

    is_small = max(own.node_count, (own.rank_count or 0) / len(own.ranks)) <= MAX_NODES_READ
    deadline_s = time.monotonic() + PATIENCE_S
    while is_small and not are_all_found() and time.monotonic() < deadline_s:
        time.sleep(0.02)
        with contextlib.suppress(HpctuneError):
            records = open_run(folder).records()
            others = [r for r in records if r.run_id == own.run_id and r.node != own.node and r.finished]
    return others
