"""`static`: fixed frequencies, for the whole job or region by region."""

from hpctune.model.outcome import Outcome, RegionMap
from hpctune.model.settings import CallPath, Grid, Setting
from hpctune.policies.options import PolicyOptions
from hpctune.policies.policy import Policy
from hpctune.store.learned.records import Case, case_for


class StaticPolicy(Policy):
    """Applies the tuning model. With none, and no fixed clock, it applies what earlier runs chose."""

    is_ready = True

    def __init__(self, options: PolicyOptions, grid: Grid, leads: bool, stored: list[Case]) -> None:
        model = options.tuning_model
        if not model and not options.fixed:
            model = case_for(stored, options.case, Case.chosen_settings).chosen_settings()
        self.elsewhere = grid.nearest(options.fixed)
        self._model = {path: grid.nearest(setting) for path, setting in model.items()}
        self._applied: dict[CallPath, Setting] = {}

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        if region is None:
            return self.elsewhere
        return self._applied.setdefault(region, self._model.get(region, self.elsewhere))

    def outcome(self, offset_w: float) -> Outcome:
        return Outcome([RegionMap(path, None, setting) for path, setting in self._applied.items()])
