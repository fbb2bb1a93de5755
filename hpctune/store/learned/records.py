"""What policies keep between runs, and the tuning model that `--policy static` applies."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from hpctune.model.settings import CallPath, Setting

LEARNED_FORMAT_VERSION = 3
TUNING_MODEL_VERSION = 1
VIRTUAL_CPU_MODEL = "hpctune virtual node"

Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Finite = Annotated[float, Meta(gt=-1e15, lt=1e15)]
UnixTime = Annotated[float, Meta(ge=0, lt=1e11)]


class QState(Struct, frozen=True, array_like=True):
    """One state of the published learner."""

    setting: Setting
    q_values: Annotated[list[float], Meta(min_length=9, max_length=9)]
    energy_j: Positive | None  # the last measured there, per unit of work


class QMap(Struct, frozen=True):
    """The published learner's map for one rank and region."""

    path: CallPath
    local_rank: int  # the rank's place among those of its node
    last: Setting
    chosen: Setting
    states: list[QState]


class StoredEvidence(Struct, frozen=True):
    """The log-likelihood of the settings' effects θ is pull·θ − θ·precision·θ / 2."""

    precision: list[Finite]  # row by row
    pull: list[Finite]


class RegionMemory(Struct, frozen=True):
    """What `guarded` knows about one phase of a region. Effects are log ratios to the node's own clocks."""

    path: CallPath
    chosen: Setting
    reference: tuple[float, float]  # untuned log seconds per unit of work and log watts; 0 if unknown
    unit: str
    settings: Annotated[list[Setting], Meta(max_length=512)]
    time: StoredEvidence
    power: StoredEvidence
    seconds: float = 0.0  # spent in this phase
    supersedes: bool = False  # Earlier evidence on this phase proved wrong, and is dropped.

    def __post_init__(self) -> None:
        count = len(self.settings)
        sizes = {(len(evidence.precision), len(evidence.pull)) for evidence in (self.time, self.power)}
        if sizes != {(count**2, count)} or len(set(self.settings)) < count:
            raise ValueError("the evidence does not fit the settings")


class Case(Struct, frozen=True):
    """What is known about one input of a program. Each policy fills its own list."""

    name: str
    is_named: bool = False  # The user named it. The others go by their command, pace and power.
    memories: list[RegionMemory] = []
    q_maps: list[QMap] = []
    runs: int = 0
    saved_j: float = 0.0  # as those runs measured it
    used_unix_s: UnixTime = 0.0
    runtime_s: float = 0.0  # of the latest run
    commands: list[str] = []  # digests of the command lines of its runs, the latest first

    def chosen_settings(self) -> dict[CallPath, Setting]:
        """Each region's setting: `guarded`'s for its longest phase, else that of `paper`'s first rank."""
        by_rank = sorted(self.q_maps, key=lambda q_map: -q_map.local_rank)
        longest: dict[CallPath, RegionMemory] = {}
        for memory in self.memories:
            if memory.path not in longest or memory.seconds > longest[memory.path].seconds:
                longest[memory.path] = memory
        of_paper = {q_map.path: q_map.chosen for q_map in by_rank}
        return of_paper | {path: memory.chosen for path, memory in longest.items()}


def case_for(cases: list[Case], name: str | None, serves: Callable[[Case], object]) -> Case:
    """The case of this name, or with none the latest that serves; an empty one if there is none yet."""
    fitting = [case for case in cases if (case.name == name if name else serves(case))]
    return max(fitting, key=lambda case: case.used_unix_s, default=Case(name or "input 1", bool(name)))


class LearnedFile(Struct, kw_only=True):
    """All that is known about one build of a program on one CPU model."""

    version: int = LEARNED_FORMAT_VERSION
    build_id: str
    cpu_model: str
    program: str
    saved_unix_s: UnixTime
    cases: list[Case]
    merged_files: list[str] = []  # runs' files that are part of this one, and may not be deleted yet

    @property
    def is_simulated(self) -> bool:
        return self.cpu_model.startswith(VIRTUAL_CPU_MODEL)


class TuningModel(Struct, kw_only=True):
    """A fixed setting for each region: its `path`, and `AXIS_mhz` for each axis that it sets."""

    version: int = TUNING_MODEL_VERSION
    program: str = ""
    cpu_model: str = ""
    regions: list[dict[str, CallPath | int | None]]
