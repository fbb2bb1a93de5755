"""`hpctune doctor`: what a node can do, and how to fix what it cannot."""

import os

from msgspec import Struct

from hpctune import __version__
from hpctune.doctor import hardware_checks, setup_checks
from hpctune.doctor.check import Check
from hpctune.doctor.probe import ProbeResult
from hpctune.hardware.knobs import AXES, axis_mhz, find_knobs
from hpctune.hardware.meters import open_meters
from hpctune.hardware.roots import Roots, cpu_model
from hpctune.store.records import Domain


class Diagnosis(Struct, kw_only=True):
    """What `doctor --json` prints."""

    version: int = 1
    hpctune: str = __version__
    node: str
    kernel: str
    cpu_model: str
    uid: int
    simulated: bool  # a tree of files stands in for the kernel's
    checks: list[Check]
    grid: dict[str, tuple[int, ...]]  # the steps of each axis, as `AXIS_mhz`
    domains: list[Domain]
    probe: ProbeResult | None = None
    sweep: str | None = None  # the table that was written


def diagnose(roots: Roots) -> Diagnosis:
    """Looks, and changes nothing."""
    meters = open_meters(roots, lambda notice: None)
    try:
        meter_checks = list(hardware_checks.check_meters(roots, meters))
    finally:
        meters.close()
    knobs = {axis: find_knobs(roots, axis) for axis in AXES}
    return Diagnosis(
        node=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        kernel=f"{os.uname().release} {os.uname().machine}",
        cpu_model=cpu_model(),
        uid=os.geteuid(),
        simulated=roots.is_simulated,
        checks=[
            *meter_checks,
            *hardware_checks.check_axes(roots, knobs),
            *setup_checks.check_shared_gpus(roots),
            *setup_checks.check_sampler(),
            *setup_checks.check_site(),
            *setup_checks.check_hooks(roots),
            *setup_checks.check_journal(roots),
            *setup_checks.check_leftovers(roots),
        ],
        grid={f"{axis}_mhz": axis_mhz(some) for axis, some in knobs.items()},
        domains=meters.domains,
    )
