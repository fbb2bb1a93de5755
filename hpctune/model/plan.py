"""What the nodes of a job tell each other: the plan goes down a tree, and reports come up."""

from typing import NamedTuple

from msgspec import Struct

from hpctune.model.settings import CallPath

BEAT_S = 0.5  # between a node's decisions and messages. Beats fall on the same instants on all nodes
SLOT_S = 0.1  # a planned switch falls on a multiple of this
FAN_OUT = 16
MAX_REPORTED_WINDOWS = 64


def parent_of(place: int) -> int:
    return max(0, (place - 1) // FAN_OUT)


def depth_of(place: int) -> int:
    return 0 if place <= 0 else 1 + depth_of(parent_of(place))


def beat_s(age_s: float) -> float:
    """The time between a node's decisions. An older job has less to decide, and is interrupted less often.

    Beats fall on multiples of this by the wall clock. Each period divides the next, so nodes that differ
    a little in age still wake together.
    """
    if age_s < 60:
        return BEAT_S
    return 2 * BEAT_S if age_s < 300 else 4 * BEAT_S


class Step(NamedTuple):
    """A region runs on `arm`, a numbered setting, from `start_s` until its next step."""

    start_s: float
    arm: int


class RegionPlan(Struct, frozen=True, array_like=True):
    path: CallPath
    steps: list[Step]
    needs_windows: bool  # the first node does not run this region itself


class Plan(Struct, frozen=True, array_like=True):
    """Its times are the first node's."""

    written_s: float
    grid_checksum: int
    regions: list[RegionPlan]


class Trial(Struct, frozen=True, array_like=True):
    """One window, as the comparisons take it. Shares are of its time, by arm."""

    region: CallPath
    source: str  # windows of one source count the same work, and only they can be compared
    end_s: float
    duration_s: float
    log_time: float  # per unit of work
    time_shares: dict[int, float]
    log_power: float | None
    power_shares: dict[int, float]


class Report(Struct, array_like=True):
    """The state of a node and those below it. Its size does not depend on how many they are."""

    nodes: int = 1
    following: int = 0  # of those, how many apply the plan
    saved_j: float = 0.0
    overhead_s: float = 0.0  # on the node where it is highest
    surely_lost_s: float = 0.0  # likewise
    busiest: list[tuple[CallPath, float]] = []  # by region, the largest share of its time that a rank works
    trials: list[Trial] = []  # new ones, of regions that the first node lacks

    def add(self, other: "Report") -> None:
        self.nodes += other.nodes
        self.following += other.following
        self.saved_j += other.saved_j
        self.overhead_s = max(self.overhead_s, other.overhead_s)
        self.surely_lost_s = max(self.surely_lost_s, other.surely_lost_s)
        self.busiest = list(dict(sorted(self.busiest + other.busiest)).items())
        covered = {trial.region for trial in self.trials}
        news = [trial for trial in other.trials if trial.region not in covered]
        self.trials = (self.trials + news)[:MAX_REPORTED_WINDOWS]


class Down(Struct, frozen=True, array_like=True, tag=True):
    wall_offset_s: float  # added to the plan's times, gives Unix time
    plan: Plan
    busiest: list[tuple[CallPath, float]]  # over the whole job


class Up(Struct, frozen=True, array_like=True, tag=True):
    report: Report


class Message(NamedTuple):
    """Between two nodes. It may arrive late, or never."""

    node: int  # the addressee when sent, the sender when received
    body: Down | Up
    sent_s: float = 0.0  # The transport stamps this by the sender's clock,
    received_s: float = 0.0  # and this by the receiver's.
