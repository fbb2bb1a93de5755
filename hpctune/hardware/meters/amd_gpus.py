"""AMD's GPUs: an Instinct's energy counter in `gpu_metrics`, or else the power that hwmon gives."""

import errno
import struct
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.meters import pci
from hpctune.hardware.meters.hwmon import read_microwatts
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.roots import Roots

# The layouts are those of the kernel's kgd_pp_interface.h. A header holds a size, a format and a revision.
ENERGY_AT = {1: 24, 2: 24, 3: 24, 4: 24, 5: 88, 6: 16, 7: 24, 8: 24}  # The keys are revisions of format 1.
TAGGED_REVISION = 9
ENERGY_TAG = 7  # AMDGPU_METRICS_ATTR_ENERGY_ACCUMULATOR
NOT_SUPPORTED = 2**64 - 1
JOULES_PER_COUNT = 2.0**-16
# Up to revision 3 a layout is shared with the MI100 and Radeons, whose counters can stand still.
LAST_SHARED_REVISION = 3
MI200S = ("0x7408", "0x740c", "0x740f")
TWO_DIES = ("0x7408", "0x740c")  # On MI250X and MI250 the first die's meter covers the second, which reads 0.
MI300A = "0x74a0"  # Its meter covers its CPU cores and memory too.
FIX = "if `amd-smi metric --power` works there, upgrade hpctune"


def find(roots: Roots) -> list[Meter]:
    meters: list[Meter] = []
    first_dies: list[Meter] = []
    second_dies: list[Meter] = []
    for address, vendor in pci.gpu_vendors(roots).items():
        if vendor != pci.AMD:
            continue
        folder = roots.sysfs / "bus/pci/devices" / address
        device = files.optional_line(folder / "device")
        if not (meter := _meter(folder, device)):
            continue
        if device == MI300A:
            meters.append(replace(meter, name=f"module-{len(meters)}", scope=Scope.MODULE))
        elif device in TWO_DIES:
            (second_dies if _reads_zero(meter) else first_dies).append(meter)
        else:
            meters.append(meter)
    while first_dies and second_dies:
        first, second = first_dies.pop(0), second_dies.pop(0)
        meters.append(replace(first, pci_addresses=first.pci_addresses + second.pci_addresses))
    return meters + first_dies + second_dies


def _meter(folder: Path, device: str) -> Meter | None:
    meter = partial(Meter, f"gpu-{folder.name}", scope=Scope.GPU, pci_addresses=(folder.name,), fix=FIX)
    path = folder / "gpu_metrics"
    counter = meter("amdgpu", read=partial(_read_counter, path, device), period_s=0.01, path=path)
    with suppress(OSError):
        counter.read()
        return counter
    for name in ("power1_input", "power1_average"):
        for sensor in folder.glob(f"hwmon/hwmon*/{name}"):
            if files.optional_number(sensor) is not None:
                read = partial(read_microwatts, sensor)
                return meter("amdgpu (hwmon)", read=read, period_s=0.1, blocks=True, may_hold_still=True)
    return counter if path.exists() else None


def _reads_zero(meter: Meter) -> bool:
    with suppress(OSError, ValueError):
        return not any(meter.read())
    return False


def _read_counter(path: Path, device: str) -> Reading:
    data = files.read_bytes(path)
    try:
        _, layout, revision = struct.unpack_from("<HBB", data)
        start = _find_tagged_energy(data) if revision == TAGGED_REVISION else ENERGY_AT.get(revision)
        if layout != 1 or start is None:
            raise OSError(errno.ENODATA, f"hpctune knows no counter in its layout, {layout}.{revision}")
        (count,) = struct.unpack_from("<Q", data, start)
    except struct.error:
        raise OSError(errno.ENODATA, "it is cut short") from None
    if count == NOT_SUPPORTED or (revision <= LAST_SHARED_REVISION and device not in MI200S):
        raise OSError(errno.ENODATA, "this GPU has no reliable energy counter")
    return Reading(joules=count * JOULES_PER_COUNT)


def _find_tagged_energy(data: bytes) -> int | None:
    """A count follows the header. Then come that many 64-bit tags, each followed by its values, unpadded."""
    (count,), start = struct.unpack_from("<i", data, 4), 8
    for _ in range(count):
        (tag,) = struct.unpack_from("<Q", data, start)
        value_type, name, instances = tag >> 20 & 0xF, tag >> 10 & 0x3FF, tag & 0x3FF
        value_bytes = 1 << value_type // 2  # the types are u8, s8, u16, s16 and so on
        if name == ENERGY_TAG:
            return start + 8 if value_bytes == 8 else None
        start += 8 + value_bytes * instances
    return None
