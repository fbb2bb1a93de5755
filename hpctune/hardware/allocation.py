"""Whether a Slurm job holds a whole node, and what the prolog has granted it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpctune.config import partition_of
from hpctune.config.site import Site, read_site
from hpctune.hardware import files, topology
from hpctune.hardware.roots import Roots, is_protected
from hpctune.model.errors import HpctuneError
from hpctune.slurm.gres import gpu_numbers
from hpctune.slurm.lists import expand_counts, expand_hosts
from hpctune.slurm.queries import job_fields
from hpctune.store.journal import Grant, boot_id, read_record

GRANT_FILE = "loan.json"
NO_CLOCKS = "this site does not let jobs set clocks in this partition: use another"
SHARED = (
    "the job does not hold the whole node: submit it with --exclusive. If you did, Slurm counts fewer CPUs "
    "than are online, and an administrator must set node_cpus in the [site] table"
)


def hooks_dir(roots: Roots) -> Path:
    """Root's folder. It exists once the prolog has run."""
    return roots.run_dir / "slurm"


def grant_dir(roots: Roots, grant: Grant) -> Path:
    """Where its record and its setter's files are. Each job on a shared node has a folder of its own."""
    return _gpus_dir(roots, grant.job_id) if grant.gpus else hooks_dir(roots)


def _gpus_dir(roots: Roots, job_id: str) -> Path:
    return hooks_dir(roots) / f"gpus-{job_id}"


def grant_path(roots: Roots, grant: Grant) -> Path:
    return grant_dir(roots, grant) / GRANT_FILE


def verdict_path(roots: Roots, job_id: str) -> Path:
    """A line from the prolog for each job on the node: why it got no access, or empty."""
    return hooks_dir(roots) / f"job-{job_id}"


def _read_grant(folder: Path) -> Grant | None:
    path = folder / GRANT_FILE
    grant = read_record(path, Grant) if is_protected(path) else None
    return grant if grant and grant.boot_id == boot_id() else None


def node_grant(roots: Roots) -> Grant | None:
    """That of a job which holds the whole node."""
    return _read_grant(hooks_dir(roots))


def gpu_grants(roots: Roots) -> list[Grant]:
    """Those of the jobs that share the node."""
    return list(filter(None, map(_read_grant, sorted(hooks_dir(roots).glob("gpus-*")))))


def all_grants(roots: Roots) -> list[Grant]:
    return [*filter(None, [node_grant(roots)]), *gpu_grants(roots)]


def job_grant(roots: Roots) -> Grant | None:
    """The grant of GPUs to the job that this process belongs to, or else the node's grant."""
    job_id = os.environ.get("SLURM_JOB_ID", "")
    own = _read_grant(_gpus_dir(roots, job_id)) if job_id.isdecimal() else None
    return own or node_grant(roots)


def is_in_force(roots: Roots, grant: Grant) -> bool:
    now = _read_grant(grant_dir(roots, grant))
    return now is not None and now.token == grant.token and not now.withdrawn


class OwnGpus(NamedTuple):
    uuids: list[str]
    node_share: float


def own_gpus(roots: Roots) -> OwnGpus | None:
    """On a shared node, the GPUs of this job. A step that was given only some of them has only those."""
    grant = job_grant(roots)
    if not grant or not grant.gpus:
        return None
    numbers = gpu_numbers(os.environ, "SLURM_STEP_GPUS") & grant.gpus.keys() or grant.gpus.keys()
    return OwnGpus(
        [grant.gpus[n] for n in sorted(numbers)], grant.node_share * len(numbers) / len(grant.gpus)
    )


def job_site(roots: Roots) -> Site:
    """The site's policy for this job, as its file stands now.

    The partition comes from root's record where there is one, since a user can set any variable.
    On a shared node, the job gets its share of the node's power cap.
    """
    grant = job_grant(roots)
    site = read_site(partition=grant.partition if grant and grant.partition else None)
    if site.power_cap and (gpus := own_gpus(roots)):
        return replace(site, power_cap=site.power_cap * gpus.node_share)
    return site


def site_fault(roots: Roots) -> str | None:
    """For a job's user, what is wrong with the site's file."""
    try:
        job_site(roots)
    except HpctuneError as error:
        return f"jobs are not tuned until an administrator corrects the site's file. {error}".rstrip(".")
    return None


def prolog_verdict(roots: Roots, job_id: str) -> str:
    return (job_id.isdecimal() and files.optional_line(verdict_path(roots, job_id))) or (
        "the prolog gave this job no rights: see `hpctune doctor`"
    )


def holds_whole_node(environ: Mapping[str, str], roots: Roots, site: Site) -> bool | None:
    """By the rules of each Slurm version, told apart by the variables it sets. None when it does not say."""
    exclusive, oversubscribe = environ.get("SLURM_JOB_EXCLUSIVE"), environ.get("SLURM_JOB_OVERSUBSCRIBE")
    if oversubscribe == "YES":
        return False  # Even its own CPUs may be given to another job.
    if exclusive == "NODE" or (exclusive is None and oversubscribe == "NO"):
        return True  # From 26.05 on, a shared job has OVERSUBSCRIBE=NO too.
    if partition_of(environ) in site.exclusive_partitions:
        return True
    if cpus := cpus_on_this_node(environ):
        online = topology.online_cpus(roots)
        if cpus >= (whole := site.node_cpus or len(online)):
            return whole > 0
        threads = len(topology.siblings(roots, min(online, default=0)))
        return cpus * threads >= whole and _holds_every_core(environ, whole)
    return None if exclusive is None and oversubscribe is None else False


def _holds_every_core(environ: Mapping[str, str], whole: int) -> bool:
    """A job with one thread on each core counts as few CPUs as one with both threads on half of them."""
    if environ.get("SLURM_CPUS_ON_NODE") == str(whole):  # A step counts the idle threads too.
        return True
    match job_fields(environ, "CD"):
        case [cpus, nodes] if cpus.isdecimal() and nodes.isdecimal():
            return int(cpus) == int(nodes) * whole
    return environ.get("SLURM_THREADS_PER_CORE") == "1"  # No hook is given this variable.


def cpus_on_this_node(environ: Mapping[str, str]) -> int:
    """0 when unknown. If this node is not found in the list, the smallest count stands for it."""
    counts = expand_counts(environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if len(set(counts)) > 1:
        hosts = expand_hosts(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", ""))
        for host, count in zip(hosts, counts, strict=False):
            if host == environ.get("SLURMD_NODENAME"):
                return count
    return min(counts, default=0)
