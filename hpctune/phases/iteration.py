"""The period of a program's main loop, from the order of its phases or from the power within one."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from hpctune.phases.series import PowerTrace
from hpctune.phases.table import Phase

MIN_ITERATIONS = 3
MAX_CYCLE_PHASES = 24
AGREEMENT = 0.9  # A shorter cycle wins if it explains this share of what the best one explains.
MAX_JITTER = 0.25  # Half of the iterations must be within this share of the period.
MIN_CORRELATION = 0.5
MAX_SAMPLES = 1 << 17


class Iteration(Struct, frozen=True):
    period_s: float
    count: int


def find_iteration(series: PowerTrace, phases: Sequence[Phase]) -> Iteration | None:
    return (_from_order(phases) or _from_power(series, phases)) if phases else None


def _from_order(phases: Sequence[Phase]) -> Iteration | None:
    """The shortest cycle of labels that repeats, such as A B A C, if it covers half of the time."""
    labels = np.unique([phase.label for phase in phases], return_inverse=True)[1]
    start_s = np.array([phase.start_s for phase in phases])
    duration_s = np.array([phase.duration_s for phase in phases])
    cycles = range(2, min(MAX_CYCLE_PHASES, len(phases) // MIN_ITERATIONS) + 1)
    repeated = {cycle: labels[cycle:] == labels[:-cycle] for cycle in cycles}
    if not repeated:
        return None
    best = max(same.mean() for same in repeated.values())
    cycle, same = next(item for item in repeated.items() if item[1].mean() >= AGREEMENT * best)
    looping = np.pad(same, (0, cycle)) | np.pad(same, (cycle, 0))
    if same.sum() < (MIN_ITERATIONS - 1) * cycle or duration_s[looping].sum() < duration_s.sum() / 2:
        return None
    periods_s = (start_s[cycle:] - start_s[:-cycle])[same]
    period_s = float(np.median(periods_s))
    if np.median(np.abs(periods_s - period_s)) > MAX_JITTER * period_s:
        return None
    return Iteration(round(period_s, 6), round(looping.sum() / cycle))


def _from_power(series: PowerTrace, phases: Sequence[Phase]) -> Iteration | None:
    """An iteration too quick to be cut into phases shows as a peak in the autocorrelation of the main one."""
    main = max(phases, key=lambda phase: phase.energy_j)
    first, last = np.searchsorted(series.time_s, [main.start_s, main.end_s])
    first = max(first, last - MAX_SAMPLES)
    if last - first < 30:
        return None
    part = PowerTrace.clean(series.time_s[first:last], series.watts[first:last])
    watts = part.resample(max(part.period_s, part.end_s / MAX_SAMPLES)).watts
    step_s = part.held_s.sum() / len(watts)
    if np.ptp(watts) <= 1e-9 * np.abs(watts).max():
        return None
    correlation = np.fft.irfft(np.abs(np.fft.rfft(watts - watts.mean(), 2 * len(watts))) ** 2)
    correlation = correlation[: len(watts) // 5 + 2] / correlation[0]
    inner = correlation[1:-1]
    is_after_trough = np.minimum.accumulate(inner) < 0  # Slow drift has no trough before its peaks.
    peaks = np.flatnonzero(is_after_trough & (inner > correlation[:-2]) & (inner >= correlation[2:])) + 1
    if not len(peaks) or correlation[peaks].max() < max(MIN_CORRELATION, 5 / np.sqrt(len(watts))):
        return None
    lag = peaks[correlation[peaks] >= 0.75 * correlation[peaks].max()][0]
    # A parabola through the peak and its neighbours places it between two samples.
    before, top, after = correlation[lag - 1 : lag + 2]
    period_s = float((lag + (after - before) / (4 * top - 2 * before - 2 * after)) * step_s)
    return Iteration(round(period_s, 6), round(main.duration_s / period_s))
