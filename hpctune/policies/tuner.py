"""The interface of a policy that works under the account: it wishes, and the account allows."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from hpctune.model.settings import CallPath, Setting, WorstCase
from hpctune.policies.policy import Policy

if TYPE_CHECKING:
    from hpctune.policies.guarded.evidence import Floats

Settings = dict[CallPath, Setting]


class SettingComparison(NamedTuple):
    """A setting against the round's base: the logarithm of their ratio, in each of its slots."""

    setting: Setting
    time: "Floats"
    power: "Floats"
    gaps: "Floats"  # the share by which the paces of the base slots on either side differ


class RoundResult(NamedTuple):
    """What one round measured in one region."""

    base: Setting
    unit: str
    seconds: float
    pace: float  # seconds per unit of work at the base
    watts: float  # as metered, at the base
    comparisons: list[SettingComparison]
    time_variance: float  # of one comparison that is no outlier
    outlier_variance: float  # what the outliers add to that
    power_variance: float


class RegionOutlook(NamedTuple):
    is_running: bool
    measured: list[Setting]  # The account has measured these in the region's present phase.
    unmeasured_loss: Callable[["Floats"], "Floats"]  # what it would charge on top, given their worst cases


class Outlook(NamedTuple):
    """What the account can offer the next round."""

    regions: dict[CallPath, RegionOutlook]
    shares: list[dict[CallPath, float]]  # for each observed rank, the share of its time in each region
    allowed_loss: float  # the share of the time that would use the budget up evenly
    bold_loss: float  # the share that the next round alone could take, from what has been saved up
    elapsed_s: float
    slot_s: float
    offset_w: float
    worst_case: WorstCase
    are_coupled: bool  # Regions run side by side or in quick turns, so they cannot differ on a shared clock.

    def share(self, path: CallPath) -> float:
        """Of the time, on the rank that spends most in the region."""
        return max(shares.get(path, 0.0) for shares in self.shares)


class Tuner(Policy):
    """It may be wrong in any way. That costs energy, but cannot break the bound."""

    is_ready = needs_meter = True

    def __init__(self, max_slowdown_percent: float, seed: int) -> None:
        self.max_slowdown_percent, self.seed = max_slowdown_percent, seed  # Both are for the account.

    def learn(self, region: CallPath, result: RoundResult) -> None:
        pass

    def leave_phase(self, region: CallPath) -> None:
        """The region has changed its nature."""

    def bases(self, outlook: Outlook) -> Iterator[Settings]:
        """Choices for the next round's base, the most wanted first."""
        return iter(())

    def savings_within(self, losses: "Floats") -> "Floats":
        """The share of the energy that it hopes to save, if it may lose these shares of the time."""
        return losses

    def trials(self, outlook: Outlook, base: Settings, count: int, max_loss: float) -> list[Settings]:
        """Up to `count` of them. The account can afford none whose worst case is above `max_loss`."""
        return []
