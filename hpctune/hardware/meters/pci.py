"""The GPUs on the PCI bus, whether or not hpctune knows their driver."""

from contextlib import suppress
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.roots import Roots

AMD, INTEL, NVIDIA = "0x1002", "0x8086", "0x10de"
# 3D controllers, other display controllers and processing accelerators.
COMPUTE_CLASSES = ("0x0302", "0x0380", "0x1200")
# Other vendors' devices of this class are the consoles of management controllers.
VGA_CLASS = "0x0300"


def gpu_vendors(roots: Roots) -> dict[str, str]:
    """The vendor of each GPU that draws power of its own, by its address."""
    vendors = {}
    for folder in sorted(roots.sysfs.glob("bus/pci/devices/*")):
        kind = files.optional_line(folder / "class")[:6]
        # A virtual function draws no power of its own.
        if kind not in (*COMPUTE_CLASSES, VGA_CLASS) or (folder / "physfn").exists():
            continue
        vendor = files.optional_line(folder / "vendor")
        if (kind != VGA_CLASS or vendor in (AMD, INTEL, NVIDIA)) and not _is_integrated(folder, vendor):
            vendors[folder.name] = vendor
    return vendors


def _is_integrated(folder: Path, vendor: str) -> bool:
    """The package's meter covers such a GPU."""
    if vendor == INTEL:
        return folder.name.startswith("0000:00:")
    with suppress(OSError):
        # Formats 2 and 3 are those of AMD's desktop and laptop processors.
        if files.read_bytes(folder / "gpu_metrics")[2:3] in (b"\2", b"\3"):
            return True
    # The older ones lack that file, but only they have a north bridge's voltage.
    return any(files.optional_line(label) == "vddnb" for label in folder.glob("hwmon/hwmon*/in1_label"))
