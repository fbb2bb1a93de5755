"""A phase model on disk: a NumPy `.npz` archive with a JSON header. See docs/formats/phase-model.md."""

import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hpctune.model.errors import HpctuneError
from hpctune.store import codec
from hpctune.store.atomic import write_whole

VERSION = 3
MAX_BYTES = 1 << 30  # unpacked; the largest model of the public sets takes 15 MB

Arrays = dict[str, NDArray[Any]]


class StoredTrace(msgspec.Struct, array_like=True):
    name: str
    machine: str
    spans: list[tuple[int, str]]  # samples and label, in order


class Header(msgspec.Struct, kw_only=True):
    version: int = 1
    method: str
    dft_samples: int
    seed: int
    period_s: float
    simulated: bool
    traces: list[StoredTrace]


def write(path: Path, header: Header, arrays: Arrays) -> None:
    """An earlier file at `path` stays whole until the new one is."""
    members: dict[str, Any] = arrays | {"header": np.frombuffer(msgspec.json.encode(header), np.uint8)}
    archive = io.BytesIO()
    np.savez_compressed(archive, **members)
    write_whole(path, archive.getvalue())


def read(path: Path) -> tuple[Header, Arrays]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise HpctuneError(f"{path} unpacks to over 1 GiB, too large for a model: train on less.")
            arrays = {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
        header = arrays.pop("header").tobytes()
        if codec.version_of(header) > VERSION:
            raise HpctuneError(f"{path} was written by a newer hpctune: upgrade to read it.")
        return msgspec.json.decode(header, type=Header), arrays
    except OSError as error:
        raise HpctuneError(
            f"cannot read {path} ({error.strerror}): give a file from `hpctune train`."
        ) from error
    except (
        zipfile.BadZipFile, zlib.error, msgspec.DecodeError, EOFError,
        KeyError, ValueError, MemoryError, RuntimeError,
    ) as error:  # fmt: skip
        raise not_a_model(path) from error


def not_a_model(path: Path) -> HpctuneError:
    return HpctuneError(f"{path} is not a phase model, or is damaged: make one with `hpctune train`.")
