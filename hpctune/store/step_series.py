"""The earlier steps of one case under `--policy per-step`. See docs/formats/learned.md."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import OWN_SETTING, Setting
from hpctune.store import codec, learned
from hpctune.store.atomic import cannot_write

VERSION = 1
MAX_STEPS = 200  # only the latest are used
_TAIL_BYTES = 1 << 20

Positive = Annotated[float, Meta(gt=0, le=1e18)]
Megahertz = Annotated[int, Meta(ge=1, le=learned.MAX_MHZ)]


class StepRecord(Struct, frozen=True, kw_only=True):
    """As the step's first node saw it."""

    version: int = VERSION
    node: str = ""
    cpu_model: str = ""
    steps_mhz: dict[str, tuple[Megahertz, ...]] = {}  # by axis, what the node offers
    has_userspace: bool = True  # the governor that Slurm needs for a single frequency
    asked: Setting = OWN_SETTING  # once honoured, as Slurm and the driver have rounded it
    honoured: bool = True
    runtime_s: Positive
    time_per_work_s: dict[str, Positive] = {}  # by what the work was counted in
    watts: Positive | None = None  # of one node, with the offset
    meter: str = ""
    slurm_step: str = ""  # JOB.STEP, where there was no meter, so that Slurm's accounting can stand in
    offset_w: Annotated[float, Meta(ge=0, le=1e18)] = 0.0


def file_for(case: str) -> Path:
    return learned.folder() / "steps" / f"{hashlib.sha256(ascii(case).encode()).hexdigest()[:16]}.jsonl"


def load(case: str) -> list[StepRecord]:
    """Oldest first. A torn line is passed over."""
    path, steps = file_for(case), []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        for line in file.read().splitlines()[-2 * MAX_STEPS :]:
            with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                if codec.version_of(line) > VERSION:
                    raise HpctuneError(f"{path} was written by a newer hpctune: upgrade to read it.")
                steps.append(codec.decode(line, StepRecord))
    return steps[-MAX_STEPS:]


def with_accounting(
    steps: list[StepRecord], joules_per_node: Callable[[Collection[str]], Mapping[str, float]]
) -> list[StepRecord]:
    """Gives the steps that had no meter their power from Slurm, which knows it only once they have ended."""
    # A requeued job uses its steps' numbers again, and Slurm then reports on the latest.
    latest = {step.slurm_step: index for index, step in enumerate(steps) if step.slurm_step}
    steps = steps.copy()
    for name, joules in joules_per_node(latest.keys()).items():
        step = steps[latest[name]]
        watts = joules / step.runtime_s + step.offset_w
        steps[latest[name]] = msgspec.structs.replace(step, watts=watts, meter="Slurm's accounting")
    return steps


def add(case: str, step: StepRecord, *, afresh: bool) -> None:
    path = file_for(case)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb" if afresh else "ab") as file:
            file.write(b"\n" + codec.encode(step))
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
