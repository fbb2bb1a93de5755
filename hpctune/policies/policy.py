"""The interface through which the control core drives every policy."""

from typing import NamedTuple

from hpctune.model.events import Window
from hpctune.model.outcome import Outcome
from hpctune.model.settings import OWN_SETTING, CallPath, Setting
from hpctune.store.learned.records import Case


class Measurement(NamedTuple):
    """A window, with what the node did meanwhile."""

    window: Window
    applied_shares: dict[Setting, float]  # the share of its time for which the hardware held each setting
    watts: float | None  # of the whole node, as metered
    offset_w: float


class Policy:
    """Chooses settings for a node's observed ranks. This base class is `monitor`: it asks for nothing."""

    is_ready = False  # to be given the knobs
    needs_meter = False
    elsewhere = OWN_SETTING  # outside regions

    def request(self, rank: int, region: CallPath | None, now_s: float) -> Setting:
        """Asking again changes nothing."""
        return self.elsewhere

    def observe(self, measurement: Measurement) -> None:
        pass

    def outcome(self, offset_w: float) -> Outcome:
        return Outcome()

    def export(self) -> Case | None:
        """What a later run should start from. Only one node of a job has an answer."""
        return None
