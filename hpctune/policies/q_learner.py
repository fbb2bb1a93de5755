"""The Q-learner of Gocht, Schöne and Bielert (2019, arXiv 1906.10970), for one rank and region."""

import random
from functools import cache
from itertools import product

from hpctune.model.settings import Grid, Setting
from hpctune.policies.options import PolicyOptions
from hpctune.store.learned.records import QState

ACTIONS = tuple(product((-1, 0, 1), repeat=2))  # steps of the core and the uncore clock
STAY = ACTIONS.index((0, 0))
INITIAL_STAY_Q = -0.1


def reward(energy_before_j: float, energy_after_j: float) -> float:
    return (energy_before_j - energy_after_j) / ((energy_before_j + energy_after_j) / 2)


@cache
def moves_on(grid: Grid) -> dict[Setting, dict[int, Setting]]:
    """For each state, the actions that stay on the grid and where they lead."""
    steps: dict[str, tuple[int | None, ...]] = {axis.name: axis.steps_mhz for axis in grid.axes}
    cores, uncores = steps.get("core", (None,)), steps.get("uncore", (None,))
    return {
        Setting(core=cores[i], uncore=uncores[j]): {
            action: Setting(core=cores[i + di], uncore=uncores[j + dj])
            for action, (di, dj) in enumerate(ACTIONS)
            if 0 <= i + di < len(cores) and 0 <= j + dj < len(uncores)
        }
        for i, j in product(range(len(cores)), range(len(uncores)))
    }


class QLearner:
    """Walks the grid one step a visit. `wanted` is the state to measure next."""

    def __init__(self, grid: Grid, options: PolicyOptions, start: Setting, chance: random.Random) -> None:
        self._moves = moves_on(grid)
        self._options = options
        self._chance = chance
        self._q: dict[Setting, list[float]] = {}
        self._energy_j: dict[Setting, float] = {}
        self._previous: Setting | None = None
        self.wanted = start

    def q_values(self, state: Setting) -> list[float]:
        """One value for each of ACTIONS."""
        if state not in self._q:
            self._q[state] = [INITIAL_STAY_Q if action == STAY else 0.0 for action in range(len(ACTIONS))]
        return self._q[state]

    def learn(self, state: Setting, energy_j: float) -> None:
        """Take the energy of a visit in `state`, which shared hardware can make other than `wanted`."""
        if self._previous is not None:
            for action, target in self._moves[self._previous].items():
                if target == state:
                    self._update(self._previous, action, reward(self._energy_j[self._previous], energy_j))
        self._energy_j[state] = energy_j
        for action, target in self._moves[state].items():
            if action != STAY and target in self._energy_j:
                self._update(state, action, reward(energy_j, self._energy_j[target]))
        self._previous = state
        self.wanted = self._moves[state][self._choose(state)]

    def _best_q(self, state: Setting) -> float:
        q_values = self.q_values(state)
        return max([q_values[action] for action in self._moves[state]])

    def _update(self, state: Setting, action: int, gain: float) -> None:
        q_values = self.q_values(state)
        future = self._options.gamma * self._best_q(self._moves[state][action])
        q_values[action] += self._options.alpha * (gain + future - q_values[action])

    def _choose(self, state: Setting) -> int:
        actions = list(self._moves[state])
        if self._chance.random() >= self._options.epsilon:
            best, q_values = self._best_q(state), self.q_values(state)
            actions = [action for action in actions if q_values[action] == best]
        return self._chance.choice(actions)

    def export(self) -> list[QState]:
        return [QState(state, list(values), self._energy_j.get(state)) for state, values in self._q.items()]

    def adopt(self, states: list[QState]) -> None:
        """Start from a stored map. States that this grid lacks are dropped."""
        for state in states:
            if state.setting in self._moves:
                self._q[state.setting] = list(state.q_values)
                if state.energy_j is not None:
                    self._energy_j[state.setting] = state.energy_j

    def forget_energies(self) -> None:
        """They were per another unit of work."""
        self._energy_j, self._previous = {}, None
