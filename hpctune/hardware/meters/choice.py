"""Finds a node's meters, and picks those that together count each joule once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hpctune.hardware.meters import (
    amd_gpus,
    amd_hsmp,
    cray,
    hwmon,
    intel_gpus,
    ipmi,
    nvml,
    powercap,
    rapl_msr,
    rapl_perf,
)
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
        amd_hsmp.find,
    ),
    "NVIDIA": (nvml.find,),
    "AMD's GPUs": (amd_gpus.find,),
    "Intel's GPUs": (intel_gpus.find,),
}
# Those whose counters run on between two processes' readings.
COUNTERS: dict[str, tuple[Find, ...]] = {
    "Cray node": (cray.find,),
    "processors": (powercap.find, hwmon.find_amd_energy, rapl_msr.find),
    "NVIDIA": (partial(nvml.find, limit_s=2.0),),  # A hook must not keep a job waiting.
    "AMD's GPUs": (amd_gpus.find,),
    "Intel's GPUs": (intel_gpus.find,),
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


@dataclass(frozen=True)
class Choice:
    meters: list[Meter]
    unreadable: dict[Meter, OSError]
    nvml_error: OSError | None = None

    @cached_property
    def scopes(self) -> tuple[Scope, ...]:
        """The row of `TOTALS` that applies, or none."""
        present = {meter.scope for meter in self.meters}
        return next((scopes for scopes in TOTALS if scopes[0] in present), ())

    @cached_property
    def total(self) -> list[Meter]:
        total = [meter for meter in self.meters if meter.scope in self.scopes]
        if self.scopes == (Scope.PLATFORM,):
            return [meter for meter in total if meter.source == total[0].source]
        return total

    @property
    def is_whole_node(self) -> bool:
        return self.scopes in ((Scope.NODE,), (Scope.PLATFORM,))

    def without(self, failed: Mapping[Meter, OSError]) -> "Choice":
        """The best that can be made of the other meters."""
        meters = [meter for meter in self.meters if meter not in failed]
        return replace(self, meters=meters, unreadable={**self.unreadable, **failed})


def choose_meters(
    roots: Roots, back_ends: dict[str, tuple[Find, ...]] = BACK_ENDS, first_answer_s: float = FIRST_ANSWER_S
) -> Choice:
    """The caller closes the meters."""
    meters: dict[str, Meter] = {}
    unreadable: dict[Meter, OSError] = {}
    nvml_error = None
    for name, routes in back_ends.items():
        try:
            readable, refused = _first_route(roots, routes, first_answer_s)
        except OSError as error:
            if name != "NVIDIA":
                raise
            nvml_error = error
            continue
        unreadable |= refused
        for meter in readable:
            if meters.setdefault(meter.name, meter) is not meter and meter.close:
                meter.close()
    return Choice(list(meters.values()), unreadable, nvml_error)


def _first_route(
    roots: Roots, routes: tuple[Find, ...], first_answer_s: float
) -> tuple[list[Meter], dict[Meter, OSError]]:
    first_refusals: dict[Meter, OSError] = {}
    for find in routes:
        readable, refused = [], {}
        for meter in off_thread(find(roots), first_answer_s):
            if error := _refusal(meter):
                refused[meter] = error
                if meter.close:
                    meter.close()
            else:
                readable.append(meter)
        if readable:
            return readable, refused
        first_refusals = first_refusals or refused
    return [], first_refusals


def _refusal(meter: Meter) -> OSError | None:
    try:
        meter.read()
    except (TimeoutError, ValueError):
        pass  # It is slow or garbled just now, and later readings will tell.
    except OSError as error:
        return error
    return None
