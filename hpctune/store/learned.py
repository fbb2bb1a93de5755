"""The user's learned maps and tuning models on disk. See docs/formats/learned.md.

One node of a job saves, by an atomic rename and with no lock, since many shared file systems have none.
Of two jobs that end at once the later one wins, and the file is always whole.
"""

import hashlib
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import CallPath, Setting
from hpctune.store import codec
from hpctune.store.learned_merging import merged as merged
from hpctune.store.learned_records import (
    Case,
    LearnedFile,
    TuningModel,
)
from hpctune.store.learned_v1 import LearnedFileV1
from hpctune.store.whole import cannot_write, write_whole

MAX_FILE_BYTES = 32 << 20
MAX_MHZ = 100_000

Record = TypeVar("Record")


def folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hpctune/learned")


def file_for(build_id: str, cpu_model: str) -> Path:
    key = hashlib.sha256(ascii((build_id, cpu_model)).encode()).hexdigest()[:16]
    return folder() / f"{key}.json"


def _read(path: Path, kinds: Sequence[type[Record]], advice: str) -> Record:
    """`kinds` has the record of each version."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is over 32 MiB")
        text = raw.decode("utf-8-sig")
        if (version := codec.version_of(text)) > len(kinds):
            raise HpctuneError(f"{path} was written by a newer hpctune: upgrade to read it.")
        return codec.decode(text, kinds[max(version, 1) - 1], strict=False)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): {advice}.") from error


def _replace(path: Path, contents: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
    write_whole(path, contents)


def read_file(path: Path) -> LearnedFile:
    kinds: list[type[LearnedFileV1 | LearnedFile]] = [LearnedFileV1, LearnedFile]
    record = _read(path, kinds, f"run `hpctune learned forget {path.stem}`")
    return record.upgraded() if isinstance(record, LearnedFileV1) else record


def load(build_id: str, cpu_model: str) -> list[Case]:
    """What earlier runs learned, if anything."""
    path = file_for(build_id, cpu_model)
    return read_file(path).cases if os.path.exists(path) else []


def load_with_the_sites(build_id: str, cpu_model: str, site_folder: str) -> list[Case]:
    """A case that the site has published serves until the user has one of that name."""
    own, path = load(build_id, cpu_model), Path(site_folder, file_for(build_id, cpu_model).name)
    try:
        published = read_file(path).cases if site_folder and os.path.exists(path) else []
    except HpctuneError:
        if not own:
            raise HpctuneError(f"the site's {path} is damaged or too new: tell your administrator.") from None
        published = []
    renamed = (
        case if case.is_named else msgspec.structs.replace(case, name=f"site's {case.name}")
        for case in published
    )
    taken = {case.name for case in own}
    return [*(msgspec.structs.replace(c, runs=0, saved_j=0.0) for c in renamed if c.name not in taken), *own]


def save(build_id: str, cpu_model: str, program: str, case: Case) -> None:
    if not (case.q_maps or case.memories):
        return
    try:
        cases = load(build_id, cpu_model)
    except HpctuneError as error:
        if error.__cause__ is None:  # a newer hpctune's file is left alone; a damaged one is replaced
            raise
        cases = []
    record = LearnedFile(
        build_id=build_id,
        cpu_model=cpu_model,
        program=program,
        saved_unix_s=time.time(),
        cases=merged(cases, msgspec.structs.replace(case, used_unix_s=time.time())),
    )
    while len(contents := codec.encode(record)) > MAX_FILE_BYTES and len(record.cases) > 1:
        del record.cases[0]
    _replace(file_for(build_id, cpu_model), contents)


def find(wanted: str | None) -> list[Path]:
    """The files with this id or for the program of this name; all of them for None."""
    files = sorted(folder().glob("[0-9a-f]*.json"))
    if wanted is None:
        return files

    def is_for_program(path: Path) -> bool:
        try:
            return os.path.basename(read_file(path).program) == os.path.basename(wanted)
        except HpctuneError:
            return False

    found = [path for path in files if path.stem == wanted] or list(filter(is_for_program, files))
    if not found:
        raise HpctuneError(f"nothing is learned for {wanted!r}: `hpctune learned` lists what is.")
    return found


def forget(files: list[Path], case_name: str | None = None) -> list[Path]:
    """Delete these files, or only one case of each. Gives the files that changed."""
    records = {path: read_file(path) for path in files} if case_name else {}
    if case_name:
        files = [path for path in files if any(case.name == case_name for case in records[path].cases)]
        if not files:
            raise HpctuneError(f"there is no case {case_name!r}: `hpctune learned` lists the cases.")
    for path in files:
        if case_name and (kept := [case for case in records[path].cases if case.name != case_name]):
            _replace(path, codec.encode(msgspec.structs.replace(records[path], cases=kept)))
            continue
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise HpctuneError(
                f"cannot delete {path} ({error.strerror}): check the folder's rights."
            ) from error
    return files


def case_to_export(record: LearnedFile, name: str | None) -> Case:
    """Of several cases the user must name one, since another input's settings may cost energy."""
    fitting = [case for case in record.cases if name in (None, case.name)]
    if len(fitting) != 1:
        names = ", ".join(repr(case.name) for case in record.cases)
        lack = f"no case {name!r}" if name else "several cases"
        raise HpctuneError(f"{record.program} has {lack}: give --case with one of {names}.")
    return fitting[0]


def write_tuning_model(path: Path, record: LearnedFile, case: Case) -> TuningModel:
    regions: list[dict[str, CallPath | int | None]] = [
        {"path": region, **setting.fields()} for region, setting in case.chosen_settings().items()
    ]
    model = TuningModel(program=record.program, cpu_model=record.cpu_model, regions=regions)
    _replace(path, msgspec.json.format(codec.encode(model)) + b"\n")
    return model


def read_tuning_model(path: Path, axes: Collection[str]) -> dict[CallPath, Setting]:
    """`axes` are all that hpctune knows, so that a mistyped one is not passed over."""
    advice, settings = "give a file from `hpctune learned export`", {}
    for region in _read(path, [TuningModel], advice).regions:
        if not isinstance(calls := region.pop("path", None), tuple):
            raise HpctuneError(f"cannot read {path} (a region lacks its `path`): {advice}.")
        clocks = {}
        for key, mhz in region.items():
            if key not in [f"{axis}_mhz" for axis in axes]:
                raise HpctuneError(f"cannot read {path} (a region has the unknown field `{key}`): {advice}.")
            if isinstance(mhz, tuple) or (mhz is not None and not 1 <= mhz <= MAX_MHZ):
                raise HpctuneError(f"cannot read {path} (`{key}` is {mhz}): give MHz from 1 to {MAX_MHZ}.")
            clocks[key.removesuffix("_mhz")] = mhz
        settings[calls] = Setting(clocks)
    return settings
