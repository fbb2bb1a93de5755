"""The saving in a run folder of format 1, which holds percentages of the tuned part, and no account."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import astuple

from hpctune.model.account import Estimate, Saving
from hpctune.store.records import NodeRecord


class _Stored(NamedTuple):
    node: str
    spent_j: float
    saving: Estimate
    slowdown: Estimate
    nodes_pooled: int


def stored_saving(records: Sequence[NodeRecord], node_count: int) -> tuple[Saving | None, int]:
    """Scaled to the whole job, with the number of nodes behind it."""
    having = [
        _Stored(record.node, _spent_j(record) or 1.0, old.saving, old.slowdown, old.nodes_pooled)
        for record in records
        if (old := record.format_1_saving) and old.saving and old.slowdown
    ]
    # Nothing tells for how long a job went on untuned after a stop.
    if not having or any("stopped" in record.notice_kinds for record in records):
        return None, 0
    widest = max(having, key=lambda each: each.nodes_pooled)
    nodes = len({each.node for each in having})
    if widest.nodes_pooled > 1:
        having, nodes = [widest], min(widest.nodes_pooled, node_count)
    weights = [each.spent_j for each in having]

    def mean(estimates: list[Estimate]) -> list[float]:
        return [fmean(column, weights) for column in zip(*map(astuple, estimates), strict=True)]

    slowdown = Estimate(*mean([each.slowdown for each in having]))
    metered = {record.node for record in records if record.energy_j}
    spent_j = sum(map(_spent_j, records)) * node_count / max(len(metered), 1)
    tuned_j = spent_j * nodes / node_count
    saved_j, low_j, high_j = (
        tuned_j * percent / max(100 - percent, 1) for percent in mean([each.saving for each in having])
    )
    # The untuned nodes waited for the tuned ones.
    low_j -= (spent_j - tuned_j) * max(0.0, slowdown.percent) / (100 + abs(slowdown.percent))
    if spent_j + low_j <= 0:
        return None, 0
    joules = saved_j, low_j, high_j
    return Saving(Estimate(*(round(100 * j / (spent_j + j), 3) for j in joules)), slowdown, joules), nodes


def _spent_j(record: NodeRecord) -> float:
    return record.energy_j + record.power_offset_w * record.runtime_s if record.energy_j else 0.0
