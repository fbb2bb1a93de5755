"""What Slurm says of a node's GPUs, and of those that it has given to a job."""

import re
from collections.abc import Mapping

from hpctune.model.errors import HpctuneError
from hpctune.slurm.configuration import node_name, read_configuration
from hpctune.slurm.lists import expand_hosts
from hpctune.slurm.queries import ask

SHARED_KINDS = {"shard", "mps"}
SHARED_GPU = "the job has only a share of a GPU, whose clock other jobs depend on: ask for whole GPUs"
NO_ANSWER = "Slurm's controller did not say whether the job has its GPUs to itself: check that it answers"
_REQUEST_FIELDS = ("tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task")


def gpu_numbers(environ: Mapping[str, str], variable: str = "SLURM_JOB_GPUS") -> set[int]:
    """Their places in Slurm's own list of the node's GPUs."""
    return {int(number) for number in re.findall(r"\d{1,6}", environ.get(variable, ""))}


def check_gpus_are_whole(environ: Mapping[str, str], gpu_count: int) -> None:
    """Raises with the reason, unless Slurm lists all the node's GPUs and shares none of this job's."""
    if "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in environ:
        raise HpctuneError(SHARED_GPU)
    if not read_configuration(environ):  # There is no Slurm to ask.
        return
    answer = ask(environ, "sinfo", "-a", "-h", "-N", "-n", node_name(environ), "-o", "%G")
    if not answer:
        raise HpctuneError(NO_ANSWER)
    # Such as `gpu:a100:4(S:0,1),shard:16`, once for each of the node's partitions.
    resources = [
        each.split(":") for each in re.sub(r"\(.*?\)", "", answer.splitlines()[0]).strip().split(",")
    ]
    listed = sum(int(each[-1]) for each in resources if each[0] == "gpu" and each[-1].isdecimal())
    if listed != gpu_count:
        raise HpctuneError(
            f"Slurm lists {listed} GPUs here and NVML {gpu_count}, so it is unclear which are the job's: "
            "an administrator can list them all in gres.conf"
        )
    # The prolog of a job with a shard gets the same variables as that of a job with the whole GPU.
    may_share = "SLURM_JOB_ID" in environ and any(each[0] in SHARED_KINDS for each in resources)
    if may_share and _requested_kinds(environ) & SHARED_KINDS:
        raise HpctuneError(SHARED_GPU)


def _requested_kinds(environ: Mapping[str, str]) -> set[str]:
    job_id = environ["SLURM_JOB_ID"]
    fields = ",".join(f"{name}:|" for name in ("JobID", *_REQUEST_FIELDS))
    answer = ask(environ, "squeue", "-h", "-t", "all", "-j", job_id, "-O", fields) or ""
    for line in answer.splitlines():
        if line.partition("|")[0].strip() == job_id:
            return set(re.findall(r"[a-z]+", line))
    raise HpctuneError(NO_ANSWER)


def detects_by_nvml(environ: Mapping[str, str]) -> bool:
    """Whether gres.conf has AutoDetect=nvml for this node. Slurm then lists the GPUs in NVML's order."""
    for_all = for_node = ""
    for line in read_configuration(environ, "gres.conf").splitlines():
        keys = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]+)', line)}
        if "nodename" not in keys:
            for_all = keys.get("autodetect", for_all)
        elif node_name(environ) in expand_hosts(keys["nodename"]):
            for_node = keys.get("autodetect", for_node)
    return (for_node or for_all).lower() == "nvml"
