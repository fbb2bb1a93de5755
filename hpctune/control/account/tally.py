"""Sums over one quantity: how much of it each setting has cost, and how well that is known."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from hpctune.control.account.contrasts import Contrasts, Floats
from hpctune.model.settings import OWN_SETTING, Setting

FIRST_NOISE = 0.03  # of a comparison, until placebos show it
NOISE_MEMORY = 4000  # comparisons
NORMAL_MEAN_ROOT = 0.822  # of the size of a standard normal variable
FEW_SAMPLES = 4.0  # A variance from n samples is raised by this over n, as Student's t would.


class Noise:
    """A mean square that forgets slowly."""

    def __init__(self, columns: int) -> None:
        self.count = 0.0
        self._squares, self._roots = np.zeros(columns), np.zeros(columns)

    def add(self, errors: Floats) -> None:
        kept = (1 - 1 / NOISE_MEMORY) ** len(errors)
        self._squares = kept * self._squares + (errors**2).sum(axis=0)
        self._roots = kept * self._roots + np.sqrt(abs(errors)).sum(axis=0)
        self.count = kept * self.count + len(errors)

    def variance(self, first_guess: Floats | float) -> Floats:
        return (self._squares + first_guess) / (self.count + 1)

    def typical_variance(self, first_sigma: float) -> Floats:
        """From the mean square root, which outliers hardly move."""
        return ((self._roots + math.sqrt(first_sigma)) / (self.count + 1) / NORMAL_MEAN_ROOT) ** 4


@dataclass(slots=True)
class SettingSums:
    """Each comparison with the node's own setting stands for the exposure since the one before."""

    exposure: float = 0.0
    worst_s: float = 0.0
    is_current: bool = False  # It has been compared since the region last shifted.
    weights: float = 0.0
    squared_weights: float = 0.0
    weighted_effects: Floats = field(default_factory=lambda: np.zeros(1))
    latest: Floats = field(default_factory=lambda: np.zeros(1))

    @property
    def effect(self) -> Floats:
        return self.weighted_effects / self.weights

    @property
    def uncompared(self) -> float:
        return max(self.exposure - self.weights, 1e-6)

    def add(self, effect: Floats, count: int, shared_exposure: float) -> None:
        """`shared_exposure` is that of other settings whose effects carry the same error."""
        weight = self.uncompared
        self.weights += weight
        self.squared_weights += weight * (weight + shared_exposure) / count
        self.latest, self.is_current = effect, True
        self.weighted_effects = self.weighted_effects + weight * effect


@dataclass(frozen=True)
class Total:
    effect: Floats
    squared_weights: float = 0.0  # Times the variance of one comparison, this is the variance of `effect`.
    unmeasured: float = 0.0  # the exposure to settings that were never compared
    unmeasured_worst_s: float = 0.0

    def __add__(self, other: "Total") -> "Total":
        return Total(
            self.effect + other.effect,
            self.squared_weights + other.squared_weights,
            self.unmeasured + other.unmeasured,
            self.unmeasured_worst_s + other.unmeasured_worst_s,
        )


class Tally:
    """An effect is a setting's value less that of the node's own setting, for each unit of exposure."""

    def __init__(self, columns: int) -> None:
        self.settings: defaultdict[Setting, SettingSums] = defaultdict(SettingSums)
        self._placebos, self._repeats = Noise(columns), Noise(columns)
        self._earlier_phases = Total(np.zeros(columns))
        self._level = 1.0

    @property
    def variance(self) -> Floats:
        """Of one comparison. Repeats also show effects that vary, which placebos cannot."""
        placebos = self._placebos.variance((FIRST_NOISE * self._level) ** 2)
        placebos *= 1 + FEW_SAMPLES / (self._placebos.count + 1)
        return np.maximum(placebos, self._repeats.variance(placebos))

    @property
    def typical_variance(self) -> Floats:
        """Of one comparison that is no outlier."""
        return self._placebos.typical_variance(FIRST_NOISE * self._level)

    @property
    def outlier_variance(self) -> Floats:
        return np.maximum(0.0, self._placebos.variance(0.0) - self.typical_variance)

    def effect(self, setting: Setting) -> Floats | None:
        sums = self.settings.get(setting)
        return sums.effect if sums and sums.weights else None

    def add(self, found: Contrasts, base: Setting) -> Floats | None:
        """Gives the standard deviations by which the reference differs from the base's earlier ones."""
        self._level, surprise = float(found.base_level[0]), None
        if found.placebos:
            self._placebos.add(np.array(list(found.placebos.values())))
        trials = {setting: effect for setting, effect in found.probes.items() if setting}
        base_effect = self.effect(base) if base else np.zeros(len(found.base_level))
        if OWN_SETTING in found.probes:
            measured, sums = -found.probes[OWN_SETTING].mean(axis=0), self.settings[base]
            count = len(found.probes[OWN_SETTING])
            if base_effect is not None:
                spread = np.sqrt(1 / count + sums.squared_weights / sums.weights**2)
                surprise = (measured - base_effect) / spread / np.sqrt(self.variance)
                self._repeats.add(((measured - base_effect) / spread)[None])
            sums.add(measured, count, 2 * sum(self.settings[setting].uncompared for setting in trials))
            base_effect = measured
        if base_effect is not None:
            for setting, effects in trials.items():
                sums = self.settings[setting]
                sums.add(base_effect + effects.mean(axis=0), len(effects), sums.uncompared if base else 0.0)
        return surprise

    def total(self) -> Total:
        return self._earlier_phases + self.phase_total()

    def phase_total(self) -> Total:
        total = Total(np.zeros_like(self._earlier_phases.effect))
        for sums in self.settings.values():
            if sums.weights:
                scale = sums.exposure / sums.weights
                total += Total(scale * sums.weighted_effects, scale**2 * sums.squared_weights)
            else:
                total += Total(np.zeros(1), unmeasured=sums.exposure, unmeasured_worst_s=sums.worst_s)
        return total

    def expire(self) -> None:
        """What was measured still counts for the past, but no longer foretells anything."""
        for sums in self.settings.values():
            sums.is_current = False

    def start_phase(self) -> None:
        self._earlier_phases = self.total()
        self.settings.clear()
