"""The doctor's look at the sampler, the site's file, the hooks, and what dead jobs left."""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpctune import config
from hpctune.config import run_options
from hpctune.config.site import Site, read_all_sites, read_site
from hpctune.doctor.check import Check
from hpctune.hardware import allocation, topology
from hpctune.hardware.knobs import AXES, find_knobs, has_devices
from hpctune.hardware.locks import locked
from hpctune.hardware.recovery import restore
from hpctune.hardware.roots import Roots, is_protected, user_dir
from hpctune.model.errors import HpctuneError
from hpctune.privileged import leftovers, processes
from hpctune.sampling.choose import open_sampler
from hpctune.slurm.configuration import find_configuration, node_name, read_configuration
from hpctune.slurm.queries import ask
from hpctune.store.journal import Journal, read_record

SHIPPED = Path(sys.prefix, "share/hpctune/slurm")
ALLOW_PERF = (
    "As root: sysctl kernel.perf_event_paranoid=2. Or set allow_perf_events = true in the [site] table."
)


def check_sampler() -> Iterator[Check]:
    """Only trying tells: distributions patch the kernel's rules, and containers add their own."""
    try:
        slots = _try_perf_events()
    except (HpctuneError, OSError) as error:
        summary = (
            f"Only Python programs and programs with marks can be tuned, since {str(error).split(':')[0]}."
        )
        yield Check("sampler", "warning", summary, ALLOW_PERF)
    else:
        yield Check("sampler", "ok", f"Perf events, with {slots} hardware breakpoints to count work.")


def _try_perf_events() -> int:
    with subprocess.Popen(["/bin/sh", "-c", "read line"], stdin=subprocess.PIPE) as child:
        try:
            sampler = open_sampler("perf", child.pid, 10.0, None)
            sampler.close()
            return sampler.probe_slots
        finally:
            child.kill()


def check_site() -> Iterator[Check]:
    path = config.site_file()
    try:
        partitions = read_all_sites()
        site = partitions.pop("")
        named = set(partitions)
        for file in (path, config.user_file()):
            for name in ("", *config.read_table(file, "run").partitions):
                run_options.check_file(file, name)
                named.add(name)
    except HpctuneError as error:
        yield Check(
            "site", "problem", f"Jobs are not tuned: {error}", f"Compare it with {SHIPPED}/config.toml."
        )
        return
    changed = _differences(site, Site())
    yield Check("site", "ok", f"{path}: {changed}." if changed else "The defaults hold.")
    for name, own in partitions.items():
        yield Check("site", "ok", f"Partition {name}: {_differences(own, site) or 'no difference'}.")
    yield from _check_partition_names(named - {""})
    if site.ledger and not (
        os.path.isdir(site.ledger) and is_protected(Path(site.ledger).resolve(), owners=(0,))
    ):
        fix = (
            f"As root: install -d -m 755 {site.ledger}. No other user may be able to alter a folder above it."
        )
        yield Check("site", "problem", f"The ledger {site.ledger} is not a folder of root's alone.", fix)
    if path == config.SITE_FILE and path.exists() and not is_protected(path.resolve()):
        fix = f"As root: chown root {path} {path.parent}; chmod go-w {path} {path.parent}"
        yield Check("site", "problem", f"Others can alter {path}, so the prolog gives jobs no rights.", fix)


def _differences(site: Site, base: Site) -> str:
    names = [name for name in site.__struct_fields__ if getattr(site, name) != getattr(base, name)]
    # JSON spells these values as TOML does, but for infinity.
    return ", ".join(
        f"{name} = {json.dumps(getattr(site, name)).replace('Infinity', 'inf')}" for name in names
    )


def _check_partition_names(names: set[str]) -> Iterator[Check]:
    if names and (known := (ask(os.environ, "sinfo", "-a", "-h", "-o", "%R") or "").split()):
        for name in sorted(names.difference(known)):
            summary = f"Slurm has no partition called {name}, so its table has no effect."
            yield Check("site", "warning", summary, f"Spell it as Slurm does: {', '.join(known)}.")


def check_hooks(roots: Roots) -> Iterator[Check]:
    conf, text = find_configuration(os.environ), read_configuration(os.environ)
    has_run = allocation.hooks_dir(roots).exists()
    if not os.access(conf, os.R_OK) and not has_run:
        if shutil.which("slurmd"):
            yield Check("hooks", "warning", "No slurm.conf was found.", "Set SLURM_CONF to its path.")
        else:
            yield Check("hooks", "ok", "This is no Slurm node, so it needs none.")
        return
    yield from _check_cpu_count(roots)
    missing = [hook for hook in ("Prolog", "Epilog") if not _calls_hpctune(text, hook)]
    fix = f"Add {' and '.join(f'{hook}={SHIPPED}/{hook.lower()}.sh' for hook in missing)} to slurm.conf."
    if len(missing) == 1:
        yield Check("hooks", "problem", f"{conf} names no {missing[0]} that calls hpctune.", fix)
    elif missing and not has_run:
        yield Check("hooks", "warning", f"{conf} does not name them, so no job may set the clocks.", fix)
        return
    else:
        yield Check(
            "hooks", "ok", "The prolog has run here." if has_run else "Installed; no job has come yet."
        )
    if not missing and not re.search(
        r"(?im)^\s*PrologFlags\s*=.*(alloc|contain|x11|nohold|runinjob|forcerequeue)", text
    ):
        summary = "The prolog does not run on nodes that mpirun reaches by ssh."
        yield Check("hooks", "warning", summary, "Add PrologFlags=Alloc to slurm.conf.")
    for path in (
        allocation.hooks_dir(roots),
        Path(__file__).resolve().parents[1],
        Path(sys.executable).resolve(),
    ):
        if path.exists() and not is_protected(path, owners=(0,)):
            summary = f"Root relies on {path}, but another user can alter it or a folder above it."
            yield Check("hooks", "problem", summary, "Give it and its parents to root, and chmod go-w them.")


