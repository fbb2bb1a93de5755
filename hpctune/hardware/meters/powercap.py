"""RAPL through /sys/class/powercap, on Intel and AMD."""

import re
from functools import partial
from pathlib import Path

from hpctune.hardware import files, topology
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

SOURCE = "RAPL (powercap)"
# Two dies' counters that are this close are one counter shown twice.
MIRROR_UJ = 20_000_000


def _zones(roots: Roots, pattern: str = "intel-rapl:*") -> list[Path]:
    """Only this level is listed: it holds every zone once, and the links below it form loops."""
    return sorted((roots.sysfs / "class/powercap").glob(pattern))


def counter_files(roots: Roots) -> list[Path]:
    """All that a reader needs. Some kernels hide the range along with the counter."""
    return [zone / name for zone in _zones(roots) for name in ("energy_uj", "max_energy_range_uj")]


def find(roots: Roots) -> list[Meter]:
    meters: list[Meter] = []
    first_dies: dict[str, Path] = {}
    for zone in _zones(roots):
        if zone.name.count(":") != 1:
            continue
        name = files.optional_line(zone / "name")
        if name.startswith("psys"):
            meters.append(_meter(zone, name.replace("psys", "platform"), Scope.PLATFORM))
        elif package := re.fullmatch(r"package-(\d+)(-die-\d+)?", name):
            first = first_dies.setdefault(package[1], zone)
            if first != zone and (not package[2] or _mirrors(roots, first, zone)):
                continue
            meters.append(_meter(zone, name, Scope.PACKAGE))
            # `core` and `uncore` are left out: they lie inside the package, and on AMD `core` is one core.
            subzones = (*_zones(roots, f"{zone.name}:*"), *zone.glob(f"{zone.name}:*"))
            memory = [subzone for subzone in subzones if files.optional_line(subzone / "name") == "dram"]
            meters += [_meter(subzone, name.replace("package", "dram"), Scope.DRAM) for subzone in memory[:1]]
    return meters


def _mirrors(roots: Roots, first: Path, second: Path) -> bool:
    """Some kernels give each die of an AMD package a zone, all reading the same register."""
    if (model := topology.x86_model(roots)) and model.vendor == topology.INTEL:
        return False
    before, between, after = (files.optional_number(zone / "energy_uj") for zone in (first, second, first))
    if before is None or between is None or after is None:
        return False
    return before - MIRROR_UJ <= between <= after + MIRROR_UJ


def _meter(zone: Path, name: str, scope: Scope) -> Meter:
    range_uj = files.optional_number(zone / "max_energy_range_uj")
    path = zone / "energy_uj"
    range_j = range_uj / 1e6 if range_uj else None
    rated_w = (files.optional_number(zone / "constraint_0_max_power_uw") or 0) / 1e6
    return Meter(name, SOURCE, scope, partial(read_microjoules, path), range_j, path=path, rated_w=rated_w)


def read_microjoules(path: Path) -> Reading:
    return Reading(joules=files.read_number(path) / 1e6)
