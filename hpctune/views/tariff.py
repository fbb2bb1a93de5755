"""What a kilowatt-hour costs, in money and in CO2, where the site says."""

from dataclasses import dataclass

from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.views.units import JOULES_PER_KWH, significant

MAX_FACTOR = 10**9  # leaves room for any currency


@dataclass(frozen=True)
class Tariff:
    price_per_kwh: float | None = None
    currency: str = ""
    co2_g_per_kwh: float | None = None

    def __post_init__(self) -> None:
        for flag, factor in ("--price-per-kwh", self.price_per_kwh), ("--co2-g-per-kwh", self.co2_g_per_kwh):
            if factor is not None and not 0 <= factor <= MAX_FACTOR:
                raise HpctuneError(f"{flag} cannot be {factor:g}: give a number from 0 to {MAX_FACTOR:,}.")

    def cost(self, energy_j: float | None) -> float | None:
        return _applied(self.price_per_kwh, energy_j)

    def co2_g(self, energy_j: float | None) -> float | None:
        return _applied(self.co2_g_per_kwh, energy_j)

    def describe(self, energy_j: float | None) -> str:
        """Such as "0.25 EUR and 380 g CO₂"; empty with no factors or no energy."""
        parts = []
        if (cost := self.cost(energy_j)) is not None:
            parts.append(
                f"{f'{cost:,.2f}' if cost >= 1 else significant(cost, 2)} {plain(self.currency)}".strip()
            )
        if (co2_g := self.co2_g(energy_j)) is not None:
            parts.append(
                f"{significant(co2_g)} g CO₂" if co2_g < 1000 else f"{significant(co2_g / 1000)} kg CO₂"
            )
        return " and ".join(parts)


def _applied(factor: float | None, energy_j: float | None) -> float | None:
    return None if factor is None or energy_j is None else factor * energy_j / JOULES_PER_KWH
