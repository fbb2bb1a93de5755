"""The virtual node's stand-in for /sys: plain files in the kernel's layout."""

import os
from pathlib import Path

from hpctune.model.settings import Setting
from hpctune.simulation.gpu_model import GPU_COUNT, GPU_MHZ
from hpctune.simulation.node_model import CORE_MHZ, UNCORE_MHZ

ENERGY_RANGE_UJ = 262_143_328_850

_CPU = "devices/system/cpu"
_UNCORE = f"{_CPU}/intel_uncore_frequency/package_00_die_00"
_GPUS = [f"bus/pci/drivers/xe/0000:{number + 1:02x}:00.0" for number in range(GPU_COUNT)]
_GPU_CLOCK, _GPU_COUNTER = "tile0/gt0/freq0", "hwmon/hwmon0/energy1_input"
_ZONES = {"class/powercap/intel-rapl:0": "package-0", "class/powercap/intel-rapl:0:0": "dram"}


def lay_out(sysfs: Path, has_gpus: bool = False) -> None:
    """One package, with a policy for each CPU that this machine really has."""
    cpus = range(max(os.cpu_count() or 1, max(os.sched_getaffinity(0)) + 1))
    values: dict[str, object] = {f"{_CPU}/online": f"0-{cpus[-1]}"}
    for cpu in cpus:
        policy = f"{_CPU}/cpufreq/policy{cpu}"
        values |= {f"{policy}/scaling_driver": "intel_cpufreq", f"{policy}/scaling_governor": "performance"}
        values |= {f"{policy}/related_cpus": cpu, f"{policy}/affected_cpus": cpu}
        for kind in ("cpuinfo", "scaling"):
            values[f"{policy}/{kind}_min_freq"] = CORE_MHZ[0] * 1000
            values[f"{policy}/{kind}_max_freq"] = CORE_MHZ[-1] * 1000
    for kind in ("", "initial_"):
        values[f"{_UNCORE}/{kind}min_freq_khz"] = UNCORE_MHZ[0] * 1000
        values[f"{_UNCORE}/{kind}max_freq_khz"] = UNCORE_MHZ[-1] * 1000
    for zone, name in _ZONES.items():
        values |= {
            f"{zone}/name": name,
            f"{zone}/energy_uj": 0,
            f"{zone}/max_energy_range_uj": ENERGY_RANGE_UJ,
        }
    for gpu in _GPUS if has_gpus else []:
        limits = {"min_freq": 300, "max_freq": GPU_MHZ[-1]}
        values |= {f"{gpu}/{_GPU_CLOCK}/{name}": mhz for name, mhz in limits.items()}
        values[f"{gpu}/{_GPU_COUNTER}"] = 0
    for name, value in values.items():
        (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        (sysfs / name).write_text(f"{value}\n")


def counters_of(sysfs: Path, rank: int) -> Path:
    """Where the load of a rank counts the time that it has taken."""
    return sysfs.parent / f"load-{rank}"


class Registers:
    """The hardware's side of those files: it reads the limits and writes the counters."""

    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._uncore = os.open(sysfs / _UNCORE / "max_freq_khz", os.O_RDONLY)
        self._cores: dict[int, int] = {}
        self._counters = [os.open(sysfs / zone / "energy_uj", os.O_WRONLY) for zone in _ZONES]
        gpus = [sysfs / gpu for gpu in _GPUS if (sysfs / gpu).exists()]
        self._gpu_limits = [os.open(gpu / _GPU_CLOCK / "max_freq", os.O_RDONLY) for gpu in gpus]
        self._gpu_counters = [os.open(gpu / _GPU_COUNTER, os.O_WRONLY) for gpu in gpus]
        self.has_gpus = bool(gpus)

    def gpu_mhz(self) -> int:
        """The job waits for its slowest GPU."""
        return max(GPU_MHZ[0], min(int(os.pread(limit, 32, 0).split()[0]) for limit in self._gpu_limits))

    def show_gpu_energy(self, gpu: int, energy_j: float) -> None:
        os.pwrite(self._gpu_counters[gpu], b"%d\n" % int(energy_j * 1e6), 0)

    def setting(self, cpu: int) -> Setting:
        if cpu not in self._cores:
            self._cores[cpu] = os.open(
                self._sysfs / _CPU / f"cpufreq/policy{cpu}/scaling_max_freq", os.O_RDONLY
            )
        return Setting(
            core=_limit_mhz(self._cores[cpu], CORE_MHZ), uncore=_limit_mhz(self._uncore, UNCORE_MHZ)
        )

    def show_energy(self, package_j: float, dram_j: float) -> None:
        for counter, energy_j in zip(self._counters, (package_j, dram_j), strict=True):
            os.pwrite(counter, b"%d\n" % (int(energy_j * 1e6) % ENERGY_RANGE_UJ), 0)


def _limit_mhz(descriptor: int, axis: tuple[int, ...]) -> int:
    """Clamped silently, as the kernel does."""
    return min(max(int(os.pread(descriptor, 32, 0).split()[0]) // 1000, axis[0]), axis[-1])
