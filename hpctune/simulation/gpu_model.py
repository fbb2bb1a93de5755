"""The virtual GPU's speed and power. Made up to look like a data-centre card, and fitted to nothing."""

from hpctune.model.settings import Setting
from hpctune.simulation import node_model

GPU_MHZ = tuple(range(800, 1601, 100))
GPU_COUNT = 2
CAPPED_MHZ = 1520  # Its power limit holds it here, so the top two steps are nearly alike.
SWITCH_S, COUNTER_TICK_S = 0.2, 0.1
IDLE_W, BUSY_W = 60.0, 240.0
WARMING, WARMING_S = 0.04, 20.0  # the share of the power that comes with heat, and how slowly
HOST_SHARE = 0.02  # of the time, in which the GPUs wait for the host
HOST_BUSY_SHARE = 0.25  # of its cores, which spin
MEMORY_LOAD = 0.7  # how near the clock comes to limiting a kernel that waits for memory


def _clock(setting: Setting) -> float:
    return min(setting.get("gpu", CAPPED_MHZ), CAPPED_MHZ) / CAPPED_MHZ


def slowdown(setting: Setting, memory_share: float) -> float:
    stretch = 1 / _clock(setting)
    memory = ((1 + (MEMORY_LOAD * stretch) ** 8) / (1 + MEMORY_LOAD**8)) ** (1 / 8)
    on_gpu = (1 - memory_share) * stretch + memory_share * memory
    return float((1 - HOST_SHARE) * on_gpu + HOST_SHARE * node_model.slowdown(setting, 0.5))


def gpu_w(setting: Setting, is_busy: bool) -> float:
    """The power of one GPU, once it is warm. The voltage stops falling at two thirds of the clock."""
    if not is_busy:
        return IDLE_W
    clock = _clock(setting)
    return IDLE_W + BUSY_W * (0.3 + 0.7 * clock * max(clock, 0.67) ** 2)


def host_power(setting: Setting, is_busy: bool) -> node_model.Power:
    return node_model.power(setting, 0.0, HOST_BUSY_SHARE if is_busy else 0.0)
