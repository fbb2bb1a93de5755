"""Jobs from a ledger or from run folders, as tables with a row for each job's part on one node."""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hpctune.analysis.job import JobSummary
from hpctune.analysis.usage.shared_nodes import MeteredSpan, counted_twice, metered_spans
from hpctune.config.site import read_site
from hpctune.model.errors import HpctuneError
from hpctune.store import ledger, ledger_reader
from hpctune.store.run_folder.reader import Run, is_run_folder, open_run

# `id` tells jobs apart across clusters and years. `slowed_s` is the time that `slowdown` was measured over.
_TEXTS = ("id", "job", "node", "user", "account", "partition", "program", "name", "covers")
_FIGURES = ("end_unix_s", "energy_j", "idle_j", "saved_j", "low_j", "high_j", "slowdown", "slowed_s", "bound")
SCHEMA = pa.schema(
    [(name, pa.string()) for name in _TEXTS]
    + [(name, pa.float64()) for name in _FIGURES]
    + [(name, pa.bool_()) for name in ("shared", "partial", "tuned")]
)
_LEDGER_COLUMNS = [name for name in ledger.COLUMNS[ledger.VERSION] if name != "restarts"]
_LEDGER_NAMES = {
    "program": "claimed_program",
    "idle_j": "idle_before_j",
    "saved_j": "claimed_saved_j",
    "low_j": "claimed_saved_low_j",
    "high_j": "claimed_saved_high_j",
    "slowdown": "claimed_slowdown_percent",
    "bound": "claimed_bound_percent",
}
ALL_TIME = (-math.inf, math.inf)


@dataclass
class JobParts:
    """The tables can be gone through once, and the counts are complete after that."""

    source: str  # "ledger", "own ledger" or "run folders"
    tables: Iterable[Any] = ()
    skipped: int = 0  # lines or folders that could not be read
    simulated_left_out: int = 0


def read_parts(paths: list[Path], span_unix_s: tuple[float, float], simulated: bool) -> JobParts:
    site = read_site()
    if not paths and not site.ledger:
        raise HpctuneError(
            "this site keeps no ledger: give the folder that your runs lie below, as in `usage .`"
        )
    if missing := next((path for path in paths or [Path(site.ledger)] if not os.path.isdir(path)), None):
        raise HpctuneError(f"there is no folder {missing}: give a ledger, or a folder that runs lie below.")
    paths = list(dict.fromkeys(path.resolve() for path in paths or [Path(site.ledger)]))
    ledgers = [
        p
        for p in paths
        if (site.ledger and p == Path(site.ledger).resolve()) or ledger_reader.ledger_files(p)
    ]
    if ledgers and len(ledgers) < len(paths):
        raise HpctuneError("a ledger and run folders may hold the same jobs: give one kind at a time.")
    if ledgers and simulated:
        raise HpctuneError("a ledger holds no simulated runs: give the folder that they lie below.")
    parts = _of_ledgers(ledgers, span_unix_s) if ledgers else _of_folders(paths, simulated)
    parts.tables = (_within(table, *span_unix_s) for table in parts.tables)
    return parts


def _within(table: Any, first_unix_s: float, last_unix_s: float) -> Any:
    ends = table["end_unix_s"].to_numpy()
    is_within = (first_unix_s <= ends) & (ends <= last_unix_s)
    return table if is_within.all() else table.filter(is_within)


def read_job_parts(job: str) -> JobParts | None:
    """Of a job, an array or a task such as 4711_3 in the site's ledger. None where that has no such lines."""
    if not re.fullmatch(r"[0-9]+(_[0-9]+)?", job) or not (folder := read_site().ledger):
        return None
    source, files = _readable_files([Path(folder)], ALL_TIME)
    task = pc.field("array_task")
    is_named = (task == job) | pc.starts_with(task, f"{job}_") | (pc.field("job").cast(pa.string()) == job)
    lines, _ = ledger_reader.read_lines(files, _LEDGER_COLUMNS, is_named)
    if not len(lines):
        return None
    if any(lines["array_task"].to_pylist()):  # Only the line of a task's first node names the task.
        lines, _ = ledger_reader.read_lines(files, _LEDGER_COLUMNS, pc.field("job").isin(lines["job"]))
    # Another user or cluster may have had the same number. The latest job is meant.
    latest = lines.sort_by([("end_unix_s", "descending")]).slice(0, 1).to_pylist()[0]
    lines = lines.filter((pc.field("uid") == latest["uid"]) & (pc.field("cluster") == latest["cluster"]))
    return JobParts(source, [_of_lines(lines)])


def _readable_files(folders: list[Path], span_unix_s: tuple[float, float]) -> tuple[str, list[Path]]:
    months = [time.strftime("%Y-%m", time.gmtime(min(max(0, end), 2e11))) for end in span_unix_s]
    files = list(dict.fromkeys(path for f in folders for path in ledger_reader.ledger_files(f, *months)))
    if all(os.access(path, os.R_OK) for path in files):
        return "ledger", files
    own = (ledger_reader.own_file(f, os.geteuid(), version) for f in folders for version in ledger.COLUMNS)
    return "own ledger", list(filter(os.path.exists, own))


