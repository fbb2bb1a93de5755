"""The virtual GPUs. Their clock changes with a delay, they warm up, and they count energy in steps."""

import math
from collections import deque

from hpctune.simulation import gpu_model
from hpctune.simulation.virtual.files import Registers


class Gpus:
    def __init__(self, registers: Registers) -> None:
        self._registers = registers
        self.energy_j = 0.0  # of all GPUs together
        self._asked = deque([(-math.inf, gpu_model.GPU_MHZ[-1])])  # each clock, with when it was asked for
        self._heat_w: dict[bool, float] = {}  # as tuned, and as it would be untuned
        self._ticks = [0] * gpu_model.GPU_COUNT

    def clock_mhz(self, now_s: float) -> int:
        if (mhz := self._registers.gpu_mhz()) != self._asked[-1][1]:
            self._asked.append((now_s, mhz))
        while len(self._asked) > 1 and self._asked[1][0] + gpu_model.SWITCH_S <= now_s:
            self._asked.popleft()
        return self._asked[0][1]

    def spend(self, warm_w: float, seconds: float, *, tuned: bool) -> float:
        """The energy of all GPUs in this time. Each would draw `warm_w` once it had warmed up."""
        heat_w = self._heat_w.get(tuned, gpu_model.IDLE_W)
        self._heat_w[tuned] = heat_w + (warm_w - heat_w) * min(1.0, seconds / gpu_model.WARMING_S)
        joules = gpu_model.GPU_COUNT * seconds * (warm_w + gpu_model.WARMING * (heat_w - warm_w))
        if tuned:
            self.energy_j += joules
        return joules

    def show(self, now_s: float) -> None:
        """Updates the energy counters that are due. As on real GPUs, they are not in step."""
        for gpu, shown in enumerate(self._ticks):
            if (tick := int(now_s / gpu_model.COUNTER_TICK_S + 0.37 * gpu)) != shown:
                self._ticks[gpu] = tick
                self._registers.show_gpu_energy(gpu, self.energy_j / gpu_model.GPU_COUNT)
