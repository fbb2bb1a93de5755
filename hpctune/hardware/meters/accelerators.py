"""The energy counters of Intel's GPUs, and an EPYC socket's power through HSMP."""

from functools import partial

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.meters.powercap import read_microjoules
from hpctune.hardware.roots import Roots

# The driver adds up a 32-bit register only when it is read, so it misses a wrap as a reader of RAPL would.
INTEL_REGISTER_RANGE_J = 2.0**18


def find_xe(roots: Roots) -> list[Meter]:
    """Intel's GPUs, also under the older driver, i915."""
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


def find_hsmp(roots: Roots) -> list[Meter]:
    if not (device := roots.dev / "hsmp").exists():
        return []
    from hpctune.hardware.devices import hsmp

    def read(socket: int) -> Reading:
        return Reading(watts=hsmp.send(device, socket, hsmp.GET_POWER) / 1000)

    return [
        Meter(f"package-{socket}", "HSMP", Scope.PACKAGE, partial(read, socket), blocks=True, path=device)
        for socket in sorted(topology.cpus_by_package(roots))
    ]
