"""A modelled job's nodes: each has the production control core, with modelled knobs, meter and network."""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from hpctune.control.energy import EnergyHistory
from hpctune.control.node import NodeControl
from hpctune.model import events
from hpctune.model.notices import Notice
from hpctune.model.plan import Message, parent_of
from hpctune.model.settings import Grid, Setting
from hpctune.policies.options import PolicyOptions
from hpctune.policies.policy import Policy
from hpctune.simulation.scenario import Conditions, FaultKind
from hpctune.store.learned.records import Case

MAX_LATENESS_S = 1.0
HOP_S = (0.0002, 0.002)  # the least and the most that a message usually takes

MakePolicy = Callable[[PolicyOptions, Grid, bool, list[Case]], Policy]


class ModelledNode:
    """Rank N of a node runs on its CPU N, which has a clock of its own. The other axes have one knob each."""

    def __init__(self, number: int, grid: Grid, conditions: Conditions, ahead_s: float = 0.0) -> None:
        self.ahead_s = ahead_s  # of its clock, against the true time
        self.number, self._conditions = number, conditions
        self.faults: set[FaultKind] = {f.kind for f in conditions.faults if f.node == number} & {
            "late",
            "unlike",
        }
        if "unlike" in self.faults:
            grid = Grid(tuple(replace(axis, steps_mhz=axis.steps_mhz[::-2][::-1]) for axis in grid.axes))
        self.grid, cpus = grid, [frozenset({cpu}) for cpu in range(conditions.ranks_per_node)]
        groups = {axis.name: cpus if axis.scope == "cpu" else [frozenset[int]()] for axis in grid.axes}
        lag_s = conditions.meter_lag_s + conditions.meter_tick_s
        self.control = NodeControl(grid, groups, ahead_s, meter_lag_s=lag_s, number=number)
        self.energy_j = self.watts = 0.0
        self.notices: list[Notice] = []
        self.inbox: list[tuple[float, int, Message]] = []
        self.unsent: list[events.Event] = []  # windows that wait for the next beat
        self.next_switch_s = self._wake_s = math.inf
        self._history = EnergyHistory(0.0, 0.0)
        self._mhz: dict[tuple[str, int], int] = {}
        self._settings: dict[int, Setting] = {}
        self._writes: list[tuple[float, events.SetKnob]] = []  # that the clocks have yet to follow

    def setting(self, cpu: int) -> Setting:
        if "overruled" in self.faults:
            return self.grid.top
        if cpu not in self._settings:
            held = {
                axis.name: self._mhz.get((axis.name, cpu if axis.scope == "cpu" else 0))
                for axis in self.grid.axes
            }
            self._settings[cpu] = Setting(held)
        return self._settings[cpu]

    def tell(self, news: list[events.Event], now_s: float) -> list[Message]:
        """As the agent does: read the meter, hand the news over, and carry out the commands."""
        shown_j = None if "meter" in self.faults else self._shown_j(now_s)
        own_s = now_s + self.ahead_s
        if news or now_s >= self._wake_s or not self._writes:  # A clock that follows late wakes nobody.
            self.control.handle(events.MeterRead(shown_j, 0.0), own_s)
        for event in news:
            self.control.handle(event, own_s)
        messages = []
        for command in self.control.commands(own_s):
            match command:
                case events.SetKnob():
                    self._writes.append((now_s + self.grid.switch_s, command))
                case events.Restore():
                    self._mhz, self._writes, self._settings = {}, [], {}
                case Message():
                    messages.append(command)
                case Notice():
                    self.notices.append(command)
        while self._writes and self._writes[0][0] <= now_s + 1e-9:
            axis, group, self._mhz[axis, group] = self._writes.pop(0)[1]
            self._settings = {}
        self._wake_s = self.control.next_switch_s(own_s) - self.ahead_s
        self.next_switch_s = min(self._wake_s, self._writes[0][0] if self._writes else math.inf)
        return messages

    def _shown_j(self, now_s: float) -> float:
        tick_s, lag_s = self._conditions.meter_tick_s, self._conditions.meter_lag_s
        if not (tick_s or lag_s):
            return self.energy_j
        self._history.add(now_s, self.energy_j)
        return self._history.at_j(now_s - lag_s - ((now_s + tick_s / 3) % tick_s if tick_s else 0.0))


class Cluster:
    def __init__(
        self, options: PolicyOptions, grid: Grid, conditions: Conditions, stored: list[Case], make: MakePolicy
    ) -> None:
        self._make_policy = make
        self._options, self._conditions, self._stored = options, conditions, stored
        self._chance, self._serial = random.Random(conditions.seed), count()
        self.nodes = [
            ModelledNode(
                number, grid, conditions, self._chance.gauss(0, conditions.clock_spread_s) if number else 0.0
            )
            for number in self._chosen_numbers()
        ]
        self.by_number = {node.number: node for node in self.nodes}
        for node in self.nodes:
            node.control.handle(events.NodesFound(list(range(conditions.nodes))), 0.0)
            if options.name != "monitor":  # As in a live run, it is given no clocks to hold a cap with.
                node.control.set_power_cap(options.power_cap_w, node.ahead_s)
            if "late" not in node.faults:
                self.start_policy(node)

    def start_policy(self, node: ModelledNode) -> None:
        options = replace(self._options, seed=self._options.seed + node.number)
        node.control.use(self._make_policy(options, node.grid, node.number == 0, self._stored))

    def _chosen_numbers(self) -> list[int]:
        """The nodes that run the control core: whole branches of the tree, so that messages go as far."""
        nodes, agents = self._conditions.nodes, self._conditions.agents
        chosen, number = {0}, nodes - 1
        while len(chosen) < agents < nodes:
            while number not in chosen:
                chosen.add(number)
                number = parent_of(number)
            number = self._chance.randrange(nodes)
        return sorted(chosen) if agents < nodes else list(range(nodes))

    def beat(self, now_s: float, news: list[events.Event]) -> None:
        """`news` has one event for each node."""
        for node, event in zip(self.nodes, news, strict=True):
            heard, node.unsent = [*node.unsent, event], []
            while node.inbox and node.inbox[0][0] < now_s:
                heard.append(heapq.heappop(node.inbox)[2])
            for message in node.tell([*heard, events.Beat()], now_s):
                self._post(node, message, now_s)

    def _post(self, sender: ModelledNode, message: Message, now_s: float) -> None:
        luck, loss, receiver = (
            self._chance.random(),
            self._conditions.message_loss,
            self.by_number.get(message.node),
        )
        if luck < loss or receiver is None or "lost" in sender.faults | receiver.faults:
            return
        arrives_s = now_s + self._chance.uniform(*HOP_S)
        if luck < 2 * loss:
            arrives_s += self._chance.uniform(0, MAX_LATENESS_S)
        stamped = Message(sender.number, message.body, now_s + sender.ahead_s, arrives_s + receiver.ahead_s)
        heapq.heappush(receiver.inbox, (arrives_s, next(self._serial), stamped))
