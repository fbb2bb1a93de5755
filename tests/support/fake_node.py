"""Trees of plain files in the kernel's layout. `fake_kernel` makes one behave like the kernel."""

import os
import stat
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from hpctune.hardware.roots import Roots

RANGE_UJ = 262143328850
CPU = "devices/system/cpu"
UNCORE = f"{CPU}/intel_uncore_frequency"


class FakeNode:
    def __init__(self, folder):
        folder = Path(folder).resolve()
        self.roots = Roots(folder / "sys", folder / "dev", folder / "run")
        for root in (self.roots.cpu, self.roots.dev):
            root.mkdir(parents=True)
        self.environ = self.roots.to_environ()
        self.counters = {}  # file -> [watts, joules, range in joules, how to print it]
        self.is_metered = True

    def path(self, name):
        return self.roots.sysfs / name

    def put(self, folder, **values):
        self.path(folder).mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            path = self.path(folder) / name
            path.write_text(f"{value}\n")
            path.chmod(0o644)
        return self

    def get(self, name):
        return self.path(name).read_text().partition("\n")[0]

    def cpus(self, count, packages=1, threads=1, model=None):
        """Numbered as Linux does on x86: every core's first thread, then every core's second."""
        cores = count // threads
        self.put(CPU, online=f"0-{count - 1}", present=f"0-{count - 1}")
        if model:
            self.put(CPU, modalias="cpu:type:x86,ven{:04X}fam{:04X}mod{:04X}:feature:,0000".format(*model))
        for cpu in range(count):
            self.put(
                f"{CPU}/cpu{cpu}/topology",
                physical_package_id=cpu % cores * packages // cores,
                thread_siblings_list=",".join(map(str, range(cpu % cores, count, cores))),
            )
        return self

    def policy(self, cpus, lowest, highest, driver="intel_pstate", governor="powersave", table=None, **more):
        files = {
            "related_cpus": " ".join(map(str, cpus)),
            "scaling_driver": driver,
            "scaling_governor": governor,
            "cpuinfo_min_freq": lowest,
            "cpuinfo_max_freq": highest,
            "scaling_min_freq": lowest,
            "scaling_max_freq": max(table) if table else highest,
        }
        if table:
            files["scaling_available_frequencies"] = "".join(f"{khz} " for khz in sorted(table, reverse=True))
        self.put(f"{CPU}/cpufreq/policy{cpus[0]}", **files | more)
        for cpu in cpus:
            self.path(f"{CPU}/cpu{cpu}").mkdir(exist_ok=True)
            self.path(f"{CPU}/cpu{cpu}/cpufreq").symlink_to(f"../cpufreq/policy{cpus[0]}")
        return self

    def policies(self, cpus, *arguments, **options):
        for cpu in cpus:
            self.policy([cpu], *arguments, **options)
        return self

    def uncore(self, name="package_00_die_00", lowest=800000, highest=2500000, **more):
        limits = {"min_freq_khz": lowest, "max_freq_khz": highest}
        initial = {f"initial_{key}": value for key, value in limits.items()}
        return self.put(f"{UNCORE}/{name}", **limits | initial | more)

    def instinct(self, address, device="0x740c", revision=3, joules=5.0):
        folder = f"bus/pci/devices/{address}"
        self.put(
            folder, vendor="0x1002", device=device, pp_od_clk_voltage="", power_dpm_force_performance_level=""
        )
        self.put(folder, **{"class": "0x038000"})
        metrics = bytearray(struct.pack("<HBB", 120, 1, revision) + b"\xff" * 116)
        struct.pack_into("<Q", metrics, {5: 88, 6: 16}.get(revision, 24), round(joules * 65536))
        self.path(f"{folder}/gpu_metrics").write_bytes(metrics)
        return self

    def msr(self, cpu, registers, name="msr"):
        """In a plain file neighbouring registers overlap; the strict kernel keeps them apart."""
        path = self.roots.dev / f"cpu/{cpu}/{name}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        with path.open("r+b") as device:
            for register, value in registers.items():
                os.pwrite(device.fileno(), value.to_bytes(8, "little"), register)
        return path

    def counter(self, name, watts, start_j=0.0, range_j=None, spell=lambda joules: round(joules * 1e6)):
        self.counters[name] = [watts, start_j, range_j, spell]
        self.put(Path(name).parent, **{Path(name).name: spell(start_j)})
        return self

    def rapl(self, index, name, watts, start_uj=0, range_uj=RANGE_UJ, kind="intel-rapl"):
        """As on a real node, a zone is a link in class/powercap, and a subzone also lies in its parent."""
        parent = f"{kind}:{index.split(':')[0]}/" if ":" in index else ""
        folder = f"devices/virtual/powercap/{kind}/{parent}{kind}:{index}"
        self.put(folder, name=name, max_energy_range_uj=range_uj)
        self.counter(f"{folder}/energy_uj", watts, start_uj / 1e6, range_uj / 1e6)
        self.path(f"{folder}/energy_uj").chmod(0o400 if os.geteuid() == 0 else 0o600)
        self.put(f"class/powercap/{kind}", enabled=1)
        self.path(f"class/powercap/{kind}:{index}").symlink_to(self.path(folder))
        self.path(f"{folder}/subsystem").symlink_to(self.path("class/powercap"))
        return self

    def advance(self, seconds):
        for name, counter in self.counters.items():
            watts, joules, range_j, spell = counter
            joules += (watts() if callable(watts) else watts) * seconds
            counter[1] = joules % range_j if range_j else joules
            if self.is_metered:
                with self.path(name).open("r+b", buffering=0) as file:
                    file.write(f"{spell(counter[1])}\n".encode())

    @contextmanager
    def powered(self, tick_s=0.01):
        """The counters move with real time meanwhile."""
        stop = threading.Event()

        def turn():
            last_s = time.monotonic()
            while not stop.wait(tick_s):
                previous_s, last_s = last_s, time.monotonic()
                self.advance(last_s - previous_s)

        thread = threading.Thread(target=turn)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def state(self):
        """Every file's value, owner and mode; of an energy counter, only owner and mode."""
        state = {}
        for root in (self.roots.sysfs, self.roots.dev, self.roots.sysfs.parent / "proc"):
            for folder, _, names in os.walk(root):
                for path in (Path(folder, name) for name in names):
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode):
                        value = None if "energy" in path.name else path.read_bytes()
                        if value and root != self.roots.dev:
                            value = value.partition(b"\n")[0]
                        state[str(path)] = value, status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)
        return state

    def core_cap(self, policy):
        return int(self.get(f"{CPU}/cpufreq/policy{policy}/scaling_max_freq"))

    def uncore_cap(self, name="package_00_die_00"):
        return int(self.get(f"{UNCORE}/{name}/max_freq_khz"))


