"""Compares slots of a round with the base slots on either side of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.control.account.windows import CAPS, PacedWindow
from hpctune.model.plan import Round
from hpctune.model.settings import Setting

Floats = NDArray[np.float64]

MIN_EXPOSURE = 0.15  # A slot whose windows saw less of its setting than this says too little.
INSTANT_S = 1e-4


class Timing(NamedTuple):
    """How windows relate to slots."""

    holds_visits: bool  # A visit keeps the setting of the slot in which it began.
    clock_delay_s: float


class WindowSeries(NamedTuple):
    """One quantity, for each window of a region."""

    values: Floats  # a row for each window, and a column for each variant of the quantity
    weights: Floats
    slot_shares: Floats  # window × slot
    setting_shares: Sequence[dict[Setting, float]]


class Contrasts(NamedTuple):
    base_level: Floats
    probes: dict[Setting, Floats]  # each setting's value less the base's
    counts: dict[Setting, int]  # of the slots behind each
    placebos: dict[int, Floats]  # the same for base slots, where the true difference is zero

    def ratio(self, setting: Setting) -> float:
        """The setting's value over the base's, at the highest cap. Noise must not take it to zero."""
        return max(0.1, 1 + float(self.probes[setting][-1] / self.base_level[-1]))


def slot_shares(round_: Round, starts_s: Floats, ends_s: Floats) -> Floats:
    """The share of each window that lies in each slot."""
    edges_s = round_.start_s + round_.slot_s * np.arange(round_.slot_count + 1)
    passed = np.clip((edges_s - starts_s[:, None]) / (ends_s - starts_s)[:, None], 0, 1)
    return np.diff(passed, axis=1)


def contrasts(series: WindowSeries, probes: dict[int, Setting], base: Setting) -> Contrasts | None:
    """`probes` has the setting of each slot that is not a base slot. None if no base slot was seen."""
    weights = series.slot_shares * series.weights[:, None]
    totals = weights.sum(axis=0)
    seen = [slot for slot in range(len(totals)) if totals[slot] > 0]
    base_slots = np.array([slot for slot in seen if slot not in probes])
    if not len(base_slots):
        return None
    means = (weights / np.where(totals > 0, totals, 1)).T  # It turns windows' values into slots' means.
    level = totals[base_slots] @ means[base_slots] @ series.values / totals[base_slots].sum()

    def against_neighbours(slot: int) -> Floats:
        before, after = base_slots.searchsorted(slot, "left"), base_slots.searchsorted(slot, "right")
        neighbours = [*base_slots[max(0, before - 1) : before], *base_slots[after : after + 1]]
        row: Floats = means[slot] - means[neighbours].mean(axis=0)
        return row

    before, inner, after = base_slots[:-2], base_slots[1:-1], base_slots[2:]
    placebo_rows = means[inner] - (means[before] + means[after]) / 2
    settings, rows, exposed, counts = [], [], [], {}
    for setting in dict.fromkeys(probes.values()):
        slots = [slot for slot in seen if probes.get(slot) == setting != base]
        row = sum(map(against_neighbours, slots), np.zeros(len(series.weights))) / max(1, len(slots))
        shares = np.array([each.get(setting, 0.0) for each in series.setting_shares])
        if row @ shares > MIN_EXPOSURE:
            settings.append(setting)
            rows.append(row)
            exposed.append(shares)
            counts[setting] = len(slots)
    if not len(inner) and not settings:
        return Contrasts(level, {}, {}, {})

    # A window that spans two slots dilutes their difference. The round's mean exposure undoes that: a slot's
    # own would be lowest where its windows are longest, and so would make it look slow.
    mixing = np.array(rows) @ np.array(exposed).T if settings else np.zeros((0, 0))
    exposure = np.append((placebo_rows * series.slot_shares.T[inner]).sum(axis=1), mixing.diagonal()).mean()
    if exposure <= MIN_EXPOSURE:
        return Contrasts(level, {}, {}, {})
    placebos = dict(zip(inner.tolist(), placebo_rows @ series.values / exposure, strict=True))
    if not settings:
        return Contrasts(level, {}, {}, placebos)
    # Probes that are close share windows too, so they are solved for together.
    np.fill_diagonal(mixing, exposure)
    effects = np.linalg.lstsq(mixing, np.array(rows) @ series.values, rcond=MIN_EXPOSURE)[0]
    return Contrasts(level, dict(zip(settings, effects.astype(float), strict=True)), counts, placebos)


def time_series(windows: list[PacedWindow], usual_pace: float, round_: Round, timing: Timing) -> WindowSeries:
    """The pace against the usual, with a column for each cap."""
    paces = np.array([window.pace for window in windows])
    limits = np.outer([window.usual_pace for window in windows], CAPS)
    starts_s = np.array([window.observation.start_s for window in windows]) - timing.clock_delay_s
    lengths_s = (
        INSTANT_S if timing.holds_visits else np.array([window.observation.seconds for window in windows])
    )
    return WindowSeries(
        np.minimum(paces[:, None], limits) / usual_pace,
        np.array([0.0 if window.is_long else window.observation.work for window in windows]),
        slot_shares(round_, starts_s, starts_s + lengths_s),
        [dict(window.observation.time_shares) for window in windows],
    )


def power_series(windows: list[PacedWindow], round_: Round, timing: Timing) -> WindowSeries:
    spans = [(window.observation, span) for window in windows for span in window.observation.power]
    times_s = np.array(
        [each.start_s if timing.holds_visits else (span.start_s + span.end_s) / 2 for each, span in spans]
    )
    return WindowSeries(
        np.array([span.watts for _, span in spans])[:, None],
        np.array([span.end_s - span.start_s for _, span in spans]),
        slot_shares(round_, times_s, times_s + INSTANT_S),
        [{span.setting: 1.0} for _, span in spans],
    )
