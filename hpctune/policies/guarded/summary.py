"""What the tuner has learned about a region, for the report's map."""

import math

from hpctune.model.outcome import Cell, Fit, RegionMap
from hpctune.model.settings import CallPath
from hpctune.policies.guarded.arms import TOP, Arms
from hpctune.policies.guarded.phase import Prospects


def region_map(path: CallPath, prospects: Prospects, arms: Arms, chosen: int, offset_w: float) -> RegionMap:
    """The node's own setting is shown as the top one."""
    phase = prospects.phase
    measured_time, measured_power = (evidence.alone() for evidence in phase.own)
    cells: dict[int, Cell] = {}
    for arm, count in sorted(phase.comparisons.items(), reverse=True):
        time_s = math.exp(phase.reference[0] + measured_time.get(arm, 0.0))
        watts = math.exp(phase.reference[1] + measured_power.get(arm, 0.0)) + offset_w
        energy = float(prospects.objective[arm])
        variance = prospects.time_belief.variance[arm]
        variance += prospects.metered_share**2 * prospects.power_belief.variance[arm]
        figures = energy, float(prospects.time[arm]), 2 * energy * math.sqrt(variance)
        fit = Fit(*(round(figure, 4) for figure in figures))
        cells[max(arm, TOP)] = Cell(arms.settings[max(arm, TOP)], count, time_s * watts, time_s, fit)
    trail = [arms.settings[arm] for arm in phase.trail]
    return RegionMap(path, None, arms.settings[max(chosen, TOP)], list(cells.values()), trail)
