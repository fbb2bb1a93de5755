"""NVIDIA GPUs through NVML. It needs the `gpu` extra."""

from functools import partial
from typing import Any

from hpctune.hardware import topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots


def find(roots: Roots) -> list[Meter]:
    if not topology.numbered(roots.dev, "nvidia"):
        return []
    from hpctune.hardware import devices
    from hpctune.hardware.devices import nvidia

    def meters() -> list[Meter]:
        nvml = nvidia.open_nvml()
        reads = {n: partial(_read, nvml, gpu, _counts_energy(nvml, gpu)) for n, gpu in nvidia.handles(nvml)}
        return [
            Meter(f"gpu-{n}", "NVML", Scope.GPU, read, period_s=0.1, blocks=True) for n, read in reads.items()
        ]

    try:
        return devices.within(2 * devices.CALL_LIMIT_S, meters)
    except OSError:
        return []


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
