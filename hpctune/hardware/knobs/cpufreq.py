"""Core frequency. Every cpufreq driver obeys `scaling_max_freq`, so the governor is left alone."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hpctune.hardware import files, topology
from hpctune.hardware.knobs.knob import Knob, even_steps_khz
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved

MAX_FILE, MIN_FILE = "scaling_max_freq", "scaling_min_freq"
# Under these drivers `powersave` follows the load. Under the others it sits at the minimum.
SELF_GOVERNING_DRIVERS = ("intel_pstate", "amd-pstate-epp")
TURBO_MARK_KHZ = 1000
UNLIMITED_KHZ = 9_999_999
POLL_S = 0.001
ROUNDING_WAIT_S = 0.05
THROTTLED = (
    "heat or firmware is throttling some cores, which hides their own limit, so they are left "
    "alone: check the node's cooling and power cap."
)


@dataclass(kw_only=True, eq=False)
class CoreKnob(Knob):
    """Its files read as the lowest of all limits, and a write sets only one: see `core_requests`."""

    highest_khz: int
    request_khz: int  # the node's own, which a cap may hide
    turbo_is_off: bool  # so the highest frequency may be higher later
    rounds_turbo_up: bool  # intel_pstate without HWP can take a limit in the turbo range for none
    has_lowered_min: bool = False

    @property
    def own(self) -> Saved:
        is_unlimited = self.turbo_is_off and self.request_khz >= self.highest_khz
        return Saved(str(self.max_path), self.request_khz, unlimited=is_unlimited)

    def saved(self) -> list[Saved]:
        is_capped = self.own != Saved(self.own.path, self.own_max_khz)
        hides_min = is_capped and self.own_min_khz == self.own_max_khz
        return [self.own] if hides_min else [self.own, Saved(str(self.min_path), self.own_min_khz)]

    def prepare(self) -> None:
        if not self.rounds_turbo_up:
            return
        lower = [khz for khz in reversed(self.steps_khz) if self.own_max_khz / 2 < khz < self.own_max_khz]
        for tried, khz in enumerate(lower):
            self.move(khz)
            if wait_for_limit(self.max_path, khz.__ge__, ROUNDING_WAIT_S):
                self.merged_khz = tuple(lower[:tried])
                break
        if lower:
            self.move(self.own_max_khz)
            wait_for_limit(self.max_path, self.own_max_khz.__le__, ROUNDING_WAIT_S)

    def move(self, cap_khz: int) -> None:
        """The maximum wins over the minimum, so that is left alone: its reading may be another's floor."""
        try:
            if cap_khz >= self.own_max_khz:
                self.before_write(self.max_path, self.request_khz)
                write_limit(self.own)
            elif self.has_lowered_min:
                super().move(cap_khz)
            else:
                self.write(self.max_path, cap_khz)
        except OSError as error:
            # Before 5.4, Linux refused a maximum below the minimum.
            is_old_kernel = error.errno == errno.EINVAL and cap_khz < self.own_min_khz
            if not is_old_kernel or self.has_lowered_min or len(self.saved()) < 2:
                raise
            self.has_lowered_min = True
            super().move(cap_khz)
        if self.has_lowered_min and cap_khz >= self.own_max_khz:
            self.write(self.min_path, self.own_min_khz)
        self.cap_khz = cap_khz


def write_limit(saved: Saved) -> None:
    path = Path(saved.path)
    if saved.unlimited:
        files.write_number(path, UNLIMITED_KHZ)
        # Otherwise it is a plain file, which clamps nothing.
        if files.optional_number(path) != UNLIMITED_KHZ:
            return
    files.write_number(path, saved.value)


def wait_for_limit(path: Path, is_awaited: Callable[[int], bool], limit_s: float) -> int | None:
    """The kernel applies a write from a work queue, usually within a millisecond."""
    deadline_s = time.monotonic() + limit_s
    while (khz := files.optional_number(path)) is not None and not is_awaited(khz):
        if time.monotonic() > deadline_s:
            return None
        time.sleep(POLL_S)
    return khz


