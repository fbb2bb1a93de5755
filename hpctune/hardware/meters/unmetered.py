"""The NVIDIA GPUs that a node has and this process cannot meter: how many, why, and what they may draw."""

import os
from importlib.util import find_spec
from typing import NamedTuple

from hpctune.hardware import files, topology
from hpctune.hardware.meters.choice import Choice
from hpctune.hardware.meters.meter import Scope
from hpctune.hardware.roots import Roots

BUSY_GPU_W = 300.0
IDLE_GPU_W = 50.0


class UnmeteredGpus(NamedTuple):
    busy: int = 0  # the job's own, as far as is known
    idle: int = 0
    line: str = ""  # with the fix after a colon

    @property
    def watts(self) -> float:
        return self.busy * BUSY_GPU_W + self.idle * IDLE_GPU_W


def unmetered_gpus(roots: Roots, choice: Choice) -> UnmeteredGpus:
    scopes = [meter.scope for meter in choice.total]
    devices = topology.numbered(roots.dev, "nvidia").values()
    metered = sum(meter.source == "NVML" for meter in choice.total)
    if not {Scope.PACKAGE, Scope.GPU} & set(scopes) or (missing := len(devices) - metered) <= 0:
        return UnmeteredGpus()
    # Under ConstrainDevices a task can list all the node's GPUs, and open only its own.
    opened = sum(files.opens(device, os.O_RDONLY) for device in devices)
    estimated = f"the power of {missing} of {len(devices)} GPUs is only estimated"
    if opened > metered and not find_spec("pynvml"):
        cause = "install hpctune with its extra, as `hpctune[gpu]`"
    elif opened > metered and not metered:
        cause = "NVML does not answer, so check that `nvidia-smi` works there"
    elif not opened:
        return UnmeteredGpus(0, missing, f"{estimated}, as idle: this job may open none of them")
    else:
        cause = "Slurm binds each task to its own, so ask for them with --gpus-per-node and --gpu-bind=none"
    busy = min(missing, max(_job_gpus(len(devices)), opened) - metered)
    return UnmeteredGpus(busy, missing - busy, f"{estimated}: {cause}")


def _job_gpus(otherwise: int) -> int:
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return max(len(topology.parse_cpus(listed)), int(count) if count.isdecimal() else 0) or otherwise
