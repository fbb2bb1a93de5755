"""The default method's features. After one pass over the trace, any interval costs constant time."""

import numpy as np

from hpctune.phases.recognition.forest import Features
from hpctune.phases.recognition.transitions import HIGHEST_LOG_ODDS, TransitionFinder, surroundings
from hpctune.phases.segmentation.merging import GaussianCost, prefix_sums
from hpctune.phases.series import Floats, Indices

LAGS = (1, 2, 3, 4, 6, 9, 16)
PICKED_SAMPLES = 48  # These are evenly spaced, and stand in for an interval's distribution.
QUANTILE_RANKS = np.array([0, 6, 12, 24, 35, 41, 47])
PARTS = 8
STRENGTH_CAP = 1e4
END_CUTS = np.array([0, 1, 2, 4, 8, 16])
SLOPES = (0, 0.3, 0.6, 1.5)  # A run may shorten by this many percent for each percent more power.

# The columns, in order: the texture, which starts with four logarithms of the level and ends with that of the
# noise; the shape; the logarithms of length and energy; and, after these inner columns, the boundaries.
LEVELS, TEXTURE = 4, 26
LENGTH = TEXTURE + 26
INNER = LENGTH + 2
FEATURES = INNER + 23


class InnerFeatures:
    """What the samples inside an interval look like."""

    def __init__(self, watts: Floats, tiny_w: float) -> None:
        """`tiny_w` is a difference too small to matter, the same in training and use."""
        self.watts, self.tiny_w = watts, tiny_w
        self._centre = watts.mean()
        self._sums, self._squares = (
            prefix_sums(watts - self._centre),
            prefix_sums((watts - self._centre) ** 2),
        )
        padded = np.pad(watts, (0, max(LAGS)), mode="edge")
        # Taking logarithms keeps a few large steps from drowning the ripple between them.
        self._ripple = [
            prefix_sums(np.log(np.abs(padded[lag : lag + len(watts)] - watts) + tiny_w, dtype=np.float32))
            for lag in LAGS
        ]
        step, next_step = np.diff(padded)[: len(watts)], np.diff(padded)[1 : len(watts) + 1]
        peak = np.maximum(np.minimum(step, -next_step), 0)
        dip = np.maximum(np.minimum(-step, next_step), 0)
        self._steps = [
            prefix_sums(values)
            for values in (np.abs(step), step**2, peak - dip, step * next_step < 0, step > 0)
        ]

    def describe(self, start: Indices, end: Indices) -> Features:
        """One row of `INNER` columns for each interval."""
        length = end - start
        mean = self.mean(start, end)
        level = np.abs(mean) + self.tiny_w
        variance = (self._squares[end] - self._squares[start]) / length - (mean - self._centre) ** 2
        spread = np.sqrt(np.maximum(variance, 0)) + self.tiny_w
        offsets = length[:, None] * (2 * np.arange(PICKED_SAMPLES) + 1) // (2 * PICKED_SAMPLES)
        picked = self.watts[start[:, None] + offsets]
        picked.sort(axis=1)
        quantiles = picked[:, QUANTILE_RANKS].T
        _, low, lower_quartile, median, upper_quartile, high, _ = quantiles
        ripple = [_average(sums, start, end, lag) for sums, lag in zip(self._ripple, LAGS, strict=True)]
        step, squared_step, peaks, turning, rising = (_average(sums, start, end, 2) for sums in self._steps)
        step = step + self.tiny_w
        noise = np.exp(ripple[0])
        columns = [
            *np.log(np.abs([mean, low, median, high]) + self.tiny_w),
            np.log(spread / level), np.log(noise / level), np.log(step / level),
            np.log(spread / step), np.log(step / noise), np.log(np.sqrt(np.abs(squared_step)) / step + 0.1),
            *(later - ripple[0] for later in ripple[1:]),
            peaks / step, turning, rising, (mean - median) / spread,
            *np.arcsinh((quantiles[[0, 1, 5, 6]] - median) / noise),
            np.log((upper_quartile - lower_quartile) / level + 1e-4), ripple[0],
            *self._shape(start, end, median, level, spread, ripple[0]),
            np.log(length), np.log(length * level),
        ]  # fmt: skip
        return np.array(columns, dtype=np.float32).T

    def _shape(
        self, start: Indices, end: Indices, median: Floats, level: Floats, spread: Floats, ripple: Floats
    ) -> list[Floats]:
        """How level and ripple run from start to end, and a close look at both ends."""
        length = end - start
        cuts = start + np.arange(PARTS + 1)[:, None] * length // PARTS
        parts = self.mean(cuts[:-1], cuts[1:]) - median
        near = np.minimum(END_CUTS[:, None], length - 1)
        far = np.maximum(near[1:], near[:-1] + 1)
        head = self.mean(start + near[:-1], start + far) - median
        tail = self.mean(end - far, end - near[:-1]) - median
        quarters = _average(self._ripple[0], cuts[:-2:2], cuts[2::2], 1) - ripple
        return [
            *(parts / spread),
            *np.arcsinh((parts[::2] + parts[1::2]) / level * 200),
            *quarters,
            *np.arcsinh(np.concatenate([head, tail]) / level * 400),
        ]

    def mean(self, start: Indices, end: Indices) -> Floats:
        mean: Floats = _average(self._sums, start, end, 0) + self._centre
        return mean


