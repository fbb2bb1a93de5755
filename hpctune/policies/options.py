"""What a policy is told when it is made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import OWN_SETTING, CallPath, Setting

# Each objective is energy times time to this power.
OBJECTIVES = {"energy": 0, "edp": 1, "ed2p": 2}
RESTART_MODES = ("discard", "continue", "reuse")


@dataclass(frozen=True)
class PolicyOptions:
    """The user's choices. Making one checks them."""

    name: str = "guarded"
    max_slowdown_percent: float = 5.0
    power_cap_w: float | None = None
    objective: str = "energy"
    alpha: float = 0.1
    gamma: float = 0.5
    epsilon: float = 0.25
    start: Setting = OWN_SETTING  # `paper`'s first state
    restart: str = "continue"
    seed: int = 0
    fixed: Setting = OWN_SETTING  # `static`, wherever the model says nothing
    tuning_model: Mapping[CallPath, Setting] = field(default_factory=dict)
    case: str | None = None
    time_limit_s: float = math.inf  # from the start of the run

    def __post_init__(self) -> None:
        if self.objective not in OBJECTIVES:
            raise HpctuneError(f"unknown objective {self.objective!r}: use {', '.join(OBJECTIVES)}.")
        if self.restart not in RESTART_MODES:
            raise HpctuneError(f"unknown restart mode {self.restart!r}: use {', '.join(RESTART_MODES)}.")
        if not 0 <= self.max_slowdown_percent <= 1000:
            raise HpctuneError("--max-slowdown is a percentage: give a number from 0 to 1000.")
        for name in ("alpha", "gamma", "epsilon"):
            if not 0 <= getattr(self, name) <= 1:
                raise HpctuneError(f"--{name} is out of range: give a number from 0 to 1.")
