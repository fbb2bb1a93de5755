"""AMD EPYC's mailbox, /dev/hsmp: a socket's boost limit, its fabric's P-state, and its power."""

import contextlib
import fcntl
import math
import os
import re
import struct
from pathlib import Path

from hpctune.config.site import Site
from hpctune.hardware import topology
from hpctune.hardware.roots import Roots
from hpctune.store.journal import DeviceClock

IOCTL = 0xC02CF800
_MESSAGE = struct.Struct("<IHH8IH2x")
GET_POWER, GET_CORE_LIMIT, GET_RANGE = 0x04, 0x0A, 0x1C
SET_CORE_LIMIT, SET_SOCKET_LIMIT, FIX_FABRIC, FREE_FABRIC = 0x08, 0x09, 0x0D, 0x0E
NO_LIMIT = 0xFFFF
AUTOMATIC = -1
STEP_MHZ = 100
USUAL_LOWEST_MHZ = 1500  # This stands in where the firmware is too old to tell.


def send(device: Path | str, socket: int, message: int, *arguments: int) -> int:
    """A descriptor for reading may only get, and one for writing only set."""
    is_getter = message in (GET_POWER, GET_CORE_LIMIT, GET_RANGE)
    padded = (*arguments, *[0] * (8 - len(arguments)))
    data = bytearray(_MESSAGE.pack(message, len(arguments), 1 if is_getter else 0, *padded, socket))
    descriptor = os.open(device, (os.O_RDONLY if is_getter else os.O_WRONLY) | os.O_NOFOLLOW)
    try:
        fcntl.ioctl(descriptor, IOCTL, data)
    finally:
        os.close(descriptor)
    return int(_MESSAGE.unpack(data)[3])


def find(roots: Roots, site: Site, axis: str) -> list[DeviceClock]:
    device, clocks = roots.dev / "hsmp", []
    for socket, cpus in sorted(topology.cpus_by_package(roots).items()):
        if axis == "core" and site.set_boost_limit:
            steps, own = _boost_limits(roots, site, socket, cpus)
        elif axis == "uncore" and site.fabric_own is not None:
            send(device, socket, GET_POWER)  # Firmware that has HSMP turned off does not answer.
            first = 0 if site.fabric_own == "auto" else site.fabric_own
            lower = [mhz for mhz in site.fabric_mhz[first + 1 :] if mhz >= site.min_uncore_mhz]
            steps = (*lower[::-1], *site.fabric_mhz[first : first + 1])
            own = (AUTOMATIC if site.fabric_own == "auto" else first,)
        else:
            continue
        clocks.append(
            DeviceClock(axis, f"socket {socket}", steps, own, str(device), socket, tuple(sorted(cpus)))
        )
    return clocks


def _boost_limits(
    roots: Roots, site: Site, socket: int, cpus: frozenset[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The steps; and for each core whose limit is below the highest, the argument that sets it."""
    device = roots.dev / "hsmp"
    listing = (roots.sysfs.parent / "proc/cpuinfo").read_text(errors="replace")
    apic_ids = dict(re.findall(r"(?ms)^processor\s*: (\d+).*?^apicid\s*: (\d+)", listing))
    cores = {min(topology.siblings(roots, cpu)) for cpu in cpus}
    limits = {
        (apic := int(apic_ids[str(cpu)])): send(device, socket, GET_CORE_LIMIT, apic)
        for cpu in cores
        if str(cpu) in apic_ids
    }
    highest_mhz, lowest_mhz = NO_LIMIT, USUAL_LOWEST_MHZ
    with contextlib.suppress(OSError):
        highest_mhz, lowest_mhz = divmod(send(device, socket, GET_RANGE), 1 << 16)
    top_mhz = min(limits.values(), default=0)  # A socket's limit must not raise any core's.
    floor_mhz = max(lowest_mhz, site.min_core_mhz, top_mhz // 3)
    steps = (*range(math.ceil(floor_mhz / STEP_MHZ) * STEP_MHZ, top_mhz, STEP_MHZ), top_mhz)
    return steps, tuple(apic << 16 | mhz for apic, mhz in limits.items() if mhz < highest_mhz)


def move(clock: DeviceClock, step: int) -> None:
    if clock.axis == "core":
        send(clock.path, clock.socket, SET_SOCKET_LIMIT, clock.steps_mhz[step])
    else:
        send(clock.path, clock.socket, FIX_FABRIC, max(0, clock.own[0]) + len(clock.steps_mhz) - 1 - step)


def reset(clock: DeviceClock) -> None:
    if clock.axis == "uncore":
        if clock.own[0] == AUTOMATIC:
            send(clock.path, clock.socket, FREE_FABRIC)
        else:
            send(clock.path, clock.socket, FIX_FABRIC, clock.own[0])
        return
    send(clock.path, clock.socket, SET_SOCKET_LIMIT, NO_LIMIT)
    # A limit that stays is the firmware's, and must not become ours.
    for argument in clock.own:
        if send(clock.path, clock.socket, GET_CORE_LIMIT, argument >> 16) > argument & 0xFFFF:
            send(clock.path, clock.socket, SET_CORE_LIMIT, argument)
