"""Noise, outliers, drift, jumps, interruptions and the differences between nodes."""

import math

import numpy as np

from hpctune.control.overhead import STEP_S
from hpctune.simulation.scenario import Conditions, ExtraSteps

DRIFT_S = 50.0
JUMP_S = 8.0
SAMPLED_STEPS = 2000


class Luck:
    def __init__(self, conditions: Conditions, agent_count: int) -> None:
        self._conditions = conditions
        chance = self._chance = np.random.default_rng(conditions.seed)
        self._shape = (-(-conditions.nodes // agent_count), agent_count, conditions.ranks_per_node)
        speed_spread = conditions.node_speed_spread if conditions.nodes > 1 else 0.0
        power_spread = conditions.node_power_spread if conditions.nodes > 1 else 0.0
        self._speed = chance.normal(0, speed_spread, (*self._shape[:2], 1))
        self._power = chance.normal(0, power_spread, agent_count)
        self._drift = chance.normal(0, conditions.drift, 2)
        self._level = self._time_s = 0.0
        # The number of beats depends on the policy, so they must not use up the job's own luck.
        self._beat_chance = np.random.default_rng([conditions.seed, 1])
        self._overhead_shares = sorted(conditions.recorded_overhead) or [0.0]
        self._recorded = np.log([*conditions.recorded, *conditions.recorded[::-1]] or [1.0])
        self._extra_calls = [*conditions.recorded_extra_calls, *conditions.recorded_extra_calls[::-1]]
        self._place = int(chance.integers(len(self._recorded)))

    def visit_length(self, spread: float) -> float:
        return math.exp(self._chance.normal(-(spread**2) / 2, spread)) if spread else 1.0

    @property
    def recorded_extra_calls(self) -> int:
        """Of the latest window."""
        return self._extra_calls[self._place] if self._extra_calls else 0

    def extra_steps(self, extra: ExtraSteps | None) -> list[float]:
        """The lengths of those in the next window."""
        count = self._chance.poisson(extra.per_window) if extra else 0
        return [extra.seconds * self.visit_length(extra.spread) for _ in range(count) if extra]

    def overhead_shares(self, count: int) -> list[float]:
        """Until the next beat, for that many agents. Each has the highest of the nodes that it stands for."""
        shares, copies = self._overhead_shares, self._conditions.nodes / count
        places = (self._beat_chance.random(count) ** (1 / copies) * len(shares)).astype(int)
        return [shares[min(place, len(shares) - 1)] for place in places]

    def next_window(self, window_s: float, progress: float) -> tuple[list[list[float]], list[float]]:
        """Factors on time, by agent and rank, and on power, by agent."""
        conditions, chance = self._conditions, self._chance
        if conditions.drift:
            kept = math.exp(-window_s / DRIFT_S)
            self._drift = kept * self._drift + chance.normal(0, conditions.drift * math.sqrt(1 - kept**2), 2)
        if conditions.jump and chance.random() < window_s / JUMP_S:
            self._level = math.log1p(chance.uniform(0, conditions.jump))
        self._time_s += window_s
        self._place = (self._place + 1) % len(self._recorded)
        common = (
            self._drift[0]
            + self._level
            + self._recorded[self._place]
            + math.log1p(conditions.growth * progress)
            + math.log1p(conditions.wave * math.sin(math.tau * self._time_s / conditions.wave_s))
        )
        log_time = (self._speed + chance.normal(common, conditions.noise, self._shape)).max(axis=0)
        if chance.random() < conditions.outlier_chance:
            log_time[chance.integers(len(log_time))] += math.log1p(10 ** chance.uniform(-1, 0))
        log_power = self._power + chance.normal(self._drift[1] / 2, conditions.noise / 2, len(self._power))
        return np.exp(log_time).tolist(), np.exp(log_power).tolist()

    def interrupted_share(self) -> float:
        """Of the job's time, if at every step it waits for the longest interruption of any node."""
        conditions = self._conditions
        counts = self._chance.poisson(conditions.nodes * conditions.interrupts_hz * STEP_S, SAMPLED_STEPS)
        longest = self._chance.random(SAMPLED_STEPS) ** (1 / np.maximum(counts, 1))
        waits_s = np.where(counts > 0, np.quantile(conditions.interrupts_s, longest), 0.0)
        return float(waits_s.mean() / STEP_S)
