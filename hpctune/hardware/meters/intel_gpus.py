"""The energy counters of Intel's GPUs, under the drivers xe and i915."""

from functools import partial

from hpctune.hardware import files
from hpctune.hardware.meters.meter import Meter, Scope
from hpctune.hardware.meters.powercap import read_microjoules
from hpctune.hardware.roots import Roots

# The driver adds up a 32-bit register only when it is read, so it misses a wrap as a reader of RAPL would.
INTEL_REGISTER_RANGE_J = 2.0**18


def find(roots: Roots) -> list[Meter]:
    meters = []
    for driver in ("xe", "i915"):
        for hwmon in sorted(roots.sysfs.glob(f"bus/pci/drivers/{driver}/*:*/hwmon/hwmon*")):
            # This is one tile, which the card's counter covers.
            if "_gt" in files.optional_line(hwmon / "name"):
                continue
            # The first channel is the card, and the second the chip on it.
            if path := min(hwmon.glob("energy[12]_input"), default=None):
                address = hwmon.parents[1].name
                meters.append(
                    Meter(
                        f"gpu-{address}",
                        driver,
                        Scope.GPU,
                        partial(read_microjoules, path),
                        INTEL_REGISTER_RANGE_J,
                        period_s=0.1,
                        path=path,
                        pci_addresses=(address,),
                    )
                )
    return meters
