"""Lends a job the clocks of a whole node, or those of its own GPUs, and takes them back."""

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
from hpctune.store.journal import DeviceClock, Loan, Ownership, Saved, boot_id, write_record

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


def lend(roots: Roots, site: Site, job_id: str, leader_job_id: str, uid: int, log: Log) -> Loan:
    found = {}
    if site.lend_clocks:
        found = {axis: find_file_knobs(roots, axis) for axis in AXES if axis != "gpu" or site.set_gpu_clocks}
        core_memory.find_requests(roots, found["core"])
    knobs = [knob for some in found.values() for knob in some if knob.usable]
    values = [saved for knob in knobs for saved in knob.saved()]
    rights = {
        path: stat.S_IRUSR | stat.S_IWUSR
        for knob in knobs
        for path in knob.lent_paths()
        if path.name != "msr" and (site.lend_msr_safe or path.name != "msr_safe")
    }
    readings = [path for knob in knobs for path in knob.hidden_paths] + _counters(roots, site)
    rights |= {
        path: stat.S_IRUSR for path in readings if path.exists() and not path.stat().st_mode & stat.S_IROTH
    }
    paranoid = perf_paranoid_path(roots)
    level = files.optional_number(paranoid) or 0
    opens_perf = site.allow_perf_events and level > OWN_PROCESSES_ONLY
    clocks, unreachable = _device_clocks(roots, site)
    for reason in unreachable.values():
        log(reason)
    withheld = {axis: knob.caveat for axis, some in found.items() for knob in some if not knob.usable}
    loan = Loan(
        boot_id=boot_id(),
        token=os.urandom(8).hex(),
        job_id=job_id,
        leader_job_id=leader_job_id,
        uid=uid,
        partition=config.partition_of(os.environ),
        values=[*values, Saved(str(paranoid), level)] if opens_perf else values,
        devices=clocks,
        files=[_ownership(path) for path in rights],
        withheld=withheld | unreachable,
    )
    return _grant(roots, loan, rights, opens_perf=opens_perf)


def lend_gpus(roots: Roots, site: Site, environ: Mapping[str, str], uid: int) -> Loan:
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
        reasons.append("no right to set the GPUs' clocks: an administrator can lend it with set_gpu_clocks")
    loan = Loan(
        boot_id=boot_id(),
        token=os.urandom(8).hex(),
        job_id=environ["SLURM_JOB_ID"],
        leader_job_id=environ["SLURM_JOB_ID"],
        uid=uid,
        partition=config.partition_of(environ),
        values=[],
        files=[],
        withheld={} if clocks else {"gpu": reasons[-1]},
        devices=clocks,
        gpus=gpus,
        node_share=node_share,
    )
    make_public_dir(allocation.loan_dir(roots, loan))
    return _grant(roots, loan, {}, opens_perf=False)


def _grant(roots: Roots, loan: Loan, rights: dict[Path, int], *, opens_perf: bool) -> Loan:
    """The record comes first, so that a hook which is killed halfway can be undone."""
    _record(roots, loan)
    try:
        for file in loan.files:
            _set_ownership(replace(file, uid=loan.uid, mode=file.mode | rights[Path(file.path)]))
        if opens_perf:
            files.write_number(perf_paranoid_path(roots), OWN_PROCESSES_ONLY)
        if loan.devices:
            from hpctune.privileged import setter

            setter.start(roots, loan)
    except OSError as error:
        take_back(roots, loan, lambda line: None, job_ended=True)
        raise HpctuneError(f"the prolog cannot lend {error.filename} ({files.reason(error)})") from error
    return loan


