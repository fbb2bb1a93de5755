"""An EPYC socket's power, through HSMP."""

from functools import partial

from hpctune.hardware import topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots


def find(roots: Roots) -> list[Meter]:
    if not (device := roots.dev / "hsmp").exists():
        return []
    from hpctune.hardware.devices import hsmp

    def read(socket: int) -> Reading:
        return Reading(watts=hsmp.send(device, socket, hsmp.GET_POWER) / 1000)

    return [
        Meter(f"package-{socket}", "HSMP", Scope.PACKAGE, partial(read, socket), blocks=True, path=device)
        for socket in sorted(topology.cpus_by_package(roots))
    ]
