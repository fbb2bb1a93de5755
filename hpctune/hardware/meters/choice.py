"""Finds a node's meters, and picks those that together count each joule once."""

from collections.abc import Callable
from typing import NamedTuple

from hpctune.hardware import files
from hpctune.hardware.meters import accelerators, cray, hwmon, ipmi, nvml, powercap, rapl_msr, rapl_perf
from hpctune.hardware.meters.background import off_thread
from hpctune.hardware.meters.meter import Meter, Scope
from hpctune.hardware.roots import Roots

Find = Callable[[Roots], list[Meter]]

# The routes in one row lead to the same counters, so only the first that can be read is taken.
# Of two platform meters, that of the earlier row is trusted.
BACK_ENDS: dict[str, tuple[Find, ...]] = {
    "Cray node": (cray.find,),
    "management controller": (ipmi.find,),
    "ACPI": (hwmon.find_power_meters,),
    "processors": (
        powercap.find,
        hwmon.find_amd_energy,
        rapl_perf.find,
        rapl_msr.find,
        accelerators.find_hsmp,
    ),
    "GPUs": (nvml.find, accelerators.find_instincts, accelerators.find_xe),
}
# Those whose counters run on between two processes' readings.
COUNTERS: dict[str, tuple[Find, ...]] = {
    "Cray node": (cray.find,),
    "processors": (powercap.find, hwmon.find_amd_energy, rapl_msr.find),
    "GPUs": (nvml.find, accelerators.find_instincts, accelerators.find_xe),
}
# The total is the first of these whose leading scope the node has.
TOTALS = (
    (Scope.NODE,),
    (Scope.MODULE,),
    (Scope.PACKAGE, Scope.DRAM, Scope.GPU),
    (Scope.PLATFORM,),
    (Scope.GPU,),
)
FIRST_ANSWER_S = 0.1


class Choice(NamedTuple):
    meters: list[Meter]
    total: list[Meter]
    unreadable: dict[Meter, str]  # with the reason
    partial: bool  # the total lacks something that it is meant to cover


def choose_meters(
    roots: Roots, back_ends: dict[str, tuple[Find, ...]] = BACK_ENDS, *, in_background: bool = True
) -> Choice:
    meters: dict[str, Meter] = {}
    unreadable: dict[Meter, str] = {}
    for routes in back_ends.values():
        readable, refused = _first_route(roots, routes, in_background)
        unreadable |= refused
        for meter in readable:
            if meters.setdefault(meter.name, meter) is not meter and meter.close:
                meter.close()
    present = {meter.scope for meter in meters.values()}
    scopes = next((scopes for scopes in TOTALS if scopes[0] in present), ())
    total = [meter for meter in meters.values() if meter.scope in scopes]
    if scopes == (Scope.PLATFORM,):
        total = [meter for meter in total if meter.source == total[0].source]
    partial = scopes == (Scope.GPU,) or any(meter.scope in scopes for meter in unreadable)
    return Choice(list(meters.values()), total, unreadable, partial)


def _first_route(
    roots: Roots, routes: tuple[Find, ...], in_background: bool
) -> tuple[list[Meter], dict[Meter, str]]:
    first_refusals: dict[Meter, str] = {}
    for find in routes:
        readable, refused = [], {}
        for meter in off_thread(find(roots), FIRST_ANSWER_S) if in_background else find(roots):
            if why := _refusal(meter):
                refused[meter] = why
                if meter.close:
                    meter.close()
            else:
                readable.append(meter)
        if readable:
            return readable, refused
        first_refusals = first_refusals or refused
    return [], first_refusals


def _refusal(meter: Meter) -> str:
    try:
        meter.read()
    except (TimeoutError, ValueError):
        pass  # slow or garbled just now: later readings will tell
    except OSError as error:
        return files.reason(error)
    return ""
