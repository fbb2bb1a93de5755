"""Adds to a rank's window what the node did meanwhile: its settings and its power."""

from collections.abc import Callable

from hpctune.control.energy import EnergyHistory
from hpctune.control.ranks import RankState
from hpctune.model.events import Window
from hpctune.model.plan import Observation, PowerSpan
from hpctune.policies.policy import Measurement

MIN_METER_LAGS = 3.0  # The power of a shorter span is mostly the luck of the meter's ticks.


def measurement(window: Window, rank: RankState, energy: EnergyHistory) -> Measurement:
    """For a policy that runs no rounds. A slow meter needs several short windows for one figure."""
    shortest_s, watts = MIN_METER_LAGS * energy.lag_s, None
    from_s = max(rank.power_from_s, window.start_s - 2 * shortest_s) if shortest_s else window.start_s
    if window.end_s - from_s > shortest_s and (watts := energy.watts(from_s, window.end_s)):
        rank.power_from_s = max(rank.power_from_s, window.end_s)
    return Measurement(
        window, rank.shares(window.start_s, window.end_s, applied=True), watts, energy.offset_w
    )


def power_spans(
    window: Window, rank: RankState, energy: EnergyHistory, metered_from_s: Callable[[float], float]
) -> list[PowerSpan]:
    """`metered_from_s` skips the time in which the meters still show an earlier setting."""
    spans, until_s = [], window.end_s
    for switch, seconds in rank.spans(window.start_s, window.end_s):
        since_s = metered_from_s(until_s - seconds)
        if (watts := energy.watts(since_s, until_s)) is not None:
            spans.append(PowerSpan(since_s, until_s, switch.asked, watts))
        until_s -= seconds
    return spans


def observation(
    window: Window, rank: RankState, source: str, power: list[PowerSpan], clock_delay_s: float
) -> Observation:
    """For the account."""
    start_s, end_s = window.start_s, window.end_s
    return Observation(
        window.region,
        source,
        window.unit,
        start_s,
        end_s,
        window.work,
        window.extra_calls,
        list(rank.shares(start_s - clock_delay_s, end_s - clock_delay_s).items()),
        power,
        rank.worst_loss_s(start_s, end_s) / (end_s - start_s),
    )
