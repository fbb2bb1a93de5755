"""The interface through which the live agent and the simulator drive every policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hpctune.store.learned_records import Learned
from hpctune.store.records import CallPath, Outcome, Setting


@dataclass(frozen=True, slots=True)
class Window:
    """One measurement: a visit of a region by one rank, or a stretch of a long visit."""

    rank: int
    region: CallPath
    end_s: float
    duration_s: float
    work: float  # in a unit that is fixed for this rank and region, and may differ between ranks
    energy_j: float  # of the whole node during the window, power offset included
    setting: Setting  # what the hardware really held for most of the window, on the grid
    purity: float = 1.0  # the share of the window spent at `setting`
    wait_share: float = 0.0  # the share of the rank's samples inside MPI or OpenMP waits

    @property
    def is_usable(self) -> bool:
        """Whether it gives a time and an energy per unit of work."""
        return 0 < self.work < math.inf and 0 < self.duration_s < math.inf and 0 < self.energy_j < math.inf


class Letter(NamedTuple):
    """A message between the policies of two nodes. It may arrive late, or never."""

    node: int  # the addressee when sent, the sender when received
    body: Mapping[str, Any]  # plain values only


class Policy:
    """Chooses settings for the ranks of one node. This base class is `monitor`: it asks for nothing.

    Times count from the start of the job on this node. Methods that return a bool return True when
    the answer of `request` may have changed for other ranks too; the caller then asks again for all.
    """

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        """The setting for a rank that is now in `region`, or in none.

        Called when the rank changes region and after each of its windows. Asking again changes nothing.
        """
        return Setting()

    def observe(self, window: Window) -> bool:
        """Take a finished measurement."""
        return False

    def tick(self, now_s: float, energy_j: float, overhead_share: float) -> bool:
        """Called about ten times a second, with the node's energy so far (offset included) and the
        share of the job's time that hpctune itself takes."""
        return False

    def receive(self, letter: Letter, now_s: float) -> bool:
        """Take a message from another node."""
        return False

    def outbox(self) -> Sequence[Letter]:
        """Hand over the messages written since the last call."""
        return ()

    def outcome(self) -> Outcome:
        """What was learned and measured so far."""
        return Outcome()

    def export(self) -> Learned | None:
        """What a later run should start from. Only one node of a job has an answer."""
        return None
