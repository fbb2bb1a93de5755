"""Tells what a part can have drawn from a reset or a glitch. Runs and the ledger share this test."""

from hpctune.hardware.meters.meter import Meter, Scope

# Well above what any such part that is sold draws at any moment.
PEAK_W = {
    Scope.NODE: 30_000,
    Scope.PLATFORM: 30_000,
    Scope.MODULE: 6000,
    Scope.PACKAGE: 2000,
    Scope.DRAM: 1000,
    Scope.GPU: 4000,
    Scope.PART: 6000,
}
# Above what a part whose counter wraps draws for long, unless it is rated higher.
SUSTAINED_W = {Scope.PACKAGE: 700, Scope.DRAM: 300, Scope.GPU: 1000, Scope.PLATFORM: 2000}
SLACK_S = 0.05  # A read is not at the very time that its caller names.


class ImplausibleError(ValueError):
    """Its text completes "the meter was ..."."""


def is_plausible_power(meter: Meter, watts: float) -> bool:
    return 0 < watts <= PEAK_W[meter.scope]


def counter_step_j(meter: Meter, before_j: float, after_j: float, elapsed_s: float) -> float:
    """The energy between two readings of a counter. Raises ImplausibleError if they do not tell it."""
    step_j, limit_w = after_j - before_j, float(PEAK_W[meter.scope])
    if meter.range_j:
        sustained_w = max(SUSTAINED_W.get(meter.scope, limit_w), 2 * meter.rated_w)
        if sustained_w * elapsed_s > meter.range_j:  # Two wraps look like one.
            raise ImplausibleError("unread for so long that it may have wrapped")
        if step_j < 0:
            # A reset also looks like a wrap, so a wrap is held to the stricter limit.
            step_j, limit_w = step_j + meter.range_j, min(sustained_w, limit_w)
    if not 0 <= step_j <= limit_w * (elapsed_s + meter.period_s + SLACK_S):
        raise ImplausibleError("reset, or gave an absurd reading")
    return step_j
