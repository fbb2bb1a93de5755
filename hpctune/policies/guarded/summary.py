"""What a run has learned, for its report: a setting and a map for each region, and what they would save."""

import math

import numpy as np

from hpctune.model.outcome import WIDER_BOUND_PERCENT, Cell, Fit, Forecast, RegionMap
from hpctune.policies.guarded.arms import REFERENCE, Arms
from hpctune.policies.guarded.learner import RegionLearner
from hpctune.policies.guarded.scores import Scores
from hpctune.policies.policy import JobState

Known = list[tuple[RegionLearner, Scores]]


def _shares(known: Known, state: JobState) -> list[float]:
    whole_s = max(state.elapsed_s, sum(learner.total_s for learner, _ in known), 1e-3)
    return [learner.total_s / whole_s for learner, _ in known]


def chosen_arms(known: Known, state: JobState, allowed_loss: float) -> list[int]:
    """One tried arm for each region, such that together they keep the bound. The best bargains go first."""
    shares, arms = _shares(known, state), [REFERENCE] * len(known)
    spare = allowed_loss * sum(shares)
    while True:
        bargains = []
        for place, (learner, scores) in enumerate(known):
            tried, now = np.array(sorted(learner.windows), np.intp), arms[place]
            costs = shares[place] * (scores.loss[tried] - scores.loss[now])
            gains = shares[place] * scores.watts * (scores.table[0, now] - scores.table[0, tried])
            fits = (gains > 0) & (
                scores.loss[tried] <= allowed_loss if state.side_by_side else costs <= spare
            )
            bargains += [
                (gain / max(cost, 1e-9), gain, cost, place, arm)
                for gain, cost, arm in zip(gains[fits], costs[fits], tried[fits].tolist(), strict=True)
            ]
        if not bargains:
            return arms
        _, _, cost, place, arms[place] = max(bargains)
        spare -= cost


def region_map(learner: RegionLearner, scores: Scores, arms: Arms, chosen: int, offset_w: float) -> RegionMap:
    def spelled(arm: int) -> int:
        return max(arm, 1)  # the reference is shown as the top setting

    effects = np.zeros((2, len(arms)))
    for quantity, comparisons in enumerate(learner.comparisons):
        effects[quantity, comparisons.evidence.arms] = comparisons.evidence.alone()[0]
    cells: dict[int, Cell] = {}
    if reference := learner.at_reference:
        times_s, watts = np.exp(effects + np.array(reference)[:, None]).tolist()
        time_doubt, power_doubt = scores.doubts(REFERENCE)
        for arm, visits in sorted(learner.windows.items(), reverse=True):
            margin = 2 * scores.energy[arm] * math.sqrt(time_doubt[arm] + power_doubt[arm])
            fit = Fit(*(round(float(figure), 4) for figure in (scores.energy[arm], scores.time[arm], margin)))
            energy_j = times_s[arm] * (watts[arm] + offset_w)
            cells[spelled(arm)] = Cell(arms.settings[spelled(arm)], visits, energy_j, times_s[arm], fit)
    trail = [arms.settings[spelled(arm)] for arm in learner.trail]
    return RegionMap(learner.path, None, arms.settings[spelled(chosen)], list(cells.values()), trail)


def forecast(known: Known, state: JobState, max_loss: float) -> Forecast | None:
    whole_w = state.mean_w + state.offset_w
    if not known or whole_w <= 0:
        return None
    losses = extra_w = np.zeros(len(known[0][1].best))
    untuned_w = 0.0
    for share, (_, scores) in zip(_shares(known, state), known, strict=True):
        losses = losses + share * scores.loss[scores.best]
        extra_w = extra_w + share * scores.watts * (scores.energy[scores.best] - 1)
        untuned_w += share * scores.watts
    tunable = sum(_shares(known, state))
    savings = -100 * extra_w / (untuned_w + (1 - tunable) * whole_w)
    curve = np.maximum.accumulate(losses[::-1]), savings[::-1]
    wider_loss = 1 - 1 / (1 + WIDER_BOUND_PERCENT / 100)
    within, wider, free = (round(float(np.interp(loss, *curve)), 2) for loss in (max_loss, wider_loss, 1.0))
    return Forecast(within, wider, free, round(tunable, 3))
