"""NVIDIA GPUs through NVML. It needs the `gpu` extra."""

import time
from collections.abc import Callable, Collection
from typing import Any

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

SOURCE = "NVML"
FIX = "check that `nvidia-smi` works there"
PERSISTENCE_FIX = "turn persistence mode on, with nvidia-persistenced or `nvidia-smi -pm 1`"
START_LIMIT_S = 6.0


def find(roots: Roots, limit_s: float = START_LIMIT_S, only: Collection[str] | None = None) -> list[Meter]:
    """`only` has UUIDs. Raises OSError with the reason and the fix if NVML does not start."""
    if not topology.numbered(roots.dev, "nvidia"):
        return []
    from hpctune.hardware import devices
    from hpctune.hardware.devices import nvidia

    def meters() -> list[Meter]:
        nvml = nvidia.open_nvml()
        found = [
            Meter(
                f"gpu-{index}",
                SOURCE,
                Scope.GPU,
                _GpuReader(nvml, gpu, nvidia.is_throttled).read,
                period_s=0.1,
                blocks=True,
                restarts=not nvidia.is_persistent(nvml, gpu),
                uuid=_uuid(nvml, gpu),
                fix=FIX,
            )
            for index, gpu in nvidia.handles(nvml)
        ]
        return [meter for meter in found if only is None or meter.uuid in only]

    try:
        return devices.within(limit_s, meters)
    except OSError as error:
        raise OSError(why_unavailable(error)) from error


def why_unavailable(error: OSError) -> str:
    """With persistence mode off, NVML's first call starts every GPU, which can take 30 s."""
    if isinstance(error, TimeoutError):
        return f"NVML does not answer in time, so {PERSISTENCE_FIX}"
    return f"NVML does not start ({files.reason(error)}), so {FIX}"


def _uuid(nvml: Any, gpu: Any) -> str:
    try:
        return str(nvml.nvmlDeviceGetUUID(gpu))
    except nvml.NVMLError:
        return ""


class _GpuReader:
    """It remembers a throttle, since the GPU is read more often than anyone looks at the readings."""

    def __init__(self, nvml: Any, gpu: Any, is_throttled: Callable[[Any, Any], bool]) -> None:
        self._nvml, self._gpu, self._is_throttled = nvml, gpu, is_throttled
        self._throttled_at_s: float | None = None
        self._counts_energy = True
        try:
            nvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        except nvml.NVMLError:  # GPUs before Volta give only power.
            self._counts_energy = False

    def read(self) -> Reading:
        nvml, gpu = self._nvml, self._gpu
        if self._is_throttled(nvml, gpu):
            self._throttled_at_s = time.monotonic()
        try:
            joules = nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000 if self._counts_energy else None
            return Reading(joules, nvml.nvmlDeviceGetPowerUsage(gpu) / 1000, self._throttled_at_s)
        except nvml.NVMLError as error:
            raise OSError(str(error)) from error
