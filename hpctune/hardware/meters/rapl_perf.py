"""RAPL through perf's `power` PMU, which needs perf_event_paranoid <= 0 or CAP_PERFMON."""

import ctypes
import os
import struct
from functools import partial

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
PERF_FLAG_FD_CLOEXEC = 8
# The first version of perf_event_attr begins with type, size and config.
ATTRIBUTES = struct.Struct("=IIQ48x")
EVENTS = {"energy-pkg": ("package", Scope.PACKAGE), "energy-ram": ("dram", Scope.DRAM)}


def find(roots: Roots) -> list[Meter]:
    pmu = roots.sysfs / "bus/event_source/devices/power"
    dies = {
        topology.die_of(roots, cpu): cpu for cpu in topology.parse_cpus(files.optional_line(pmu / "cpumask"))
    }
    model = topology.x86_model(roots)
    several_dies = model and model.vendor == topology.INTEL and any(die for _, die in dies)
    cpus = {
        f"{package}-die-{die}" if several_dies else str(package): cpu for (package, die), cpu in dies.items()
    }
    meters = []
    for suffix, cpu in sorted(cpus.items()):
        for event, (kind, scope) in EVENTS.items():
            try:
                code = int(files.read_line(pmu / "events" / event).removeprefix("event="), 0)
                unit_j = float(files.read_line(pmu / f"events/{event}.scale"))
                descriptor = _open_counter(files.read_number(pmu / "type"), code, cpu)
            except (OSError, ValueError):
                continue
            read, close = partial(_read, descriptor, unit_j), partial(os.close, descriptor)
            meters.append(Meter(f"{kind}-{suffix}", "RAPL (perf)", scope, read, close=close))
    return meters


def _open_counter(pmu_type: int, code: int, cpu: int) -> int:
    number = PERF_EVENT_OPEN.get(os.uname().machine, -1)
    attributes = ctypes.create_string_buffer(ATTRIBUTES.pack(pmu_type, ATTRIBUTES.size, code))
    # This counts any process, and joins no group.
    arguments = map(ctypes.c_long, (-1, cpu, -1, PERF_FLAG_FD_CLOEXEC))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attributes, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _read(descriptor: int, unit_j: float) -> Reading:
    count = os.read(descriptor, 8)
    if not count:
        raise ValueError("the counter has stopped")
    return Reading(joules=int.from_bytes(count, "little") * unit_j)
