"""The files of one program's learning. Jobs share them with no lock. See docs/formats/learned.md.

Each run saves to a file of its own. A reader merges those with the main file, and a run that ends moves
them into the main file. Only creating, renaming and deleting a file need to be atomic.
"""

import contextlib
import errno
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from hpctune.model.errors import HpctuneError
from hpctune.store import codec
from hpctune.store.atomic import cannot_write, replacing
from hpctune.store.learned.merging import merged, name_among
from hpctune.store.learned.reading import MAX_FILE_BYTES, DamagedFileError, read_learned
from hpctune.store.learned.records import LEARNED_FORMAT_VERSION, LearnedFile

MAIN, RUNNING, ENDED, DRAFT = ".json", ".running", ".ended", ".draft"

MAX_RUNNING_READ = 32  # Only the latest are read. The others count once their runs have ended.
MAX_MERGED_AT_ONCE = 256
ABANDONED_S = 24 * 3600.0  # A run that has not saved for this long is taken to have been killed.
DRAFT_PATIENCE_S = 30.0  # A draft that is older is taken to be a killed job's.
COMPACTING_S = 3.0  # A job that has ended begins no further round after this long.
FORGETTING_S = 10.0
READ_ATTEMPTS = 3


def main_files(folder: Path) -> list[Path]:
    """One for each program. It does not exist yet if no run of the program has ended."""
    names = (path.name for path in folder.glob("[0-9a-f]*") if path.suffix in (MAIN, RUNNING, ENDED))
    return sorted({folder / (name.partition(".")[0] + MAIN) for name in names})


def read(main: Path) -> LearnedFile | None:
    """All that is known, including what runs under way have saved so far."""
    for _ in range(READ_ATTEMPTS):
        version, record = _version_on_disk(main), _read_if_there(main)
        runs = []
        with contextlib.suppress(OSError):  # A site's folder may be closed to listing.
            runs = _unmerged(_beside(main), record)
        running = [path for path in runs if path.suffix == RUNNING]
        for path in [path for path in runs if path.suffix == ENDED] + running[-MAX_RUNNING_READ:]:
            with contextlib.suppress(HpctuneError):  # One bad file must not cost all the others.
                record = _with_run(record, _read_if_there(path))
        # If another job compacted meanwhile, some of the runs' files went before they were read.
        if _version_on_disk(main) == version:
            break
    return record


def save_run(main: Path, run_id: str, record: LearnedFile, has_ended: bool) -> None:
    """This replaces the run's earlier save."""
    with contextlib.suppress(DamagedFileError):
        _read_if_there(main)  # Beside a newer hpctune's file, the runs' files would pile up.
    path = main.with_suffix(f".{run_id}{ENDED if has_ended else RUNNING}")
    try:
        main.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(codec.encode(record))
        if has_ended:
            path.with_suffix(RUNNING).unlink(missing_ok=True)
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
    if has_ended:
        with contextlib.suppress(OSError, HpctuneError):  # The run is saved, and a later job will compact.
            _compact(main)


def forget(main: Path) -> None:
    """Drafts go first, so that a job that is compacting cannot bring the main file back."""
    for path in [*sorted(_beside(main), key=lambda path: path.suffix != DRAFT), main]:
        path.unlink(missing_ok=True)


def forget_case(main: Path, name: str) -> None:
    def without_case(record: LearnedFile) -> LearnedFile:
        return replace(record, cases=[case for case in record.cases if case.name != name])

    deadline_s = time.monotonic() + FORGETTING_S
    while (record := read(main)) and any(case.name == name for case in record.cases):
        if time.monotonic() > deadline_s:
            raise HpctuneError(f"jobs keep saving the case {name!r}: try again when they have ended.")
        for path in _unmerged(_beside(main), None):
            run = None
            with contextlib.suppress(HpctuneError):
                run = _read_if_there(path) if path.suffix == RUNNING else None
            if run and any(name_among(record.cases, case) == name for case in run.cases):
                path.unlink(missing_ok=True)
        _rewrite(main, without_case)
    if record and not record.cases:
        forget(main)


def _compact(main: Path) -> None:
    """Move the runs that have ended into the main file, unless another job is doing so.

    That job looks again after each round, so it also finds the run that has just ended here.
    """
    deadline_s = time.monotonic() + COMPACTING_S
    while time.monotonic() < deadline_s:
        files = _beside(main)
        is_busy = any(path.suffix == DRAFT and abs(age_s) < DRAFT_PATIENCE_S for path, age_s in files.items())
        if is_busy or not _finished(files):
            return
        _rewrite(main, lambda record: record)


