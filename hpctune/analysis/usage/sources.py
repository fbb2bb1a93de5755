"""Finds the jobs that `usage` is asked about, and reads those of a ledger."""

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hpctune.analysis.usage.parts import SCHEMA, JobParts
from hpctune.analysis.usage.runs import read_folders
from hpctune.config.site import read_site
from hpctune.model.errors import HpctuneError
from hpctune.store import ledger, ledger_reader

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
    parts = _of_ledgers(ledgers, span_unix_s) if ledgers else read_folders(paths, simulated)
    parts.tables = (_within(table, *span_unix_s) for table in parts.tables)
    return parts


def _within(table: Any, first_unix_s: float, last_unix_s: float) -> Any:
    ends = table["end_unix_s"].to_numpy()
    is_within = (first_unix_s <= ends) & (ends <= last_unix_s)
    return table if is_within.all() else table.filter(is_within)


def read_job_parts(job: str) -> JobParts | None:
    """Looks up a job, an array or a task such as 4711_3 in the site's ledger. None if it is not there."""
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
