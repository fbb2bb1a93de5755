"""The interface through which the control core drives every policy."""

import math
from typing import NamedTuple

from hpctune.model.account import Entry
from hpctune.model.events import Window
from hpctune.model.outcome import Outcome
from hpctune.model.plan import Plan, Report
from hpctune.model.settings import OWN_SETTING, CallPath, Setting
from hpctune.store.learned_records import Case


class Measurement(NamedTuple):
    """A window, with what the node did meanwhile. Shares are of its time, by setting."""

    window: Window
    shares: dict[Setting, float]  # as the policy asked
    applied_shares: dict[Setting, float]  # as the hardware held; only for a policy with no bound
    watts: float | None  # of the whole node, as metered
    power_shares: dict[Setting, float]  # over the time that `watts` tells of
    offset_w: float


class JobState(NamedTuple):
    now_s: float
    elapsed_s: float  # without suspensions
    mean_w: float  # as metered
    offset_w: float
    overhead_s: float
    overhead_share: float  # of the recent time
    blur_s: float  # how late the clocks follow a write, and the meters the clocks
    lead_s: float  # how far ahead a switch must be planned, for all nodes to make it together
    following_share: float  # of the nodes
    side_by_side: bool  # ranks run different regions at once, under one meter
    lowers_waiting_ranks: bool  # so that even the top setting differs from the node's own


class Policy:
    """Chooses settings for a node's observed ranks. This base class is `monitor`: it asks for nothing."""

    is_ready = False  # to be given the knobs
    needs_meter = False
    is_bounded = False  # it keeps the whole job within a slowdown, with all nodes in step
    elsewhere = OWN_SETTING  # outside regions

    def enter(self, rank: int, region: CallPath, state: JobState) -> None:
        """A rank begins a visit."""

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        """Asking again changes nothing."""
        return self.elsewhere

    def next_switch_s(self, region: CallPath | None, now_s: float) -> float:
        """When `request` will answer otherwise without any news."""
        return math.inf

    def observe(self, measurement: Measurement) -> None:
        pass

    def spend(self, region: CallPath, shares: dict[Setting, float], seconds: float, joules: float) -> None:
        """Part of the node's time and energy went to this region, whether windows covered it or not."""

    def report(self, state: JobState) -> Report:
        """Called at each beat, on every node."""
        return Report()

    def lead(self, report: Report, state: JobState) -> Plan | None:
        """Called at each beat on the first node, with the report of all."""
        return None

    def follow(self, plan: Plan | None, offset_s: float) -> None:
        """Called at each beat on the others. The offset turns the plan's times into this node's."""

    def entries(self) -> list[Entry]:
        """For the time in which tuning was compared with the node's own setting."""
        return []

    def outcome(self, state: JobState) -> Outcome:
        return Outcome()

    def export(self, state: JobState) -> Case | None:
        """What a later run should start from. Only one node of a job has an answer."""
        return None
