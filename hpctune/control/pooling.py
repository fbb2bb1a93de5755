"""A node's place in the tree of a job's nodes: it passes plans down and reports up, and never waits."""

from bisect import bisect_left
from collections import deque

from hpctune.model.plan import BEAT_S, Down, Message, Report, Up, depth_of, parent_of

PLAN_LIFE_S = 3.0  # beyond its time on the way. A node with no newer plan goes back to its own setting
PATIENCE_S = 3.0  # with a silent parent, before the next node up is tried


class Pool:
    """`wall_offset_s`, added to this node's times, gives Unix time."""

    def __init__(self, number: int, wall_offset_s: float) -> None:
        self._number, self.wall_offset_s = number, wall_offset_s
        self._numbers = [number]
        self._parent_place = 0
        self._parent_heard_s: float | None = None
        self._children: dict[int, tuple[float, Report]] = {}  # with when each was heard
        self._ages_s: deque[float] = deque(maxlen=30)
        self._passed_on: Down | None = None
        self.latest: Down | None = None
        self.plan_offset_s = 0.0  # added to the plan's times, gives this node's

    def place(self, numbers: list[int], own: int | None = None) -> None:
        self._number = self._number if own is None else own
        self._numbers = sorted({*numbers, self._number})
        self._parent_place = parent_of(self._numbers.index(self._number))

    @property
    def node_count(self) -> int:
        return len(self._numbers)

    @property
    def lead_s(self) -> float:
        """How long a plan takes to reach every node, with one message lost on the way."""
        return BEAT_S * (depth_of(self.node_count - 1) + 1) if self.node_count > 1 else 0.0

    def is_in_touch(self, now_s: float) -> bool:
        return bool(
            self.latest
            and now_s - self.latest.plan.written_s - self.plan_offset_s <= self.lead_s + PLAN_LIFE_S
        )

    def receive(self, message: Message, now_s: float) -> None:
        node, body = message.node, message.body
        if isinstance(body, Up) and node > self._number:
            unsent = self._children[node][1].trials if node in self._children else []
            body.report.trials = unsent + body.report.trials
            self._children[node] = now_s, body.report
        elif isinstance(body, Down) and node < self._number:
            self._parent_place, self._parent_heard_s = bisect_left(self._numbers, node), now_s
            if self.latest is None or body.plan.written_s > self.latest.plan.written_s:
                self.latest = body
                self._set_clock(body, now_s)

    def _set_clock(self, down: Down, now_s: float) -> None:
        """The nodes' wall clocks are trusted, unless plans seem to come too early or too late for that."""
        offset_s = down.wall_offset_s - self.wall_offset_s
        self._ages_s.append(now_s - down.plan.written_s - offset_s)
        age_s = min(self._ages_s)
        # Plans are written and read on the beat, or just before it, so ages lie near whole beats.
        agree = -BEAT_S / 2 <= age_s <= self.lead_s + 1.5 * BEAT_S
        self.plan_offset_s = offset_s + (0.0 if agree else age_s - BEAT_S)

    def gather(self, own: Report, now_s: float) -> Report:
        """This node's report with those from below it."""
        self._children = {n: heard for n, heard in self._children.items() if now_s - heard[0] <= PATIENCE_S}
        for _, (_, report) in sorted(self._children.items()):
            own.add(report)
            report.trials = []
        return own

    def pass_down(self) -> list[Message]:
        down, self._passed_on = self.latest if self.latest is not self._passed_on else None, self.latest
        return [Message(child, down) for child in self._children] if down else []

    def pass_up(self, report: Report, now_s: float) -> list[Message]:
        if self._number == self._numbers[0]:  # the others are not found yet
            return []
        if self._parent_heard_s is None:
            self._parent_heard_s = now_s
        elif now_s - self._parent_heard_s > PATIENCE_S + self.lead_s:
            # Past the root, the search starts again: the first parent may merely have started late.
            self._parent_place = parent_of(self._parent_place or self._numbers.index(self._number))
            self._parent_heard_s = now_s
        return [Message(self._numbers[self._parent_place], Up(report))]
