"""What a policy has learned about a run."""

from msgspec import Struct

from hpctune.model.account import Estimate
from hpctune.model.settings import CallPath, Setting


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


class Forecast(Struct, frozen=True):
    """What the learned settings would save of the whole job's energy, in percent. Modelled, not measured."""

    within_bound: float  # with nothing left to learn, and before overhead
    within_wider_bound: float  # of WIDER_BOUND_PERCENT
    with_no_bound: float
    tunable_share: float  # of the energy: in regions that have a measure of work


WIDER_BOUND_PERCENT = 10.0


class Outcome(Struct, frozen=True):
    maps: list[RegionMap] = []
    saving: Estimate | None = None  # of this node; in format 1, of `nodes_pooled` nodes
    slowdown: Estimate | None = None
    nodes_pooled: int = 1
    remark: str = ""  # why nothing was measured or saved, where the policy knows
    forecast: Forecast | None = None
    case: str = ""  # under which what was learned is kept
    started_from: str = ""  # the case whose evidence the run began with
    earlier_runs: int = 0  # of this case
