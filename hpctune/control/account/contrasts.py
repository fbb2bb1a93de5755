"""Compares slots of a round with the base slots on either side of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpctune.control.account.windows import CAPS, PacedWindow
from hpctune.model.plan import Round
from hpctune.model.settings import Setting

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

MIN_EXPOSURE = 0.15  # A slot whose windows saw less of its setting than this says too little.
INSTANT_S = 1e-4


class Timing(NamedTuple):
    """How windows relate to slots."""

    holds_visits: bool  # A visit keeps the setting of the slot in which it began.
    clock_delay_s: float


class WindowSeries(NamedTuple):
    """One quantity, for each window of a region. Times are in slots from the start of the round."""

    values: Floats  # a row for each window, and a column for each variant of the quantity
    weights: Floats
    starts: Floats
    ends: Floats
    setting_shares: Sequence[Sequence[tuple[Setting, float]]]
    visibilities: Floats

    def shares(self, windows: Ints, slots: Ints | int) -> Floats:
        """Of each of these windows, the share that lies in its slot."""
        starts, ends = self.starts[windows], self.ends[windows]
        inside: Floats = np.maximum(0.0, np.minimum(ends, slots + 1) - np.maximum(starts, slots))
        return inside / (ends - starts)


class WindowSums(NamedTuple):
    """Weighted sums, each over a few windows. A full matrix would grow as the square of the round."""

    windows: Ints  # Both have a row for each sum.
    weights: Floats

    def of(self, values: Floats) -> Floats:
        sums: Floats = np.einsum("sw,swc->sc", self.weights, values[self.windows])
        return sums

    def only(self, rows: slice) -> "WindowSums":
        return WindowSums(self.windows[rows], self.weights[rows])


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


def visibility(slots: Floats) -> Floats:
    """The share of a change in a window, so many slots long, that a comparison shows.

    The rest is smeared over the neighbouring slots. This is close to the mean over all places of the window.
    """
    return 1 / (1 + slots / 2 + slots**2 / 2)


def _slot_sums(series: WindowSeries, slot_count: int) -> WindowSums:
    """The windows that reach into each slot, each with as much of its weight as lies there."""
    order, slots = series.starts.argsort(), np.arange(slot_count)[:, None]
    first = np.maximum.accumulate(series.ends[order]).searchsorted(slots, "right")
    beyond = series.starts[order].searchsorted(slots + 1, "left")
    places = first + np.arange((beyond - first).max())
    windows = order.take(places, mode="clip")
    weights = series.weights[windows] * series.shares(windows, slots)
    return WindowSums(windows, np.where(places < beyond, weights, 0.0))


def _differences(series: WindowSeries, means: WindowSums, slots: Ints, sides: Ints) -> WindowSums:
    """Each slot's mean, less that of the two slots in its row of `sides`."""
    # A window counts for as much more as it is less visible, or the cost of rebuilds would be understated.
    raised = means.weights[slots] / series.visibilities[means.windows[slots]]
    half = raised.sum(axis=1, keepdims=True) / 2
    return WindowSums(
        np.hstack([means.windows[each] for each in (slots, *sides.T)]),
        np.hstack([raised, *(-half * means.weights[each] for each in sides.T)]),
    )


def _exposed(series: WindowSeries, means: WindowSums, probes: dict[int, Setting]) -> Floats:
    """For each window and probe, the share of the window that lay in the slot and ran at its setting."""
    exposed = np.zeros((len(series.values), len(probes)))
    for column, (slot, setting) in enumerate(probes.items()):
        windows = means.windows[slot, means.weights[slot] > 0]
        applied = [dict(series.setting_shares[window]).get(setting, 0.0) for window in windows]
        exposed[windows, column] = np.minimum(series.shares(windows, slot), applied)
    return exposed


def contrasts(
    series: WindowSeries, slot_count: int, probes: dict[int, Setting], base: Setting
) -> Contrasts | None:
    """`probes` has the setting of each slot that is not a base slot. None if no base slot was seen."""
    windows, weights = _slot_sums(series, slot_count)
    totals = weights.sum(axis=1)
    seen = np.flatnonzero(totals > 0).tolist()
    base_slots = np.array([slot for slot in seen if slot not in probes])
    if not len(base_slots):
        return None
    means = WindowSums(windows, weights / np.where(totals > 0, totals, 1)[:, None])
    slot_values = means.of(series.values)
    level = totals[base_slots] @ slot_values[base_slots] / totals[base_slots].sum()
    if level[-1] <= 0:  # A meter reads nothing in a span between two of its ticks.
        return None

    # Probes, and then the base slots that serve as placebos, are set against the base slots on either side.
    compared = {slot: probes[slot] for slot in seen if probes.get(slot, base) != base}
    slots = np.array([*compared, *base_slots[1:-1]], np.intp)
    places = np.column_stack([base_slots.searchsorted(slots) - 1, base_slots.searchsorted(slots, "right")])
    sides = base_slots.take(places, mode="clip")
    differences = _differences(series, means, slots, sides)
    rows, placebo_rows = differences.only(slice(len(compared))), differences.only(slice(len(compared), None))

    # A slot counts only as far as its windows really ran at its setting.
    mixing = rows.of(_exposed(series, means, compared))
    kept = np.flatnonzero(mixing.diagonal() > MIN_EXPOSURE)
    mixing = mixing[np.ix_(kept, kept)]

    # A window that spans two slots dilutes their difference. The round's mean exposure undoes that: a slot's
    # own would be lowest where its windows are longest, and so would make it look slow.
    in_own_slot = series.shares(placebo_rows.windows, base_slots[1:-1, None])
    exposures = np.append((placebo_rows.weights * in_own_slot).sum(axis=1), mixing.diagonal())
    if not len(exposures) or exposures.mean() <= MIN_EXPOSURE:
        return Contrasts(level, {}, {}, {})
    placebos = placebo_rows.of(series.values) / exposures.mean()

    # Probes that are close share windows too, so they are solved for together.
    np.fill_diagonal(mixing, exposures.mean())
    effects = np.linalg.lstsq(mixing, rows.of(series.values)[kept], rcond=MIN_EXPOSURE)[0].astype(float)
    gaps = np.ptp(slot_values[sides[kept], -1], axis=1) / level[-1]
    settings = [probes[slot] for slot in slots[kept]]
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
    starts = (starts_s - round_.start_s) / round_.slot_s
    return WindowSeries(
        np.minimum(paces[:, None], limits) / usual_pace,
        np.where([window.is_long for window in windows], 0.0, sizes),
        starts,
        starts + lengths_s / round_.slot_s,
        [window.observation.time_shares for window in windows],
        visibilities,
    )


def power_series(windows: list[PacedWindow], round_: Round, timing: Timing) -> WindowSeries:
    spans = [(window.observation, span) for window in windows for span in window.observation.power]
    times_s = np.array(
        [each.start_s if timing.holds_visits else (span.start_s + span.end_s) / 2 for each, span in spans]
    )
    starts = (times_s - round_.start_s) / round_.slot_s
    return WindowSeries(
        np.array([span.watts for _, span in spans])[:, None],
        np.array([span.end_s - span.start_s for _, span in spans]),
        starts,
        starts + INSTANT_S / round_.slot_s,
        [[(span.setting, 1.0)] for _, span in spans],
        np.ones(len(spans)),
    )
