"""From what a user typed (folders, Slurm job ids, or nothing) to runs."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from hpctune import config
from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.store.run_folder.home import runs_home
from hpctune.store.run_folder.reader import Run, is_run_folder, open_run

SACCT_TIMEOUT_S = 10


def find_runs(targets: list[str]) -> list[Run]:
    """The runs that the targets name, each once. No target means the working directory's latest run."""
    if not targets:
        here = [open_run(Path())] if is_run_folder(Path()) else list(_runs_under(Path()))
        here = here or [run for home in _central_home() for run in _runs_under(home)]
        if not here:
            raise HpctuneError("there is no run folder here: name one, or make one with `hpctune demo`.")
        return [max(here, key=lambda run: run.started_unix_s)]
    runs = {run.folder.resolve(): run for target in targets for run in _named(target, len(targets) > 1)}
    if not runs:
        raise HpctuneError("none of these is a run folder: give the folders that `hpctune run` wrote.")
    return list(runs.values())


def find_run(target: str) -> Run:
    runs = find_runs([target])
    if len(runs) > 1:
        folders = ", ".join(plain(run.folder) for run in runs[:4])
        raise HpctuneError(f"{plain(target)} stands for {len(runs)} runs ({folders}): name one folder.")
    return runs[0]


def _named(target: str, among_others: bool) -> list[Run]:
    path = Path(target)
    if is_run_folder(path):
        return _opened(path, among_others)
    if os.path.isdir(path) and (inside := list(_runs_under(path))):
        return inside
    if re.fullmatch(r"[0-9]+(_[0-9]+)?(\.[\w-]+)?", target):
        return _of_job(target)
    if os.path.isdir(path):
        return _opened(path, among_others)
    if os.path.exists(path) and among_others:
        return []  # A wildcard also matches the pages and exports that lie beside the folders.
    if os.path.exists(path):
        raise HpctuneError(f"{plain(target)} is a file, not a run folder: `hpctune phases` reads power logs.")
    raise HpctuneError(f"there is no folder {plain(target)}: give a run folder or a Slurm job id.")


def _opened(folder: Path, among_others: bool) -> list[Run]:
    """Among several runs, one that has written nothing yet is left out, with a line that says so."""
    try:
        return [open_run(folder)]
    except HpctuneError as error:
        if not among_others:
            raise
        print(f"hpctune: left out: {plain(error)}", file=sys.stderr)
        return []


def _runs_under(folder: Path) -> Iterator[Run]:
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        return
    for entry in filter(is_run_folder, entries):
        with contextlib.suppress(HpctuneError):  # It is another program's folder, or has no record yet.
            yield open_run(entry)


def _of_job(target: str) -> list[Run]:
    """The steps of a job, from the working directory or else from the one that Slurm recorded."""
    job_id, dot, step = target.partition(".")
    found = [run for folder in (Path(), *_central_home()) for run in _steps_in(folder, target)]
    if not found:
        found = [
            run for own_id, folder in _ask_sacct(job_id) for run in _steps_in(folder, own_id + dot + step)
        ]
    if not found:
        raise HpctuneError(
            f"no run folder of job {target} lies here or where the job started: give its path."
        )
    return found


def _central_home() -> list[Path]:
    runs_dir = os.environ.get(config.variable_name("runs_dir")) or config.file_options("run").get("runs_dir")
    return [Path(runs_home(os.path.expanduser(str(runs_dir))))] if runs_dir else []


def _steps_in(folder: Path, target: str) -> list[Run]:
    pattern = re.compile(re.escape(target) + r"($|[._-])")
    return [run for run in _runs_under(folder) if any(map(pattern.match, _names(run)))]


def _names(run: Run) -> Iterator[str]:
    """JOB.STEP, with -rN after it if the job was requeued; in an array also ARRAY_TASK.STEP."""
    yield run.run_id
    with contextlib.suppress(HpctuneError):  # A damaged record must not hide the other folders.
        if task := next(run.records()).array_task:
            yield f"{task}.{run.run_id.partition('.')[2]}"


def _ask_sacct(job_id: str) -> list[tuple[str, Path]]:
    """The own id and working directory of a job, or of each task of an array."""
    command = ["sacct", "--allocations", "--noheader", "--parsable2", "--format=JobIDRaw,WorkDir"]
    command.append(f"--jobs={job_id}")
    try:
        reply = subprocess.run(
            command, capture_output=True, errors="surrogateescape", timeout=SACCT_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [
        (own_id, Path(folder)) for own_id, folder in re.findall(r"^(\d+)\|(.+)$", reply.stdout, re.MULTILINE)
    ]
