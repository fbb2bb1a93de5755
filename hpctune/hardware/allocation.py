"""Whether a Slurm job holds a whole node, and whether the prolog has lent it the knobs."""

from collections.abc import Mapping
from pathlib import Path

from hpctune.config import partition_of
from hpctune.config.site import Site, read_site
from hpctune.hardware import files, topology
from hpctune.hardware.roots import Roots, is_protected
from hpctune.slurm.lists import expand_counts, expand_hosts
from hpctune.slurm.queries import job_fields
from hpctune.store.journal import Loan, boot_id, read_record

SHARED = (
    "the job does not hold the whole node: submit it with --exclusive. If you did, Slurm counts fewer CPUs "
    "than are online, and an administrator must set node_cpus in the [site] table"
)


def hooks_dir(roots: Roots) -> Path:
    """Root's folder. It exists once the prolog has run."""
    return roots.run_dir / "slurm"


def loan_path(roots: Roots) -> Path:
    return hooks_dir(roots) / "loan.json"


def verdict_path(roots: Roots, job_id: str) -> Path:
    """A line from the prolog for each job on the node: why it was lent nothing, or empty."""
    return hooks_dir(roots) / f"job-{job_id}"


def current_loan(roots: Roots) -> Loan | None:
    loan = read_record(loan_path(roots), Loan) if is_protected(loan_path(roots)) else None
    return loan if loan and loan.boot_id == boot_id() else None


def job_site(roots: Roots) -> Site:
    """The site's policy for this job, as its file stands now.

    The partition comes from root's record where there is one, since a user can set any variable.
    """
    loan = current_loan(roots)
    return read_site(partition=loan.partition if loan and loan.partition else None)


def prolog_verdict(roots: Roots, job_id: str) -> str:
    return (job_id.isdecimal() and files.optional_line(verdict_path(roots, job_id))) or (
        "the prolog lent this job nothing: see `hpctune doctor`"
    )


def holds_whole_node(environ: Mapping[str, str], roots: Roots, site: Site) -> bool | None:
    """By the rules of each Slurm version, told apart by the variables it sets. None when it does not say."""
    exclusive, oversubscribe = environ.get("SLURM_JOB_EXCLUSIVE"), environ.get("SLURM_JOB_OVERSUBSCRIBE")
    if oversubscribe == "YES":
        return False  # even its own CPUs may be given to another job
    if exclusive == "NODE" or (exclusive is None and oversubscribe == "NO"):
        return True  # from 26.05 on, a shared job has OVERSUBSCRIBE=NO too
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
    if environ.get("SLURM_CPUS_ON_NODE") == str(whole):  # a step counts the idle threads too
        return True
    match job_fields(environ, "CD"):
        case [cpus, nodes] if cpus.isdecimal() and nodes.isdecimal():
            return int(cpus) == int(nodes) * whole
    return environ.get("SLURM_THREADS_PER_CORE") == "1"  # which no hook is given


def cpus_on_this_node(environ: Mapping[str, str]) -> int:
    """0 when unknown. If this node is not found in the list, the smallest count stands for it."""
    counts = expand_counts(environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    if len(set(counts)) > 1:
        hosts = expand_hosts(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", ""))
        for host, count in zip(hosts, counts, strict=False):
            if host == environ.get("SLURMD_NODENAME"):
                return count
    return min(counts, default=0)
