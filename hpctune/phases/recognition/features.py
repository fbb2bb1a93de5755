"""The default method's features. After one pass over the trace, any interval costs constant time."""

import numpy as np

from hpctune.phases.recognition.forest import Features
from hpctune.phases.recognition.transitions import HIGHEST_LOG_ODDS, TransitionFinder, surroundings
from hpctune.phases.segmentation.merging import GaussianCost, prefix, rank_boundaries
from hpctune.phases.series import Floats, Indices

LAGS = (1, 2, 3, 4, 6, 9, 16)
PROBES = 48  # evenly spaced samples that stand in for an interval's distribution
QUANTILES = np.array([0, 2, 6, 12, 24, 35, 41, 45, 47])  # as ranks among the probes
PARTS = 8
STRENGTH_CAP = 1e4
END_CUTS = np.array([0, 1, 2, 4, 8, 16])

# Where each group of columns ends. Texture holds for any part of a kernel. Shape, up to the length,
# holds for a whole one of any length. The setting, from SETTING on, is about the interval's ends.
TEXTURE = 29
LENGTH = TEXTURE + 30
SETTING = LENGTH + 2
FEATURES = SETTING + 23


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


class TraceSums:
    """Running sums over one trace."""

    def __init__(
        self, watts: Floats, tiny_w: float, transitions: TransitionFinder, strength: Floats | None = None
    ) -> None:
        """`tiny_w` is a difference too small to matter, the same in training and use."""
        self.watts, self._tiny_w = watts, tiny_w
        self._cost = GaussianCost(watts)
        self.strength = rank_boundaries(self._cost, len(watts)) if strength is None else strength
        self.transition_log_odds = transitions.log_odds(
            surroundings(watts, self.strength, tiny_w, np.arange(len(watts) + 1))
        )
        self.transition_log_odds[[0, -1]] = HIGHEST_LOG_ODDS
        self._likeliest = _RangeMaximum(self.transition_log_odds)
        self._strongest = _RangeMaximum(np.log1p(np.minimum(self.strength, STRENGTH_CAP)))
        self._widest_step = _RangeMaximum(np.abs(np.diff(watts, prepend=watts[0], append=watts[-1])))
        self._highest, self._deepest = _RangeMaximum(watts), _RangeMaximum(-watts)
        self._centre = watts.mean()
        self._sums, self._squares = prefix(watts - self._centre), prefix((watts - self._centre) ** 2)
        padded = np.pad(watts, (0, max(LAGS)), mode="edge")
        # Logarithms, so that a few large steps do not drown the ripple between them.
        self._ripple = [
            prefix(np.log(np.abs(padded[lag : lag + len(watts)] - watts) + tiny_w)) for lag in LAGS
        ]
        step, next_step = np.diff(padded)[: len(watts)], np.diff(padded)[1 : len(watts) + 1]
        peak = np.maximum(np.minimum(step, -next_step), 0)
        dip = np.maximum(np.minimum(-step, next_step), 0)
        self._turns = [
            prefix(values) for values in (np.abs(step), step**2, peak, dip, step * next_step < 0, step > 0)
        ]

    def describe(self, start: Indices, end: Indices, columns: int = FEATURES) -> Features:
        """One row for each interval: all the columns, or only `TEXTURE`."""
        length = end - start
        mean = self._mean(start, end)
        level = np.abs(mean) + self._tiny_w
        variance = (self._squares[end] - self._squares[start]) / length - (mean - self._centre) ** 2
        spread = np.sqrt(np.maximum(variance, 0)) + self._tiny_w
        probes = self.watts[start[:, None] + (length[:, None] * (2 * np.arange(PROBES) + 1)) // (2 * PROBES)]
        probes.sort(axis=1)
        quantiles = probes[:, QUANTILES].T
        median = quantiles[4]
        ripple = [self._average(sums, start, end, lag) for sums, lag in zip(self._ripple, LAGS, strict=True)]
        size, power, peak, dip, turning, rising = (self._average(sums, start, end, 2) for sums in self._turns)
        size = size + self._tiny_w
        noise = np.exp(ripple[0])
        rows = [
            mean, quantiles[2], median, quantiles[6],
            np.log(spread / level), ripple[0] - np.log(level), np.log(size / level),
            np.log(spread / size), np.log(size / noise), np.log(np.sqrt(np.abs(power)) / size + 0.1),
            *(later - ripple[0] for later in ripple[1:]),
            (peak - dip) / size, turning, rising, (mean - median) / spread,
            *np.arcsinh((np.delete(quantiles, 4, axis=0) - median) / noise),
            np.log((quantiles[5] - quantiles[3]) / level + 1e-4),
        ]  # fmt: skip
        if columns > TEXTURE:
            rows += self._shape(start, end, median, level, spread, ripple[0])
            rows += [np.log(length), np.log(length * level), *self._setting(start, end, median, noise)]
        return np.array(rows, dtype=np.float32).T

    def _shape(
        self, start: Indices, end: Indices, median: Floats, level: Floats, spread: Floats, ripple: Floats
    ) -> list[Floats]:
        """How level and ripple run from start to end, and a close look at both ends."""
        length = end - start
        cuts = start + np.arange(PARTS + 1)[:, None] * length // PARTS
        parts = self._mean(cuts[:-1], cuts[1:]) - median
        near = np.minimum(END_CUTS[:, None], length - 1)
        far = np.maximum(near[1:], near[:-1] + 1)
        head = self._mean(start + near[:-1], start + far) - median
        tail = self._mean(end - far, end - near[:-1]) - median
        quarters = self._average(self._ripple[0], cuts[:-2:2], cuts[2::2], 1) - ripple
        return [
            *(parts / spread),
            *np.arcsinh((parts[::2] + parts[1::2]) / level * 200),
            *quarters,
            *np.arcsinh(np.concatenate([head, tail]) / level * 400),
            *np.arcsinh(np.concatenate([head[:2], tail[:2]]) / np.exp(ripple)),
        ]

    def _setting(self, start: Indices, end: Indices, median: Floats, noise: Floats) -> list[Floats]:
        """How sharply the interval stands out from its neighbours, against the changes inside it."""
        last = len(self.watts)
        ends = np.stack([start, end])
        strength = np.log1p(np.minimum(self.strength[ends], STRENGTH_CAP))
        jump = np.abs(self.watts[np.minimum(ends, last - 1)] - self.watts[np.maximum(ends - 1, 0)])
        jump = np.where((ends == 0) | (ends == last), 6, np.minimum(np.arcsinh(jump / noise), 6))
        reach = np.maximum((end - start) // 3, 1)
        before, after = np.maximum(ends - reach, 0), np.minimum(ends + reach, last)
        middle = np.clip(ends, before + 1, after - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = self._cost(before, after) - self._cost(before, middle) - self._cost(middle, after)
        gain = np.where((ends == 0) | (ends == last), 3, np.log(np.clip(gain / reach, 1e-3, 20)))
        margin = np.minimum((end - start - 1) // 2, 2 + (end - start) // 25)
        inner = (start + margin, end - margin)
        rival = self._strongest(*inner)
        extremes = [self._widest_step(*inner), self._highest(*inner) - median, self._deepest(*inner) + median]
        odds, rival_odds = self.transition_log_odds[ends], self._likeliest(*inner)
        outside = self._mean(np.stack([before[0], np.minimum(end, last - 1)]), np.stack([start, after[1]]))
        return [
            *strength, *jump, *gain, *odds, gain.sum(axis=0), odds.sum(axis=0),
            *(pair.min(axis=0) for pair in (strength, jump, gain, odds)),
            rival, strength.min(axis=0) - rival, rival_odds, odds.min(axis=0) - rival_odds,
            *np.arcsinh(np.array(extremes) / noise),
            *np.arcsinh(50 * (outside - median) / (np.abs(median) + self._tiny_w)),
        ]  # fmt: skip

    def _mean(self, start: Indices, end: Indices) -> Floats:
        mean: Floats = self._average(self._sums, start, end, 0) + self._centre
        return mean

    @staticmethod
    def _average(sums: Floats, start: Indices, end: Indices, lag: int) -> Floats:
        """Over the samples whose partner, `lag` later, is still inside; at least one sample."""
        end = np.maximum(end - lag, start + 1)
        return (sums[end] - sums[start]) / (end - start)
