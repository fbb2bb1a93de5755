"""Reads the node's meters: a running total for the control core, and rows for the power log."""

from hpctune.hardware.meters import Meters
from hpctune.model.events import MeterRead

PowerRow = tuple[float, float, str, float | None]


class PowerLog:
    def __init__(self, meters: Meters, given_offset_w: float | None, start_s: float) -> None:
        self.meters = meters
        self.metered_j: float | None = None
        self._given_offset_w = given_offset_w
        self._start_s = self._sampled_s = start_s
        self._gaps = 0
        self._rows: list[PowerRow] = []

    @property
    def offset(self) -> tuple[float, str]:
        """Watts that the meters do not cover, and where that figure comes from."""
        return self.meters.power_offset() if self._given_offset_w is None else (self._given_offset_w, "given")

    def read(self, now_s: float) -> MeterRead:
        self.metered_j = self.meters.energy_j(now_s)
        is_whole, self._gaps = self.meters.gaps == self._gaps, self.meters.gaps
        return MeterRead(self.metered_j if is_whole else None, self.offset[0])

    def sample(self, now_s: float) -> None:
        interval_s, self._sampled_s = now_s - self._sampled_s, now_s
        time_s = now_s - self._start_s
        self._rows += [(time_s, interval_s, domain, watts) for domain, watts in self.meters.sample(now_s)]

    def take_rows(self) -> list[PowerRow]:
        rows, self._rows = self._rows, []
        return rows
