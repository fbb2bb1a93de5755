"""The phases of all nodes, seen as one job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from hpctune.phases.iteration import Iteration, find_iteration
from hpctune.phases.series import Floats, PowerTrace
from hpctune.phases.table import Phase

CURVE_POINTS = 1500
# An outlier is far from the median both against the spread of the nodes and in plain terms.
OUTLIER_DEVIATIONS = 4.0
OUTLIER_POWER_SHARE = 0.05
OUTLIER_TIME_SHARE = 0.10
MAD_TO_DEVIATION = 1.4826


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
    mean_w: float = 0.0  # over time: a run logs its first minute at a higher rate
    recorded_totals: Sequence[LabelTotal] = ()  # a run's own account, which is finer than its phases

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
        first = np.arange(0, len(series), -(-len(series) // CURVE_POINTS))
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
    of_series: bool = False  # the nodes are really series of one log, such as GPUs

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
        if len(nodes) < 3:
            return []
        found: dict[int, tuple[float, str]] = {}

        def check(values: Floats, least: float, reason: str) -> None:
            usual = np.median(values)
            spread = MAD_TO_DEVIATION * np.median(np.abs(values - usual))
            distance = np.abs(values - usual) / max(OUTLIER_DEVIATIONS * spread, least, 1e-12)
            for index in np.flatnonzero(distance > 1).tolist():
                found.setdefault(index, (distance[index], reason.format(values[index], usual)))

        for values, share, reason in (
            ([node.summary.mean_w for node in nodes], OUTLIER_POWER_SHARE, "draws {:.4g} W against {:.4g} W"),
            ([node.phases[-1].end_s for node in nodes], OUTLIER_TIME_SHARE, "logs {:.1f} s against {:.1f} s"),
        ):
            check(np.array(values), share * abs(float(np.median(np.array(values)))), reason)
        if self.named_by != "likeness":  # letters mean something only within one node
            shares: dict[str, Floats] = defaultdict(lambda: np.zeros(len(nodes)))
            for index, node in enumerate(nodes):
                for total in node.totals:
                    shares[total.label][index] = total.time_s / node.phases[-1].end_s
            for label, of_time in shares.items():
                literal = label.replace("{", "{{").replace("}", "}}")
                check(of_time, OUTLIER_TIME_SHARE, "spends {:.0%} of its time, against {:.0%}, in " + literal)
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
