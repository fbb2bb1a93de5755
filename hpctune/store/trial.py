"""One run of a job as `evidence.sbatch` saw it from outside. See docs/formats/trial.md."""

from pathlib import Path
from typing import Annotated

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.store import codec

VERSION = 1
FILE_NAME = "trial.json"
MAX_BYTES = 1 << 16

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class TrialRecord(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    start_unix_s: Amount
    end_unix_s: Amount
    exit_status: int = 0
    meters: str = "../meters"  # a run folder whose power log covers the trial
    slurm_energy_j: Amount | None = None
    work: Amount | None = None


def read_trial(folder: Path) -> TrialRecord:
    path = folder / FILE_NAME
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
        if codec.version_of(data) > VERSION:
            raise HpctuneError(f"{path} is from a newer hpctune: upgrade to read it.")
        return codec.decode(data, TrialRecord)
    except (OSError, RecursionError, msgspec.DecodeError) as error:
        raise HpctuneError(f"cannot read {path} ({error}): leave that folder out.") from error
