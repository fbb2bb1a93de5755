"""The frequency limits of a node, by axis. A back end is a module with a `find`, named in `AXES`."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from hpctune.hardware.knobs import cpufreq, uncore_msr, uncore_sysfs
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.roots import Roots
from hpctune.model.errors import HpctuneError
from hpctune.model.settings import AxisScope


class AxisKind(NamedTuple):
    scope: AxisScope
    back_ends: tuple[Callable[[Roots], list[Knob]], ...]  # the first that finds anything serves
    switch_s: float = 0.0


def _find_gpus(roots: Roots) -> list[Knob]:
    """A node with no GPU imports nothing for them."""
    if (
        not any(roots.sysfs.glob("bus/pci/devices/*/pp_od_clk_voltage"))
        and not (roots.sysfs / "bus/pci/drivers/xe").exists()
    ):
        return []
    from hpctune.hardware.knobs import amdgpu, xe

    return amdgpu.find(roots) or xe.find(roots)


AXES = {
    "core": AxisKind("cpu", (cpufreq.find,)),
    "uncore": AxisKind("package", (uncore_sysfs.find, uncore_msr.find)),
    "gpu": AxisKind("device", (_find_gpus,), switch_s=0.2),
}


def find_knobs(roots: Roots, axis: str) -> list[Knob]:
    """Device clocks come first where this process may move them."""
    by_files = find_file_knobs(roots, axis)
    if not has_devices(roots, axis):
        return by_files
    from hpctune.hardware.knobs import device

    try:
        by_calls = device.find(roots, axis)
    except HpctuneError:  # Whoever takes the knobs reports a faulty site file or grant.
        return by_files
    return by_calls if any(knob.is_writable() for knob in by_calls) else by_files or by_calls


def has_devices(roots: Roots, axis: str) -> bool:
    return any(roots.dev.glob("nvidia[0-9]*" if axis == "gpu" else "hsmp"))


def find_file_knobs(roots: Roots, axis: str) -> list[Knob]:
    return next((knobs for find in AXES[axis].back_ends if (knobs := find(roots))), [])


def axis_mhz(knobs: Iterable[Knob], floor_mhz: int = 0) -> tuple[int, ...]:
    """The steps that the knobs offer between the site's floor and the node's own value."""
    knobs = list(knobs)
    if not knobs:
        return ()
    top_mhz = max(knob.own_max_khz for knob in knobs) // 1000
    steps = {khz // 1000 for knob in knobs for khz in knob.steps_khz if khz <= knob.own_max_khz}
    steps -= {khz // 1000 for knob in knobs for khz in knob.merged_khz}
    return (*sorted(mhz for mhz in steps if floor_mhz <= mhz < top_mhz), top_mhz)
