"""A node's place in the tree of a job's nodes: it passes plans down and reports up, and never waits."""

from bisect import bisect_left
from collections import defaultdict, deque

from msgspec.structs import replace

from hpctune.model.plan import BEAT_S, Down, Message, Report, Up, depth_of, parent_of

PLAN_LIFE_BEATS = 6  # A node whose next plan is this late goes back to its own setting.
PATIENCE_BEATS = 6  # A node whose parent is silent for this long turns to the next node up.
ROUND_TRIPS = 16  # The quickest of this many gives the offset between two clocks.
MAX_ROUND_TRIP_S = 0.03  # The offset may be wrong by half of this.


class Pool:
    def __init__(self, number: int) -> None:
        self.number = number
        self._numbers = [number]
        self._parent_place = 0
        self._parent_heard_s: float | None = None
        self._children: dict[int, tuple[float, Report]] = {}  # with when each was heard
        # For each node, the arrival times of its messages by this clock less their departures by its own.
        self._transits_s: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=ROUND_TRIPS))
        self._passed_on: Down | None = None
        self.beat_s = BEAT_S
        self.latest: Down | None = None
        self.plan_offset_s = 0.0  # Added to the plan's times, this gives this node's.

    def place(self, numbers: list[int], own: int | None = None) -> None:
        self.number = self.number if own is None else own
        self._numbers = sorted({*numbers, self.number})
        self._parent_place = parent_of(self._numbers.index(self.number))

    @property
    def node_count(self) -> int:
        return len(self._numbers)

    @property
    def lead_s(self) -> float:
        """How long a plan takes to reach every node, with one message lost on the way."""
        return self.beat_s * (depth_of(self.node_count - 1) + 1) if self.node_count > 1 else 0.0

    def _life_s(self, beats: int) -> float:
        return self.lead_s + beats * self.beat_s

    def is_in_touch(self, now_s: float) -> bool:
        if self.latest is None:
            return False
        return now_s - self.latest.plan.written_s - self.plan_offset_s <= self._life_s(PLAN_LIFE_BEATS)

    def receive(self, message: Message, now_s: float) -> None:
        node, body = message.node, message.body
        self._transits_s[node].append(message.received_s - message.sent_s)
        if isinstance(body, Up) and node > self.number:
            unsent = self._children[node][1].observations if node in self._children else []
            body.report.observations = unsent + body.report.observations
            self._children[node] = now_s, body.report
        elif isinstance(body, Down) and node < self.number:
            self._parent_place, self._parent_heard_s = bisect_left(self._numbers, node), now_s
            self._take_plan(body, min(self._transits_s[node]))

    def _take_plan(self, down: Down, downward_s: float) -> None:
        """No clock is trusted. As in NTP, the offset is half the difference between the two ways."""
        is_new = self.latest is None or down.plan.written_s > self.latest.plan.written_s
        if is_new and abs(downward_s + down.upward_s) <= MAX_ROUND_TRIP_S:
            self.latest = down
            self.plan_offset_s = down.plan_offset_s + (downward_s - down.upward_s) / 2

    def gather(self, own: Report, now_s: float) -> Report:
        """This node's report with those from below it."""
        patience_s = PATIENCE_BEATS * self.beat_s
        self._children = {n: heard for n, heard in self._children.items() if now_s - heard[0] <= patience_s}
        for _, (_, report) in sorted(self._children.items()):
            own.add(report)
            report.observations = []
        return own

    def pass_down(self) -> list[Message]:
        if self.latest is None or self.latest is self._passed_on:
            return []
        self._passed_on = self.latest
        down = replace(self.latest, plan_offset_s=self.plan_offset_s)
        return [
            Message(child, replace(down, upward_s=min(self._transits_s[child]))) for child in self._children
        ]

    def pass_up(self, report: Report, now_s: float) -> list[Message]:
        if self.number == self._numbers[0]:  # The others are not found yet.
            return []
        if self._parent_heard_s is None:
            self._parent_heard_s = now_s
        elif now_s - self._parent_heard_s > self._life_s(PATIENCE_BEATS):
            # Past the root, the search starts again: the first parent may merely have started late.
            self._parent_place = parent_of(self._parent_place or self._numbers.index(self.number))
            self._parent_heard_s = now_s
        return [Message(self._numbers[self._parent_place], Up(report))]
