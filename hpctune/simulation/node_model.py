"""The virtual node's speed and power at every setting: a two-socket Haswell.

The constants come from `benchmarks/fit_node_model.py`; docs/benchmarks/node-model.md gives the error.
`memory_share` is the share of a region's time, at the default setting, that is memory-bound.
"""

from typing import NamedTuple

from hpctune.model.settings import Axis, Grid, Setting

CORE_MHZ, UNCORE_MHZ = tuple(range(1200, 2401, 100)), tuple(range(1200, 3001, 100))
GRID = Grid((Axis("core", CORE_MHZ, "cpu"), Axis("uncore", UNCORE_MHZ)))
TOP_CORE_MHZ, TOP_UNCORE_MHZ = CORE_MHZ[-1], UNCORE_MHZ[-1]

# Assumed, because the fitted measurements cover the packages alone.
UNMETERED_W = 70.0  # fans, board and supply losses, as Gocht et al. state for such a node
DRAM_IDLE_W = 8.0
DRAM_STREAMING_W = 22.0  # on top of that, at full bandwidth


class Constants(NamedTuple):
    """What the fit chooses."""

    compute_core_share: float  # of compute-bound time, the part that follows the core clock
    compute_uncore_share: float
    memory_core_load: float  # how near the cores come to limiting a memory-bound loop
    memory_uncore_load: float
    knee_sharpness: float  # of the change from one limit to another
    static_w: float
    core_w: float  # all cores busy at the top clock
    core_exponent: float
    uncore_w: float
    uncore_exponent: float
    traffic_w: float  # in the package, at full memory bandwidth


FITTED = Constants(1.0, 0.0, 0.462, 0.624, 9.574, 62.581, 45.225, 3.0, 46.616, 2.277, 32.08)


class Power(NamedTuple):
    """Watts of the whole node's packages and memory."""

    package_w: float
    dram_w: float


def _stretch(setting: Setting) -> tuple[float, float]:
    """How much longer a core cycle and an uncore cycle last than at the default."""
    return (
        TOP_CORE_MHZ / setting.get("core", TOP_CORE_MHZ),
        TOP_UNCORE_MHZ / setting.get("uncore", TOP_UNCORE_MHZ),
    )


def slowdown(setting: Setting, memory_share: float, constants: Constants = FITTED) -> float:
    """Time for the same work, as a multiple of the time at the default setting."""
    core, uncore = _stretch(setting)
    compute = 1 + constants.compute_core_share * (core - 1) + constants.compute_uncore_share * (uncore - 1)

    def slowest_limit(core: float, uncore: float) -> float:
        limits = (1.0, constants.memory_core_load * core, constants.memory_uncore_load * uncore)
        return float(sum(x**constants.knee_sharpness for x in limits) ** (1 / constants.knee_sharpness))

    memory = slowest_limit(core, uncore) / slowest_limit(1, 1)
    return (1 - memory_share) * compute + memory_share * memory


def power(
    setting: Setting, memory_share: float, busy_share: float = 1.0, constants: Constants = FITTED
) -> Power:
    """Metered power while `busy_share` of the node's cores run such a region."""
    core, uncore = _stretch(setting)
    traffic = busy_share * memory_share / slowdown(setting, memory_share, constants)
    package_w = (
        constants.static_w
        + constants.core_w * busy_share * core**-constants.core_exponent
        + constants.uncore_w * uncore**-constants.uncore_exponent
        + constants.traffic_w * traffic
    )
    return Power(package_w, DRAM_IDLE_W + DRAM_STREAMING_W * traffic)
