"""Reads one file of learned settings or one tuning model, of any version."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.store import codec
from hpctune.store.learned.records import LearnedFile
from hpctune.store.learned.version_1 import LearnedFileV1

MAX_FILE_BYTES = 32 << 20

Record = TypeVar("Record")


class DamagedFileError(HpctuneError):
    """Such a file may be replaced, unlike one that is newer or cannot be opened."""


def read_versioned(path: Path, kinds: Sequence[type[Record]], advice: str) -> Record:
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
    except OSError as error:
        raise HpctuneError(f"cannot read {path} ({error}): {advice}.") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedFileError(f"cannot read {path} ({error}): {advice}.") from error


def read_learned(path: Path) -> LearnedFile:
    # Version 3 only added fields to version 2.
    kinds: list[type[LearnedFileV1 | LearnedFile]] = [LearnedFileV1, LearnedFile, LearnedFile]
    record = read_versioned(path, kinds, f"run `hpctune learned forget {path.name.partition('.')[0]}`")
    return record.upgraded() if isinstance(record, LearnedFileV1) else record
