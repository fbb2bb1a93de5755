"""What a policy has learned about a run."""

from msgspec import Struct

from hpctune.model.settings import CallPath, Setting

# Why `per-step` changes no clock. Stored records keep nothing but these words.
NO_PLAIN_SRUN = "per-step works only before a plain srun that asks for no frequency"
NOT_APPLIED = "Slurm did not apply"
NO_FREQUENCIES = "the node shows no frequencies that Slurm could set"
NO_PROGRESS = "hpctune found nothing to count the program's progress by, so steps cannot be compared"


class Fit(Struct, frozen=True, array_like=True):
    """What the policy believes of a setting, from all its trials: ratios to the node's own setting."""

    energy: float
    time: float
    energy_margin: float  # half the 95% interval


class Cell(Struct, frozen=True, omit_defaults=True):
    """What one setting cost in one region, per unit of work, with the power offset."""

    setting: Setting
    visits: int
    energy_j: float
    time_s: float
    fit: Fit | None = None


class RegionMap(Struct, frozen=True):
    """What a policy learned about a region."""

    path: CallPath
    rank: int | None  # None when the ranks share one map
    chosen: Setting
    cells: list[Cell] = []
    trail: list[Setting] = []  # the settings tried, in order; only the first few hundred


class Outcome(Struct, frozen=True):
    maps: list[RegionMap] = []
    remark: str = ""  # why nothing was measured or saved, where the policy knows
    case: str = ""  # under which what was learned is kept
    started_from: str = ""  # the case whose evidence the run began with
    earlier_runs: int = 0  # of this case
