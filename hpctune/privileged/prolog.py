"""The prolog clears what earlier jobs left, and then grants the arriving job what it may have."""

from collections.abc import Mapping

from hpctune import config
from hpctune.config.site import Site, read_site
from hpctune.hardware import allocation
from hpctune.hardware.recovery.restore import repair
from hpctune.hardware.roots import Roots, is_protected
from hpctune.model.errors import HpctuneError
from hpctune.privileged import core_memory, grants, processes, sharing
from hpctune.privileged.grants import Log
from hpctune.slurm.gres import gpu_numbers
from hpctune.store.journal import Grant

GPUS_NOT_RESET = "an earlier job's GPU clocks are not back yet: an administrator can run `hpctune restore`"
SHARED_GPUS_HINT = "An administrator can also let a job tune its own GPUs, with gpus_on_shared_nodes"


def trusted_site(partition: str | None = None) -> Site:
    path = config.site_file().resolve()
    if path.exists() and not is_protected(path):
        raise HpctuneError(f"others can alter {path}: give it and its folders to root alone.")
    return read_site(path, partition)


def admit_job(roots: Roots, job_id: str, environ: Mapping[str, str], log: Log) -> None:
    """Call this with the hooks' lock held. The job reads the verdict, if it wants to tune."""
    try:
        neighbours = _other_jobs(roots, job_id, environ)
        _clear_earlier_jobs(roots, neighbours, environ, log)
        grant = _make_grant(roots, trusted_site(), environ, neighbours, log)
    except HpctuneError as error:
        verdict = str(error)
        log(f"no access given: {verdict}")
    else:
        verdict = ""
        log(_describe(grant))
    path = allocation.verdict_path(roots, job_id)
    path.write_text(verdict + "\n")
    path.chmod(0o644)


def _describe(grant: Grant) -> str:
    if grant.gpus:
        right = "tune" if grant.devices else "only measure"
        return f"user {grant.uid} may {right} {grants.describe_gpus(grant)}"
    devices = f" and {len(grant.devices)} device clocks" if grant.devices else ""
    return f"saved {len(grant.values)} values; gave user {grant.uid} {len(grant.files)} files{devices}"


def _make_grant(
    roots: Roots, site: Site, environ: Mapping[str, str], neighbours: set[str], log: Log
) -> Grant:
    """The whole node if the job has it to itself, or else the job's own GPUs. Raises with the reason."""
    if not site.lend_clocks and not site.lend_energy:
        raise HpctuneError(allocation.NO_CLOCKS)
    if site.constraint and not _requires(environ.get("SLURM_JOB_CONSTRAINTS", ""), site.constraint):
        raise HpctuneError(f"tuning is opt-in here: submit the job with --constraint={site.constraint}")
    unsettled = allocation.gpu_grants(roots)
    try:
        _check_holds_node_alone(roots, site, environ, neighbours)
    except HpctuneError as error:
        if not gpu_numbers(environ):
            raise
        if not site.gpus_on_shared_nodes:
            raise HpctuneError(f"{error}. {SHARED_GPUS_HINT}") from error
        if any(_is_in_the_way(grant, environ) for grant in unsettled):
            raise HpctuneError(GPUS_NOT_RESET) from error
        return grants.grant_gpus(roots, site, environ)
    if unsettled:
        raise HpctuneError(GPUS_NOT_RESET)
    return grants.grant_node(roots, site, environ, log)


def _is_in_the_way(grant: Grant, environ: Mapping[str, str]) -> bool:
    """Whether it is for a GPU of the arriving job, or for that job's own try before a requeue."""
    return grant.job_id == environ["SLURM_JOB_ID"] or not gpu_numbers(environ).isdisjoint(grant.gpus)


def _jobs_met(roots: Roots, job_id: str) -> set[str]:
    """The other jobs whose prolog has run here, and whose epilog has not."""
    return {path.name.removeprefix("job-") for path in allocation.hooks_dir(roots).glob("job-*")} - {job_id}


def _other_jobs(roots: Roots, job_id: str, environ: Mapping[str, str]) -> set[str]:
    """Those that have a step here, and those that hold a grant even if they are between steps."""
    met = _jobs_met(roots, job_id)
    running = met & processes.running_jobs() if met else set()
    for grant in allocation.all_grants(roots):
        if grant.job_id in met - running and sharing.is_allocated_here(environ, grant.job_id):
            running.add(grant.job_id)
    return running


def _clear_earlier_jobs(roots: Roots, neighbours: set[str], environ: Mapping[str, str], log: Log) -> None:
    failures = repair(roots)
    if grant := allocation.node_grant(roots):
        log(f"revoking the access that job {grant.job_id} still has")
        job_ended, is_shared = grant.job_id not in neighbours, environ.get("SLURM_JOB_UID") != str(grant.uid)
        failures += grants.revoke(roots, grant, log, job_ended=job_ended, is_shared=is_shared)
    for grant in allocation.gpu_grants(roots):
        if _is_in_the_way(grant, environ):
            grants.revoke_gpus(roots, grant, log, job_ended=grant.job_id not in neighbours)
    left = [grant for grant in allocation.gpu_grants(roots) if not _is_in_the_way(grant, environ)]
    grants.retry_gpu_grants(roots, [grant for grant in left if grant.job_id not in neighbours], log)
    core_memory.settle(roots)
    for failure in failures:
        log(failure)
    if failures:  # Saving now would take the changed values for the node's own.
        raise HpctuneError(
            "an earlier job left this node changed: an administrator must run `hpctune restore`"
        )


def _check_holds_node_alone(
    roots: Roots, site: Site, environ: Mapping[str, str], neighbours: set[str]
) -> None:
    whole = allocation.holds_whole_node(environ, roots, site)
    if whole is None:
        raise HpctuneError(
            "this Slurm does not say whether the job holds the whole node: "
            "an administrator can set exclusive_partitions in the [site] table"
        )
    if not whole:
        raise HpctuneError(allocation.SHARED)
    for other in sorted(_jobs_met(roots, environ["SLURM_JOB_ID"]), key=lambda job: job not in neighbours):
        if other in neighbours or sharing.is_allocated_here(environ, other):
            raise HpctuneError(f"job {other} is on this node too: use a partition with no time-sharing")
        allocation.verdict_path(roots, other).unlink(missing_ok=True)  # It ended with no epilog.
    sharing.check_stays_alone(environ, site)


def _requires(constraints: str, feature: str) -> bool:
    """Whether a constraint such as `[a*2&b]|c` names the feature."""
    return feature in constraints.translate(str.maketrans("&|,*[]()", " " * 8)).split()