def _check_cpu_count(roots: Roots) -> Iterator[Check]:
    """Before Slurm 23.02, only its count of CPUs tells that a job holds the whole node."""
    try:
        site = read_site(config.site_file())
    except HpctuneError:  # `check_site` reports it.
        return
    answer = ask(os.environ, "scontrol", "show", "node", node_name(os.environ)) or ""
    node = dict(re.findall(r"(\w+)=(\S+)", answer))
    # The effective count leaves out the cores that are kept for the system.
    counted = node.get("CPUEfctv") or node.get("CPUTot", "")
    needed = site.node_cpus or len(topology.online_cpus(roots))
    is_old = node.get("Version", "") < "23.02"
    is_exempt = set(node.get("Partitions", "").split(",")) <= set(site.exclusive_partitions)
    if counted.isdecimal() and int(counted) < needed and is_old and not is_exempt:
        summary = (
            f"Slurm gives a job at most {counted} CPUs here, but hpctune takes {needed} for the whole node, "
            "so even a job with --exclusive is not tuned."
        )
        yield Check("hooks", "problem", summary, f"Set node_cpus = {counted} in the [site] table.")


def check_shared_gpus(roots: Roots) -> Iterator[Check]:
    """Only outside a job, since inside one a cgroup may hide the other jobs' GPUs."""
    try:
        is_wanted = any(site.gpus_on_shared_nodes for site in read_all_sites().values())
    except HpctuneError:  # `check_site` reports it.
        return
    if not is_wanted or "SLURM_JOB_ID" in os.environ or not has_devices(roots, "gpu"):
        return
    from hpctune.privileged.job_gpus import node_gpus

    try:
        count, _ = node_gpus(roots, os.environ)
    except HpctuneError as error:
        yield Check.from_line("gpu", "problem", f"jobs that share this node are not tuned: {error}")
    else:
        yield Check("gpu", "ok", f"Slurm and NVML agree on the {count} GPUs, so jobs can share the node.")


def check_journal(roots: Roots) -> Iterator[Check]:
    """With no hooks, only the user's own journal can undo a run that was killed."""
    if allocation.hooks_dir(roots).exists() or not any(
        knob.is_writable() for axis in AXES for knob in find_knobs(roots, axis)
    ):
        return
    fix = "Install the Slurm hooks. Or set HPCTUNE_RUN_DIR to a node-local folder that outlasts jobs."
    try:
        folder = user_dir(roots)
    except HpctuneError:
        yield Check("journal", "problem", "There is no place for a journal, so nothing is tuned.", fix)
        return
    if folder.is_relative_to("/dev/shm") or _is_the_jobs_own(folder):
        summary = f"{folder} may be wiped when a job ends, and the node then stays slow after a SIGKILL."
        yield Check("journal", "problem", summary, fix)


def _is_the_jobs_own(folder: Path) -> bool:
    """Slurm's job containers mount a folder named after the job over those that they make private."""
    job_id = os.environ.get("SLURM_JOB_ID")
    mounts = (
        line.split()[3:5] for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    )
    return any(
        folder.is_relative_to(point) and {job_id, f".{job_id}"} & set(source.split("/"))
        for source, point in mounts
    )


def _calls_hpctune(slurm_conf: str, hook: str) -> bool:
    for pattern in re.findall(rf'(?im)^\s*{hook}\s*=\s*"?([^\s"]+)', slurm_conf):
        for script in glob.glob(pattern):
            with suppress(OSError):
                if b"hpctune" in os.fsencode(script) + Path(script).read_bytes():
                    return True
    return False


def check_leftovers(roots: Roots) -> Iterator[Check]:
    try:
        yield from list(_leftovers(roots)) or [Check("leftovers", "ok", "None from dead jobs.")]
    except HpctuneError as error:
        yield Check.from_line("leftovers", "problem", str(error))


def _leftovers(roots: Roots) -> Iterator[Check]:
    for path in restore.own_journals(roots):
        with (
            locked(restore.turn_lock(path), restore.TURN_WAIT_S),
            locked(restore.owner_lock(path)) as dead,
        ):
            journal = read_record(path, Journal)
        if journal and not dead:
            yield Check("leftovers", "ok", f"Process {journal.pid} is tuning this node now.")
        elif journal and not restore.is_void(roots, journal):
            changed = sum(map(restore.differs, journal.values))
            summary = f"A run that died left {changed} of {len(journal.values)} values changed."
            yield Check("leftovers", "problem" if changed else "warning", summary, "hpctune restore")
    for grant in allocation.all_grants(roots):
        clocks = "its own GPUs' clocks" if grant.gpus else "the node's clocks"
        if grant.job_id in processes.running_jobs():
            yield Check("leftovers", "ok", f"Job {grant.job_id} still runs, and may set {clocks}.")
        else:
            summary = f"No step of job {grant.job_id} runs, but the node has not been restored after it."
            yield Check("leftovers", "problem", summary, "If the job has ended, as root: hpctune restore")
    # Where there are hooks, a killed job's journal is void: the epilog restored from root's own copy.
    if not allocation.hooks_dir(roots).exists():
        for uid in leftovers.other_users_with_journals(roots):
            yield Check("leftovers", "warning", f"User {uid} has a journal here.", "As root: hpctune restore")
