"""The paper's 22 features of a phase: 14 statistics and four complex DFT coefficients.

The paper names four of the statistics. The other ten are our reading of its sources, and
docs/phase-methods.md defines them all.
"""

import numpy as np

from hpctune.phases.segmentation.merging import prefix_sums
from hpctune.phases.series import Floats

FEATURES = 22
COEFFICIENTS = 4
BOX_PIERCE_LAGS = 10
MIN_FOR_DYNAMICS = 8  # Shorter phases get zeros for the statistics that depend on the samples' order.


def paper_features(watts: Floats, dft_samples: int) -> Floats:
    mean, deviation = watts.mean(), watts.std()
    moments_and_dynamics = [0.0] * 9
    if deviation > 1e-12 * abs(mean) and deviation > 0:
        standard = (watts - mean) / deviation
        squares = standard * standard
        moments_and_dynamics[:2] = np.mean(squares * standard), np.mean(squares * squares) - 3
        if len(watts) >= MIN_FOR_DYNAMICS:
            moments_and_dynamics[2:] = _dynamics(standard)
    coefficients = np.zeros(COEFFICIENTS, complex)
    spectrum = np.fft.rfft(watts, dft_samples or max(len(watts), 2))[1 : COEFFICIENTS + 1]
    coefficients[: len(spectrum)] = spectrum
    level = [mean, deviation, watts.min(), watts.max(), np.median(watts)]
    return np.concatenate([level, moments_and_dynamics, coefficients.real, coefficients.imag])


def _dynamics(standard: Floats) -> list[float]:
    """Serial correlation, self-similarity, trend, non-linearity, chaos, periodicity, seasonality."""
    count = len(standard)
    time = np.linspace(-1, 1, count)
    detrended = standard - _fit(np.vander(time, 4), standard)
    period = _period(_autocorrelation(detrended)[: count // 3 + 1])
    position = np.arange(count) % period
    season = (np.bincount(position, detrended) / np.bincount(position))[position]
    return [
        count * float(np.sum(_autocorrelation(standard)[1 : BOX_PIERCE_LAGS + 1] ** 2)),
        _hurst(standard),
        1 - float(detrended.var()),
        _nonlinearity(standard),
        _lyapunov(standard, period),
        period,
        float(season.var() / (detrended.var() + 1e-12)),
    ]


def _fit(columns: Floats, target: Floats) -> Floats:
    """The least-squares fit. A tiny ridge penalty keeps it defined for a trace with only two values."""
    gram = columns.T @ columns + 1e-8 * np.eye(columns.shape[1])
    fitted: Floats = columns @ np.linalg.solve(gram, columns.T @ target)
    return fitted


def _autocorrelation(values: Floats) -> Floats:
    size = 1 << (2 * len(values) - 1).bit_length()
    sums = np.fft.irfft(np.abs(np.fft.rfft(values, size)) ** 2, size)[: len(values)]
    correlation: Floats = sums / (sums[0] + 1e-12)
    return correlation


def _period(correlation: Floats) -> int:
    """The first positive peak that lies at least 0.1 above a trough before it; 1 if there is none."""
    inner = correlation[1:-1]
    peaks = (inner > correlation[:-2]) & (inner >= correlation[2:]) & (inner > 0)
    lags = np.flatnonzero(peaks & (inner - np.minimum.accumulate(inner) >= 0.1))
    return int(lags[0]) + 1 if len(lags) else 1


def _hurst(standard: Floats) -> float:
    """From the rescaled range of the whole phase."""
    return float(np.log(np.ptp(prefix_sums(standard))) / np.log(len(standard)))


def _nonlinearity(standard: Floats) -> float:
    """Teräsvirta's statistic: what squares and cubes add to a linear forecast of the next sample."""
    powers, following = np.vander(standard[:-1], 4, increasing=True), standard[1:]
    linear, cubic = (np.sum((following - _fit(powers[:, :terms], following)) ** 2) + 1e-9 for terms in (2, 4))
    return float(len(following) * np.log(linear / cubic))


def _lyapunov(standard: Floats, steps: int) -> float:
    """How fast samples of nearly equal power drift apart."""
    order = np.argsort(standard[:-steps], kind="stable")
    now, later = np.diff(standard[order]), np.abs(np.diff(standard[order + steps]))
    apart = (now > 0) & (later > 0)
    return float(np.mean(np.log(later[apart] / now[apart])) / steps) if apart.any() else 0.0
