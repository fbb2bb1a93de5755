"""Which CPUs a node has, and how they are grouped."""

import re
from pathlib import Path
from typing import NamedTuple

from hpctune.hardware import files
from hpctune.hardware.roots import Roots

INTEL = 0  # This is the kernel's number for that x86 vendor.


class X86Model(NamedTuple):
    vendor: int
    family: int
    model: int


def parse_cpus(text: str) -> frozenset[int]:
    """Both of the kernel's spellings: `0-3,8` and `0 1 2 3 8`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The entries named by a prefix and a number, in order of number."""
    names = ((path.name.removeprefix(prefix), path) for path in folder.glob(prefix + "*"))
    return dict(sorted((int(number), path) for number, path in names if number.isdecimal()))


def online_cpus(roots: Roots) -> frozenset[int]:
    return parse_cpus(files.optional_line(roots.cpu / "online")) or frozenset(numbered(roots.cpu, "cpu"))


def siblings(roots: Roots, cpu: int) -> frozenset[int]:
    return parse_cpus(files.optional_line(roots.cpu / f"cpu{cpu}/topology/thread_siblings_list")) | {cpu}


def die_of(roots: Roots, cpu: int) -> tuple[int, int]:
    """A CPU's package, and its die in that package."""
    folder = roots.cpu / f"cpu{cpu}/topology"
    package, die = (files.optional_number(folder / name) or 0 for name in ("physical_package_id", "die_id"))
    return max(package, 0), max(die, 0)


def cpus_by_package(roots: Roots) -> dict[int, frozenset[int]]:
    packages = {cpu: die_of(roots, cpu)[0] for cpu in online_cpus(roots)}
    return {
        package: frozenset(cpu for cpu in packages if packages[cpu] == package)
        for package in set(packages.values())
    }


def x86_model(roots: Roots) -> X86Model | None:
    found = re.search(r"x86,ven(\w{4})fam(\w{4})mod(\w{4})", files.optional_line(roots.cpu / "modalias"))
    return X86Model(*(int(field, 16) for field in found.groups())) if found else None


def msr_devices(roots: Roots, register: int) -> dict[tuple[int, int], Path]:
    """For each die, a device through which this user can read a register; msr-safe where it serves."""
    devices: dict[tuple[int, int], Path] = {}
    seen = set()
    for cpu, folder in numbered(roots.dev / "cpu", "").items():
        if (die := die_of(roots, cpu)) not in seen:
            seen.add(die)
            for device in (folder / "msr_safe", folder / "msr"):
                if files.optional_number(device, register) is not None:
                    devices.setdefault(die, device)
    return devices
