"""How well a job kept its power cap."""

from collections.abc import Iterable
from typing import NamedTuple

from hpctune.model.cap import TOLERANCE
from hpctune.store.records import NodeRecord

# A short job may pass the cap before the clocks have come down, or just after the cap is lowered.
MAX_SHARE_OVER = 0.1


class PowerCap(NamedTuple):
    """Of the average node, with its power offset. With no meter, the mean and the share are None."""

    watts: float
    mean_w: float | None
    share_over: float | None
    has_changed: bool = False  # during the run, so that `watts` is a mean

    @property
    def in_words(self) -> str:
        return f"{'a cap that averaged' if self.has_changed else 'the cap of'} {self.watts:,.0f} W"

    @property
    def is_held(self) -> bool:
        if self.mean_w is None or self.share_over is None:
            return False
        return self.mean_w <= (1 + TOLERANCE) * self.watts and self.share_over <= MAX_SHARE_OVER


def power_cap(records: Iterable[NodeRecord]) -> PowerCap | None:
    caps = [record.power_cap for record in records if record.power_cap]
    if not caps:
        return None
    capped_s = sum(cap.capped_s for cap in caps)
    if capped_s <= 0:
        return PowerCap(caps[0].watts, None, None)
    return PowerCap(
        watts=round(sum(cap.watts * cap.capped_s for cap in caps) / capped_s, 3),
        mean_w=sum(cap.energy_j for cap in caps) / capped_s,
        share_over=min(1.0, sum(cap.over_s for cap in caps) / capped_s),
        has_changed=any(cap.has_changed for cap in caps),
    )