def limit(held, axis, mhz, cpus=None):
    """Set the groups of knobs that serve these CPUs, or all."""
    for group, served in enumerate(held.groups.get(axis, ())):
        if cpus is None or served & set(cpus):
            held.set(axis, group, mhz)


def steps(held, axis):
    return held.grid.fields().get(f"{axis}_mhz", ())


TUNE_AND_WAIT = """
import os, sys
from hpctune.hardware.session.acquisition import Roots, take_knobs
from hpctune.model.settings import Setting
held = take_knobs(Roots.from_environ(), os.environ.get("SLURM_JOB_ID"), sys.exit)
held.apply(Setting(core=900, uncore=1000))
print("tuned", flush=True)
sys.stdin.read()
"""


@contextmanager
def tuning_process(node, environ=(), **options):
    """A process that has lowered every knob. It is killed when the block ends, with no chance to restore."""
    command, pipe = [sys.executable, "-c", TUNE_AND_WAIT], subprocess.PIPE
    with subprocess.Popen(
        command, env=node.environ | dict(environ), stdin=pipe, stdout=pipe, **options
    ) as process:
        try:
            assert process.stdout.readline() == b"tuned\n"
            yield process
        finally:
            process.kill()


def small(folder, cpus=4):
    """An Intel node whose own limits are not the hardware's, so that a reset cannot pass for a restore."""
    node = FakeNode(folder).cpus(cpus, model=(0, 6, 0x6A))
    node.policies(range(cpus), 800000, 3000000, scaling_min_freq=1200000)
    node.uncore(max_freq_khz=2400000, min_freq_khz=1400000)
    return node.rapl("0", "package-0", 100).rapl("0:0", "dram", 10)


