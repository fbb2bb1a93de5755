"""Jobs from a ledger or from run folders, as one table with a row for each job's part."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctune.analysis.job import JobSummary
from hpctune.analysis.shared_nodes import MeteredSpan, counted_twice, metered_spans
from hpctune.config.site import read_site
from hpctune.model.errors import HpctuneError
from hpctune.store import ledger_reader
from hpctune.store.run_folder.reader import is_run_folder, open_run

TEXT = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    [("job", pa.int64())]  # a number of its own for each
    + [(name, TEXT) for name in ("user", "account", "partition", "program", "covers")]
    + [(name, pa.float64()) for name in ("end_unix_s", "energy_j", "idle_j", "saved_j", "low_j", "high_j")]
    + [(name, pa.bool_()) for name in ("shared", "tuned")]
)
_FROM_LEDGER = {
    "idle_j": "idle_before_j",
    "saved_j": "claimed_saved_j",
    "low_j": "claimed_saved_low_j",
    "high_j": "claimed_saved_high_j",
}


class JobParts(NamedTuple):
    table: Any
    source: str  # "ledger", "own ledger" or "run folders"
    skipped: int  # lines or folders that could not be read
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
    ends = parts.table["end_unix_s"]
    within = pc.and_(pc.greater_equal(ends, span_unix_s[0]), pc.less_equal(ends, span_unix_s[1]))
    return parts if pc.all(within).as_py() else parts._replace(table=parts.table.filter(within))


def _of_ledgers(folders: list[Path], span_unix_s: tuple[float, float]) -> JobParts:
    months = [time.strftime("%Y-%m", time.gmtime(min(max(0, end), 2e11))) for end in span_unix_s]
    files = list(dict.fromkeys(path for f in folders for path in ledger_reader.ledger_files(f, *months)))
    source = "ledger"
    if not all(os.access(path, os.R_OK) for path in files):
        source, files = "own ledger", [ledger_reader.own_file(folder, os.geteuid()) for folder in folders]
        if not (files := list(filter(Path.exists, files))):
            raise HpctuneError(
                "the site has not opened its ledger, and has published none of your jobs yet: "
                "give the folder that your runs lie below."
            )
    plain = ["user", "account", "partition", "covers", "end_unix_s", "energy_j", "shared"]
    more = ["cluster", "job", "uid", "name", "claimed_program", "claimed_tuned_s", *_FROM_LEDGER.values()]
    lines, skipped = ledger_reader.read_lines(files, plain + more)
    if skipped > 1 and not len(lines):
        raise HpctuneError(
            f"no line of {files[0]} is as the hooks write them: use a copy that was never re-saved."
        )
    lines = lines.unify_dictionaries()
    (clusters, names), jobs = _codes(lines["cluster"]), lines["job"].to_numpy()
    # Slurm's ids start again after 2**26, and the next to get one is another user.
    keys = (lines["uid"].to_numpy() * max(1, len(names)) + clusters) * (1 << 32) + jobs
    job = pc.dictionary_encode(pa.array(keys)).indices.to_numpy().astype(np.int64)
    columns = {name: lines[_FROM_LEDGER.get(name, name)] for name in (*plain, *_FROM_LEDGER)} | {
        "job": job,
        "program": _programs(lines, job),
        "tuned": pc.greater(lines["claimed_tuned_s"].fill_null(0.0), 0.0),
    }
    return JobParts(pa.table(columns).select(SCHEMA.names), source, skipped)


def _codes(column: Any) -> tuple[Any, list[str]]:
    merged = column.combine_chunks()
    return merged.indices.to_numpy(), merged.dictionary.to_pylist()


def _programs(lines: Any, job: Any) -> Any:
    """For all of a job's nodes, the program that hpctune saw on one of them, or else the job's name."""
    numbers = {"": 0}
    of_job = np.zeros(len(job), np.int32)
    for column in ("name", "claimed_program"):
        codes, names = _codes(lines[column])
        own = np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int32)[codes]
        of_job[job[own > 0]] = own[own > 0]
    return pa.DictionaryArray.from_arrays(of_job[job], pa.array(list(numbers), pa.string()))


def _run_folders(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        for folder, inside, _ in os.walk(path):
            if is_run_folder(Path(folder)):
                inside[:] = [name for name in inside if name not in ("nodes", "power", "timeline")]
                yield Path(folder)
            inside.sort()


def _of_folders(paths: list[Path], simulated: bool) -> JobParts:
    rows: dict[Path, dict[str, Any]] = {}
    numbers: dict[object, int] = {}
    spans: list[MeteredSpan] = []
    seen, counts = set(), Counter[str]()
    for folder in _run_folders(paths):
        if not any((folder / "nodes").glob("*+*.json")):  # someone else's nodes/, or all was moved aside
            continue
        counts["unreadable"] += 1
        with contextlib.suppress(HpctuneError):
            run = open_run(folder)
            job = JobSummary(run.records())
            counts["unreadable"] -= 1
            if (run.run_id, run.started_unix_s) in seen:  # a copy
                continue
            seen.add((run.run_id, run.started_unix_s))
            if job.simulated and not simulated:
                counts["simulated"] += 1
                continue
            first = job.first
            spans += metered_spans(run, job)
            key = (first.cluster, first.user, first.job_id or run.run_id)
            rows[folder] = _row(job, folder) | {"job": numbers.setdefault(key, len(numbers))}
    if not seen and not counts["unreadable"]:
        raise HpctuneError(
            f"there is no ledger or run folder below {paths[0]}: give the folder that holds them."
        )
    for span, twice_j in counted_twice(spans):
        row = rows[span.run.folder]
        row["energy_j"], row["shared"] = max(0.0, row["energy_j"] - twice_j), True
    return JobParts(
        pa.Table.from_pylist(list(rows.values()), SCHEMA),
        "run folders",
        counts["unreadable"],
        counts["simulated"],
    )


def _row(job: JobSummary, folder: Path) -> dict[str, Any]:
    first, saved = job.first, job.saving and job.saving.saved_j
    owner = str(folder.stat().st_uid)
    with contextlib.suppress(KeyError):
        owner = folder.owner()
    return {
        "user": first.user or owner.encode(errors="replace").decode(),
        "account": first.slurm_account,
        "partition": first.partition,
        "program": first.program or os.path.basename("".join(first.command[:1])),
        "covers": "simulated" if job.simulated else job.coverage * (job.energy_j is not None),
        "end_unix_s": job.started_unix_s + job.runtime_s,
        "energy_j": job.energy_j,
        **dict(zip(("saved_j", "low_j", "high_j"), saved or (), strict=False)),
        "shared": False,
        "tuned": job.changed_clocks,
    }
