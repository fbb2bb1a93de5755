"""A node's place in the tree: it passes plans down and pooled reports up, and never waits."""

import math
from collections import deque

import msgspec

from hpctune.model.tree import parent_of
from hpctune.policies.guarded.messages import LETTER_PERIOD_S, TICK_S, Down, Plan, Report, Up
from hpctune.policies.policy import Letter

PLAN_LIFE_S = 4.0  # a node with no newer plan goes back to its defaults
PATIENCE_S = 3.0  # with a silent parent, before the next node up is tried


class Relay:
    def __init__(self, node_index: int) -> None:
        self._index = node_index
        self._parent = parent_of(node_index)
        self._parent_heard_s: float | None = None
        self._children: dict[int, tuple[float, int]] = {}  # when each was heard, and its count of nodes
        self._offsets: deque[float] = deque(maxlen=30)
        self._next_letters_s = 0.0
        self.plan: Plan | None = None
        self.offset_s = 0.0  # the leader's clock less this node's
        self.outbox: list[Letter] = []

    def is_in_touch(self, now_s: float) -> bool:
        return self.plan is not None and now_s + self.offset_s - self.plan.written_s <= PLAN_LIFE_S

    @property
    def nodes(self) -> int:
        """This node and those heard from below it."""
        return 1 + sum(count for _, count in self._children.values())

    def receive(self, letter: Letter, now_s: float) -> Report | None:
        """Keep and pass on a plan, or return a report. What is not understood is dropped."""
        try:
            message = msgspec.convert(letter.body.get("v1"), Down | Up)
        except msgspec.ValidationError:
            return None
        if isinstance(message, Up) and letter.node > self._index:
            self._children[letter.node] = now_s, message.report.nodes
            return message.report
        if isinstance(message, Down) and letter.node < self._index and math.isfinite(message.leader_s):
            # A letter can only be late, so the largest offset is the truest. Even that waited for a tick.
            self._offsets.append(message.leader_s - now_s)
            self.offset_s = max(self._offsets) + TICK_S / 2
            if self.plan is None or message.plan.written_s > self.plan.written_s:
                self._parent, self._parent_heard_s = letter.node, now_s
                self.publish(message.plan, now_s, letter.body["v1"][2])
        return None

    def publish(self, plan: Plan, now_s: float, encoded: object = None) -> None:
        self.plan = plan
        if self._children:
            body = {"v1": ["Down", now_s + self.offset_s, encoded or msgspec.to_builtins(plan)]}
            self.outbox += [Letter(child, body) for child in self._children]

    def is_due(self, now_s: float) -> bool:
        """True once in each period, when it is time to write."""
        if now_s < self._next_letters_s:
            return False
        self._next_letters_s = now_s + LETTER_PERIOD_S - 0.01
        self._children = {
            node: news for node, news in self._children.items() if now_s - news[0] <= PATIENCE_S
        }
        return True

    def send_up(self, report: Report, now_s: float) -> None:
        if self._parent_heard_s is None:
            self._parent_heard_s = now_s
        if now_s - self._parent_heard_s > PATIENCE_S:
            # Past the root, the search starts again: the first parent may merely have started late.
            self._parent = parent_of(self._parent or self._index)
            self._parent_heard_s = now_s
        report.nodes = self.nodes
        self.outbox.append(Letter(self._parent, {"v1": msgspec.to_builtins(Up(report))}))