def haswell(folder):
    node = FakeNode(folder).cpus(24, packages=2, model=(0, 6, 0x3F))
    table = [2501000, *range(1200000, 2500001, 100000)]
    node.policies(range(24), 1200000, 2501000, "acpi-cpufreq", "ondemand", table).put(
        f"{CPU}/cpufreq", boost=1
    )
    for cpu in range(24):
        node.msr(cpu, {0x620: 0x0C1E})
    node.rapl("0", "package-0", 105).rapl("0:0", "dram", 14, range_uj=65712999613)
    return node.rapl("1", "package-1", 104).rapl("1:0", "dram", 13, range_uj=65712999613)


def sapphire_rapids(folder):
    node = FakeNode(folder).cpus(192, packages=2, threads=2, model=(0, 6, 0x8F))
    node.policies(range(192), 800000, 3800000).put(f"{CPU}/intel_pstate", status="active", no_turbo=0)
    node.uncore("package_00_die_00").uncore("package_01_die_00")
    node.rapl("0", "package-0", 320).rapl("0:0", "dram", 25).rapl("1", "psys", 850)
    return node.rapl("2", "package-1", 315).rapl("2:0", "dram", 25)


def epyc(folder, rapl=True):
    node = FakeNode(folder).cpus(128, packages=2, model=(2, 0x17, 0x31))
    node.policies(range(128), 1500000, 3400000, "acpi-cpufreq", "schedutil", [2250000, 2000000, 1500000])
    node.put("class/hwmon/hwmon3", name="amd_energy", energy1_label="Ecore000")
    node.counter("class/hwmon/hwmon3/energy1_input", 1.5)
    for socket, watts in enumerate((200, 195)):
        if rapl:
            node.rapl(f"{socket}", f"package-{socket}", watts, range_uj=65532610987)
            node.rapl(f"{socket}:0", "core", 1.5, range_uj=65532610987)
        node.put("class/hwmon/hwmon3", **{f"energy{129 + socket}_label": f"Esocket{socket}"})
        node.counter(f"class/hwmon/hwmon3/energy{129 + socket}_input", watts)
    return node


def laptop(folder):
    node = FakeNode(folder).cpus(12, model=(0, 6, 0x9A))
    node.policies(range(4), 400000, 4700000).policies(range(4, 12), 400000, 3500000)
    node.rapl("0", "package-0", 3.93).rapl("0:0", "core", 0.84).rapl("0:1", "uncore", 0.21)
    node.rapl("1", "psys", 9.61).rapl("0", "package-0", 3.78, kind="intel-rapl-mmio")
    return node.put("class/hwmon/hwmon0", name="acpitz").put("class/hwmon/hwmon1", name="coretemp")


def grace_hopper(folder):
    node = FakeNode(folder).cpus(72).policies(range(72), 81000, 3400000, "cppc_cpufreq", "performance")
    for number, (level, watts) in enumerate(
        {"Module": 420, "Grace": 100, "CPU": 53, "SysIO": 6.3}.items(), 1
    ):
        node.put(
            f"class/hwmon/hwmon{number}/device",
            name="power_meter",
            power1_average_interval=50,
            power1_oem_info=f"{level} Power Socket 0",
            power1_average=round(watts * 1e6),
        )
    return node


def cray_ex(folder):
    node = epyc(folder).put("cray/pm_counters", freshness=5000123, raw_scan_hz=10, power_cap="0 W 1 us")
    for part, watts, stamp in (
        ("", 451, " 1751450000100000 us"),
        ("cpu_", 33, " 1 us"),
        ("accel0_", 103, ""),
    ):
        node.put("cray/pm_counters", **{f"{part}power": f"{watts} W{stamp}"})
        node.counter(
            f"cray/pm_counters/{part}energy",
            watts,
            2178501771,
            spell=lambda j, stamp=stamp: f"{int(j)} J{stamp}",
        )
    return node