def find(roots: Roots) -> list[Knob]:
    online = topology.online_cpus(roots)
    folders = topology.numbered(roots.cpu / "cpufreq", "policy") or {
        cpu: (folder / "cpufreq").resolve() for cpu, folder in topology.numbered(roots.cpu, "cpu").items()
    }
    cooling, turbo_off = is_cooling(roots), is_turbo_off(roots)
    knobs: dict[Path, CoreKnob] = {}
    for number, folder in folders.items():
        cpus = topology.parse_cpus(files.optional_line(folder / "related_cpus")) or frozenset({number})
        if (cpus := cpus & (online or cpus)) and folder not in knobs:
            with suppress(OSError, ValueError):  # A policy whose CPUs are offline answers EBUSY.
                knob = knobs[folder] = _knob(roots, folder, cpus, turbo_off)
                if len(knobs) > 1:  # All cores round alike, so only the first is tried.
                    knob.rounds_turbo_up = False
                _add_caveat(knob, folder, cooling)
    return list(knobs.values())


def is_cooling(roots: Roots) -> bool:
    """Whether the kernel is holding frequencies down because of heat."""
    return any(
        files.optional_line(device / "type").startswith(("Processor", "cpufreq-"))
        and files.optional_number(device / "cur_state")
        for device in (roots.sysfs / "class/thermal").glob("cooling_device*")
    )


def is_turbo_off(roots: Roots) -> bool:
    return (
        files.optional_line(roots.cpu / "intel_pstate/no_turbo") == "1"
        or files.optional_line(roots.cpu / "cpufreq/boost") == "0"
    )


def may_ignore_limits(knob: Knob) -> bool:
    """Until Linux 6.7, and its fixes to 6.6, this driver read back a limit that it never passed on."""
    release = tuple(int(part) for part in os.uname().release.split(".")[:2] if part.isdecimal())
    return knob.driver == "amd-pstate-epp" and release < (6, 7)


def stands_for_turbo(knob: Knob) -> bool:
    """acpi-cpufreq on Intel lists the whole turbo range as one step, 1 MHz above the nominal frequency."""
    return knob.own_max_khz - TURBO_MARK_KHZ in knob.steps_khz


def _knob(roots: Roots, folder: Path, cpus: frozenset[int], turbo_is_off: bool) -> CoreKnob:
    table = sorted(map(int, files.optional_line(folder / "scaling_available_frequencies").split()))
    highest_khz = table[-1] if table else files.read_number(folder / "cpuinfo_max_freq")
    # AMD saves next to nothing below its lowest non-linear frequency.
    lowest_khz = files.optional_number(folder / "amd_pstate_lowest_nonlinear_freq")
    driver = files.optional_line(folder / "scaling_driver") or "cpufreq"
    own_max_khz = files.read_number(folder / MAX_FILE)
    nominal_mhz = files.optional_number(roots.cpu / f"cpu{min(cpus)}/acpi_cppc/nominal_freq")
    has_hwp = (folder / "energy_performance_preference").exists()
    return CoreKnob(
        name=folder.name,
        driver=driver,
        max_path=folder / MAX_FILE,
        min_path=folder / MIN_FILE,
        own_max_khz=own_max_khz,
        own_min_khz=files.read_number(folder / MIN_FILE),
        steps_khz=tuple(table)
        or even_steps_khz(lowest_khz or files.read_number(folder / "cpuinfo_min_freq"), highest_khz),
        cpus=cpus,
        speed_path=folder / "scaling_cur_freq",
        base_khz=files.optional_number(folder / "base_frequency") or (nominal_mhz and 1000 * nominal_mhz),
        highest_khz=highest_khz,
        request_khz=own_max_khz,
        turbo_is_off=turbo_is_off,
        rounds_turbo_up=driver in ("intel_pstate", "intel_cpufreq") and not has_hwp,
    )


def _add_caveat(knob: CoreKnob, folder: Path, cooling: bool) -> None:
    governor = files.optional_line(folder / "scaling_governor")
    capped = knob.own_max_khz < knob.highest_khz
    if capped and (cooling or files.optional_number(folder / "bios_limit") == knob.own_max_khz):
        knob.usable, knob.caveat = False, THROTTLED
    elif governor == "powersave" and knob.driver not in SELF_GOVERNING_DRIVERS:
        knob.caveat = (
            "the powersave governor holds some cores at their lowest frequency, so a limit changes "
            "nothing there: as root, run `cpupower frequency-set -g performance`."
        )
    elif governor == "userspace":
        knob.caveat = (
            "the userspace governor holds some cores at a set frequency, so a limit above that changes "
            "nothing there: as root, run `cpupower frequency-set -g performance`."
        )
    elif capped and not knob.turbo_is_off:
        knob.caveat = (
            f"cores are already limited to {knob.own_max_khz // 1000} of {knob.highest_khz // 1000} MHz, "
            "which is kept as the node's own value: if that is not meant, as root run "
            f"`cpupower frequency-set -u {knob.highest_khz}`."
        )
