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
    visibilities: Floats | float = 1.0


class Contrasts(NamedTuple):
    base_level: Floats
    probes: dict[Setting, Floats]  # A row for each slot at that setting has its value less the base's.
    placebos: dict[int, Floats]  # the same for base slots, where the true difference is zero
    gaps: dict[Setting, Floats]  # for each of those slots, by what share its two neighbours differ

    def ratios(self, setting: Setting) -> Floats:
        """Each slot's value over the base's, at the highest cap. Noise must not take it to zero."""
        ratios: Floats = np.maximum(0.1, 1 + self.probes[setting][:, -1] / self.base_level[-1])
        return ratios

    def mean_ratio(self, setting: Setting) -> float:
        return float(self.ratios(setting).mean())


def slot_shares(round_: Round, starts_s: Floats, ends_s: Floats) -> Floats:
    """The share of each window that lies in each slot."""
    edges_s = round_.start_s + round_.slot_s * np.arange(round_.slot_count + 1)
    passed = np.clip((edges_s - starts_s[:, None]) / (ends_s - starts_s)[:, None], 0, 1)
    return np.diff(passed, axis=1)


def visibility(slots: Floats) -> Floats:
    """The share of a change in a window, so many slots long, that a comparison shows.

    The rest is smeared over the neighbouring slots. This is close to the mean over all places of the window.
    """
    return 1 / (1 + slots / 2 + slots**2 / 2)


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

    # Each row turns the windows' values into one slot's difference from the base slots on either side.
    compared = [slot for slot in seen if probes.get(slot, base) != base]
    slots = np.array([*compared, *base_slots[1:-1]], np.intp)
    before = base_slots[np.maximum(base_slots.searchsorted(slots, "left") - 1, 0)]
    after = base_slots[np.minimum(base_slots.searchsorted(slots, "right"), len(base_slots) - 1)]
    # A window counts for as much more as it is less visible, or the cost of rebuilds would be understated.
    raised = means[slots] / series.visibilities
    differences = raised - raised.sum(axis=1, keepdims=True) * (means[before] + means[after]) / 2
    rows, placebo_rows = np.split(differences, [len(compared)])

    # A slot counts only as far as its windows really ran at its setting.
    applied = {
        setting: np.array([shares.get(setting, 0.0) for shares in series.setting_shares])
        for setting in set(probes.values())
    }
    exposed = np.array([np.minimum(series.slot_shares[:, slot], applied[probes[slot]]) for slot in compared])
    mixing = rows @ exposed.reshape(rows.shape).T
    kept = np.flatnonzero(mixing.diagonal() > MIN_EXPOSURE)
    mixing = mixing[np.ix_(kept, kept)]

    # A window that spans two slots dilutes their difference. The round's mean exposure undoes that: a slot's
    # own would be lowest where its windows are longest, and so would make it look slow.
    placebo_exposures = (placebo_rows * series.slot_shares.T[base_slots[1:-1]]).sum(axis=1)
    exposures = np.append(placebo_exposures, mixing.diagonal())
    if not len(exposures) or exposures.mean() <= MIN_EXPOSURE:
        return Contrasts(level, {}, {}, {})
    placebos = placebo_rows @ series.values / exposures.mean()

    # Probes that are close share windows too, so they are solved for together.
    np.fill_diagonal(mixing, exposures.mean())
    effects = np.linalg.lstsq(mixing, rows[kept] @ series.values, rcond=MIN_EXPOSURE)[0].astype(float)
    gaps = abs((means[before] - means[after])[kept] @ series.values[:, -1]) / level[-1]
    settings = [probes[compared[index]] for index in kept]
    rows_of = {setting: [each == setting for each in settings] for setting in settings}
    return Contrasts(
        level,
        {setting: effects[chosen] for setting, chosen in rows_of.items()},
        dict(zip(base_slots[1:-1].tolist(), placebos, strict=True)),
        {setting: gaps[chosen] for setting, chosen in rows_of.items()},
    )


def time_series(windows: list[PacedWindow], usual_pace: float, round_: Round, timing: Timing) -> WindowSeries:
    """The pace against the usual, with a column for each cap."""
    paces = np.array([window.pace for window in windows])
    limits = np.outer([window.usual_pace for window in windows], CAPS)
    starts_s = np.array([window.observation.start_s for window in windows]) - timing.clock_delay_s
    seconds = np.array([window.observation.seconds for window in windows])
    sizes = np.array([window.size for window in windows])
    if timing.holds_visits:
        lengths_s, visibilities = np.full(len(windows), INSTANT_S), np.ones(len(windows))
    else:
        lengths_s, visibilities = seconds, visibility(sizes * usual_pace / round_.slot_s)
    return WindowSeries(
        np.minimum(paces[:, None], limits) / usual_pace,
        np.where([window.is_long for window in windows], 0.0, sizes),
        slot_shares(round_, starts_s, starts_s + lengths_s),
        [dict(window.observation.time_shares) for window in windows],
        visibilities,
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
