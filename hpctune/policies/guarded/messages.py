"""What nodes tell each other: reports go up the tree, and the plan comes down."""

from typing import NamedTuple

from msgspec import Struct

from hpctune.store.records import CallPath

LETTER_PERIOD_S = 0.3
TICK_S = 0.1  # between an agent's looks at its letters and its clock
MIN_STEP_S = 0.15


class Step(NamedTuple):
    """A region runs on `arm` from `start_s`, by the leader's clock, until its next step."""

    number: int
    start_s: float
    arm: int


class Plan(Struct, array_like=True):
    written_s: float
    grid_checksum: int
    regions: list[tuple[CallPath, list[Step], float]]  # last, the share of its time the critical rank works


class Tally(Struct, array_like=True):
    """Sums over the windows of one step on one arm. The logarithms cover only clean windows."""

    step: int
    arm: int
    duration_s: float = 0.0
    energy_j: float = 0.0
    times: int = 0
    log_time: float = 0.0  # per unit of work, against the rank's own baseline
    powers: int = 0
    log_power: float = 0.0

    def merge(self, other: "Tally") -> None:
        self.duration_s += other.duration_s
        self.energy_j += other.energy_j
        self.times += other.times
        self.log_time += other.log_time
        self.powers += other.powers
        self.log_power += other.log_power


class RegionReport(Struct, array_like=True):
    path: CallPath
    spent_s: float  # so far, by the rank that has spent most there
    window_s: float
    cycle_s: float  # from one window of a rank to its next
    busiest: float
    eases: bool  # some rank mostly waits
    baseline: tuple[float, float]  # log time per work and log power, where the tallies say 0
    tallies: list[Tally]

    def merge(self, other: "RegionReport") -> None:
        self.spent_s = max(self.spent_s, other.spent_s)
        self.window_s = max(self.window_s, other.window_s)
        self.cycle_s = max(self.cycle_s, other.cycle_s)
        self.busiest = max(self.busiest, other.busiest)
        self.eases |= other.eases
        own = {(tally.step, tally.arm): tally for tally in self.tallies}
        for tally in other.tallies:
            if (tally.step, tally.arm) in own:
                own[tally.step, tally.arm].merge(tally)
            else:
                self.tallies.append(tally)


class Report(Struct, array_like=True):
    """The news of a node and those below it. Its size does not depend on how many they are."""

    regions: list[RegionReport] = []
    spent_s: float = 0.0  # so far in all regions, by the rank that has spent most
    node_seconds: float = 0.0  # this and the next are sums since the last report
    energy_j: float = 0.0
    overhead_share: float = 0.0  # so far, on the node where it is highest
    nodes: int = 1

    def merge(self, other: "Report") -> None:
        self.spent_s = max(self.spent_s, other.spent_s)
        self.node_seconds += other.node_seconds
        self.energy_j += other.energy_j
        self.overhead_share = max(self.overhead_share, other.overhead_share)
        own = {region.path: region for region in self.regions}
        for region in other.regions:
            if region.path in own:
                own[region.path].merge(region)
            else:
                self.regions.append(region)


class Down(Struct, array_like=True, tag=True):
    leader_s: float  # the leader's clock as the sender knows it
    plan: Plan


class Up(Struct, array_like=True, tag=True):
    report: Report
