"""The energy counters of AMD's and Intel's GPUs, and an EPYC socket's power through HSMP."""

import struct
from contextlib import suppress
from functools import partial
from pathlib import Path

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.meters.powercap import read_microjoules
from hpctune.hardware.roots import Roots

# Where each revision of `gpu_metrics`, format 1, keeps the counter.
ENERGY_AT = {1: 24, 2: 24, 3: 24, 4: 24, 5: 88, 6: 16}
JOULES_PER_COUNT = 2.0**-16


def find_instincts(roots: Roots) -> list[Meter]:
    if not any(roots.sysfs.glob("bus/pci/devices/*/gpu_metrics")):
        return []
    from hpctune.hardware.knobs import amdgpu

    meters: list[Meter] = []
    for folder in amdgpu.instincts(roots):
        # An MI300A's counter holds its CPU cores and memory too.
        is_module = files.optional_line(folder / "device") == amdgpu.MI300A
        name, scope = (
            (f"module-{len(meters)}", Scope.MODULE) if is_module else (f"gpu-{folder.name}", Scope.GPU)
        )
        read = partial(_read_metrics, path := folder / "gpu_metrics")
        with suppress(OSError):
            if read().joules == 0:  # an MI250X's second die, which the first one's counter covers
                continue
        meters.append(Meter(name, "amdgpu", scope, read, period_s=0.01, path=path))
    return meters


def _read_metrics(path: Path) -> Reading:
    data = files.read_bytes(path)
    if len(data) < 4 or data[2] != 1 or len(data) < ENERGY_AT.get(data[3], len(data)) + 8:
        raise OSError(f"its layout, {'.'.join(map(str, data[2:4]))}, is not known to this hpctune")
    return Reading(joules=struct.unpack_from("<Q", data, ENERGY_AT[data[3]])[0] * JOULES_PER_COUNT)


def find_xe(roots: Roots) -> list[Meter]:
    return [
        Meter(
            f"gpu-{path.parents[2].name}",
            "xe",
            Scope.GPU,
            partial(read_microjoules, path),
            period_s=0.1,
            path=path,
        )
        for path in sorted(roots.sysfs.glob("bus/pci/drivers/xe/*:*/hwmon/hwmon*/energy1_input"))
    ]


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
