"""The saving in a run folder of format 1, which holds percentages of the tuned part, and no account."""

from collections.abc import Sequence

from hpctune.model.account import Estimate, Saving
from hpctune.store.records import NodeRecord


def stored_saving(records: Sequence[NodeRecord], node_count: int) -> tuple[Saving | None, int]:
    """Scaled to the whole job, with the number of nodes behind it."""
    having = [record for record in records if record.outcome.saving and record.outcome.slowdown]
    # Nothing tells for how long a job went on untuned after a stop.
    if not having or any("stopped" in record.notice_kinds for record in records):
        return None, 0
    widest = max(having, key=lambda record: record.outcome.nodes_pooled)
    nodes = len({record.node for record in having})
    if widest.outcome.nodes_pooled > 1:
        having, nodes = [widest], min(widest.outcome.nodes_pooled, node_count)
    weights = [_spent_j(record) or 1.0 for record in having]

    def mean(estimates: list[Estimate | None]) -> list[float]:
        pairs = [
            (weight / sum(weights), each) for weight, each in zip(weights, estimates, strict=True) if each
        ]
        return [sum(w * getattr(each, part) for w, each in pairs) for part in ("percent", "low", "high")]

    slowdown = Estimate(*mean([record.outcome.slowdown for record in having]))
    metered = {record.node for record in records if record.energy_j}
    spent_j = sum(map(_spent_j, records)) * node_count / max(len(metered), 1)
    tuned_j = spent_j * nodes / node_count
    saved_j, low_j, high_j = (
        tuned_j * percent / max(100 - percent, 1)
        for percent in mean([record.outcome.saving for record in having])
    )
    low_j -= (
        (spent_j - tuned_j) * max(0.0, slowdown.percent) / (100 + abs(slowdown.percent))
    )  # the others waited
    if spent_j + low_j <= 0:
        return None, 0
    joules = saved_j, low_j, high_j
    return Saving(Estimate(*(round(100 * j / (spent_j + j), 3) for j in joules)), slowdown, joules), nodes


def _spent_j(record: NodeRecord) -> float:
    return record.energy_j + record.power_offset_w * record.runtime_s if record.energy_j else 0.0
