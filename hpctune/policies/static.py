"""`static`: fixed frequencies, for the whole job or region by region."""

from hpctune.policies.grid import nearest
from hpctune.policies.options import NodeContext, PolicyOptions
from hpctune.policies.policy import Policy
from hpctune.store.learned_records import Learned
from hpctune.store.records import CallPath, Grid, Outcome, RegionMap, Setting


class StaticPolicy(Policy):
    """Applies the tuning model. With none, and no fixed clock, it applies what earlier runs chose."""

    def __init__(self, options: PolicyOptions, grid: Grid, node: NodeContext, stored: Learned) -> None:
        model = options.tuning_model
        if not model and options.fixed == Setting():
            model = stored.chosen_settings()
        self._elsewhere = nearest(grid, options.fixed)
        self._model = {path: nearest(grid, setting) for path, setting in model.items()}
        self._applied: dict[CallPath, Setting] = {}

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        if region is None:
            return self._elsewhere
        return self._applied.setdefault(region, self._model.get(region, self._elsewhere))

    def outcome(self) -> Outcome:
        maps = [RegionMap(path, None, setting) for path, setting in self._applied.items()]
        return Outcome(maps, remark="`static` runs no reference windows")
