"""Whether Slurm may put a second job on a node that a job holds whole.

A descriptor that is open outlasts the grant, so nothing is granted where that may happen.
"""

import re
from collections.abc import Mapping

from hpctune.config import partition_of
from hpctune.config.site import Site
from hpctune.model.errors import HpctuneError
from hpctune.slurm.configuration import node_name, read_configuration
from hpctune.slurm.lists import expand_hosts
from hpctune.slurm.queries import job_fields

_TIME_SLICING = re.compile(r"(?i)\bPreemptMode\s*=\s*\S*(gang|suspend)")
_OVERSUBSCRIBING = re.compile(r"(?i)\b(OverSubscribe|Shared)\s*=\s*\"?(yes|force)(?!:1\b)")


def check_stays_alone(environ: Mapping[str, str], site: Site) -> None:
    """Raises with the reason if another job may come to share this job's node."""
    if partition_of(environ) in site.exclusive_partitions:
        return
    # The file is read, since every node of a large job would otherwise ask the controller at once.
    settings = read_configuration(environ)
    if _TIME_SLICING.search(settings):
        raise HpctuneError(
            "this cluster suspends jobs to run others on their nodes: an administrator can name "
            "the partitions where it never does in exclusive_partitions, in the [site] table"
        )
    # From 23.02 on, Slurm tells the prolog of oversubscription itself.
    is_unknown = "SLURM_JOB_OVERSUBSCRIBE" not in environ and _OVERSUBSCRIBING.search(settings)
    if is_unknown and job_fields(environ, "h") in ([], ["YES"]):
        raise HpctuneError("other jobs may be given this job's CPUs: submit it with --exclusive")


def is_allocated_here(environ: Mapping[str, str], job_id: str) -> bool:
    """Asks Slurm. A job that is between steps may have no process on the node."""
    if not read_configuration(environ):
        return False
    match job_fields({**environ, "SLURM_JOB_ID": job_id}, "TN"):
        case ["CONFIGURING" | "RUNNING" | "SUSPENDED" | "STOPPED", nodes]:
            return node_name(environ) in expand_hosts(nodes)
    return False
