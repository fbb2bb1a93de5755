"""The doctor's look at meters and knobs."""

import os
import shutil
import time
from collections.abc import Iterator

from hpctune.config.site import read_all_sites
from hpctune.doctor.check import Check, Status, sentence
from hpctune.hardware import allocation, files, topology
from hpctune.hardware.knobs import axis_mhz, cpufreq
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.meters import Meters, nvml
from hpctune.hardware.meters.meter import Scope
from hpctune.hardware.meters.missing import one_for_each_fix
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError

WATCH_S = 0.35  # The slowest counters take this long to move.
COARSE_STEPS = 4
INSTALL_HOOKS = (
    "Install the Slurm hooks, and submit the job with --exclusive. "
    "Until then, `hpctune run --policy per-step -- srun ...` needs no rights."
)


def check_meters(roots: Roots, meters: Meters) -> Iterator[Check]:
    choice, missing = meters.choice, meters.missing
    if choice.total:
        yield from _check_readings(meters)
    elif not missing:
        yield Check(
            "meters",
            "problem",
            "No power meter was found, so energy cannot be measured. That is normal in a virtual machine.",
            "As root: modprobe intel_rapl_msr (Intel and AMD) or modprobe acpi_power_meter (Grace).",
        )
    # A meter on the GPUs alone is of no use to a job that may set only the processors' clocks.
    can_tune = meters.sees("cpu") or (meters.sees("device") and _jobs_may_set_gpus(roots))
    status: Status = "warning" if can_tune else "problem"
    for part in one_for_each_fix(missing):
        yield Check("meters", status, sentence(part.cause), sentence(part.fix))
    for meter, error in choice.unreadable.items():
        if meter.scope is Scope.PLATFORM and choice.total:
            fix = (
                "It only refines the power offset. Run `hpctune doctor --probe` as root, "
                "and make the offset that it measures the site's power_offset."
            )
            summary = f"Cannot read {meter.name}, {meter.source}: {files.reason(error)}."
            yield Check("meters", "warning", summary, fix)
    if any(meter.restarts for meter in choice.meters):
        summary = "Persistence mode is off, so NVML is slow to start and the ledger cannot count the GPUs."
        yield Check("meters", "warning", summary, sentence(nvml.PERSISTENCE_FIX))
    if (roots.dev / "ipmi0").exists() and not shutil.which("ipmitool"):
        yield Check("meters", "warning", "IPMI could measure the whole node.", "Install ipmitool.")


def _check_readings(meters: Meters) -> Iterator[Check]:
    total = [domain for domain in meters.domains if domain.in_total]
    meters.sample(time.monotonic())
    time.sleep(WATCH_S)
    watts = dict(meters.sample(time.monotonic()))
    if silent := [domain.name for domain in total if watts[domain.name] is None]:
        total = [domain for domain in total if domain.name not in silent]
        summary = f"No plausible reading from {', '.join(silent)}."
        fix = "Turn on power reporting in the firmware's set-up. A hypervisor may also withhold it."
        if not total:
            yield Check("meters", "problem", summary, fix)
            return
        yield Check("meters", "warning", f"{summary} Energy will be partial.", fix)
    sources = ", ".join(dict.fromkeys(domain.source for domain in total))
    summary = (
        f"{sum(watts[domain.name] or 0 for domain in total):.0f} W now, from "
        f"{' + '.join(domain.name for domain in total)} by {sources}."
    )
    if apart := [domain.name for domain in meters.domains if not domain.in_total]:
        summary += f" Logged apart: {', '.join(apart)}."
    if offset_w := meters.power_offset()[0]:
        summary += f" The rest of the node is estimated at {offset_w:.0f} W."
    yield Check("meters", "ok", summary)


def check_axes(roots: Roots, knobs: dict[str, list[Knob]]) -> Iterator[Check]:
    """An axis with no advice of its own is listed if the node has it."""
    for axis, some in knobs.items():
        if check := {"core": _check_cores, "uncore": _check_uncore}.get(axis):
            yield from check(roots, some)
        elif some:
            extent = _counted(some, "GPU" if axis == "gpu" else "clock")
            yield from _check_knobs(roots, axis, some, extent, "")


def _counted(knobs: list[Knob], noun: str) -> str:
    return f"1 {noun}" if len(knobs) == 1 else f"{len(knobs)} {noun}s"


