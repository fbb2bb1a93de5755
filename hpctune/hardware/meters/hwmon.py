"""Meters under /sys/class/hwmon: ACPI power meters, which include NVIDIA Grace's, and amd_energy."""

import re
from functools import partial
from pathlib import Path

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.meters.powercap import read_microjoules
from hpctune.hardware.roots import Roots

# A Grace module holds the GPU and the socket, and a socket holds the other two.
GRACE_LEVELS = {
    "Module": ("module", Scope.MODULE),
    "Grace": ("package", Scope.PACKAGE),
    "CPU": ("cores", Scope.PART),
    "SysIO": ("sysio", Scope.PART),
}
MAX_PERIOD_S = 1.0  # Some firmware averages over minutes, yet moves the figure every second.


def _folders(roots: Roots, driver: str, pattern: str) -> list[Path]:
    """A sensor's files are in `hwmonN/` or `hwmonN/device/`, depending on driver and kernel."""
    folders = []
    for hwmon in topology.numbered(roots.sysfs / "class/hwmon", "hwmon").values():
        if driver in (files.optional_line(hwmon / "name"), files.optional_line(hwmon / "device/name")):
            folders += [folder for folder in (hwmon, hwmon / "device") if any(folder.glob(pattern))][:1]
    return folders


def find_amd_energy(roots: Roots) -> list[Meter]:
    meters = []
    for folder in _folders(roots, "amd_energy", "energy*_label"):
        for label in sorted(folder.glob("energy*_label")):
            if socket := re.fullmatch(r"Esocket(\d+)", files.optional_line(label)):
                path = label.with_name(label.name.replace("_label", "_input"))
                read = partial(read_microjoules, path)
                meters.append(Meter(f"package-{socket[1]}", "amd_energy", Scope.PACKAGE, read, path=path))
    return meters


def find_power_meters(roots: Roots) -> list[Meter]:
    meters: list[Meter] = []
    for folder in _folders(roots, "power_meter", "power1_average"):
        label = files.optional_line(folder / "power1_oem_info") or files.optional_line(
            folder / "device/power1_oem_info"
        )
        if (grace := re.fullmatch(r"(\w+) Power Socket (\d+)", label)) and grace[1] in GRACE_LEVELS:
            kind, scope = GRACE_LEVELS[grace[1]]
            name, source = f"{kind}-{grace[2]}", "Grace (hwmon)"
        else:
            # Nothing says how several such meters overlap, so only the first stands for the platform.
            earlier = sum(meter.name.startswith("acpi") for meter in meters)
            name, scope = (f"acpi-{earlier}", Scope.PART) if earlier else ("acpi", Scope.PLATFORM)
            source = "ACPI power meter (hwmon)"
        path = folder / "power1_average"
        period_s = min(
            (files.optional_number(folder / "power1_average_interval") or 1000) / 1000, MAX_PERIOD_S
        )
        read = partial(read_microwatts, path)
        meters.append(Meter(name, source, scope, read, period_s=period_s, blocks=True, path=path))
    return meters


def read_microwatts(path: Path) -> Reading:
    return Reading(watts=files.read_number(path) / 1e6)
