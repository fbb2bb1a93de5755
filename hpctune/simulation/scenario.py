"""What is simulated: a job, the conditions it runs in, and what goes wrong."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hpctune.model.errors import HpctuneError
from hpctune.simulation.surfaces import Surface


@dataclass(frozen=True)
class ExtraSteps:
    """Work that only some steps do, such as a rebuild or an output. It may be of another nature."""

    surface: Surface
    per_window: float  # on average; they come at random
    seconds: float
    spread: float = 0.0  # of the logarithm of each one's length
    is_counted: bool = False  # It is a function of its own, whose calls the watcher counts.


@dataclass(frozen=True)
class Episodes:
    """For the last `share` of every period, the loop has another nature, under the same call stack."""

    surface: Surface
    period_s: float
    share: float = 0.5
    pace: float = 1.0  # how much longer its steps then are


@dataclass(frozen=True)
class ModelledRegion:
    """One turn of the job's loop visits each region once. All ranks wait for the slowest."""

    name: str
    surfaces: tuple[Surface, ...]  # With several, a node's ranks take them in turn, each as its own region.
    visit_s: float = 0.5
    window_s: float | None = None  # of the counted windows that a visit is cut into; None if it is one window
    length_spread: float = 0.0  # of the logarithm of a visit's work, as in a solver that iterates
    loads: tuple[float, ...] = (1.0,)  # the ranks' shares of the time, taken in turn
    loads_move_s: float = math.inf  # After this time each load passes to the next rank.
    extra: ExtraSteps | None = None
    episodes: Episodes | None = None


FaultKind = Literal[
    "stop",  # tuning ends, as when a write is refused
    "overruled",  # a daemon takes the knobs back, which is noticed some seconds later
    "meter",  # it dies
    "lost",  # no message comes from the node or reaches it
    "late",  # its policy is not ready until then
    "unlike",  # it has other frequency steps, from the start
    "unit",  # work is counted in another unit from then on, on all nodes
    "suspended",  # the whole job stands still for a while
]


class Fault(NamedTuple):
    kind: FaultKind
    at: float  # the share of the turns that come before it
    node: int = 0


@dataclass(frozen=True)
class Conditions:
    """Shares are standard deviations unless their names say otherwise."""

    turns: int = 300
    nodes: int = 1
    ranks_per_node: int = 1
    agents: int = 32  # nodes beyond this many copy the settings of one that runs the control core
    noise: float = 0.02  # of a window's time on one rank; power has half as much, independently
    outlier_chance: float = 0.0  # of a window being 10% to 100% longer, at one node
    drift: float = 0.0  # of the whole job's speed, and half of it in power; it turns over in 50 s
    jump: float = 0.0  # about every 8 s, the job's speed jumps to anything up to this much slower
    growth: float = 0.0  # how much dearer a step is at the end of the run than at its start
    wave: float = 0.0  # the height of a periodic swing in the cost of a step
    wave_s: float = 10.0
    recorded: tuple[float, ...] = ()  # the times of a real code's windows against their median, replayed
    recorded_extra_calls: tuple[int, ...] = ()  # that each of those windows held
    switch_s: float = 0.0  # lost whenever a rank's clocks change
    meter_tick_s: float = 0.0  # between the meter's updates
    meter_lag_s: float = 0.0
    warming: float = 0.0  # the share of the power that comes with heat, which follows power within some 20 s
    found_after_s: float = 0.0  # no region is known before
    start_up_s: float = 0.0  # that hpctune takes from the job at its start
    overhead: float = 0.0  # and its share of the time from then on, at instants that all nodes share
    interrupts_hz: float = 0.0  # further interruptions of each node, at random
    interrupts_s: tuple[float, ...] = (20e-6,)  # their lengths, as measured
    recorded_overhead: tuple[
        float, ...
    ] = ()  # At each beat, each node loses one of these shares of the time.
    clock_spread_s: float = 0.2  # between the nodes' clocks
    node_speed_spread: float = 0.01
    node_power_spread: float = 0.04
    message_loss: float = 0.01  # the chance of a message being lost, and again of it being up to 1 s late
    faults: tuple[Fault, ...] = ()
    cap_changes: tuple[tuple[float, float | None], ...] = ()  # when the site sets each power cap, in seconds
    seed: int = 0

    def __post_init__(self) -> None:
        given = self.noise, self.drift, self.switch_s, self.message_loss, self.outlier_chance
        if not all(map(math.isfinite, given)):
            raise HpctuneError("a percentage or time is not a number: give a finite one.")
