"""The phases of all nodes, seen as one job."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hpctune.model.outliers import MIN_POWER_SHARE, find_outliers
from hpctune.phases.iteration import Iteration, find_iteration
from hpctune.phases.series import Floats, PowerTrace
from hpctune.phases.table import Phase

CURVE_POINTS = 1500
OUTLIER_TIME_SHARE = 0.10  # A node whose times differ from the median by less is no outlier.


class TraceSummary(Struct, frozen=True):
    """What was read. The mean is the plain mean of the samples."""

    node: str
    samples: int
    missing: int
    duration_s: float  # from the first sample to the last
    gap_s: float
    mean_w: float | None
    iteration: Iteration | None = None


class LabelTotal(Struct, frozen=True):
    label: str
    phases: int
    time_s: float  # summed over the nodes
    energy_j: float


class Outlier(Struct, frozen=True):
    node: str
    reason: str


@dataclass(frozen=True)
class NodePhases:
    """All that is kept of a node once its samples are dropped."""

    summary: TraceSummary
    phases: list[Phase]
    curve_s: Floats
    curve_w: Floats
    mean_w: float = 0.0  # This is weighted by time, since a run logs its first minute at a higher rate.
    recorded_totals: Sequence[LabelTotal] = ()  # A run's own totals are more exact than those of its phases.

    @property
    def totals(self) -> list[LabelTotal]:
        if not self.recorded_totals:
            return _added_up(LabelTotal(p.label, 1, p.duration_s, p.energy_j) for p in self.phases)
        counts = Counter(name for phase in self.phases for name in phase.label.split(" + "))
        return [replace(total, phases=counts[total.label]) for total in self.recorded_totals]

    @classmethod
    def of(cls, node: str, series: PowerTrace, phases: list[Phase]) -> "NodePhases":
        if not len(series):
            return cls(TraceSummary(node, 0, 0, 0.0, 0.0, None), [], series.time_s, series.watts)
        summary = TraceSummary(
            node,
            len(series),
            series.missing,
            float(series.time_s[-1]),
            series.gap_s,
            float(series.watts.mean()),
            find_iteration(series, phases),
        )
        first = np.arange(0, len(series), math.ceil(len(series) / CURVE_POINTS))
        curve_w = np.add.reduceat(series.watts, first) / np.diff(first, append=len(series))
        return cls(
            summary,
            phases,
            series.time_s[first],
            curve_w,
            float(np.average(series.watts, weights=series.held_s)),
        )


@dataclass(frozen=True)
class JobPhases:
    """The phases of a run or a log."""

    source: str
    named_by: str  # "regions", "likeness" or "model"
    simulated: bool
    nodes: list[NodePhases]
    notices: list[str]
    of_series: bool = False  # The nodes are really the series of one log, such as its GPUs.

    @property
    def phases(self) -> list[Phase]:
        return [phase for node in self.nodes for phase in node.phases]

    @property
    def totals(self) -> list[LabelTotal]:
        """One row for each label, the most energy first."""
        return _added_up(total for node in self.nodes for total in node.totals)

    @property
    def typical(self) -> NodePhases | None:
        """The node of median power."""
        ranked = sorted(
            (node for node in self.nodes if node.phases), key=lambda node: node.summary.mean_w or 0
        )
        return ranked[(len(ranked) - 1) // 2] if ranked else None

    @property
    def outliers(self) -> list[Outlier]:
        """Nodes whose power, length of trace or time in some phase stands out, the farthest first."""
        nodes = [node for node in self.nodes if node.phases]
        if not nodes:
            return []
        found: dict[int, tuple[float, str]] = {}

        def check(values: list[float], least: float, wording: str, label: str = "") -> None:
            for index, distance in find_outliers(values, least).items():
                found.setdefault(index, (distance, wording.format(values[index], median(values)) + label))

        powers_w = [node.summary.mean_w or 0.0 for node in nodes]
        lengths_s = [node.phases[-1].end_s for node in nodes]
        check(powers_w, MIN_POWER_SHARE * abs(median(powers_w)), "draws {:.4g} W against {:.4g} W")
        check(lengths_s, OUTLIER_TIME_SHARE * median(lengths_s), "logs {:.1f} s against {:.1f} s")
        if self.named_by != "likeness":  # Letters cannot be compared between nodes.
            shares: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(nodes))
            for index, node in enumerate(nodes):
                for total in node.totals:
                    shares[total.label][index] = total.time_s / lengths_s[index]
            for label, of_time in shares.items():
                check(of_time, OUTLIER_TIME_SHARE, "spends {:.0%} of its time, against {:.0%}, in ", label)
        order = sorted(found, key=lambda index: -found[index][0])
        return [Outlier(nodes[index].summary.node, found[index][1]) for index in order]


def _added_up(totals: Iterable[LabelTotal]) -> list[LabelTotal]:
    by_label = defaultdict(list)
    for total in totals:
        by_label[total.label].append(total)
    rows = [
        LabelTotal(
            label, sum(t.phases for t in group), sum(t.time_s for t in group), sum(t.energy_j for t in group)
        )
        for label, group in by_label.items()
    ]
    return sorted(rows, key=lambda row: -row.energy_j)
