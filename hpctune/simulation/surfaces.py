"""Time and power of a region at every setting: measured, or from one of two families of models."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from hpctune.model.settings import Axis, AxisScope, Grid, Setting
from hpctune.simulation import gpu_model, node_model

_SCOPES: dict[str, AxisScope] = {"core": "cpu", "gpu": "device"}


@dataclass(frozen=True)
class Surface:
    """`points` maps a setting to its time, as a multiple of the default's, and its watts."""

    points: dict[Setting, tuple[float, float]]
    switch_s: float = 0.0
    _granted: dict[Setting, Setting] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def grid(self) -> Grid:
        """An axis called `core` has a clock for each CPU. The others are shared."""
        steps = {
            name: tuple(sorted({setting[name] for setting in self.points}))
            for name in next(iter(self.points))
        }
        return Grid(tuple(Axis(n, mhz, _SCOPES.get(n, "package"), self.switch_s) for n, mhz in steps.items()))

    def granted(self, asked: Setting) -> Setting:
        """Where a table has a gap, the nearest measured setting that is no slower on any clock."""
        if asked not in self._granted:
            wanted = self.grid.nearest(asked)

            def distance(setting: Setting) -> float:
                ratios = [setting[axis] / mhz for axis, mhz in wanted.items()]
                return math.prod(ratios) if min(ratios) >= 1 else math.inf

            self._granted[asked] = wanted if wanted in self.points else min(self.points, key=distance)
        return self._granted[asked]


@lru_cache(32)
def dense_surface(memory_share: float) -> Surface:
    """The virtual node, with its unmetered power."""
    return Surface(
        {
            setting: (
                node_model.slowdown(setting, memory_share),
                sum(node_model.power(setting, memory_share)) + node_model.UNMETERED_W,
            )
            for setting in node_model.GRID.settings()
        }
    )


def gpu_surface(memory_share: float) -> Surface:
    """The virtual GPU node, with its host and its unmetered power."""
    grid = Grid((*node_model.GRID.axes, Axis("gpu", gpu_model.GPU_MHZ)))

    def watts(setting: Setting) -> float:
        gpus_w = gpu_model.GPU_COUNT * gpu_model.gpu_w(setting, True)
        return gpus_w + sum(gpu_model.host_power(setting, True)) + node_model.UNMETERED_W

    points = {s: (gpu_model.slowdown(s, memory_share), watts(s)) for s in grid.settings()}
    return Surface(points, gpu_model.SWITCH_S)


def rugged_surface(seed: int) -> Surface:
    """A made-up node that breaks the tuner's assumptions, and is unlike the virtual one.

    Voltage rises in stairs, latencies add up, bandwidth drops off a cliff, crossing between the two clocks
    costs more as they part, and ripples run over both time and power.
    """
    chance = np.random.default_rng([seed, 1])
    core_share, uncore_share = chance.dirichlet((0.8, 0.5, 1.5))[:2]
    cliff_mhz, cliff_height = chance.uniform(1200, 2000), chance.uniform(0.05, 0.3)
    stair_mhz, static_w = chance.choice((400, 600)), chance.uniform(90, 160)
    phases = chance.uniform(0, 2 * math.pi, 2)

    def point(core_mhz: int, uncore_mhz: int) -> tuple[float, float]:
        time = 1 + core_share * (3000 / core_mhz - 1) + uncore_share * (2400 / uncore_mhz - 1)
        cliff = cliff_height if uncore_mhz < cliff_mhz else 0.0
        time *= 1 + cliff + 0.04 * abs(math.log(core_mhz / uncore_mhz / 1.25))
        time *= 1 + 0.008 * math.sin(core_mhz / 130 + uncore_mhz / 90 + phases[0])
        volts = 0.65 + 0.35 * math.ceil(core_mhz / stair_mhz) / math.ceil(3000 / stair_mhz)
        watts = static_w + 150 * volts**2 * core_mhz / 3000 + 60 * math.exp((uncore_mhz - 2400) / 700)
        return time, watts * (1 + 0.012 * math.sin(core_mhz / 170 - uncore_mhz / 110 + phases[1]))

    points = {
        Setting(core=core, uncore=uncore): point(core, uncore)
        for core in range(1000, 3001, 200)
        for uncore in range(1000, 2401, 100)
    }
    default_time = point(3000, 2400)[0]
    return Surface({setting: (float(t / default_time), float(w)) for setting, (t, w) in points.items()})
