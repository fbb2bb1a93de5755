"""What the control core knows of each rank."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hpctune.model.events import RankLeft, RankSeen
from hpctune.model.settings import OWN_SETTING, CallPath, Setting


class Switch(NamedTuple):
    since_s: float
    asked: Setting  # by the policy
    applied: Setting  # what the hardware held, which ranks that share a clock can make higher
    worst_loss: float  # the largest share of the time that the lowest clock on the node can cost


@dataclass(eq=False)
class RankState:
    number: int
    cpus: frozenset[int]
    leader: int | None
    booked_s: float  # how far its time is entered in the account
    share: float = 0.0  # of the node that it stands for, with those that follow it
    region: CallPath | None = None
    entered_s: float = 0.0  # when it came into its region, or left the last
    power_from_s: float = 0.0  # the next window's power counts from here
    asked: Setting = OWN_SETTING  # by the policy, or the label of what a power cap has made of that
    allowed: Setting = OWN_SETTING  # by the power cap
    switches: deque[Switch] = field(default_factory=lambda: deque(maxlen=256))

    @property
    def is_observed(self) -> bool:
        return self.leader == self.number

    def spans(self, start_s: float, end_s: float) -> list[tuple[Switch, float]]:
        """What held between two times, the latest first, each with its seconds."""
        found = []
        for switch in reversed(self.switches):
            if switch.since_s < end_s:
                found.append((switch, end_s - max(switch.since_s, start_s)))
                end_s = switch.since_s
            if end_s <= start_s:
                break
        return found

    def shares(self, start_s: float, end_s: float, *, applied: bool = False) -> dict[Setting, float]:
        shares: dict[Setting, float] = {}
        for switch, seconds in self.spans(start_s, end_s):
            setting = switch.applied if applied else switch.asked
            shares[setting] = shares.get(setting, 0.0) + seconds / (end_s - start_s)
        return shares

    def worst_loss_s(self, start_s: float, end_s: float) -> float:
        return sum(switch.worst_loss * seconds for switch, seconds in self.spans(start_s, end_s))


class Ranks(dict[int, RankState]):
    """The node's ranks, by their numbers."""

    def __init__(self) -> None:
        self.observed: list[RankState] = []
        self._cpus: dict[int | None, frozenset[int]] = {}

    def change(self, event: RankSeen | RankLeft, now_s: float) -> None:
        if isinstance(event, RankLeft):
            self.pop(event.rank, None)
        elif rank := self.get(event.rank):
            rank.cpus, rank.leader = event.cpus, event.leader
        else:
            self[event.rank] = RankState(event.rank, event.cpus, event.leader, now_s)
        self.observed, self._cpus = [rank for rank in self.values() if rank.is_observed], {}
        followers = Counter(rank.leader for rank in self.values())
        for rank in self.observed:
            rank.share = followers[rank.number] / len(self)

    def leader_of(self, number: int) -> RankState | None:
        rank = self.get(number)
        return self.get(rank.leader) if rank and rank.leader is not None else None

    def groups(self) -> Iterable[tuple[int | None, frozenset[int]]]:
        """Each leader, with its own CPUs and those of its followers."""
        if not self._cpus:
            for rank in self.values():
                self._cpus[rank.leader] = self._cpus.get(rank.leader, frozenset()) | rank.cpus
        return self._cpus.items()