def _record(roots: Roots, loan: Loan) -> None:
    write_record(allocation.loan_path(roots, loan), loan, 0o644)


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
    from hpctune.hardware.meters import accelerators, hwmon, powercap  # Few sites need these.

    paths = powercap.counter_files(roots) + [
        meter.path for meter in hwmon.find_amd_energy(roots) + accelerators.find_xe(roots) if meter.path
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
    """The owner comes first: until it changes, the borrower can still change the mode."""
    if _ownership(Path(file.path)) != file:
        os.chown(file.path, file.uid, file.gid, follow_symlinks=False)
        os.chmod(file.path, file.mode)


def take_back(roots: Roots, loan: Loan, log: Log, *, job_ended: bool, is_shared: bool = False) -> list[str]:
    """Returns the failures. The loan stays on record until there are none and its job has ended.

    `is_shared` says that another user's job has come to the node.
    """
    with suppress(OSError):  # A full /run must not stop the rest.
        _record(roots, replace(loan, withdrawn=True))
    failures = []
    for file in loan.files:
        try:
            _set_ownership(file)
        except FileNotFoundError:
            pass  # Its driver was unloaded.
        except (OSError, HpctuneError) as error:
            failures.append(f"cannot take back {file.path}: {files.reason(error)}")
    if job_ended or is_shared:
        time.sleep(0 if job_ended else CLOSE_WAIT_S)
        try:
            failures += _end_holders(loan, log)
        except TimeoutError as error:
            failures.append(str(error))
    changed = _restore_changed(roots, loan.values, failures)
    if loan.devices:  # These come last, since a driver may hang.
        from hpctune.privileged import setter

        failures += setter.stop(roots, loan)
    if not loan.gpus:
        log(f"took back {len(loan.files)} files; {changed} of {len(loan.values)} values had changed")
    elif not failures:
        log(f"took back {describe_gpus(loan)}")
    if job_ended and not failures:
        allocation.loan_path(roots, loan).unlink(missing_ok=True)
        if loan.gpus:
            shutil.rmtree(allocation.loan_dir(roots, loan), ignore_errors=True)
    return failures


def take_back_gpus(roots: Roots, loan: Loan, log: Log, *, job_ended: bool) -> None:
    """A failure keeps the loan on record, which holds up only those GPUs."""
    log(f"taking back what job {loan.job_id} still holds")
    for failure in take_back(roots, loan, log, job_ended=job_ended):
        log(failure)


def retry_gpu_loans(roots: Roots, loans: list[Loan], log: Log) -> None:
    """Of jobs that have ended. A driver that hangs must not use up the time of this hook."""
    deadline_s = time.monotonic() + RETRY_LIMIT_S
    for loan in loans:
        if time.monotonic() < deadline_s:
            take_back_gpus(roots, loan, log, job_ended=True)


def left_by_epilogs(roots: Roots) -> list[Loan]:
    """The loans of GPUs that their job's epilog could not settle."""
    loans = allocation.gpu_loans(roots)
    return [loan for loan in loans if not allocation.verdict_path(roots, loan.job_id).exists()]


def describe_gpus(loan: Loan) -> str:
    return ", ".join(f"GPU {number} ({uuid})" for number, uuid in loan.gpus.items())


def recall(roots: Roots, loan: Loan, log: Log) -> list[str]:
    """Takes the loan back from a job that runs on, so that an administrator can set limits that stay."""
    failures = take_back(roots, loan, log, job_ended=False)
    if failures:
        return failures
    time.sleep(CLOSE_WAIT_S)
    try:
        if holders := processes.holders(loan.files, time.monotonic() + SCAN_LIMIT_S):
            log(f"process {holders[0].pid} still has {holders[0].path} open, so the epilog restores again")
            return []
    except TimeoutError as error:
        return [str(error)]
    # The job can write nothing from here on, so any later value is an administrator's.
    _restore_changed(roots, loan.values, failures)
    if not failures:
        _record(roots, replace(loan, withdrawn=True, values=[]))
    return failures


def _end_holders(loan: Loan, log: Log) -> list[str]:
    """An open descriptor outlasts a change of owner. Only the borrower's own processes are killed."""
    start_s = time.monotonic()
    killed: set[processes.Holder] = set()
    while True:
        holders = processes.holders(loan.files, start_s + SCAN_LIMIT_S)
        borrowers = [holder for holder in holders if holder.uid == loan.uid]
        if not borrowers or (killed.issuperset(borrowers) and time.monotonic() > start_s + KILL_WAIT_S):
            break
        for holder in borrowers:
            with suppress(OSError):
                os.kill(holder.pid, signal.SIGKILL)
            if holder not in killed:
                killed.add(holder)
                log(f"killed process {holder.pid}, which still had {holder.path} open")
        time.sleep(0.005)
    # Another user's process is there by right if the file's group may use it.
    for_groups = {file.path for file in loan.files if file.gid and file.mode & 0o060}
    return [
        f"process {holder.pid} of user {holder.uid} still has {holder.path} open"
        for holder in holders
        if holder.uid == loan.uid or holder.path not in for_groups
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
        # A CPU may stay offline for good, and must not keep the others from being lent.
        if offline := list(filter(restore.is_offline, refused)):
            core_memory.defer_restore(roots, offline)
        failures += (line for saved, line in refused.items() if saved not in offline)
    return len(changed)


def _is_behind_a_cap(minimum: Saved, restored: set[Saved]) -> bool:
    if not minimum.path.endswith(cpufreq.MIN_FILE):
        return False
    maximum = Path(minimum.path).with_name(cpufreq.MAX_FILE)
    return files.optional_number(maximum) == minimum.value and any(s.path == str(maximum) for s in restored)
