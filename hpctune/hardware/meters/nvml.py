"""NVIDIA GPUs through NVML. It needs the `gpu` extra."""

import ctypes
import os
from contextlib import suppress
from functools import partial
from typing import Any

from hpctune.hardware import topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots


def find(roots: Roots) -> list[Meter]:
    if not topology.numbered(roots.dev, "nvidia"):
        return []
    try:
        import pynvml
    except ImportError:
        return []
    _load_from_jobs_path()
    meters = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a GPU of another job, or one that has fallen off the bus
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                read = partial(_read, pynvml, gpu, _counts_energy(pynvml, gpu))
                meters.append(Meter(f"gpu-{index}", "NVML", Scope.GPU, read, period_s=0.1, blocks=True))
    return meters


def _load_from_jobs_path() -> None:
    """In a container, only the job's LD_LIBRARY_PATH leads to the driver, and `run` sets that aside."""
    for folder in filter(None, os.environ.get("_HPCTUNE_LIBRARIES", "").split(":")):
        with suppress(OSError):
            ctypes.CDLL(os.path.join(folder, "libnvidia-ml.so.1"))
            return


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
