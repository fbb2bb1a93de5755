"""Sets the sampling rate from what the tracker needs and what the watcher may spend."""

from hpctune.regions.rank import RankTracker

CPU_BUDGET_SHARE = 0.004  # of a core, for the watcher of a program that never settles
LOWEST_SEARCH_RATE_HZ = 25.0
FIRST_SEARCH_S = 60.0
SETTLED_RATE_HZ = 1.0
PROFILE_ONLY_RATE_HZ = 8.0  # while the job's own count measures its work, or Python imports its libraries
PROFILE_SAMPLES = 60  # A sample stands for at most this part of the run, to keep the profile sound.


class RateControl:
    def __init__(self, rank: RankTracker, full_rate_hz: float) -> None:
        self._rank, self._full_hz = rank, full_rate_hz
        self._search_hz = self._rate_hz = full_rate_hz
        self._budget_reviewed: tuple[float, float] | None = None

    def choose_hz(self) -> float:
        tracker = self._rank.tracker
        profile_hz = PROFILE_SAMPLES / max(1.0, self._rank.lead_time_s)
        needed_hz = min(self._full_hz, max(SETTLED_RATE_HZ, profile_hz, tracker.needed_rate_hz))
        wanted_hz = needed_hz if tracker.is_settled else max(needed_hz, self._search_hz)
        is_starting = self._rank.is_importing and self._rank.lead_time_s < FIRST_SEARCH_S
        if tracker.is_paused or is_starting:
            wanted_hz = min(wanted_hz, PROFILE_ONLY_RATE_HZ)
        # Each change restarts the clocks.
        if wanted_hz in (SETTLED_RATE_HZ, self._full_hz) or not 0.8 < wanted_hz / self._rate_hz < 1.25:
            self._rate_hz = wanted_hz
        return self._rate_hz

    def keep_in_budget(self, now_s: float, cpu_s: float) -> None:
        """The first period is left out, since it holds the loading of symbols."""
        before, self._budget_reviewed = self._budget_reviewed, (now_s, cpu_s)
        may_slow_down = self._rank.tracker.regions or self._rank.lead_time_s > FIRST_SEARCH_S
        if before and may_slow_down:  # The first region needs every sample to be seen at all.
            is_over_budget = cpu_s - before[1] > CPU_BUDGET_SHARE * (now_s - before[0])
            self._search_hz = min(self._full_hz, LOWEST_SEARCH_RATE_HZ) if is_over_budget else self._full_hz
