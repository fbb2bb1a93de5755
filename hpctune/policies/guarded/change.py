"""Notices when a region starts to behave differently."""

from dataclasses import dataclass

SLACK_SIGMAS = 1.0  # smaller departures are left to the model of drift
CLIP_SIGMAS = 4.0  # so that no one outlier raises the alarm
ALARM = 10.0
SUSPICION = 2.5
MIN_SIGMA = 0.01  # a change of a percent or two is not worth starting again for


@dataclass
class ChangeWatch:
    """A two-sided CUSUM of the surprises in one quantity."""

    rise: float = 0.0
    fall: float = 0.0

    def add(self, surprise: float, sigma: float) -> None:
        sigmas = max(-CLIP_SIGMAS, min(CLIP_SIGMAS, surprise / max(sigma, MIN_SIGMA)))
        self.rise = max(0.0, self.rise + sigmas - SLACK_SIGMAS)
        self.fall = max(0.0, self.fall - sigmas - SLACK_SIGMAS)

    @property
    def is_suspicious(self) -> bool:
        return max(self.rise, self.fall) >= SUSPICION

    @property
    def is_alarmed(self) -> bool:
        return max(self.rise, self.fall) >= ALARM
