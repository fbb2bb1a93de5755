"""RAPL read from its registers, for nodes that have msr-safe, or root but no powercap driver."""

from functools import partial
from pathlib import Path

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

INTEL_UNIT, INTEL_PACKAGE, INTEL_DRAM = 0x606, 0x611, 0x619
AMD_UNIT, AMD_PACKAGE = 0xC0010299, 0xC001029B
COUNTS = 1 << 32
# Haswell-X, Broadwell-X, Skylake-X, Ice Lake-X and -D and both Xeon Phis ignore the unit register for DRAM.
FIXED_DRAM_UNIT_MODELS = (0x3F, 0x4F, 0x55, 0x6A, 0x6C, 0x57, 0x85)
FIXED_DRAM_UNIT_J = 2.0**-16


def find(roots: Roots) -> list[Meter]:
    model = topology.x86_model(roots)
    if model is None:
        return []
    intel = model.vendor == topology.INTEL
    unit_register = INTEL_UNIT if intel else AMD_UNIT
    devices = topology.msr_devices(roots, unit_register)
    several_dies = intel and any(die for _, die in devices)
    meters = {}
    for (package, die), device in devices.items():
        exponent = (files.optional_number(device, unit_register) or 0) >> 8 & 0x1F
        if not exponent:
            continue  # A hypervisor answers with zeros.
        suffix = f"{package}-die-{die}" if several_dies else str(package)
        counters = [
            (f"package-{suffix}", Scope.PACKAGE, INTEL_PACKAGE if intel else AMD_PACKAGE, 2.0**-exponent)
        ]
        if intel and files.optional_number(device, INTEL_DRAM):
            unit_j = FIXED_DRAM_UNIT_J if model.model in FIXED_DRAM_UNIT_MODELS else 2.0**-exponent
            counters.append((f"dram-{suffix}", Scope.DRAM, INTEL_DRAM, unit_j))
        for name, scope, register, unit_j in counters:
            read = partial(_read, device, register, unit_j)
            meters[name] = Meter(name, "RAPL (MSR)", scope, read, COUNTS * unit_j, path=device)
    return list(meters.values())


def _read(device: Path, register: int, unit_j: float) -> Reading:
    return Reading(joules=files.read_number(device, register) % COUNTS * unit_j)