def _check_cores(roots: Roots, knobs: list[Knob]) -> Iterator[Check]:
    if not knobs:
        yield Check(
            "core",
            "problem",
            "No cpufreq policy, so core frequency cannot be tuned. That is normal in a virtual machine.",
            "In the firmware's set-up, give the operating system control of P-states. Then, as root: "
            "modprobe acpi-cpufreq (x86) or modprobe cppc_cpufreq (Arm).",
        )
        return
    top = " (the top stands for turbo)" if any(map(cpufreq.stands_for_turbo, knobs)) else ""
    if cpufreq.is_turbo_off(roots):
        top += ", with turbo off"
    yield from _check_knobs(roots, "core", knobs, f"{sum(len(knob.cpus) for knob in knobs)} CPUs", top)
    if len(axis_mhz(knobs)) <= COARSE_STEPS and (roots.dev / "hsmp").exists():
        fix = "Set set_boost_limit = true in the [site] table, for steps of 100 MHz through HSMP."
        yield Check("core", "warning", "So few steps seldom fit within a bound.", fix)
    if "SLURM_CPU_FREQ_REQ" in os.environ:
        yield Check("core", "warning", "Slurm sets this step's core frequency.", "Leave out --cpu-freq.")


def _check_uncore(roots: Roots, knobs: list[Knob]) -> Iterator[Check]:
    if knobs:
        yield from _check_knobs(roots, "uncore", knobs, _counted(knobs, "domain"), "")
    elif (model := topology.x86_model(roots)) and model.vendor == topology.INTEL:
        yield Check(
            "uncore",
            "warning",
            "No uncore control was found, so only cores can be tuned.",
            "As root: modprobe intel_uncore_frequency (Broadwell to Emerald Rapids) or modprobe "
            "intel_uncore_frequency_tpmi (later). On Haswell, install msr-safe and set lend_msr_safe = true.",
        )
    elif (roots.dev / "hsmp").exists():
        fix = "Name fabric_mhz and fabric_own in the [site] table, and turn HSMP on in the firmware's set-up."
        yield Check("uncore", "warning", "The fabric's clock could be tuned through HSMP.", fix)
    else:
        yield Check("uncore", "ok", "Only Intel's processors, and AMD's with HSMP, let this clock be set.")


def _check_knobs(roots: Roots, area: str, knobs: list[Knob], extent: str, remark: str) -> Iterator[Check]:
    steps = axis_mhz(knobs)
    summary = f"{knobs[0].driver}, {extent}, {steps[0]} to {steps[-1]} MHz in {len(steps)} steps{remark}."
    denied = next((knob for knob in knobs if not knob.is_writable()), None)
    job_id = os.environ.get("SLURM_JOB_ID")
    if area == "gpu" and not _jobs_may_set_gpus(roots):  # Root's own rights say nothing of a job's.
        fix = "Set set_gpu_clocks = true in the [site] table, with the Slurm hooks installed."
        yield Check(area, "warning", f"{summary} Jobs may not set them.", fix)
    elif denied is None:
        yield Check(area, "ok", summary)
    elif area != "gpu" and _has_only_gpus(roots):
        yield Check(area, "ok", f"{summary} This job shares the node, so it may not set it.")
    elif not allocation.hooks_dir(roots).exists():
        yield Check(area, "problem", f"{summary} You cannot write {denied.max_path}.", INSTALL_HOOKS)
    elif denied.driver == "msr-safe":
        yield Check(area, "warning", f"{summary} Jobs may not set it.", "Set lend_msr_safe = true in [site].")
    elif job_id:
        yield Check(
            area,
            "problem",
            f"{summary} This job may not set it.",
            sentence(allocation.prolog_verdict(roots, job_id)),
        )
    else:
        yield Check(area, "ok", f"{summary} Jobs that hold the whole node may set it.")
    for caveat in list(dict.fromkeys(knob.caveat for knob in knobs if knob.caveat))[:3]:
        yield Check.from_line(area, "warning", caveat)
    if any(map(cpufreq.may_ignore_limits, knobs)):
        fix = "Run `hpctune doctor --probe`. If that fails, boot with amd_pstate=passive."
        yield Check(area, "warning", "This kernel's amd-pstate-epp may ignore the limits that it shows.", fix)
    speeds = [knob.speed_path for knob in knobs if knob.speed_path and knob.speed_path.exists()]
    if denied is None and speeds and not files.opens(speeds[0], os.O_RDONLY):
        summary = f"You cannot read {speeds[0]}, so a run cannot see whether a frequency limit works."
        yield Check(area, "warning", summary, "The Slurm hooks let jobs read that file.")


def _has_only_gpus(roots: Roots) -> bool:
    try:
        return allocation.own_gpus(roots) is not None
    except HpctuneError:  # Another check reports it.
        return False


def _jobs_may_set_gpus(roots: Roots) -> bool:
    """Outside a job, it is enough that those of one partition may."""
    try:
        sites = [allocation.job_site(roots)] if "SLURM_JOB_ID" in os.environ else read_all_sites().values()
    except HpctuneError:  # Another check reports it.
        return False
    return any(site.set_gpu_clocks for site in sites)
