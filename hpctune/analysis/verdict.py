"""Whether hpctune is worth keeping on for a job, from the saving and slowdown that the run measured."""

import math
from typing import Literal

from msgspec import Struct

from hpctune.model.account import Estimate, Saving

Action = Literal["keep", "drop", "undecided", "untuned", "over-cap"]

WORTHWHILE_PERCENT = 1.0  # A smaller saving is not worth a line in the job script.
WORTHWHILE_SHARE_OF_SLOWDOWN = 1 / 3  # Nor is one that is small beside the time that it cost.
# A shorter run has tried too little to show that nothing pays, and hpctune's start weighs too much in it.
LEARNING_S = 60.0
MAX_LONGER = 100.0  # A run that would have to be more times as long than this is not proposed.


class Verdict(Struct, frozen=True):
    action: Action
    reason: str  # a clause, to follow "Keep hpctune on:" and the like
    needs_s: float | None = None  # the further run time that may decide an `undecided`


def is_within_bound(slowdown: Estimate, bound_percent: float) -> bool:
    """Goes by the figure as the report prints it."""
    return round(slowdown.percent, 1) <= bound_percent


def decide(
    saving: Saving | None, tuned_s: float, overhead_percent: float = 0.0, *, bound_percent: float = math.inf
) -> Verdict:
    """`tuned_s` is the time for which one node was tuned."""
    if tuned_s <= 0:
        return Verdict("untuned", "no clock was changed")
    if saving and not is_within_bound(saving.slowdown, bound_percent):
        return _over_bound(saving, tuned_s, overhead_percent, bound_percent)
    if saving is None or saving.energy is None:
        # Four times the time halves the interval.
        return Verdict("undecided", "too little was measured to tell", _rounded(max(LEARNING_S, 3 * tuned_s)))
    energy, slowdown = saving.energy, saving.slowdown.percent
    action = _action(energy, slowdown, tuned_s)
    pace = pace_in_words(slowdown)
    if action == "keep":
        return Verdict(action, f"it {effect_in_words(energy)}, and the job {pace}")
    if action == "undecided":
        if energy.high < _worthwhile_percent(slowdown):
            caveat = f"but {_too_short(tuned_s)}"
        elif energy.low > 0:
            caveat = f"and the job {pace}, which may not be worth it"
        else:
            caveat = "which is too uncertain to act on"
        return Verdict(action, f"it {effect_in_words(energy)}, {caveat}", _needs_s(energy, slowdown, tuned_s))
    if energy.high >= 0:
        best = f"even at best it saved under {_worthwhile_percent(slowdown):.2g}% of the energy"
        return Verdict(action, f"{best}, and the job {pace}")
    if overhead_percent >= -energy.percent / 2:
        cause = f"its own work took {overhead_percent:.1f}% of the job's time"
    else:
        cause = "the lower clocks that it tried did not pay"
    return Verdict(action, f"it {effect_in_words(energy)}, because {cause}")


def pace_in_words(slowdown_percent: float) -> str:
    return f"took {slowdown_percent:.1f}% longer" if slowdown_percent >= 0.05 else "took no longer"


def _over_bound(saving: Saving, tuned_s: float, overhead_percent: float, bound_percent: float) -> Verdict:
    energy, slowdown = saving.energy, saving.slowdown
    reason = f"the job took {slowdown.percent:.1f}% longer {interval_in_words(slowdown)}"
    reason += f", over its limit of {bound_percent:g}%"
    if energy:
        reason += f"; hpctune {effect_in_words(energy)}"
    if tuned_s < LEARNING_S and slowdown.low - overhead_percent <= bound_percent:
        return Verdict("undecided", f"{reason}; {_too_short(tuned_s)}")
    is_poor = energy and _action(energy, slowdown.percent, tuned_s) == "drop"
    return Verdict("drop" if slowdown.low > bound_percent or is_poor else "undecided", reason)


def _too_short(tuned_s: float) -> str:
    return f"{max(tuned_s, 1):.0f} s of tuning is too short to judge by"


def _worthwhile_percent(slowdown_percent: float) -> float:
    return max(WORTHWHILE_PERCENT, WORTHWHILE_SHARE_OF_SLOWDOWN * slowdown_percent)


def _action(energy: Estimate, slowdown_percent: float, tuned_s: float) -> Action:
    worthwhile = _worthwhile_percent(slowdown_percent)
    if energy.low > 0 and energy.percent >= worthwhile:
        return "keep"
    return "drop" if energy.high < worthwhile and tuned_s >= LEARNING_S else "undecided"


def _needs_s(energy: Estimate, slowdown_percent: float, tuned_s: float) -> float | None:
    """Takes the figures to stay as they are, and the interval to narrow with the square root of the time."""
    longer = 1.25
    while longer < MAX_LONGER:
        low, high = (
            energy.percent + (end - energy.percent) / math.sqrt(longer) for end in (energy.low, energy.high)
        )
        if _action(Estimate(energy.percent, low, high), slowdown_percent, tuned_s * longer) != "undecided":
            return _rounded(tuned_s * (longer - 1))
        longer *= 1.1
    return None


def _rounded(seconds: float) -> float:
    """Rounds up, to a figure that does not look exact."""
    step_s = 10 if seconds < 120 else 60 if seconds < 3600 else 1800
    return float(step_s * math.ceil(seconds / step_s))


def effect_in_words(energy: Estimate) -> str:
    if round(energy.percent, 1) >= 0:
        return f"saved {energy.percent:z.1f}% of the energy {interval_in_words(energy)}"
    loss = Estimate(-energy.percent, -energy.high, -energy.low)
    return f"used {loss.percent:.1f}% more energy {interval_in_words(loss)}"


def interval_in_words(estimate: Estimate) -> str:
    return f"(95% interval {estimate.low:z.1f} to {estimate.high:z.1f}%)"
