"""A job's figures, added up from its agents' records in one pass. It imports nothing heavy."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec.structs import replace

from hpctune.analysis.job.folding import fold
from hpctune.analysis.job.format_1 import stored_saving
from hpctune.analysis.job.nodes import NodeUse, add_measured, metered_j, missing_nodes
from hpctune.analysis.job.power_cap import power_cap
from hpctune.analysis.job.regions import RegionUse
from hpctune.analysis.job.virtual import virtual_account, virtual_percentages
from hpctune.analysis.job.work import Work, WorkCounter
from hpctune.analysis.verdict import is_within_bound
from hpctune.model.account import job_saving
from hpctune.model.coverage import in_words
from hpctune.model.notices import lost_axis
from hpctune.model.settings import CallPath
from hpctune.store.records import Domain, NodeRecord, job_ending

STALE_AFTER_S = 60.0  # A running agent replaces its record at least every 30 s.
MIN_TIMED_S = 1.0  # In a shorter job, the overhead would only be hpctune's own start.


class JobSummary:
    """Every figure that a report shows of one run.

    `records` keeps each record without its stacks, regions and maps, with the lowest rank's first.
    A node with no record counts as one that saved nothing. With `is_sample` the records are of some nodes
    only, and the saving is theirs.
    """

    def __init__(self, records: Iterable[NodeRecord], is_sample: bool = False) -> None:
        self.records: list[NodeRecord] = []
        self.nodes: dict[str, NodeUse] = {}
        self.stacks: dict[CallPath, float] = defaultdict(float)  # seconds, summed over observed ranks
        self._regions: dict[CallPath, RegionUse] = {}
        self._is_library: dict[str, bool] = {}  # by the name of each Python function
        self._work = WorkCounter()
        for record in records:
            self._add(record)
        self.records.sort(key=lambda record: min(record.ranks, default=0))
        records = self.records
        self.first = records[0]
        self.regions = sorted(self._regions.values(), key=lambda region: -region.rank_time_s)
        self._region_functions = {path[-1] for path in self._regions if path}
        self.simulated = any(record.simulated for record in records)
        self.missing = missing_nodes(records, self.nodes)
        self.node_count = len(self.nodes) + self.missing.nodes
        self.rank_count = max(1, len({(record.node, rank) for record in records for rank in record.ranks}))
        self.tuned_nodes = len({record.node for record in records if record.tuned})
        self.started_unix_s = min(record.started_unix_s for record in records)
        self.runtime_s = max(r.started_unix_s - self.started_unix_s + r.runtime_s for r in records)
        self.finished = all(record.finished for record in records)
        self.exit_status = next((r.exit_status for r in records if r.exit_status), self.first.exit_status)
        self.ending = job_ending(records)
        self.ranks_without_status = sum(record.ranks_without_status for record in records)
        is_under_way = self.ending == "unknown" and self.is_running(time.time())
        self.ended_badly = self.ending != "completed" and not is_under_way
        self.notice_kinds = {kind for record in records for kind in record.notice_kinds}
        metered = [node.energy_j for node in self.nodes.values() if node.energy_j is not None]
        self.metered_nodes = len(metered)
        self.energy_j = sum(metered) if metered else None
        self.energy_partial = bool(metered) and (
            len(metered) < self.node_count or any(record.energy_partial for record in records)
        )
        self.clock_keys = list(
            {key: None for record in records for key, steps in record.grid.items() if steps}
        )
        self.virtual = virtual_account(records)
        self.power_cap = power_cap(records)
        self.is_format_1 = self.first.version == 1
        self._add_up_accounts(0 if is_sample else self.missing.nodes)

    def _add(self, record: NodeRecord) -> None:
        share = self.nodes.setdefault(record.node, NodeUse(record.node)).add(record)
        self._work.add(record, share)
        self._is_library |= record.python_functions
        for stack in record.stacks:
            self.stacks[stack.path] += stack.time_s
        for met in record.regions:
            if met.path not in self._regions:
                self._regions[met.path] = RegionUse(met.path)
            region = self._regions[met.path]
            region.rank_time_s += met.time_s * max(1, len(record.ranks))
            if metered_j(record):
                region.energy_j = add_measured(region.energy_j, met.energy_j, share)
            region.work_unit = region.work_unit or met.work_unit
        for learned in record.outcome.maps:
            # A stored map may name a region that this run never entered.
            if learned.path in self._regions:
                self._regions[learned.path].add_map(learned)
        self.records.append(
            replace(
                record, stacks=[], python_functions={}, regions=[], outcome=replace(record.outcome, maps=[])
            )
        )

    def _add_up_accounts(self, missing: int) -> None:
        accounts = [(node.account, node.offset_w) for node in self.nodes.values()]
        seconds = sum(account.seconds for account, _ in accounts)
        tuned_s = [account.tuned_s for account, _ in accounts]
        self.suspended_s = max(account.suspended_s for account, _ in accounts)
        self.overhead_percent: float | None = None  # of the job's time, which hpctune's own work took
        if self.is_format_1:  # It recorded no tuned time, and no overhead but its CPU time.
            self.saving, self.saving_nodes = stored_saving(self.records, len(accounts) + missing)
            tuned_s = [record.runtime_s if record.tuned else 0.0 for record in self.records]
            self.overhead_percent = self.own_cpu_percent
        else:
            self.saving = job_saving(accounts, missing)
            self.saving_nodes = sum(account.compared for account, _ in accounts) if self.saving else 0
            if seconds >= MIN_TIMED_S * len(accounts):
                self.overhead_percent = 100 * sum(account.overhead_s for account, _ in accounts) / seconds
        if self.ended_badly:  # Its work may have been lost, so nothing was saved on it.
            self.saving, self.saving_nodes = None, 0
        self.saved = self.saving.energy if self.saving else None
        self.slowdown = self.saving.slowdown if self.saving else None
        self.saved_j = self.saving.saved_j[0] if self.saving and self.saving.saved_j else None
        self.tuned_s = max(tuned_s)  # on the node that was tuned for longest
        node_seconds = seconds * (1 + missing / len(accounts))
        self.tuned_share: float | None = min(1.0, sum(tuned_s) / node_seconds) if node_seconds else 0.0
        if self.is_format_1 and "stopped" in self.notice_kinds:
            self.tuned_share = None

    def is_running(self, now_unix_s: float) -> bool:
        return not self.finished and now_unix_s - self.started_unix_s - self.runtime_s < STALE_AFTER_S

    def time_in(self, region: RegionUse) -> float:
        """The seconds that the average rank spent there."""
        return region.rank_time_s / self.rank_count

    def folded(self, path: CallPath) -> CallPath:
        """The path as the report shows it, without the inner calls of Python's libraries."""
        return fold(path, self._is_library, self._region_functions) if self._is_library else path

    @property
    def has_libraries(self) -> bool:
        return any(self._is_library.values())

    @property
    def work(self) -> Work | None:
        regions_j = [region.energy_j for region in self.regions if region.energy_j]
        return self._work.result(
            job=(self.runtime_s - self.suspended_s, self.energy_j),
            regions=(sum(map(self.time_in, self.regions)), sum(regions_j)),
        )

    @property
    def lacks_energy(self) -> bool:
        """Whether the meters missed something that the job drew. GPUs that it was not given do not count."""
        lacks_nodes = 0 < self.metered_nodes < self.node_count
        return lacks_nodes or any(record.lacks_job_energy for record in self.records)

    @property
    def host_share(self) -> float | None:
        """The mean share of a host's power that the job is charged, on nodes that it shared with others."""
        shares = [record.host_share for record in self.records if record.host_share is not None]
        return fmean(shares) if shares else None

    @property
    def changed_clocks(self) -> bool:
        """Whether hpctune held the clocks, and had a region in which to set them."""
        return self.tuned_s > 0 and (not self.needs_work or any(region.work_unit for region in self.regions))

    @property
    def needs_work(self) -> bool:
        """Whether clocks are changed only where there is a measure of work."""
        return self.first.policy != "static" and self.power_cap is None

    @property
    def tunable_share(self) -> float:
        """The share of the job's time that lies in regions whose progress can be counted."""
        running_s = self.runtime_s - self.suspended_s
        tunable_s = sum(self.time_in(region) for region in self.regions if region.work_unit)
        return min(1.0, tunable_s / running_s) if running_s > 0 else 0.0

    @property
    def bound_percent(self) -> float | None:
        """The limit on the slowdown, under a policy that keeps one. A power cap replaces it."""
        has_bound = self.first.policy == "guarded" and self.power_cap is None
        return self.first.max_slowdown_percent if has_bound else None

    @property
    def bound_kept(self) -> bool | None:
        """None where there was no bound, or the slowdown was not measured."""
        if self.bound_percent is None or self.slowdown is None:
            return None
        return is_within_bound(self.slowdown, self.bound_percent)

    @property
    def lost_axes(self) -> list[str]:
        """The clocks that stopped being tuned on some node, while others went on."""
        return sorted({axis for line in self.notices if (axis := lost_axis(line))})

    @property
    def observed_rank_count(self) -> int:
        observed = ((r.node, r.ranks if r.observed_ranks is None else r.observed_ranks) for r in self.records)
        return len({(node, rank) for node, ranks in observed for rank in ranks})

    @property
    def axes(self) -> list[str]:
        """The axes on which some region has a chosen clock."""
        return list(dict.fromkeys(axis for region in self.regions for axis in region.chosen))

    @property
    def offset_w(self) -> float:
        """The unmetered power of the average node."""
        nodes = self.nodes.values()
        seconds = sum(node.runtime_s for node in nodes)
        mean_w = sum(node.offset_w * node.runtime_s for node in nodes) / seconds if seconds else 0.0
        return round(mean_w, 3) or self.first.power_offset_w

    def energy_with_offset_j(self, offset_w: float) -> float | None:
        node_seconds = sum(node.runtime_s for node in self.nodes.values())
        return None if self.energy_j is None else self.energy_j + offset_w * node_seconds

    @property
    def offset_source(self) -> str:
        """The offset counts as estimated if it is estimated on any node."""
        latest = {r.node: r.power_offset_source for r in sorted(self.records, key=lambda r: r.started_unix_s)}
        return min(latest.values())  # "estimated" sorts before "given" and "measured".

    @property
    def coverage(self) -> str:
        """What the meters cover, such as "CPU packages and DRAM"."""
        covered = in_words(domain.name for r in self.records for domain in r.domains if domain.in_total)
        return covered if self.host_share is None else f"the job's own {covered}"

    @property
    def domain_energies_j(self) -> dict[Domain, float | None]:
        """What each meter read, summed over the nodes."""
        by_node: dict[Domain, dict[str, float]] = defaultdict(dict)
        for record in self.records:
            for domain in record.domains:
                by_node[domain][record.node] = self.nodes[record.node].domain_energy_j[domain.name]
        return {domain: sum(joules.values()) or None for domain, joules in by_node.items()}

    @property
    def own_cpu_percent(self) -> float | None:
        """hpctune's CPU time against the job's. On an idle CPU it takes nothing from the job."""
        known = [r.overhead_percent for r in self.records if r.overhead_percent is not None]
        return sum(known) / len(known) if known and self.runtime_s >= MIN_TIMED_S else None

    @property
    def modelled_saving(self) -> tuple[float, float] | None:
        """The virtual nodes' own saving and slowdown, to show in place of those that were not measured."""
        if self.saved or self.ended_badly or not self.changed_clocks or self.virtual is None:
            return None
        return virtual_percentages(self.virtual)

    @property
    def notices(self) -> Counter[str]:
        """Each notice, with the number of agents that gave it."""
        return Counter(notice for record in self.records for notice in dict.fromkeys(record.notices))
