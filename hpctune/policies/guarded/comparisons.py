"""Compares each window with its neighbours in time, for one quantity of one region.

A reading is the effects of the arms that it ran on, by their shares, plus a level that wanders, plus noise.
Level and noise have heavy tails, so a jump or an outlier costs the comparisons across it, and no others.
"""

from dataclasses import dataclass

import numpy as np

from hpctune.policies.guarded.arms import REFERENCE
from hpctune.policies.guarded.evidence import Evidence, Floats

BLOCK_ROWS = 48  # then their evidence is final, which keeps a fit short in a long job
NEIGHBOURS = 3  # on each side of a switch. Rows further from one tell nothing of the arms
MAX_ROUNDS = 6  # of reweighting in a fit,
SETTLED = 0.3  # unless no row's log variance moves by more than this
OVERCONFIDENCE = 1.5  # of the precision, as weights are fitted to the data that they weigh
CARRIED_ROWS = 20  # how many rows the last block's noise counts for in the next
FREEDOM = 2.0  # of Student's t, for noise and jumps alike. The lower, the heavier their tails
FIRST_SIGMA = 0.02
MIN_SIGMA = 0.001
LEEWAY = 0.03  # how far from the belief an effect may lie without being taken for an outlier


@dataclass(slots=True)
class _Row:
    end_s: float
    value: float
    shares: dict[int, float]
    starts_afresh: bool  # its level is not that of the row before
    noise_scale: float = 1.0  # both are variances, against the usual
    jump_scale: float = 1.0


class Comparisons:
    """`adds_up` is for power. A meter that ticks shows in one window what it left out of the one before.

    So no reading is an outlier, and it is the readings that average out, not their logarithms.
    """

    def __init__(self, *, adds_up: bool = False) -> None:
        self._adds_up, self._freedom = adds_up, 1e6 if adds_up else FREEDOM
        self._rows: list[_Row] = []
        self._closed = self._open = Evidence()
        self._source = ""
        self._guess = np.array([FIRST_SIGMA**2, FIRST_SIGMA**2 / 4])
        self._guess_rows = 2.0
        self._variances = self._guess  # of the noise, and of the level's change from row to row

    @property
    def evidence(self) -> Evidence:
        """As of the last fit."""
        return self._closed + self._open

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= BLOCK_ROWS

    @property
    def variance(self) -> float:
        """Of one comparison of a window with those on both sides."""
        return float(OVERCONFIDENCE * (1.3 * self._variances[0] + self._variances[1] / 2))

    def add(self, source: str, end_s: float, value: float, shares: dict[int, float]) -> None:
        rows = self._rows
        rows.append(_Row(end_s, value, shares, source != self._source))
        self._source = source
        steady = rows[-2 * NEIGHBOURS - 1 :]
        if len(steady) > 2 * NEIGHBOURS and all(
            row.shares == shares and not row.starts_afresh for row in steady
        ):
            del rows[-NEIGHBOURS - 1]

    def restart(self, since_s: float) -> None:
        """Forget all before this time."""
        self._rows = [
            _Row(r.end_s, r.value, r.shares, r.starts_afresh) for r in self._rows if r.end_s > since_s
        ]
        self._closed = self._open = Evidence()

    def fit(self, expected: Floats, expected_variance: Floats) -> None:
        """What is expected of each arm only helps to tell outliers. It does not enter the evidence."""
        rows = self._rows
        arms = np.array(sorted({arm for row in rows for arm in row.shares} - {REFERENCE}), np.intp)
        if len(rows) < 2:
            return
        column = {arm: place for place, arm in enumerate(arms.tolist())}
        design = np.zeros((len(rows), len(arms)))
        for place, row in enumerate(rows):
            for arm, share in row.shares.items():
                if arm != REFERENCE:
                    design[place, column[arm]] = share
        values, levels = self._levelled()
        if self._adds_up:
            fitted = design @ expected[arms]
            fitted += np.log(np.exp(values - fitted).mean())
            values = fitted + np.expm1(values - fitted)
        noise = self._weigh(
            values - design @ expected[arms],
            levels,
            (design * (expected_variance[arms] + LEEWAY**2)) @ design.T,
        )
        weighted = np.linalg.solve(noise, design).T / OVERCONFIDENCE
        self._open = Evidence(arms, weighted @ design, weighted @ values)
        if self.is_full:
            self._closed, self._open, self._rows = self.evidence, Evidence(), []
            self._guess, self._guess_rows = self._variances, CARRIED_ROWS

    def _levelled(self) -> tuple[Floats, Floats]:
        """The values less the first of their source, and how far the level may have moved before each."""
        times_s, values, fresh = np.array([(row.end_s, row.value, row.starts_afresh) for row in self._rows]).T
        fresh[0] = 1
        gaps = np.diff(times_s, prepend=times_s[0])
        gaps = np.clip(gaps / max(float(np.sort(gaps)[len(gaps) // 2]), 1e-6), 0.5, 100)
        starts = np.maximum.accumulate(np.arange(len(values)) * (fresh > 0))
        return values - values[starts], np.where(fresh > 0, 0.0, gaps)

    def _weigh(self, misses: Floats, gaps: Floats, arms_covariance: Floats) -> Floats:
        """Fits a variance to each row's noise and jump, by MacKay's rule. Returns the rows' covariance."""
        scales = np.array([(row.noise_scale, row.jump_scale) for row in self._rows]).T
        places = np.arange(len(misses))
        earlier, counted = np.minimum.outer(places, places), np.array([np.ones(len(gaps)), gaps > 0])
        usual, guess_rows = np.array([counted[0], gaps]), self._guess_rows * np.array([1, 0.3])

        def covariance(variances: Floats) -> Floats:
            both: Floats = np.cumsum(np.where(gaps > 0, variances[1], 1.0))[earlier] + np.diag(variances[0])
            return both

        variances = self._variances[:, None] * usual * scales
        for _ in range(MAX_ROUNDS):
            precision = np.linalg.inv(covariance(variances) + arms_covariance)
            pull = precision @ misses
            # A jump moves every later row, so its figures are sums over those.
            pulls = np.array([pull, pull[::-1].cumsum()[::-1]])
            known = variances * [
                precision.diagonal(),
                precision[::-1, ::-1].cumsum(0).cumsum(1).diagonal()[::-1],
            ]
            squares = variances * pulls**2
            scales = (self._freedom + squares * scales) / (self._freedom + known)
            total = guess_rows * self._guess + squares.sum(axis=1) * self._variances
            self._variances = np.maximum(total / (guess_rows + known.sum(axis=1)), [MIN_SIGMA**2, 1e-8])
            before, variances = variances.sum(axis=0), self._variances[:, None] * usual * scales
            if abs(np.log(variances.sum(axis=0) / before)).max() < SETTLED:
                break
        for row, (noise_scale, jump_scale) in zip(self._rows, scales.T.tolist(), strict=True):
            row.noise_scale, row.jump_scale = noise_scale, jump_scale
        return covariance(variances)
