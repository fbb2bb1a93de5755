"""Each node's part of a job, from the records of its agents, and the nodes that left no record."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from hpctune.model.account import Entry, NodeAccount
from hpctune.model.outliers import MIN_POWER_SHARE, find_outliers
from hpctune.slurm.lists import expand_hosts
from hpctune.store.records import NodeRecord

MIN_METERED_S = 0.5  # Most of a shorter step is over before the meters are first read.


def metered_j(record: NodeRecord) -> float | None:
    """The record's energy, or None if its meter never moved or ran only for an instant."""
    metered_s = record.runtime_s - (record.account.unmetered_s if record.account else 0.0)
    if record.energy_partial:  # One meter failed, and the others went on counting.
        metered_s = record.runtime_s
    return record.energy_j if record.energy_j and metered_s >= MIN_METERED_S else None


def add_measured(total: float | None, more: float | None, share: float = 1.0) -> float | None:
    """A sum in which what was not measured stays None."""
    return (total or 0.0) + share * more if more else total


@dataclass
class NodeUse:
    name: str
    start_unix_s: float = math.inf
    end_unix_s: float = -math.inf
    runtime_s: float = 0.0
    energy_j: float | None = None
    offset_w: float = 0.0  # the latest that is known, for all of the node's time
    domain_energy_j: Counter[str] = field(default_factory=Counter)
    _accounts: list[tuple[NodeAccount, float]] = field(default_factory=list)

    def add(self, record: NodeRecord) -> float:
        """Takes records in the order of their starts. Returns the share that no earlier record covers."""
        twice_s = min(record.runtime_s, max(0.0, self.end_unix_s - record.started_unix_s))
        share = 1 - twice_s / record.runtime_s if twice_s else 1.0
        self.end_unix_s = max(self.end_unix_s, record.started_unix_s + record.runtime_s)
        self.start_unix_s = min(self.start_unix_s, record.started_unix_s)
        self.runtime_s += share * record.runtime_s
        self.offset_w = record.power_offset_w
        if energy_j := metered_j(record):
            self.energy_j = add_measured(self.energy_j, energy_j, share)
            self.domain_energy_j.update({name: share * j for name, j in record.domain_energy_j.items()})
        untuned = Entry(None, record.runtime_s, energy_j or 0.0)
        account = record.account or NodeAccount([untuned], unmetered_s=0.0 if energy_j else record.runtime_s)
        self._accounts.append((account, share))
        return share

    @property
    def mean_w(self) -> float | None:
        return self.energy_j / self.runtime_s if self.energy_j is not None and self.runtime_s else None

    @property
    def account(self) -> NodeAccount:
        """Joins its agents' accounts. Tuned spans never overlap, as one agent at a time holds the clocks."""
        accounts = self._accounts
        if len(accounts) == 1:
            return accounts[0][0]
        tuned = [entry for account, _ in accounts for entry in account.entries if entry.region is not None]
        seconds = sum(share * account.seconds for account, share in accounts)
        joules = sum(share * entry.joules for account, share in accounts for entry in account.entries)
        rest = Entry(
            None,
            max(0.0, seconds - sum(e.seconds for e in tuned)),
            max(0.0, joules - sum(e.joules for e in tuned)),
        )
        return NodeAccount(
            [*tuned, rest],
            compared=any(account.compared for account, _ in accounts),
            tuned_s=sum(account.tuned_s for account, _ in accounts),
            overhead_s=sum(share * account.overhead_s for account, share in accounts),
            unmetered_s=sum(share * account.unmetered_s for account, share in accounts),
            suspended_s=sum(share * account.suspended_s for account, share in accounts),
            stuck_s=sum(account.stuck_s for account, _ in accounts),
            offset_range_w=accounts[-1][0].offset_range_w,
        )


def outliers(nodes: Iterable[NodeUse]) -> dict[str, float]:
    """The nodes whose mean power stands out, each with its excess over the median node as a share."""
    powers_w = {node.name: node.mean_w for node in nodes if node.mean_w}
    names, watts = list(powers_w), list(powers_w.values())
    median_w = median(watts) if watts else 0.0
    return {names[n]: watts[n] / median_w - 1 for n in find_outliers(watts, MIN_POWER_SHARE * median_w)}


class MissingNodes(NamedTuple):
    nodes: int
    names: list[str]  # empty where the job's list of nodes does not tell which they are
    ranks: int


def missing_nodes(records: Sequence[NodeRecord], present: Collection[str]) -> MissingNodes:
    """Some launchers give no count of nodes, so the ranks are counted too."""
    seen = {(record.node, rank) for record in records for rank in record.ranks}
    ranks = max(0, max(record.rank_count or 0 for record in records) - len(seen))
    listed = {_short(name): name for name in expand_hosts(records[0].node_list)}
    here = set(map(_short, present))
    absent = [name for short, name in listed.items() if short not in here] if here <= listed.keys() else None
    count = max(0, max(record.node_count for record in records) - len(present))
    # A rank with no record may have run on a node that has one, as in a task farm.
    placed = max(len(seen), sum({record.node: record.local_rank_count or 0 for record in records}.values()))
    elsewhere = len(seen) + ranks - placed
    if elsewhere > 0 and not count:
        count = math.ceil(elsewhere * len(present) / max(placed, 1))
        count = count if absent is None else min(count, len(absent))
    return MissingNodes(count, absent if absent and len(absent) == count else [], ranks)


def _short(host: str) -> str:
    return host.partition(".")[0]
