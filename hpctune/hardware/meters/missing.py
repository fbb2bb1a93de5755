"""The parts of a node that its total leaves out: which, why, and what they may draw.

Every part that is present is either counted or listed here. Runs, the ledger and the doctor share this list.
"""

import os
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

from hpctune.config.site import read_site
from hpctune.hardware import allocation, files, topology
from hpctune.hardware.meters import nvml, pci
from hpctune.hardware.meters.choice import Choice
from hpctune.hardware.meters.meter import Meter, Scope
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError

# Guesses for what the total leaves out. They lean high: too low a guess would reward slowing the job.
BOARD_W = 30.0  # This covers the chipset, the network and the disks.
PER_PACKAGE_W = 40.0  # This is a package's share of the fans and of conversion losses.
GUESS_W = {Scope.MODULE: 700.0, Scope.PACKAGE: 200.0, Scope.DRAM: 20.0, Scope.GPU: 300.0}
IDLE_GPU_W = 50.0


class Missing(NamedTuple):
    cause: str
    fix: str
    watts: float
    is_the_jobs: bool = True  # False for GPUs that the job cannot use


class NodeParts(NamedTuple):
    """What a node has, whether or not it is metered."""

    packages: int
    nvidia_gpus: int
    other_gpus: list[str]  # PCI addresses


def find_parts(roots: Roots) -> NodeParts:
    vendors = pci.gpu_vendors(roots)
    others = [address for address, vendor in vendors.items() if vendor != pci.NVIDIA]
    # A container may hide the PCI bus, and the device files are only made when the driver is first used.
    nvidia_gpus = max(len(vendors) - len(others), len(topology.numbered(roots.dev, "nvidia")))
    return NodeParts(max(len(topology.cpus_by_package(roots)), 1), nvidia_gpus, others)


def find_missing(roots: Roots, parts: NodeParts, choice: Choice) -> list[Missing]:
    if choice.is_whole_node:
        return []
    unreadable = _unreadable_parts(choice)
    missing = [
        Missing(
            f"cannot read {meter.path or meter.name} ({files.reason(error)})",
            _advice(roots, meter, error),
            GUESS_W.get(meter.scope, 0.0),
        )
        for meter, error in unreadable.items()
    ]
    known = [*choice.total, *unreadable]
    packages = parts.packages - _packages_with(known, Scope.PACKAGE)
    if choice.total and packages > 0:
        cause = f"there is no meter for {packages} of {parts.packages} CPU packages"
        fix = "on Intel and AMD, an administrator can load the driver with `modprobe intel_rapl_msr`"
        missing.append(Missing(cause, fix, packages * GUESS_W[Scope.PACKAGE]))
    addresses = {address for meter in known for address in meter.pci_addresses}
    if gpus := [address for address in parts.other_gpus if address not in addresses]:
        cause = f"there is no meter for the GPU at {', '.join(gpus)}"
        fix = "give the power of all that is not metered with --power-offset"
        missing.append(Missing(cause, fix, len(gpus) * GUESS_W[Scope.GPU]))
    has_grace_modules = any(meter.scope is Scope.MODULE and not meter.pci_addresses for meter in choice.total)
    metered = sum(meter.source == nvml.SOURCE for meter in known)
    if parts.nvidia_gpus > metered and not has_grace_modules:
        missing.append(_nvidia_gpus(roots, parts.nvidia_gpus, metered, choice.nvml_error))
    return missing


def find_missing_own_gpus(roots: Roots, count: int, choice: Choice) -> list[Missing]:
    """On a shared node, only the job's own GPUs can be missing."""
    if count <= len(choice.total):
        return []
    return [_nvidia_gpus(roots, count, len(choice.total), choice.nvml_error)]


def estimate_host_w(parts: NodeParts) -> float:
    """All of a busy node but its GPUs."""
    return BOARD_W + parts.packages * (PER_PACKAGE_W + GUESS_W[Scope.PACKAGE] + GUESS_W[Scope.DRAM])


