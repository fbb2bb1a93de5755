"""The best that fixed settings can do, chosen with full knowledge of the surfaces."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctune.model.settings import Setting
from hpctune.simulation.scenario import ModelledRegion


class Best(NamedTuple):
    saving_percent: float
    slowdown_percent: float
    settings: tuple[Setting, ...]  # one for each region


class _Cost(NamedTuple):
    time_s: float
    energy_j: float
    settings: tuple[Setting, ...]


def _cost(regions: Sequence[ModelledRegion], setting: Setting) -> _Cost:
    points = []
    for region in regions:
        points.append((region.visit_s, *region.surfaces[0].points[setting]))
        if extra := region.extra:
            windows = region.visit_s / (region.window_s or region.visit_s)
            points.append((windows * extra.per_window * extra.seconds, *extra.surface.points[setting]))
    time_s = sum(visit_s * time for visit_s, time, _ in points)
    return _Cost(
        time_s, sum(visit_s * time * watts for visit_s, time, watts in points), (setting,) * len(regions)
    )


def _best(
    regions: Sequence[ModelledRegion], costs: list[_Cost], max_slowdown_percent: float, time_exponent: int
) -> Best:
    default = _cost(regions, regions[0].surfaces[0].grid.top)
    limit_s = default.time_s * (1 + max_slowdown_percent / 100 + 1e-12)
    best = min((c for c in costs if c.time_s <= limit_s), key=lambda c: c.energy_j * c.time_s**time_exponent)
    return Best(
        100 * (1 - best.energy_j / default.energy_j), 100 * (best.time_s / default.time_s - 1), best.settings
    )


def best_fixed(
    regions: Sequence[ModelledRegion], max_slowdown_percent: float, time_exponent: int = 0
) -> Best:
    """One setting for the whole job."""
    costs = [_cost(regions, setting) for setting in regions[0].surfaces[0].points]
    return _best(regions, costs, max_slowdown_percent, time_exponent)


def best_per_region(
    regions: Sequence[ModelledRegion], max_slowdown_percent: float, time_exponent: int = 0
) -> Best:
    """One setting for each region. Exact: only choices that lose on both time and energy are dropped."""
    front = [_Cost(0.0, 0.0, ())]
    for region in regions:
        own = [_cost([region], setting) for setting in region.surfaces[0].points]
        sums = [_Cost(a[0] + b[0], a[1] + b[1], a.settings + b.settings) for a in front for b in own]
        front = []
        for cost in sorted(sums, key=lambda cost: cost[:2]):
            if not front or cost.energy_j < front[-1].energy_j:
                front.append(cost)
    return _best(regions, front, max_slowdown_percent, time_exponent)


def least_time_s(costs: Sequence[Sequence[tuple[float, float]]], cap_w: float) -> float | None:
    """Under a cap on the mean power. `costs` has each part's seconds and joules at each setting.

    A part may mix its settings. None if no mix meets the cap.
    """
    from scipy.optimize import linprog  # It is slow to import.

    seconds, joules = np.concatenate(costs).T
    belongs = np.repeat(np.eye(len(costs)), [len(part) for part in costs], axis=1)
    best = linprog(seconds, [joules - cap_w * seconds], [0], belongs, np.ones(len(costs)))
    return float(best.fun) if best.success else None


def least_slowdown_percent(regions: Sequence[ModelledRegion], cap_w: float) -> float | None:
    costs = [[_cost([region], setting)[:2] for setting in region.surfaces[0].points] for region in regions]
    time_s, default = least_time_s(costs, cap_w), _cost(regions, regions[0].surfaces[0].grid.top)
    return None if time_s is None else round(100 * (time_s / default.time_s - 1), 3)
