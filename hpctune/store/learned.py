"""The user's learned maps and tuning models on disk. See docs/formats/learned.md.

One node of a job saves, by an atomic rename and with no lock, since many shared file systems have none.
Of two jobs that end at once the later one wins, and the file is always whole.
"""

import hashlib
import os
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.store.learned_records import (
    LEARNED_FORMAT_VERSION,
    TUNING_MODEL_VERSION,
    Learned,
    LearnedFile,
    TunedRegion,
    TuningModel,
)
from hpctune.store.records import CallPath, Setting
from hpctune.store.whole import replacing

MAX_FILE_BYTES = 32 << 20
MAX_MAPS = 4096  # of each kind in one file; the oldest go first

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    version: int = 1


def folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hpctune/learned")


def file_for(build_id: str, cpu_model: str) -> Path:
    key = hashlib.sha256(ascii((build_id, cpu_model)).encode()).hexdigest()[:16]
    return folder() / f"{key}.json"


def _read(path: Path, kind: type[Record], newest: int, advice: str) -> Record:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is over 32 MiB")
        text = raw.decode("utf-8-sig")
        if msgspec.json.decode(text, type=_Versioned).version > newest:
            raise HpctuneError(f"{path} was written by a newer hpctune: upgrade to read it.")
        return msgspec.json.decode(text, type=kind, strict=False)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): {advice}.") from error


def _replace(path: Path, contents: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(contents)
    except OSError as error:
        raise HpctuneError(f"cannot write {path} ({error.strerror}): check the folder's rights.") from error


def read_file(path: Path) -> LearnedFile:
    return _read(path, LearnedFile, LEARNED_FORMAT_VERSION, f"run `hpctune learned forget {path.stem}`")


def load(build_id: str, cpu_model: str) -> Learned | None:
    """What earlier runs learned, if anything."""
    path = file_for(build_id, cpu_model)
    return read_file(path).learned if os.path.exists(path) else None


def save(build_id: str, cpu_model: str, program: str, learned: Learned | None) -> None:
    """Add a policy's export to the store. Regions that this run did not meet are kept."""
    if learned is None or not (learned.q_maps or learned.memories):
        return
    try:
        earlier = load(build_id, cpu_model) or Learned()
    except HpctuneError as error:
        if error.__cause__ is None:  # a newer hpctune's file is left alone; a damaged one is replaced
            raise
        earlier = Learned()
    q_maps = {(q_map.path, q_map.local_rank): q_map for q_map in earlier.q_maps + learned.q_maps}
    memories = {memory.path: memory for memory in earlier.memories + learned.memories}
    record = LearnedFile(
        build_id=build_id,
        cpu_model=cpu_model,
        program=program.encode(errors="replace").decode(),
        saved_unix_s=time.time(),
        learned=Learned(learned.grid, list(q_maps.values())[-MAX_MAPS:], list(memories.values())[-MAX_MAPS:]),
    )
    _replace(file_for(build_id, cpu_model), msgspec.json.encode(record))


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


def forget(files: list[Path]) -> None:
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise HpctuneError(
                f"cannot delete {path} ({error.strerror}): check the folder's rights."
            ) from error


def write_tuning_model(path: Path, record: LearnedFile) -> TuningModel:
    regions = [TunedRegion(region, *setting) for region, setting in record.learned.chosen_settings().items()]
    model = TuningModel(program=record.program, cpu_model=record.cpu_model, regions=regions)
    _replace(path, msgspec.json.format(msgspec.json.encode(model)) + b"\n")
    return model


def read_tuning_model(path: Path) -> dict[CallPath, Setting]:
    model = _read(path, TuningModel, TUNING_MODEL_VERSION, "give a file from `hpctune learned export`")
    return {region.path: Setting(region.core_mhz, region.uncore_mhz) for region in model.regions}
