"""What the control core is told, and what it asks for. Times are those of time.monotonic() on the node."""

from typing import NamedTuple

from msgspec import Struct

from hpctune.model.notices import Notice
from hpctune.model.plan import Message
from hpctune.model.settings import CallPath, Setting


class _Event(Struct, tag=True, array_like=True):
    pass


class RankSeen(_Event):
    """A rank has started, or its CPUs or its leader have changed."""

    rank: int
    cpus: frozenset[int]
    leader: int | None  # whose regions it is taken to be in: itself if it is observed; None for nobody's


class RankLeft(_Event):
    rank: int


class RegionEntered(_Event):
    rank: int
    time_s: float
    region: CallPath | None


class Window(_Event):
    """One measurement of an observed rank: a visit of a region, or a stretch of a long visit."""

    rank: int
    region: CallPath
    unit: str
    start_s: float
    end_s: float
    work: float
    wait_share: float = 0.0  # of the rank's samples, in MPI, OpenMP or GPU waits
    extra_calls: float = 0.0  # of a second function that only some steps call, such as a rebuild


VISIT = "visit"  # the unit of a window that is one whole visit
PROGRESS_MARK = "progress mark"


class Waited(_Event):
    """A look at a rank that gives no windows."""

    rank: int
    region: CallPath
    duration_s: float
    wait_share: float


class MeterRead(_Event):
    total_j: float | None  # since the start, without the offset; None while the meters give nothing
    offset_w: float  # the power that they do not cover, as known by now
    throttled_until_s: float | None = None  # the end of the latest throttle by heat or firmware


class Interrupted(_Event):
    """What hpctune's own work has taken from the node's worst-hit rank since this was last said."""

    in_step_s: float  # at instants that all nodes share
    at_random_s: float  # at others, in interrupts of `each_s`
    each_s: float


class Suspended(_Event):
    """The job has stood still from `since_s` until now."""

    since_s: float


class NodesFound(_Event):
    """The numbers of the job's nodes, in ascending order. The lowest plans for all."""

    numbers: list[int]
    own: int | None = None  # this node's, where the core was made before that was known


class Stop(_Event):
    """Tuning must end for good."""

    notice: Notice | None = None
    unsure_s: float = 0.0  # for how long the knobs may not have held what was asked


class AxisLost(_Event):
    """It is back at the node's own value. What was measured with it holds no longer, so the policy goes."""

    axis: str
    unsure_s: float = 0.0


class Beat(_Event):
    pass


FromRank = RankSeen | RankLeft | RegionEntered | Window | Waited
Event = FromRank | MeterRead | Interrupted | Suspended | NodesFound | Stop | AxisLost | Beat | Message


class SetKnob(NamedTuple):
    axis: str
    group: int  # of the axis's knobs that move together
    mhz: int


class Restore(NamedTuple):
    """Put the node back as it was found, and let go of its knobs."""


class TimelineRow(NamedTuple):
    time_s: float  # from the start of the run
    rank: int
    region: CallPath | None
    setting: Setting


# The end of an interval, its length, the domain, and its mean watts unless the meter gave nothing.
PowerRow = tuple[float, float, str, float | None]

Command = SetKnob | Restore | Message | Notice | TimelineRow
