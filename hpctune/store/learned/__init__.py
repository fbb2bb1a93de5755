"""The user's learned maps and tuning models on disk. See docs/formats/learned.md."""

import hashlib
import os
import time
from collections.abc import Collection
from pathlib import Path

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import CallPath, Setting
from hpctune.store import codec
from hpctune.store.atomic import cannot_write, write_whole
from hpctune.store.learned import shared_files
from hpctune.store.learned.merging import case_of_command, merged
from hpctune.store.learned.reading import read_versioned
from hpctune.store.learned.records import Case, LearnedFile, TuningModel

MAX_MHZ = 100_000


def folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hpctune/learned")


def file_for(build_id: str, cpu_model: str) -> Path:
    key = hashlib.sha256(ascii((build_id, cpu_model)).encode()).hexdigest()[:16]
    return folder() / f"{key}.json"


def read_file(path: Path) -> LearnedFile:
    """With the runs that are saved beside it."""
    if (record := shared_files.read(path)) is None:
        raise HpctuneError(
            f"cannot read {path} (nothing whole is left): run `hpctune learned forget {path.stem}`."
        )
    return record


def load(build_id: str, cpu_model: str) -> list[Case]:
    """What earlier runs learned, if anything."""
    return _cases_in(file_for(build_id, cpu_model))


def _cases_in(path: Path) -> list[Case]:
    record = shared_files.read(path)
    return record.cases if record else []


def load_with_the_sites(build_id: str, cpu_model: str, site_folder: str) -> list[Case]:
    """The user's own evidence on a case is added to what the site has published under that name."""
    own, path = load(build_id, cpu_model), Path(site_folder, file_for(build_id, cpu_model).name)
    try:
        published = _cases_in(path) if site_folder else []
    except HpctuneError:
        if not own:
            problem = "is unreadable, damaged or too new"
            raise HpctuneError(f"the site's {path} {problem}: tell your administrator.") from None
        published = []
    cases: dict[str, Case] = {}
    for case in published:
        name = case.name if case.is_named else f"site's {case.name}"
        cases[name] = msgspec.structs.replace(case, name=name, runs=0, saved_j=0.0)
    for case in own:
        cases[case.name] = merged([cases.pop(case.name)], case)[0] if case.name in cases else case
    return list(cases.values())


def load_for_command(build_ids: list[str], command: str, cpu_model: str, site_folder: str) -> list[Case]:
    """A job may be filed under its first program, or under a script that goes on to run others.

    This gives the cases of the one that last ran this command, or else of the first that has any.
    """

    def preference(cases: list[Case]) -> tuple[float, bool]:
        same = case_of_command(cases, command)
        return (same.used_unix_s if same else 0.0), bool(cases)

    return max((load_with_the_sites(each, cpu_model, site_folder) for each in build_ids), key=preference)


def save(
    build_id: str, cpu_model: str, program: str, case: Case, run_id: str = "", has_ended: bool = True
) -> None:
    """`case` holds one run's own evidence. A run that saves again gives the same `run_id` each time."""
    if not (case.q_maps or case.memories):
        return
    now_s = time.time()
    record = LearnedFile(
        build_id=build_id,
        cpu_model=cpu_model,
        program=program,
        saved_unix_s=now_s,
        cases=[msgspec.structs.replace(case, used_unix_s=now_s)],
    )
    shared_files.save_run(file_for(build_id, cpu_model), run_id or new_run_id(), record, has_ended)


def new_run_id() -> str:
    return os.urandom(8).hex()


def find(wanted: str | None) -> list[Path]:
    """The files with this id or for the program of this name; all of them for None."""
    files = shared_files.main_files(folder())
    if wanted is None:
        return files

    def is_for_program(path: Path) -> bool:
        try:
            program = os.path.basename(read_file(path).program)
        except HpctuneError:
            return False
        # "python3.11 train.py" also goes by its script alone, and "python3.11 -m app" by its module.
        script = program.partition(" ")[2].removeprefix("-m ")
        return Path(wanted).name in {program, script} - {""}

    found = [path for path in files if path.stem == wanted] or list(filter(is_for_program, files))
    if not found:
        raise HpctuneError(f"nothing is learned for {wanted!r}: `hpctune learned` lists what is.")
    return found


def forget(files: list[Path], case_name: str | None = None) -> list[Path]:
    """Delete these files, or only one case of each. Gives the files that changed."""
    if case_name is not None:
        files = [path for path in files if any(case.name == case_name for case in read_file(path).cases)]
        if not files:
            raise HpctuneError(f"there is no case {case_name!r}: `hpctune learned` lists the cases.")
    for path in files:
        try:
            if case_name is not None:
                shared_files.forget_case(path, case_name)
            else:
                shared_files.forget(path)
        except OSError as error:
            raise HpctuneError(
                f"cannot change {path} ({error.strerror}): check the folder's rights and free space."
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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
    write_whole(path, msgspec.json.format(codec.encode(model)) + b"\n")
    return model


def read_tuning_model(path: Path, axes: Collection[str]) -> dict[CallPath, Setting]:
    """`axes` are all that hpctune knows, so that a mistyped one is not passed over."""
    advice, settings = "give a file from `hpctune learned export`", {}
    for region in read_versioned(path, [TuningModel], advice).regions:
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
