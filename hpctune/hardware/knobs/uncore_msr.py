"""Uncore frequency through MSR 0x620, for Intel processors that have no driver for it."""

import errno
from dataclasses import dataclass

from hpctune.hardware import files, topology
from hpctune.hardware.knobs.knob import STEP_KHZ, Knob, even_steps_khz
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved

RATIO_LIMIT, RATIO_STATUS = 0x620, 0x621
RATIO_MASK, MIN_SHIFT = 0x7F, 8
# Granite Rapids (two), Sierra Forest, Grand Ridge and Clearwater Forest take their limits by TPMI.
TPMI_MODELS = (0xAD, 0xAE, 0xAF, 0xB6, 0xDD)
# The register does not tell the hardware's range. Every Xeon since Haswell goes at least this low.
KNOWN_LOWEST_KHZ = 1_200_000


def _khz(bits: int | None) -> int | None:
    return None if bits is None else (bits & RATIO_MASK) * STEP_KHZ


@dataclass(kw_only=True, eq=False)
class MsrKnob(Knob):
    own_bits: int

    def saved(self) -> list[Saved]:
        return [Saved(str(self.max_path), self.own_bits, RATIO_LIMIT)]

    def move(self, cap_khz: int) -> None:
        other_bits = self.own_bits & ~(RATIO_MASK << MIN_SHIFT | RATIO_MASK)
        bits = other_bits | min(cap_khz, self.own_min_khz) // STEP_KHZ << MIN_SHIFT | cap_khz // STEP_KHZ
        self.write(self.max_path, bits, RATIO_LIMIT)
        # The msr-safe driver drops masked bits silently.
        if files.optional_number(self.max_path, RATIO_LIMIT) != bits:
            raise OSError(errno.EACCES, "MSR 0x620 ignored the write; msr-safe's mask must be 0x7f7f")
        self.cap_khz = cap_khz

    def read_cap_khz(self) -> int | None:
        return _khz(files.optional_number(self.max_path, RATIO_LIMIT))

    def read_speed_khz(self) -> int | None:
        return _khz(files.optional_number(self.max_path, RATIO_STATUS))


def find(roots: Roots) -> list[Knob]:
    model = topology.x86_model(roots)
    if model and (model.vendor != topology.INTEL or model.family != 6 or model.model in TPMI_MODELS):
        return []
    lockdown = files.optional_line(roots.sysfs / "kernel/security/lockdown")
    forbidden = (lockdown and "[none]" not in lockdown) or (
        files.optional_line(roots.sysfs / "module/msr/parameters/allow_writes") == "off"
    )
    knobs: list[Knob] = []
    cpus = topology.cpus_by_package(roots)
    for (package, die), device in topology.msr_devices(roots, RATIO_LIMIT).items():
        bits = files.optional_number(device, RATIO_LIMIT) or 0
        own_max_khz, own_min_khz = _khz(bits), _khz(bits >> MIN_SHIFT)
        if not own_min_khz or not own_max_khz or own_min_khz > own_max_khz:
            continue  # A hypervisor answers with zeros.
        knob = MsrKnob(
            name=f"package_{package:02}_die_{die:02}",
            driver=device.name.replace("_", "-"),
            max_path=device,
            min_path=device,
            own_max_khz=own_max_khz,
            own_min_khz=own_min_khz,
            steps_khz=even_steps_khz(min(own_min_khz, KNOWN_LOWEST_KHZ), own_max_khz),
            cpus=cpus.get(package, frozenset()),
            own_bits=bits,
        )
        if forbidden and device.name == "msr":
            knob.usable = False
            knob.caveat = (
                "the kernel forbids MSR writes (lockdown or msr.allow_writes=off), so the uncore is not "
                "tuned: as root, run `modprobe intel_uncore_frequency` or install msr-safe."
            )
        knobs.append(knob)
    return knobs
