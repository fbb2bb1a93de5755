"""The node's energy over time: a short memory for windows, and rows for the power log."""

from bisect import bisect_left

from hpctune.hardware.meters import Meters

MEMORY_S = 120.0
FRESH_S = 0.002  # RAPL moves once a millisecond

PowerRow = tuple[float, float, str, float | None]


class EnergyLog:
    """Times count from the start of the run."""

    def __init__(self, meters: Meters, given_offset_w: float | None) -> None:
        self.meters = meters
        self.metered_j: float | None = None
        self._given_offset_w = given_offset_w
        self._offset_j = 0.0
        self._times_s: list[float] = []
        self._totals_j: list[float] = []
        self._gaps = 0
        self._gap_end_s = float("-inf")
        self._sampled_s = 0.0
        self._rows: list[PowerRow] = []

    @property
    def offset(self) -> tuple[float, str]:
        """Watts that the meters do not cover, and where that figure comes from."""
        return self.meters.power_offset() if self._given_offset_w is None else (self._given_offset_w, "given")

    @property
    def with_offset_j(self) -> float:
        return (self.metered_j or 0.0) + self._offset_j

    def read(self, now_s: float) -> None:
        if self._times_s and now_s - self._times_s[-1] < FRESH_S:
            return
        self.metered_j = self.meters.energy_j(now_s)
        if self.metered_j is None or self.meters.gaps != self._gaps:
            self._gaps, self._gap_end_s = self.meters.gaps, now_s
        if self._times_s:
            self._offset_j += self.offset[0] * (now_s - self._times_s[-1])
        self._times_s.append(now_s)
        self._totals_j.append(self.metered_j or 0.0)
        if now_s - self._times_s[0] > 2 * MEMORY_S:
            stale = bisect_left(self._times_s, now_s - MEMORY_S)
            del self._times_s[:stale], self._totals_j[:stale]

    def sample(self, now_s: float) -> None:
        self.read(now_s)
        interval_s, self._sampled_s = now_s - self._sampled_s, now_s
        self._rows += [(now_s, interval_s, domain, watts) for domain, watts in self.meters.sample(now_s)]

    def take_rows(self) -> list[PowerRow]:
        rows, self._rows = self._rows, []
        return rows

    def at_j(self, time_s: float) -> float:
        """The metered total at a recent time, taking power as steady between readings."""
        after = bisect_left(self._times_s, time_s)
        if after in (0, len(self._times_s)):
            return self._totals_j[min(after, len(self._totals_j) - 1)]
        (early_s, late_s), (early_j, late_j) = (
            v[after - 1 : after + 1] for v in (self._times_s, self._totals_j)
        )
        return early_j + (late_j - early_j) * (time_s - early_s) / (late_s - early_s)

    def window_j(self, start_s: float, end_s: float) -> float | None:
        """With the offset. None if the meters missed some of it."""
        if start_s < max(self._times_s[0], self._gap_end_s):
            return None
        return self.at_j(end_s) - self.at_j(start_s) + self.offset[0] * (end_s - start_s)