def one_for_each_fix(missing: list[Missing]) -> list[Missing]:
    """Many parts have one cause, such as all of RAPL's counters."""
    first: dict[str, Missing] = {}
    for part in missing:
        first.setdefault(part.fix, part)
    return list(first.values())


def estimate_offset_w(parts: NodeParts, choice: Choice, missing: list[Missing]) -> float:
    known = [*choice.total, *_unreadable_parts(choice)]
    packages = max(parts.packages, _packages_with(known, Scope.PACKAGE))
    if not choice.total:
        return BOARD_W + packages * (PER_PACKAGE_W + GUESS_W[Scope.DRAM])
    dram_w = (packages - _packages_with(known, Scope.DRAM)) * GUESS_W[Scope.DRAM]
    return BOARD_W + packages * PER_PACKAGE_W + dram_w + sum(part.watts for part in missing)


def _advice(roots: Roots, meter: Meter, error: OSError) -> str:
    if meter.fix:
        return meter.fix
    if isinstance(error, PermissionError):
        return _access_advice(roots)
    return "see `hpctune doctor` and the kernel's log on that node"


def _access_advice(roots: Roots) -> str:
    """Why the counters are closed to this process. Opening them to all would open a side channel."""
    if fault := allocation.site_fault(roots):
        return fault
    with suppress(HpctuneError):
        if read_site().lend_energy:
            if not allocation.hooks_dir(roots).exists():
                return "lend_energy is set, but the prolog has not run here: see `hpctune doctor`"
            job_id = os.environ.get("SLURM_JOB_ID")
            return allocation.prolog_verdict(roots, job_id) if job_id else "only a Slurm job may read it"
    return "an administrator can install the Slurm hooks, and set lend_energy in the [site] table"


def _unreadable_parts(choice: Choice) -> dict[Meter, OSError]:
    """The meters that would add to the total if they could be read."""

    def would_add(meter: Meter) -> bool:
        if not choice.total or meter.pci_addresses:
            return True
        if Scope.MODULE in choice.scopes:
            return meter.scope is Scope.MODULE
        return meter.scope in (Scope.PACKAGE, Scope.DRAM, Scope.GPU)

    return {meter: error for meter, error in choice.unreadable.items() if would_add(meter)}


def _packages_with(meters: list[Meter], scope: Scope) -> int:
    """How many packages have a meter of that scope. A module holds a package and its memory."""
    return len({meter.name.split("-")[1] for meter in meters if meter.scope in (scope, Scope.MODULE)})


def _nvidia_gpus(roots: Roots, present: int, metered: int, nvml_error: OSError | None) -> Missing:
    count = present - metered
    cause = f"{count} of {present} GPUs are not metered"
    # Under ConstrainDevices a task can list all the node's GPUs, and use only its own. They are not opened
    # to find out, since that takes seconds where persistence mode is off.
    usable = sum(os.access(device, os.R_OK) for device in topology.numbered(roots.dev, "nvidia").values())
    if usable > metered and not find_spec("pynvml"):
        fix = "install hpctune with its extra, as `hpctune[gpu]`"
    elif usable > metered:
        fix = files.reason(nvml_error) if nvml_error else f"NVML does not list them, so {nvml.FIX}"
    elif not usable and not _job_gpus():
        fix = "this job may use none of them, so they are taken to be idle"
        return Missing(cause, fix, count * IDLE_GPU_W, is_the_jobs=False)
    else:
        fix = "Slurm binds each task to its own, so ask for them with --gpus-per-node and --gpu-bind=none"
    busy = min(count, max(_job_gpus() or present, usable, metered) - metered)
    return Missing(cause, fix, busy * GUESS_W[Scope.GPU] + (count - busy) * IDLE_GPU_W, is_the_jobs=busy > 0)


def _job_gpus() -> int:
    """How many Slurm has given to this step on this node."""
    listed = os.environ.get("SLURM_STEP_GPUS", "")
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return max(len(topology.parse_cpus(listed)), int(count) if count.isdecimal() else 0)
