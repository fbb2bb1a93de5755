"""NVIDIA's locked clocks, through NVML. A lock cannot be read back, and outlives the process that set it."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from hpctune.config.site import Site
from hpctune.hardware import topology
from hpctune.hardware.roots import Roots
from hpctune.store.journal import DeviceClock

STEP_COUNT = 10  # They come from the upper half of the range, since below that a GPU only gets slower.
NO_PERMISSION = 4
# NVML's reasons for a slow clock: hardware slowdown, heat as software and as hardware see it, and the power
# brake. The power limit, 0x4, is not among them: a busy GPU is usually at it.
THROTTLE_REASONS = 0x8 | 0x20 | 0x40 | 0x80


class Gpu(NamedTuple):
    uuid: str
    minor: int | None  # the N of /dev/nvidiaN
    is_divided: bool


def open_nvml() -> Any:
    """The binding, initialised. Raises OSError."""
    try:
        import pynvml
    except ImportError:
        raise OSError(errno.ENOSYS, "hpctune lacks its `gpu` extra") from None
    # In a container, only the job's LD_LIBRARY_PATH leads to the driver, and `run` sets that aside.
    for folder in filter(None, os.environ.get("_HPCTUNE_LIBRARIES", "").split(":")):
        with contextlib.suppress(OSError):
            ctypes.CDLL(os.path.join(folder, "libnvidia-ml.so.1"))
            break
    with as_os_errors(pynvml):
        pynvml.nvmlInit()
    return pynvml


@contextlib.contextmanager
def as_os_errors(nvml: Any) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        raise OSError(errno.EPERM if error.value == NO_PERMISSION else errno.EIO, f"NVML: {error}") from error


def handles(nvml: Any) -> Iterator[tuple[int, Any]]:
    """Without those of other jobs, and those that have fallen off the bus."""
    with contextlib.suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                yield index, nvml.nvmlDeviceGetHandleByIndex(index)


def inventory() -> tuple[int, dict[int, Gpu]]:
    """How many GPUs the driver has, and by index those that answer."""
    gpus = {}
    with as_os_errors(nvml := open_nvml()):
        for index, gpu in handles(nvml):
            minor = None
            with contextlib.suppress(nvml.NVMLError):
                minor = nvml.nvmlDeviceGetMinorNumber(gpu)
            with contextlib.suppress(nvml.NVMLError):
                gpus[index] = Gpu(nvml.nvmlDeviceGetUUID(gpu), minor, _is_divided(nvml, gpu))
        return nvml.nvmlDeviceGetCount(), gpus


def is_throttled(nvml: Any, gpu: Any) -> bool:
    """Whether heat or firmware holds its clock down. Older drivers know only the second name."""
    for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        with contextlib.suppress(nvml.NVMLError, AttributeError):
            return bool(getattr(nvml, name)(gpu) & THROTTLE_REASONS)
    return False


def is_persistent(nvml: Any, gpu: Any) -> bool:
    """Whether the driver keeps the GPU's state, and so its energy counter, while no process uses it."""
    with contextlib.suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceGetPersistenceMode(gpu))
    return True


def find(roots: Roots, site: Site) -> list[DeviceClock]:
    if not topology.numbered(roots.dev, "nvidia"):
        return []
    nvml, clocks = open_nvml(), []
    for _, gpu in handles(nvml):
        with contextlib.suppress(nvml.NVMLError, ValueError):
            memory_mhz = max(nvml.nvmlDeviceGetSupportedMemoryClocks(gpu))
            offered = sorted(nvml.nvmlDeviceGetSupportedGraphicsClocks(gpu, memory_mhz))
            if not (_is_divided(nvml, gpu) or _serves_another_user(nvml, gpu)):
                steps = _steps_mhz(offered, site)
                name = nvml.nvmlDeviceGetUUID(gpu)
                clocks.append(DeviceClock("gpu", name, steps, (min(offered), *(site.gpu_locked_mhz or ()))))
    return clocks


def _steps_mhz(offered: list[int], site: Site) -> tuple[int, ...]:
    top_mhz = site.gpu_locked_mhz[1] if site.gpu_locked_mhz else max(offered)
    lower = [mhz for mhz in offered if max(max(offered) / 2, site.min_gpu_mhz) <= mhz < top_mhz]
    return (*sorted({lower[len(lower) * n // STEP_COUNT] for n in range(STEP_COUNT) if lower}), top_mhz)


def _is_divided(nvml: Any, gpu: Any) -> bool:
    with contextlib.suppress(nvml.NVMLError):
        return bool(nvml.nvmlDeviceGetMigMode(gpu)[0])
    return False


def _serves_another_user(nvml: Any, gpu: Any) -> bool:
    """Root's own, such as a monitor's, do not count."""
    job_uid = os.environ.get("SLURM_JOB_UID", "")
    # An old driver lacks this call.
    with contextlib.suppress(nvml.NVMLError, nvml.NVMLLibraryMismatchError, OSError):
        owners = {
            os.stat(f"/proc/{each.pid}").st_uid for each in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        }
        return bool(owners - {0, os.geteuid(), int(job_uid) if job_uid.isdecimal() else 0})
    return False


def move(clock: DeviceClock, step: int) -> None:
    with as_os_errors(nvml := open_nvml()):
        gpu = nvml.nvmlDeviceGetHandleByUUID(clock.name)
        nvml.nvmlDeviceSetGpuLockedClocks(gpu, clock.own[0], clock.steps_mhz[step])


def reset(clock: DeviceClock) -> None:
    with as_os_errors(nvml := open_nvml()):
        gpu = nvml.nvmlDeviceGetHandleByUUID(clock.name)
        if sites_lock := clock.own[1:]:
            nvml.nvmlDeviceSetGpuLockedClocks(gpu, *sites_lock)
        else:
            nvml.nvmlDeviceResetGpuLockedClocks(gpu)


def delivered_mhz(name: str) -> int:
    with as_os_errors(nvml := open_nvml()):
        return int(
            nvml.nvmlDeviceGetClockInfo(nvml.nvmlDeviceGetHandleByUUID(name), nvml.NVML_CLOCK_GRAPHICS)
        )


def has_application_clocks(name: str) -> bool:
    """As Slurm sets them for a step with --gpu-freq. The newest drivers have none."""
    with contextlib.suppress(OSError), as_os_errors(nvml := open_nvml()):
        gpu, kind = nvml.nvmlDeviceGetHandleByUUID(name), nvml.NVML_CLOCK_GRAPHICS
        return bool(
            nvml.nvmlDeviceGetApplicationsClock(gpu, kind)
            < nvml.nvmlDeviceGetDefaultApplicationsClock(gpu, kind)
        )
    return False
