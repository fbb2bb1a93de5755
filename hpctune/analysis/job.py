"""A job's figures, added up from its agents' records in one pass. It imports nothing heavy."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from hpctune.model.settings import CallPath
from hpctune.model.account import Estimate
from hpctune.store.records import NodeRecord
from hpctune.model.outcome import Outcome
from hpctune.model.outcome import RegionMap
from hpctune.model.settings import Setting
from hpctune.store.records import VirtualAccount

STALE_AFTER_S = 60.0  # a running agent replaces its record every five seconds

_DOMAIN_KINDS = {"package": "CPU packages", "dram": "DRAM", "gpu": "GPUs", "platform": "the whole node"}


@dataclass
class Node:
    name: str
    runtime_s: float = 0.0
    energy_j: float | None = None

    @property
    def mean_w(self) -> float | None:
        return self.energy_j / self.runtime_s if self.energy_j is not None and self.runtime_s else None


@dataclass
class Region:
    path: CallPath
    rank_time_s: float = 0.0  # summed over the job's ranks
    energy_j: float | None = None
    work_unit: str | None = None
    votes: Counter[Setting] = field(default_factory=Counter)  # how many maps chose each setting
    _fullest: dict[Setting, RegionMap] = field(default_factory=dict)

    def add_map(self, learned: RegionMap) -> None:
        self.votes[learned.chosen] += 1
        self._fullest[learned.chosen] = max(self._fullest.get(learned.chosen, learned), learned, key=_visits)

    @property
    def chosen(self) -> Setting:
        return self.votes.most_common(1)[0][0] if self.votes else Setting()

    @property
    def map(self) -> RegionMap | None:
        """Of the maps that chose what most did, the one with most visits.

        Maps are not merged: ranks count work in different units, and nodes repeat the pooled map.
        """
        return self._fullest.get(self.chosen)


class Measured(NamedTuple):
    """An estimate for the job, and how many nodes stand behind it."""

    estimate: Estimate
    nodes: int


def _visits(learned: RegionMap) -> int:
    return sum(cell.visits for cell in learned.cells)


def _plus(total: float | None, more: float | None) -> float | None:
    return total if more is None else (total or 0.0) + more


class Job:
    """`records` keeps each record without its stacks, regions and maps, the lowest rank's first."""

    def __init__(self, records: Iterable[NodeRecord]) -> None:
        self.records: list[NodeRecord] = []
        self.nodes: dict[str, Node] = {}
        self.stacks: dict[CallPath, float] = defaultdict(float)  # seconds, summed over ranks
        self._regions: dict[CallPath, Region] = {}
        for record in records:
            self._add(record)
        self.records.sort(key=lambda record: min(record.ranks, default=0))
        records = self.records
        self.first = records[0]
        self.regions = sorted(self._regions.values(), key=lambda region: -region.rank_time_s)
        self.simulated = any(record.simulated for record in records)
        self.node_count = max(len(self.nodes), *(record.node_count for record in records))
        self.rank_count = max(1, len({(record.node, rank) for record in records for rank in record.ranks}))
        self.tuned_nodes = len({record.node for record in records if record.tuned})
        self.started_unix_s = min(record.started_unix_s for record in records)
        self.runtime_s = max(r.started_unix_s - self.started_unix_s + r.runtime_s for r in records)
        self.finished = all(record.finished for record in records)
        self.exit_status = next((r.exit_status for r in records if r.exit_status), self.first.exit_status)
        metered = [node.energy_j for node in self.nodes.values() if node.energy_j is not None]
        self.metered_nodes = len(metered)
        self.energy_j = sum(metered) if metered else None
        self.energy_partial = bool(metered) and (
            len(metered) < self.node_count or any(record.energy_partial for record in records)
        )
        self.offset_j = sum(r.power_offset_w * r.runtime_s for r in records if r.energy_j is not None)
        self.saving, self.slowdown = self._measured("saving"), self._measured("slowdown")

    def _add(self, record: NodeRecord) -> None:
        node = self.nodes.setdefault(record.node, Node(record.node))
        node.runtime_s += record.runtime_s
        node.energy_j = _plus(node.energy_j, record.energy_j)
        for stack in record.stacks:
            self.stacks[stack.path] += stack.time_s
        for met in record.regions:
            region = self._region(met.path)
            region.rank_time_s += met.time_s * max(1, len(record.ranks))
            region.energy_j = _plus(region.energy_j, met.energy_j)
            region.work_unit = region.work_unit or met.work_unit
        for learned in record.outcome.maps:
            # A stored map may name a region that this run never entered.
            if learned.path in self._regions:
                self._regions[learned.path].add_map(learned)
        self.records.append(replace(record, stacks=[], regions=[], outcome=replace(record.outcome, maps=[])))

    def _region(self, path: CallPath) -> Region:
        if path not in self._regions:
            self._regions[path] = Region(path)
        return self._regions[path]

    def _measured(self, figure: str) -> Measured | None:
        having = [record for record in self.records if getattr(record.outcome, figure)]
        if not having:
            return None
        widest: Outcome = max((record.outcome for record in having), key=lambda found: found.nodes_pooled)
        if widest.nodes_pooled > 1:
            return Measured(getattr(widest, figure), widest.nodes_pooled)
        # The nodes of one job err together, so the interval is averaged too, and not narrowed.
        weights = [(r.energy_j or 0.0) + r.power_offset_w * r.runtime_s or 1.0 for r in having]
        estimates = [getattr(record.outcome, figure) for record in having]
        means = (
            sum(w * getattr(estimate, part) for w, estimate in zip(weights, estimates, strict=True))
            / sum(weights)
            for part in ("percent", "low", "high")
        )
        return Measured(Estimate(*means), len({record.node for record in having}))

    def is_running(self, now_unix_s: float) -> bool:
        return not self.finished and now_unix_s - self.started_unix_s - self.runtime_s < STALE_AFTER_S

    def time_in(self, region: Region) -> float:
        """The seconds that the average rank spent there."""
        return region.rank_time_s / self.rank_count

    @property
    def saved_j(self) -> float | None:
        """The saving in joules, offset included, where it was measured on every node."""
        if not self.saving or self.saving.nodes < len(self.nodes) or self.energy_j is None:
            return None
        percent = self.saving.estimate.percent
        return (self.energy_j + self.offset_j) * percent / (100 - percent) if percent < 100 else None

    @property
    def coverage(self) -> str:
        """What the meters cover, such as "CPU packages and DRAM"."""
        names = {domain.name for record in self.records for domain in record.domains if domain.in_total}
        kinds = {re.sub(r"-\d+.*", "", name) for name in names}
        words = [word for kind, word in _DOMAIN_KINDS.items() if kind in kinds]
        words += sorted(kinds - _DOMAIN_KINDS.keys())
        return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "what the meters read"

    @property
    def overhead_percent(self) -> float | None:
        known = [record.overhead_percent for record in self.records if record.overhead_percent is not None]
        return sum(known) / len(known) if known else None

    @property
    def virtual(self) -> VirtualAccount | None:
        """The virtual nodes' own accounts as one: energies and power added, times averaged."""
        books = [record.virtual for record in self.records if record.virtual]
        if not books:
            return None
        count = len({record.node for record in self.records if record.virtual})
        return VirtualAccount(
            time_s=sum(book.time_s for book in books) / count,
            energy_j=sum(book.energy_j for book in books),
            untuned_time_s=sum(book.untuned_time_s for book in books) / count,
            untuned_energy_j=sum(book.untuned_energy_j for book in books),
            unmetered_w=sum(book.unmetered_w for book in books) / len(books) * count,
        )

    @property
    def notices(self) -> Counter[str]:
        """Each notice, with the number of agents that gave it."""
        return Counter(notice for record in self.records for notice in dict.fromkeys(record.notices))


def virtual_percentages(book: VirtualAccount) -> tuple[float, float] | None:
    """The saving, unmetered power included, and the slowdown, by a virtual node's own account."""
    untuned_j = book.untuned_energy_j + book.unmetered_w * book.untuned_time_s
    if untuned_j <= 0 or book.untuned_time_s <= 0:
        return None
    used_j = book.energy_j + book.unmetered_w * book.time_s
    return 100 * (1 - used_j / untuned_j), 100 * (book.time_s / book.untuned_time_s - 1)
