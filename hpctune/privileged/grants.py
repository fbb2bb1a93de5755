"""Grants a job access to the clocks of a whole node, or to those of its own GPUs, and revokes it."""

import os
import shutil
import signal
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hpctune import config
from hpctune.config.site import Site
from hpctune.hardware import allocation, files
from hpctune.hardware.knobs import AXES, cpufreq, find_file_knobs, has_devices
from hpctune.hardware.recovery import restore
from hpctune.hardware.roots import Roots, make_public_dir
from hpctune.model.errors import HpctuneError
from hpctune.privileged import core_memory, processes
from hpctune.store.journal import DeviceClock, Grant, Ownership, Saved, boot_id, write_record

Log = Callable[[str], None]

OWN_PROCESSES_ONLY = 2  # At this perf_event_paranoid, users may sample their own programs.
KILL_WAIT_S = 2.0
RETRY_LIMIT_S = 2.0
SCAN_LIMIT_S = 10.0
CLOSE_WAIT_S = 0.2  # A running job may have a file open for a single read or write.
LAST_WRITE_S = 0.02  # A limit that was written at the job's very end takes this long to show.


def perf_paranoid_path(roots: Roots) -> Path:
    """/proc lies beside /sys, so a stand-in for /sys never leads to the real setting."""
    return roots.sysfs.parent / "proc/sys/kernel/perf_event_paranoid"


def grant_node(roots: Roots, site: Site, environ: Mapping[str, str], log: Log) -> Grant:
    """For a job that holds the whole node."""
    grant = _empty_grant(environ)
    found = {}
    if site.lend_clocks:
        found = {axis: find_file_knobs(roots, axis) for axis in AXES if axis != "gpu" or site.set_gpu_clocks}
        core_memory.find_requests(roots, found["core"])
    limits = [limit for some in found.values() for limit in some if limit.usable]
    values = [saved for limit in limits for saved in limit.saved()]
    rights = {
        path: stat.S_IRUSR | stat.S_IWUSR
        for limit in limits
        for path in limit.granted_paths()
        if path.name != "msr" and (site.lend_msr_safe or path.name != "msr_safe")
    }
    readings = [path for limit in limits for path in limit.hidden_paths] + _counters(roots, site)
    rights |= {
        path: stat.S_IRUSR for path in readings if path.exists() and not path.stat().st_mode & stat.S_IROTH
    }
    paranoid = perf_paranoid_path(roots)
    level = files.optional_number(paranoid) or 0
    opens_perf = site.allow_perf_events and level > OWN_PROCESSES_ONLY
    clocks, unreachable = _device_clocks(roots, site)
    for reason in unreachable.values():
        log(reason)
    withheld = {axis: limit.caveat for axis, some in found.items() for limit in some if not limit.usable}
    grant = replace(
        grant,
        values=[*values, Saved(str(paranoid), level)] if opens_perf else values,
        devices=clocks,
        files=[_ownership(path) for path in rights],
        withheld=withheld | unreachable,
    )
    return _hand_over(roots, grant, rights, opens_perf=opens_perf)


def grant_gpus(roots: Roots, site: Site, environ: Mapping[str, str]) -> Grant:
    """For a job on a shared node. It gets no file, and a setter that knows of its own GPUs only."""
    from hpctune.hardware import devices
    from hpctune.privileged.job_gpus import find_own_gpus

    gpus, node_share = find_own_gpus(roots, environ)
    reasons = ["the job's GPUs offer no clock to set, or another user has a process on them"]
    if not site.lend_clocks:
        clocks = []
        reasons.append(allocation.NO_CLOCKS)
    elif site.set_gpu_clocks:
        clocks = [c for c in devices.find(roots, site, "gpu", reasons.append) if c.name in gpus.values()]
    else:
        clocks = []
        reasons.append("no right to set the GPUs' clocks: an administrator can allow it with set_gpu_clocks")
    grant = replace(
        _empty_grant(environ),
        withheld={} if clocks else {"gpu": reasons[-1]},
        devices=clocks,
        gpus=gpus,
        node_share=node_share,
    )
    make_public_dir(allocation.grant_dir(roots, grant))
    return _hand_over(roots, grant, {}, opens_perf=False)


