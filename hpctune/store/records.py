"""What an agent records about its node: the contents of `nodes/*.json` in a run folder."""

from collections.abc import Iterable
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from hpctune.model.account import Estimate, NodeAccount
from hpctune.model.activity import Activity
from hpctune.model.outcome import Outcome
from hpctune.model.settings import CallPath

RUN_FORMAT_VERSION = 2

# Only a run that completed is known to have done all of its work.
Ending = Literal["completed", "failed", "interrupted", "unknown"]


class RegionRecord(Struct, frozen=True):
    """A region as the node's ranks met it."""

    path: CallPath
    time_s: float  # mean over the node's ranks
    energy_j: float | None  # as metered, shared out among the ranks by time
    work_unit: str | None  # such as "visit" or "call of f"; None with no measure of work
    work: float
    windows: int
    work_s: float = 0.0  # the time of the windows that `work` was counted in; 0 where that was not kept

    @property
    def estimated_work(self) -> float:
        """What the average rank did in all of `time_s`, at the pace of the windows."""
        return self.work * self.time_s / self.work_s if self.work_s else self.work


class StackRecord(Struct, frozen=True):
    """Sampled time with exactly this stack, summed over the node's observed ranks."""

    path: CallPath
    time_s: float


class Domain(Struct, frozen=True):
    """One power series."""

    name: str  # such as "package-0", "dram-0", "platform", "gpu-1"
    source: str  # such as "RAPL (powercap)"
    in_total: bool  # the domains so marked cover each joule once


class VirtualAccount(Struct, frozen=True):
    """The virtual node's own figures: what it used, and what the same work costs at its defaults."""

    time_s: float
    energy_j: float
    untuned_time_s: float
    untuned_energy_j: float
    unmetered_w: float  # the modelled power that the counters, and these energies, leave out


class PowerCapRecord(Struct, frozen=True):
    """How a node kept its power cap. Energies include the power offset."""

    watts: float  # the cap, or its mean over the time if the site changed it
    capped_s: float  # the metered time under a cap
    energy_j: float  # of that time
    over_s: float  # the part of it in which the 10 s mean was over the node's share by more than 2%
    has_changed: bool = False  # whether the site changed the cap during the run


class Format1Saving(Struct, frozen=True):
    """What format 1 kept in `outcome`, in place of an account: percentages of the tuned time."""

    saving: Estimate | None = None
    slowdown: Estimate | None = None
    nodes_pooled: int = 1


class NodeRecord(Struct, kw_only=True):
    """One agent's record. It is replaced every few seconds while the job runs."""

    version: int = RUN_FORMAT_VERSION
    run_id: str  # the same on all nodes of one launch, and safe in a file name
    job_id: str | None = None
    array_task: str | None = None  # such as "42_7", in a Slurm job array
    cluster: str = ""
    user: str = ""
    slurm_account: str = ""
    partition: str = ""
    program: str = ""  # the file that ran longest, which may not be the command's first word
    node: str
    node_count: int = 1
    ranks: list[int] = []
    rank_count: int | None = None  # of the whole job
    local_rank_count: int | None = None  # that the launcher put on this node, in this run or not
    node_list: str = ""  # the job's nodes, in Slurm's short form
    observed_ranks: list[int] | None = None  # those that were sampled at some time; None for all
    command: list[str] = []
    cpu_model: str = ""
    policy: str = "monitor"  # the one asked for; see `tuned`
    tuned: bool = False  # whether the agent held the knobs
    max_slowdown_percent: float = 5.0
    power_cap: PowerCapRecord | None = None  # With one, the slowdown has no bound.
    sampler: str | None = None
    simulated: bool = False
    started_unix_s: float = 0.0
    runtime_s: float = 0.0
    finished: bool = False
    # The first that was not 0, as a shell would show it. None if a wrapper was killed before it could tell.
    exit_status: int | None = None
    interrupted: bool = False  # a rank was told to stop, by SIGTERM or SIGINT
    ranks_without_status: int = 0  # followers whose exit status the kernel did not keep for us
    grid: dict[str, tuple[int, ...]] = {}  # the steps of each axis, as `AXIS_mhz`
    domains: list[Domain] = []
    energy_j: float | None = None  # metered total, without the offset
    energy_partial: bool = False  # it lacks a part of the node, or a stretch
    lacks_only_others_gpus: bool = False  # so it still holds all that the job drew
    power_offset_w: float = 0.0
    power_offset_source: str = "estimated"  # or "given", or "measured"
    host_share: float | None = None  # On a shared node, the offset is this share of the host's power.
    overhead_percent: float | None = None  # hpctune's CPU time against the job's
    regions: list[RegionRecord] = []
    stacks: list[StackRecord] = []
    python_functions: dict[str, bool] = {}  # of the stacks, with marks: whether each belongs to a library
    work_totals: dict[str, float] = {}  # by unit, where a rank's whole count is known and not only sampled
    loop_units: list[str] = []  # those of `work_totals` that a Python loop counts; they are estimates
    activity: Activity = Activity()  # of the lowest observed rank; empty in older records
    outcome: Outcome = Outcome()
    account: NodeAccount | None = None  # format 1 has none
    format_1_saving: Format1Saving | UnsetType = UNSET  # set by the reader, and never written
    virtual: VirtualAccount | None = None
    notices: list[str] = []  # one line each: what was missing or went wrong, and the fix
    notice_kinds: list[str] = []  # one for each; format 1 has none
    domain_energy_j: dict[str, float] = {}  # set by the writer: the integral of each power series
    ranks_thinned: int = 0  # set by the writer: ranks that the timeline stopped following
    rows_lost: int = 0  # rows dropped while the folder could not be written

    @property
    def lacks_job_energy(self) -> bool:
        return self.energy_partial and not self.lacks_only_others_gpus

    @property
    def ending(self) -> Ending:
        """It is unknown while the job runs."""
        if self.exit_status:
            return "failed"
        if self.interrupted:
            return "interrupted"
        return "completed" if self.finished and self.exit_status == 0 else "unknown"

    def work_done(self) -> dict[str, float]:
        """The estimated work in the longest regions, by its unit and its region."""
        longest_s = max((region.time_s for region in self.regions), default=0.0)
        return {
            f"{r.work_unit} in {r.path[-1]}": r.estimated_work
            for r in sorted(self.regions, key=lambda region: -region.time_s)
            if r.work_unit and r.work and r.path and r.time_s > longest_s / 2
        }


def job_ending(records: Iterable[NodeRecord]) -> Ending:
    """The worst of the nodes' endings."""
    endings = {record.ending for record in records}
    worst_first: tuple[Ending, ...] = ("failed", "interrupted", "unknown")
    return next((ending for ending in worst_first if ending in endings), "completed")
