"""Whether hpctune is worth keeping on for a job, from the saving that the run measured."""

import math
from typing import Literal

from msgspec import Struct

from hpctune.model.account import Estimate, Saving

Action = Literal["keep", "drop", "undecided", "untuned"]

WORTHWHILE_PERCENT = 1.0  # a saving that is surely smaller is not worth a line in the job script
PROMISING_PERCENT = 2.0  # a forecast of this much outweighs what a first run paid for learning
LEARNING_S = 60.0  # a shorter run has tried too little to show that nothing pays
MAX_LONGER = 1000.0  # times as long a run


class Verdict(Struct, frozen=True):
    action: Action
    reason: str  # a clause, to follow "Keep hpctune on:" and the like
    needs_s: float | None = None  # the further run time that would decide an `undecided`; an estimate


def decide(
    saving: Saving | None,
    tuned_s: float,
    overhead_percent: float = 0.0,
    forecast_percent: float | None = None,
) -> Verdict:
    """`tuned_s` is that of one node, and `forecast_percent` is `Forecast.within_bound`, before overhead."""
    if tuned_s <= 0:
        return Verdict("untuned", "no clock was changed")
    if saving is None or saving.energy is None:
        # Four times the time halves the interval.
        return Verdict("undecided", "too little was measured to tell", _rounded(max(LEARNING_S, 3 * tuned_s)))
    energy, slowdown = saving.energy, saving.slowdown.percent
    expected = None if forecast_percent is None else forecast_percent - overhead_percent
    action = _action(energy, tuned_s, expected)
    if action == "keep":
        pace = f"took {slowdown:.1f}% longer" if slowdown >= 0.05 else "took no longer"
        return Verdict(action, f"it saved {_share(energy)}, and the job {pace}")
    if energy.high < 0:
        loss = f"it wasted {_share(Estimate(-energy.percent, -energy.high, -energy.low))}"
        if action == "undecided":
            return Verdict(action, f"{loss} while learning", _needs_s(energy, tuned_s, expected))
        if overhead_percent >= -energy.percent / 2:
            return Verdict(
                action, f"{loss}, because its own work took {overhead_percent:.1f}% of the job's time"
            )
        return Verdict(action, f"{loss}, because the lower clocks that it tried did not pay")
    if action == "drop":
        return Verdict(action, f"even at best it saved under {WORTHWHILE_PERCENT:g}% of the energy")
    reason = f"a saving of {_share(energy)} cannot be told from none"
    return Verdict(action, reason, _needs_s(energy, tuned_s, expected))


def _action(energy: Estimate, tuned_s: float, expected: float | None) -> Action:
    if energy.low > 0:
        return "keep"
    if expected is not None and expected >= PROMISING_PERCENT:
        return "undecided"
    is_spent = energy.high < WORTHWHILE_PERCENT and tuned_s >= LEARNING_S
    return "drop" if energy.high < 0 or is_spent else "undecided"


def _needs_s(energy: Estimate, tuned_s: float, expected: float | None) -> float:
    """The further time saves what is expected, and the interval narrows with the root of the whole time."""
    further = energy.percent if expected is None else expected
    longer = 1.25
    while longer < MAX_LONGER:
        mean = (energy.percent + further * (longer - 1)) / longer
        low, high = (mean + (end - energy.percent) / math.sqrt(longer) for end in (energy.low, energy.high))
        if _action(Estimate(mean, low, high), tuned_s * longer, expected) != "undecided":
            break
        longer *= 1.1
    return _rounded(tuned_s * (longer - 1))


def _rounded(seconds: float) -> float:
    """Up, to a figure that does not look exact."""
    step_s = 10 if seconds < 120 else 60 if seconds < 3600 else 1800
    return float(step_s * math.ceil(seconds / step_s))


def _share(energy: Estimate) -> str:
    return f"{energy.percent:z.1f}% of the energy (95% interval {energy.low:z.1f} to {energy.high:z.1f}%)"
