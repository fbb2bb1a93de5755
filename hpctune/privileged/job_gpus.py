"""Finds the GPUs that Slurm has given to one job alone, on a node that it shares with others."""

from collections.abc import Mapping

from hpctune.hardware import devices, topology
from hpctune.hardware.devices import nvidia
from hpctune.hardware.meters.nvml import why_unavailable
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.slurm import gres


def find_own_gpus(roots: Roots, environ: Mapping[str, str]) -> tuple[dict[int, str], float]:
    """Their UUIDs by Slurm's numbers, and their share of the node's GPUs. Raises on any doubt."""
    if "SLURM_HET_JOB_ID" in environ:  # Its parts know one job id, and may meet on a node.
        raise HpctuneError("a heterogeneous job is tuned only on whole nodes: submit it with --exclusive")
    count, gpus = node_gpus(roots, environ)
    numbers = sorted(gres.gpu_numbers(environ))
    if lost := [number for number in numbers if number not in gpus]:
        raise HpctuneError(f"NVML does not list the job's GPU {lost[0]}: check `nvidia-smi` on that node")
    return {number: gpus[number] for number in numbers}, len(numbers) / count


def node_gpus(roots: Roots, environ: Mapping[str, str]) -> tuple[int, dict[int, str]]:
    """How many the node has, and the UUIDs of those that answer. Raises unless Slurm numbers them alike."""
    if not topology.numbered(roots.dev, "nvidia"):
        raise HpctuneError("only NVIDIA's GPUs are tuned on a shared node: submit the job with --exclusive")
    try:
        count, gpus = devices.within(devices.CALL_LIMIT_S, nvidia.inventory)
    except OSError as error:
        raise HpctuneError(why_unavailable(error)) from error
    if any(gpu.is_divided for gpu in gpus.values()):
        raise HpctuneError(
            "MIG divides a GPU here, so Slurm's numbers are not those of whole GPUs: use a node without MIG"
        )
    if any(gpu.minor != index for index, gpu in gpus.items()) and not gres.detects_by_nvml(environ):
        raise HpctuneError(
            "NVML and /dev/nvidiaN number the GPUs differently here, so it is unclear which are the job's: "
            "an administrator can set AutoDetect=nvml in gres.conf"
        )
    gres.check_gpus_are_whole(environ, count)
    return count, {index: gpu.uuid for index, gpu in gpus.items()}
