"""A lower core clock for ranks that mostly wait for others."""

from dataclasses import dataclass

JUDGING_S = 1.5  # of windows behind each judgement; wait shares come from sparse samples
START_BELOW = 0.65  # all three are a rank's working time against the critical rank's
AIM = 0.8
STOP_ABOVE = 0.93
MIN_SCALE = 0.2


@dataclass(slots=True)
class Easing:
    """For one rank in one region. `scale` multiplies the core clock that the plan gives."""

    scale: float = 1.0
    busy_share: float = 0.0
    _had_slack: bool = False
    _busy_s: float = 0.0
    _total_s: float = 0.0

    def add(self, duration_s: float, wait_share: float, critical_busy_share: float) -> None:
        self._busy_s += duration_s * (1 - wait_share)
        self._total_s += duration_s
        if self._total_s < JUDGING_S:
            return
        self.busy_share = self._busy_s / self._total_s
        self._busy_s = self._total_s = 0.0
        load = self.busy_share / critical_busy_share if critical_busy_share else 1.0
        if load > STOP_ABOVE:
            self.scale = 1.0
        elif self.scale < 1 or (load < START_BELOW and self._had_slack):
            # Work stretches at most in proportion to the clock, so this step cannot pass the aim.
            self.scale = min(1.0, max(MIN_SCALE, self.scale * load / AIM))
        self._had_slack = load < START_BELOW  # once is not enough: the critical rank's figure may be stale
