"""Reads the node's meters: a running total for the control core, and rows for the power log."""

from hpctune.hardware.meters import Meters
from hpctune.model.events import MeterRead, PowerRow

FRESH_S = 0.002  # RAPL moves once a millisecond


class PowerLog:
    def __init__(self, meters: Meters, given_offset_w: float | None, start_s: float) -> None:
        self.meters = meters
        self.metered_j: float | None = None
        self._given_offset_w = given_offset_w
        self._start_s = self._sampled_s = self._read_s = start_s
        self._gaps = 0
        self._in_gaps_j = 0.0
        self._totals_j: list[tuple[float | None, float]] = []
        self._rows: list[PowerRow] = []

    @property
    def offset(self) -> tuple[float, str]:
        """Watts that the meters do not cover, and where that figure comes from."""
        return self.meters.power_offset() if self._given_offset_w is None else (self._given_offset_w, "given")

    def sample(self, now_s: float) -> None:
        """Most of the agent's wake-ups are for this alone, so the core hears of it later."""
        interval_s, self._sampled_s = now_s - self._sampled_s, now_s
        time_s = now_s - self._start_s
        self._rows += [(time_s, interval_s, domain, watts) for domain, watts in self.meters.sample(now_s)]
        self._note(now_s, self.meters.total_j)

    def take_readings(self, now_s: float) -> list[tuple[MeterRead, float]]:
        """Each with its time. The last is from now."""
        if now_s - self._read_s > FRESH_S:
            self._note(now_s, self.meters.energy_j(now_s))
        offset_w, totals_j, self._totals_j = self.offset[0], self._totals_j, []
        throttled_until_s = self.meters.throttled_until_s
        return [(MeterRead(total_j, offset_w, throttled_until_s), time_s) for total_j, time_s in totals_j]

    def _note(self, now_s: float, total_j: float | None) -> None:
        is_whole, self._gaps = self.meters.gaps == self._gaps, self.meters.gaps
        if total_j is None:
            self._totals_j.append((None, now_s))
        elif is_whole:
            self._totals_j.append((total_j - self._in_gaps_j, now_s))
        else:
            # The core estimates a gap's energy itself. Given to it later, this would look like a spike.
            self._in_gaps_j += total_j - (self.metered_j or 0.0)
            self._totals_j.append((None, now_s))
        self.metered_j, self._read_s = total_j, now_s

    def take_rows(self) -> list[PowerRow]:
        rows, self._rows = self._rows, []
        return rows
