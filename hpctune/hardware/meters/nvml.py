"""NVIDIA GPUs through NVML. It needs the `gpu` extra."""

from functools import partial
from typing import Any

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

SOURCE = "NVML"
FIX = "check that `nvidia-smi` works there"
PERSISTENCE_FIX = "turn persistence mode on, with nvidia-persistenced or `nvidia-smi -pm 1`"
START_LIMIT_S = 6.0


def find(roots: Roots, limit_s: float = START_LIMIT_S) -> list[Meter]:
    """Raises OSError with the reason and the fix if NVML does not start."""
    if not topology.numbered(roots.dev, "nvidia"):
        return []
    from hpctune.hardware import devices
    from hpctune.hardware.devices import nvidia

    def meters() -> list[Meter]:
        nvml = nvidia.open_nvml()
        return [
            Meter(
                f"gpu-{index}",
                SOURCE,
                Scope.GPU,
                partial(_read, nvml, gpu, _counts_energy(nvml, gpu)),
                period_s=0.1,
                blocks=True,
                restarts=not nvidia.is_persistent(nvml, gpu),
                fix=FIX,
            )
            for index, gpu in nvidia.handles(nvml)
        ]

    try:
        return devices.within(limit_s, meters)
    except OSError as error:
        raise OSError(why_unavailable(error)) from error


def why_unavailable(error: OSError) -> str:
    """With persistence mode off, NVML's first call starts every GPU, which can take 30 s."""
    if isinstance(error, TimeoutError):
        return f"NVML does not answer in time, so {PERSISTENCE_FIX}"
    return f"NVML does not start ({files.reason(error)}), so {FIX}"


def _counts_energy(nvml: Any, gpu: Any) -> bool:
    """GPUs before Volta give only power."""
    try:
        nvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
    except nvml.NVMLError:
        return False
    return True


def _read(nvml: Any, gpu: Any, counts_energy: bool) -> Reading:
    try:
        joules = nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000 if counts_energy else None
        return Reading(joules, nvml.nvmlDeviceGetPowerUsage(gpu) / 1000)
    except nvml.NVMLError as error:
        raise OSError(str(error)) from error