def _empty_grant(environ: Mapping[str, str]) -> Grant:
    job_id, uid = environ["SLURM_JOB_ID"], environ.get("SLURM_JOB_UID", "")
    if not uid.isdecimal():
        raise HpctuneError("Slurm gave the prolog no SLURM_JOB_UID: name it in `Prolog=` in slurm.conf")
    return Grant(
        boot_id=boot_id(),
        token=os.urandom(8).hex(),
        job_id=job_id,
        leader_job_id=environ.get("SLURM_HET_JOB_ID", job_id),
        uid=int(uid),
        partition=config.partition_of(environ),
        values=[],
        files=[],
    )


def _hand_over(roots: Roots, grant: Grant, rights: dict[Path, int], *, opens_perf: bool) -> Grant:
    """The record comes first, so that a hook which is killed halfway can be undone."""
    _record(roots, grant)
    try:
        for file in grant.files:
            _set_ownership(replace(file, uid=grant.uid, mode=file.mode | rights[Path(file.path)]))
        if opens_perf:
            files.write_number(perf_paranoid_path(roots), OWN_PROCESSES_ONLY)
        if grant.devices:
            from hpctune.privileged import setter

            setter.start(roots, grant)
    except OSError as error:
        revoke(roots, grant, lambda line: None, job_ended=True)
        raise HpctuneError(
            f"the prolog cannot give the job {error.filename} ({files.reason(error)})"
        ) from error
    return grant


def _record(roots: Roots, grant: Grant) -> None:
    write_record(allocation.grant_path(roots, grant), grant, 0o644)


def _device_clocks(roots: Roots, site: Site) -> tuple[list[DeviceClock], dict[str, str]]:
    """The clocks that the root setter can move, and by axis why a driver did not answer."""
    if not site.lend_clocks:
        return [], dict.fromkeys(AXES, allocation.NO_CLOCKS)
    wanted = {"gpu": site.set_gpu_clocks, "core": site.set_boost_limit, "uncore": site.fabric_own is not None}
    if not (axes := [axis for axis in wanted if wanted[axis] and has_devices(roots, axis)]):
        return [], {}
    from hpctune.hardware import devices

    clocks, reasons = [], dict[str, str]()
    for axis in axes:
        clocks += devices.find(roots, site, axis, partial(reasons.__setitem__, axis))
    return clocks, reasons


def _counters(roots: Roots, site: Site) -> list[Path]:
    if not site.lend_energy:
        return []
    from hpctune.hardware.meters import hwmon, intel_gpus, powercap  # Few sites need these.

    paths = powercap.counter_files(roots) + [
        meter.path for meter in hwmon.find_amd_energy(roots) + intel_gpus.find(roots) if meter.path
    ]
    return [path.resolve() for path in paths]


def _ownership(path: Path) -> Ownership:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        raise HpctuneError(
            f"{path} is a link, which the kernel's own file never is: check HPCTUNE_SYSFS_ROOT"
        )
    return Ownership(str(path), status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))


def _set_ownership(file: Ownership) -> None:
    """The owner comes first: until it changes, the job's user can still change the mode."""
    if _ownership(Path(file.path)) != file:
        os.chown(file.path, file.uid, file.gid, follow_symlinks=False)
        os.chmod(file.path, file.mode)


def revoke(roots: Roots, grant: Grant, log: Log, *, job_ended: bool, is_shared: bool = False) -> list[str]:
    """Returns the failures. The grant stays on record until there are none and its job has ended.

    `is_shared` says that another user's job has come to the node.
    """
    with suppress(OSError):  # A full /run must not stop the rest.
        _record(roots, replace(grant, withdrawn=True))
    failures = []
    for file in grant.files:
        try:
            _set_ownership(file)
        except FileNotFoundError:
            pass  # Its driver was unloaded.
        except (OSError, HpctuneError) as error:
            failures.append(f"cannot restore the owner of {file.path}: {files.reason(error)}")
    if job_ended or is_shared:
        if not job_ended:
            time.sleep(CLOSE_WAIT_S)
        try:
            failures += _end_holders(grant, log)
        except TimeoutError as error:
            failures.append(str(error))
    changed = _restore_changed(roots, grant.values, failures)
    if grant.devices:  # These come last, since a driver may hang.
        from hpctune.privileged import setter

        failures += setter.stop(roots, grant)
    if not grant.gpus:
        log(
            f"revoked access to {len(grant.files)} files; {changed} of {len(grant.values)} values had changed"
        )
    elif not failures:
        log(f"revoked access to {describe_gpus(grant)}")
    if job_ended and not failures:
        allocation.grant_path(roots, grant).unlink(missing_ok=True)
        if grant.gpus:
            shutil.rmtree(allocation.grant_dir(roots, grant), ignore_errors=True)
    return failures


