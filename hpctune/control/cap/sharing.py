"""Moves watts between a job's nodes, so that their sum never passes the sum of their caps.

For each period, a node bids once: it offers watts, and then keeps that promise whatever else happens, or it
asks for some. Bids are summed up the tree. The first node grants no more than the offers that reached it,
and each node passes on no more than it was granted. So a lost message can only leave watts unused.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from hpctune.model.cap import Bid, Needs, Period

SPARE_BEATS = 1  # for each of a period's three trips through the tree, in case more messages are lost
OWN = -1  # It stands for this node among the bidders.


@dataclass
class _Account:
    """This node's part in one period."""

    period: Period
    offset_s: float  # Added to the period's times, this gives this node's.
    bids: dict[int, Bid]
    addressee: int | None = None  # Only one parent may ever hear of an offer, or it could count twice.
    grants_w: dict[int, float] = field(default_factory=dict)

    @property
    def total(self) -> Bid:
        bids = self.bids.values()
        return Bid(self.period.start_s, sum(b.offered_w for b in bids), sum(b.wanted_w for b in bids))

    def share_out(self, watts: float) -> None:
        """Wishes come first. What is left goes back to those that offered it."""
        total = self.total
        met = min(1.0, watts / total.wanted_w) if total.wanted_w else 0.0
        returned = (watts - met * total.wanted_w) / total.offered_w if total.offered_w else 0.0
        self.grants_w = {node: met * b.wanted_w + returned * b.offered_w for node, b in self.bids.items()}


class Sharing:
    def __init__(self, wish_w: Callable[[Period], float]) -> None:
        """`wish_w` gives the watts that this node needs beyond its cap in a period. They may be negative."""
        self._wish_w = wish_w
        self._accounts: dict[float, _Account] = {}  # by the period's start
        self._closes_s = math.inf

    def borrowed_w(self, now_s: float) -> float:
        """Negative for a node that lends. With no period, as after a loss of contact, it is zero."""
        for account in self._accounts.values():
            if account.period.start_s <= now_s - account.offset_s < account.period.end_s:
                return account.grants_w.get(OWN, 0.0) - account.bids[OWN].offered_w
        return 0.0

    def lead(self, now_s: float, needs: Needs, lead_s: float, beat_s: float) -> None:
        """Called at each beat on the first node. `lead_s` is the time that a message takes to reach all."""
        trip_s = lead_s + SPARE_BEATS * beat_s
        latest = self._accounts[max(self._accounts)] if self._accounts else None
        if latest and not latest.grants_w and now_s >= self._closes_s:
            latest.share_out(latest.total.offered_w)
        ended_s = latest.period.end_s if latest else -math.inf
        if needs.demand_w and now_s + 3 * trip_s > ended_s - beat_s / 2 and (not latest or latest.grants_w):
            start_s = ended_s if ended_s > now_s else now_s + 3 * trip_s
            self._closes_s = now_s + (start_s - now_s) * 2 / 3 - beat_s / 2
            end_s = max(start_s, now_s + 3 * trip_s) + 3 * trip_s
            self._open(Period(start_s, end_s, needs.room_w / needs.demand_w, needs.work), 0.0, now_s)

    def follow(self, periods: list[Period], offset_s: float, now_s: float) -> None:
        for period in periods:
            if period.start_s not in self._accounts and now_s - offset_s < period.start_s:
                self._open(period, offset_s, now_s)
            account = self._accounts.get(period.start_s)
            if account and period.granted_w is not None and not account.grants_w:
                account.share_out(period.granted_w)

    def _open(self, period: Period, offset_s: float, now_s: float) -> None:
        self._accounts = {
            start_s: each
            for start_s, each in self._accounts.items()
            if each.period.end_s + each.offset_s > now_s
        }
        wish_w = self._wish_w(period)
        own = Bid(period.start_s, max(0.0, -wish_w), max(0.0, wish_w))
        self._accounts[period.start_s] = _Account(period, offset_s, {OWN: own})

    def hear(self, child: int, bid: Bid) -> None:
        if account := self._accounts.get(bid.start_s):
            account.bids[child] = bid

    def bid_for(self, parent: int) -> Bid | None:
        if not self._accounts:
            return None
        account = self._accounts[max(self._accounts)]
        if account.addressee is None:
            account.addressee = parent
        return account.total if account.addressee == parent else None

    def periods_for(self, child: int) -> list[Period]:
        return [replace(each.period, granted_w=each.grants_w.get(child)) for each in self._accounts.values()]