def _of_ledgers(folders: list[Path], span_unix_s: tuple[float, float]) -> JobParts:
    source, files = _readable_files(folders, span_unix_s)
    if source == "own ledger" and not files:
        raise HpctuneError(
            "the site has not opened its ledger, and has published none of your jobs yet: "
            "give the folder that your runs lie below."
        )

    def tables() -> Iterator[Any]:
        line_count = 0
        for lines, skipped in ledger_reader.read_batches(files, _LEDGER_COLUMNS):
            line_count += len(lines)
            parts.skipped += skipped
            yield _of_lines(lines)
        if parts.skipped > 1 and not line_count:
            raise HpctuneError(
                f"no line of {files[0]} is as the hooks write them: use a copy that was never re-saved."
            )

    parts = JobParts(source, tables())
    return parts


def _of_lines(lines: Any) -> Any:
    job = lines["job"].cast(pa.string())
    # Version 1 did not say how long the runs took, so the job's whole time stands in.
    job_s = pc.subtract(lines["end_unix_s"], lines["start_unix_s"])
    derived = {
        # Slurm's ids start again after 2**26, and the next to get one is another user.
        "id": pc.binary_join_element_wise(job, lines["uid"].cast(pa.string()), lines["cluster"], " "),
        "job": job,
        "slowed_s": pc.coalesce(lines["claimed_runtime_s"], job_s, lines["claimed_tuned_s"]),
        "shared": lines["shared"].fill_null(False),
        "partial": lines["partial"].fill_null(False),
        "tuned": pc.greater(lines["claimed_tuned_s"].fill_null(0.0), 0.0),
    }
    return pa.table(
        [derived[name] if name in derived else lines[_LEDGER_NAMES.get(name, name)] for name in SCHEMA.names],
        schema=SCHEMA,
    )


def _run_folders(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        for folder, inside, _ in os.walk(path):
            if is_run_folder(Path(folder)):
                inside[:] = [name for name in inside if name not in ("nodes", "power", "timeline")]
                yield Path(folder)
            inside.sort()


def _of_folders(paths: list[Path], simulated: bool) -> JobParts:
    parts = JobParts("run folders")
    rows: dict[tuple[Path, str], dict[str, Any]] = {}
    spans: list[MeteredSpan] = []
    seen = set()
    for folder in _run_folders(paths):
        if not any((folder / "nodes").glob("*+*.json")):  # someone else's nodes/, or all was moved aside
            continue
        try:
            run = open_run(folder)
            job = JobSummary(run.records())
        except HpctuneError:
            parts.skipped += 1
            continue
        if (run.run_id, run.started_unix_s) in seen:  # a copy
            continue
        seen.add((run.run_id, run.started_unix_s))
        if job.simulated and not simulated:
            parts.simulated_left_out += 1
            continue
        spans += metered_spans(run, job)
        rows |= {(run.folder, row["node"]): row for row in _rows(run, job)}
    if not seen and not parts.skipped:
        raise HpctuneError(
            f"there is no ledger or run folder below {paths[0]}: give the folder that holds them."
        )
    for span, twice_j in counted_twice(spans):
        row = rows[span.run.folder, span.node[0]]
        row["energy_j"], row["shared"] = max(0.0, row["energy_j"] - twice_j), True
    parts.tables = [pa.Table.from_pylist(list(rows.values()), SCHEMA)]
    return parts


def _rows(run: Run, job: JobSummary) -> Iterator[dict[str, Any]]:
    """The saving and the slowdown are measured for the whole run, so its nodes get equal shares."""
    first, saved = job.first, (job.saving and job.saving.saved_j) or ()
    owner = str(run.folder.stat().st_uid)
    with contextlib.suppress(KeyError):
        owner = run.folder.owner()
    name = first.job_id or run.run_id
    shares = {key: j / len(job.nodes) for key, j in zip(("saved_j", "low_j", "high_j"), saved, strict=False)}
    for node in job.nodes.values():
        covers = job.coverage if job.energy_j is not None else ""
        yield shares | {
            "id": f"{name} {first.user} {first.cluster}",
            "job": name,
            "node": node.name,
            "user": first.user or owner.encode(errors="replace").decode(),
            "account": first.slurm_account,
            "partition": first.partition,
            "program": first.program or os.path.basename("".join(first.command[:1])),
            "name": "",
            "covers": "simulated" if job.simulated else covers,
            "end_unix_s": job.started_unix_s + job.runtime_s,
            "energy_j": node.energy_j,
            "slowdown": job.slowdown.percent if job.slowdown else None,
            "slowed_s": node.runtime_s,
            "bound": job.bound_percent,
            "shared": False,
            "partial": job.energy_partial,
            "tuned": job.changed_clocks,
        }