def revoke_gpus(roots: Roots, grant: Grant, log: Log, *, job_ended: bool) -> None:
    """A failure keeps the grant on record, which holds up only those GPUs."""
    log(f"revoking the access that job {grant.job_id} still has")
    for failure in revoke(roots, grant, log, job_ended=job_ended):
        log(failure)


def retry_gpu_grants(roots: Roots, ended: list[Grant], log: Log) -> None:
    """Tries again for jobs that have ended. A driver that hangs must not use up the time of this hook."""
    deadline_s = time.monotonic() + RETRY_LIMIT_S
    for grant in ended:
        if time.monotonic() < deadline_s:
            revoke_gpus(roots, grant, log, job_ended=True)


def left_by_epilogs(roots: Roots) -> list[Grant]:
    """The grants of GPUs that their job's epilog could not settle."""
    return [
        grant
        for grant in allocation.gpu_grants(roots)
        if not allocation.verdict_path(roots, grant.job_id).exists()
    ]


def describe_gpus(grant: Grant) -> str:
    return ", ".join(f"GPU {number} ({uuid})" for number, uuid in grant.gpus.items())


def recall(roots: Roots, grant: Grant, log: Log) -> list[str]:
    """Revokes the grant of a job that runs on, so that an administrator can set limits that stay."""
    failures = revoke(roots, grant, log, job_ended=False)
    if failures:
        return failures
    time.sleep(CLOSE_WAIT_S)
    try:
        if holders := processes.holders(grant.files, time.monotonic() + SCAN_LIMIT_S):
            log(f"process {holders[0].pid} still has {holders[0].path} open, so the epilog restores again")
            return []
    except TimeoutError as error:
        return [str(error)]
    # The job can write nothing from here on, so any later value is an administrator's.
    _restore_changed(roots, grant.values, failures)
    if not failures:
        _record(roots, replace(grant, withdrawn=True, values=[]))
    return failures


def _end_holders(grant: Grant, log: Log) -> list[str]:
    """An open descriptor outlasts a change of owner. Only the processes of the job's user are killed."""
    start_s = time.monotonic()
    killed: set[processes.Holder] = set()
    while True:
        holders = processes.holders(grant.files, start_s + SCAN_LIMIT_S)
        users_own = [holder for holder in holders if holder.uid == grant.uid]
        if not users_own or (killed.issuperset(users_own) and time.monotonic() > start_s + KILL_WAIT_S):
            break
        for holder in users_own:
            with suppress(OSError):
                os.kill(holder.pid, signal.SIGKILL)
            if holder not in killed:
                killed.add(holder)
                log(f"killed process {holder.pid}, which still had {holder.path} open")
        time.sleep(0.005)
    # Another user's process is there by right if the file's group may use it.
    for_groups = {file.path for file in grant.files if file.gid and file.mode & 0o060}
    return [
        f"process {holder.pid} of user {holder.uid} still has {holder.path} open"
        for holder in holders
        if holder.uid == grant.uid or holder.path not in for_groups
    ]


def _restore_changed(roots: Roots, values: list[Saved], failures: list[str]) -> int:
    """Writes only what differs. Where a cap is the cause, that is the request which the file has already.

    It looks twice: a raised minimum hides behind a lowered maximum until that is back.
    Behind a cap it stays hidden, and counts as changed.
    """
    changed: set[Saved] = set()
    for _ in range(2):
        time.sleep(LAST_WRITE_S)
        found = [
            saved
            for saved in values
            if saved not in changed
            and os.path.exists(saved.path)
            and (restore.differs(saved) or _is_behind_a_cap(saved, changed))
        ]
        changed.update(found)
        refused = restore.restore_values(found)
        # A CPU may stay offline for good, and must not keep the others from being tuned.
        if offline := list(filter(restore.is_offline, refused)):
            core_memory.defer_restore(roots, offline)
        failures += (line for saved, line in refused.items() if saved not in offline)
    return len(changed)


def _is_behind_a_cap(minimum: Saved, restored: set[Saved]) -> bool:
    if not minimum.path.endswith(cpufreq.MIN_FILE):
        return False
    maximum = Path(minimum.path).with_name(cpufreq.MAX_FILE)
    return files.optional_number(maximum) == minimum.value and any(s.path == str(maximum) for s in restored)
