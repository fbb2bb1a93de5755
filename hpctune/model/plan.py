"""What the nodes of a job tell each other: the plan goes down a tree, and reports come up."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from hpctune.model.cap import Bid, Ladder, Needs, Period
from hpctune.model.settings import OWN_SETTING, CallPath, Setting, WorstCase

BEAT_S = 0.5  # Nodes decide and send messages once a beat, all at the same instants.
SLOT_S = 0.1  # Slots are multiples of this, so a meter that ticks is always read equally late.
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


class JobState(NamedTuple):
    """What a round is planned from."""

    now_s: float
    elapsed_s: float  # without suspensions
    offset_w: float
    overhead_s: float
    overhead_share: float  # of the recent time
    lead_s: float  # how far ahead a switch must be planned, for all nodes to make it together
    surely_lost_s: float  # on the node that has lost most
    worst_case: WorstCase
    side_by_side: bool  # Ranks run different regions at once.


class RegionSettings(Struct, frozen=True, array_like=True):
    """What one region runs at during a round."""

    path: CallPath
    base: Setting
    trials: list[Setting]  # one for each of the round's trial slots
    phase_since_s: float  # when the region last changed its nature
    needs_windows: bool = False  # The first node does not run this region, so another must measure it.


class Round(Struct, frozen=True, array_like=True):
    """A row of equal time slots. Each region runs at its base setting in all but a few of them.

    After the last slot, the base settings hold until the next round starts.
    """

    start_s: float
    slot_s: float
    slot_count: int
    reference_slots: list[int]  # in which every rank runs at the node's own setting
    trial_slots: list[int]
    regions: list[RegionSettings]
    # Under a power cap, the expected power of each slot whose clocks are not left to the governor.
    # None stands for the node's typical power, which the neighbours of a reference must show.
    powers: dict[int, float | None] = {}

    @property
    def end_s(self) -> float:
        return self.start_s + self.slot_count * self.slot_s

    @property
    def probe_slots(self) -> list[int]:
        """The slots that differ from the base."""
        return self.trial_slots + self.reference_slots

    def setting_in(self, slot: int, region: RegionSettings) -> Setting:
        if slot in self.reference_slots:
            return OWN_SETTING
        if slot in self.trial_slots:
            return region.trials[self.trial_slots.index(slot)]
        return region.base


class Plan(Struct, frozen=True, array_like=True):
    """Its times are the first node's."""

    written_s: float
    grid_checksum: int
    rounds: list[Round]  # the latest two


class PowerSpan(NamedTuple):
    """A part of a window in which the meters showed one setting."""

    start_s: float
    end_s: float
    setting: Setting
    watts: float  # of the whole node


class Observation(Struct, frozen=True, array_like=True):
    """A window, with what the node did meanwhile."""

    region: CallPath
    source: str  # Only windows of one source count the same work, and can be compared.
    unit: str
    start_s: float
    end_s: float
    work: float
    extra_calls: float
    time_shares: list[tuple[Setting, float]]  # the share of the window that ran at each setting
    power: list[PowerSpan]
    worst_loss: float  # the largest share of the window that those settings can have cost

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    @property
    def worst_s(self) -> float:
        return self.worst_loss * self.seconds

    def moved(self, by_s: float) -> "Observation":
        power = [span._replace(start_s=span.start_s + by_s, end_s=span.end_s + by_s) for span in self.power]
        return replace(self, start_s=self.start_s + by_s, end_s=self.end_s + by_s, power=power)


class Report(Struct, array_like=True):
    """The state of a node and those below it. Its size does not depend on how many they are."""

    following: int = 0  # how many of them apply the plan
    # Each of these three is that of the node where it is highest.
    overhead_s: float = 0.0
    overhead_share: float = 0.0  # of the latest time
    surely_lost_s: float = 0.0
    lowest_scale: float = 1.0  # of a waiting rank's core clock, against the one in the plan
    busiest: list[tuple[CallPath, float]] = []  # by region, the largest share of its time that a rank works
    observations: list[Observation] = []  # new ones, of regions that the first node lacks
    needs: Needs = Needs()  # under a power cap

    def add(self, other: "Report") -> None:
        self.following += other.following
        self.needs += other.needs
        self.overhead_s = max(self.overhead_s, other.overhead_s)
        self.overhead_share = max(self.overhead_share, other.overhead_share)
        self.surely_lost_s = max(self.surely_lost_s, other.surely_lost_s)
        self.lowest_scale = min(self.lowest_scale, other.lowest_scale)
        self.busiest = list(dict(sorted(self.busiest + other.busiest)).items())
        covered = {each.region for each in self.observations}
        news = [each for each in other.observations if each.region not in covered]
        self.observations = (self.observations + news)[:MAX_REPORTED_WINDOWS]


class Down(Struct, frozen=True, array_like=True, tag=True):
    plan: Plan
    busiest: list[tuple[CallPath, float]]  # over the whole job
    overhead_s: float = 0.0  # of the whole job
    plan_offset_s: float = 0.0  # Added to the plan's times, this gives the sender's.
    upward_s: float = 0.0  # the least time by which the addressee's messages have seemed to arrive later
    periods: list[Period] = []  # These two are for a power cap.
    ladder: Ladder | None = None


class Up(Struct, frozen=True, array_like=True, tag=True):
    report: Report
    bid: Bid | None = None  # These two are for a power cap.
    ladder_s: float | None = None  # when the sender's ladder was made


class Message(NamedTuple):
    """Between two nodes. It may arrive late, or never."""

    node: int  # the addressee when sent, the sender when received
    body: Down | Up
    sent_s: float = 0.0  # The transport stamps this by the sender's clock,
    received_s: float = 0.0  # and this by the receiver's.