def _rewrite(main: Path, edit: Callable[[LearnedFile], LearnedFile]) -> None:
    """Merge the finished runs into the main file, or change nothing if another job interferes.

    A job creates its draft, deletes all other drafts, and only then reads the main file. So of two jobs that
    overlap, either one has renamed its draft before the other reads, or it has lost its draft and cannot.
    """
    draft = main.with_suffix(f".{os.urandom(8).hex()}{DRAFT}")
    file = draft.open("xb")
    try:
        with file:
            for other in _beside(main):
                if other.suffix == DRAFT and other != draft:
                    other.unlink(missing_ok=True)
            record, merged_files = _compacted(main)
            if record:
                record = edit(record)
                file.write(_encoded(record))
                # The runs' files are deleted next, so a crash must not leave this one empty.
                file.flush()
                os.fsync(file.fileno())
        if record:
            draft.replace(main)
    except OSError:
        if draft.exists():
            raise
        time.sleep(random.uniform(0, 0.1))  # Two jobs that deleted each other's drafts must not do so again.
        return
    finally:
        draft.unlink(missing_ok=True)
    for path in merged_files:
        path.with_suffix(RUNNING).unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def _compacted(main: Path) -> tuple[LearnedFile | None, list[Path]]:
    """The next main file, and the runs' files that it makes needless."""
    try:
        record = _read_if_there(main)
    except DamagedFileError:
        record = None
    files = _beside(main)
    # A job that was killed after its rename may have left files that are merged already.
    done = [path for path in files if record and path.name in record.merged_files]
    finished = set(_finished(files))
    for path in [path for path in _unmerged(files, record) if path in finished][:MAX_MERGED_AT_ONCE]:
        with contextlib.suppress(DamagedFileError):
            record = _with_run(record, _read_if_there(path))
        done.append(path)
    if record:
        record = replace(record, version=LEARNED_FORMAT_VERSION, merged_files=[path.name for path in done])
    return record, done


def _encoded(record: LearnedFile) -> bytes:
    """The cases that were unused for longest go until the file is small enough to be read."""
    while len(contents := codec.encode(record)) > MAX_FILE_BYTES and len(record.cases) > 1:
        record = replace(record, cases=record.cases[1:])
    return contents


def _with_run(record: LearnedFile | None, run: LearnedFile | None) -> LearnedFile | None:
    if run is None:
        return record
    cases = record.cases if record else []
    for case in run.cases:
        cases = merged(cases, replace(case, name=name_among(cases, case)))
    return replace(run, cases=cases, saved_unix_s=max(run.saved_unix_s, record.saved_unix_s if record else 0))


def _beside(main: Path) -> dict[Path, float]:
    """The program's other files with their ages in seconds, oldest first."""
    ages, now_s = {}, time.time()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(main.parent) as entries:
        for entry in entries:
            if entry.name.startswith(f"{main.stem}.") and entry.name.endswith((RUNNING, ENDED, DRAFT)):
                with contextlib.suppress(FileNotFoundError):
                    ages[Path(entry.path)] = now_s - entry.stat().st_mtime
    return dict(sorted(ages.items(), key=lambda item: -item[1]))


def _finished(files: dict[Path, float]) -> list[Path]:
    return [
        path
        for path, age_s in files.items()
        if path.suffix == ENDED or (path.suffix == RUNNING and age_s > ABANDONED_S)
    ]


def _unmerged(files: dict[Path, float], record: LearnedFile | None) -> list[Path]:
    """Each run's latest file, unless the main file holds it."""
    merged_names = set(record.merged_files if record else ())
    ended = {name.removesuffix(ENDED) for name in merged_names | {path.name for path in files}}
    return [
        path
        for path in files
        if path.name not in merged_names
        and (path.suffix == ENDED or (path.suffix == RUNNING and path.stem not in ended))
    ]


def _read_if_there(path: Path) -> LearnedFile | None:
    try:
        return read_learned(path)
    except HpctuneError as error:
        # NFS gives ESTALE for a file that another node has just replaced or deleted.
        if getattr(error.__cause__, "errno", None) in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise


def _version_on_disk(main: Path) -> tuple[int, int] | None:
    try:
        status = main.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