class TraceFeatures:
    """The inner features, and how an interval's boundaries stand out against the changes inside it."""

    def __init__(self, watts: Floats, tiny_w: float, strength: Floats, transitions: TransitionFinder) -> None:
        self._inner, self._cost = InnerFeatures(watts, tiny_w), GaussianCost(watts)
        self.strength = strength
        self.log_odds = transitions.log_odds(surroundings(watts, strength, tiny_w, np.arange(len(watts) + 1)))
        self.log_odds[[0, -1]] = HIGHEST_LOG_ODDS
        self._log_strength = np.log1p(np.minimum(strength, STRENGTH_CAP))
        self._jump = np.abs(np.diff(watts, prepend=watts[0], append=watts[-1]))
        self._maxima = [
            _RangeMaximum(values) for values in (self._log_strength, self.log_odds, self._jump, watts, -watts)
        ]

    def describe(self, start: Indices, end: Indices) -> Features:
        """One row of `FEATURES` columns for each interval."""
        inner = self._inner.describe(start, end)
        median, noise = np.exp(inner[:, 2]), np.exp(inner[:, TEXTURE - 1])
        last = len(self._inner.watts)
        ends = np.stack([start, end])
        is_trace_end = (ends == 0) | (ends == last)
        strength, odds = self._log_strength[ends], self.log_odds[ends]
        jump = np.where(is_trace_end, 6, np.minimum(np.arcsinh(self._jump[ends] / noise), 6))
        reach = np.maximum((end - start) // 3, 1)
        before, after = np.maximum(ends - reach, 0), np.minimum(ends + reach, last)
        middle = np.clip(ends, before + 1, after - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = self._cost(before, after) - self._cost(before, middle) - self._cost(middle, after)
        gain = np.where(is_trace_end, 3, np.log(np.clip(gain / reach, 1e-3, 20)))
        margin = np.minimum((end - start - 1) // 2, 2 + (end - start) // 25)
        inner_strength, inner_odds, inner_jump, highest, deepest = (
            maximum(start + margin, end - margin) for maximum in self._maxima
        )
        neighbours = self._inner.mean(
            np.stack([before[0], np.minimum(end, last - 1)]), np.stack([start, after[1]])
        )
        columns = [
            *strength, *jump, *gain, *odds, gain.sum(axis=0), odds.sum(axis=0),
            *(pair.min(axis=0) for pair in (strength, jump, gain, odds)),
            inner_strength, strength.min(axis=0) - inner_strength, inner_odds, odds.min(axis=0) - inner_odds,
            *np.arcsinh(np.array([inner_jump, highest - median, deepest + median]) / noise),
            *np.arcsinh(50 * (neighbours - median) / median),
        ]  # fmt: skip
        return np.hstack([inner, np.array(columns, dtype=np.float32).T])


def with_length_at_level(rows: Features) -> Features:
    """Rows for the naming trees, which cut along one column at a time.

    A kernel that draws less takes longer, so its runs at other clocks lie on a slope of length over level.
    """
    slopes = np.array(SLOPES, np.float32)
    return np.hstack([rows[:, [LENGTH]] + rows[:, [0]] * slopes, rows])


def _average(sums: Floats, start: Indices, end: Indices, lag: int) -> Floats:
    """The mean of a series from its prefix sums. It leaves out the last `lag` samples, but keeps one."""
    end = np.maximum(end - lag, start + 1)
    return (sums[end] - sums[start]) / (end - start)


class _RangeMaximum:
    """The greatest value in any range, from a table of ranges whose lengths are powers of two."""

    def __init__(self, values: Floats) -> None:
        self._table = np.tile(values.astype(np.float32), (len(values).bit_length(), 1))
        for level in range(1, len(self._table)):
            half = 1 << (level - 1)
            np.maximum(
                self._table[level - 1, :-half], self._table[level - 1, half:], out=self._table[level, :-half]
            )

    def __call__(self, start: Indices, end: Indices) -> Floats:
        level = np.frexp(end - start)[1] - 1
        greatest: Floats = np.maximum(self._table[level, start], self._table[level, end - (1 << level)])
        return greatest
