"""Each joule counts once, and a bad reading is a gap."""

import ctypes
import os
import struct
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from hpctune.agent.setup import knobs_or_notice
from hpctune.config.run_options import RunOptions
from hpctune.doctor import hardware_checks
from hpctune.hardware import allocation
from hpctune.hardware.meters import amd_gpus, ipmi, open_meters
from hpctune.hardware.meters.meter import Meter, Reading, Scope
from hpctune.hardware.meters.series import Series
from tests.support import fake_node
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_node import CPU, FakeNode

PACKAGE_0 = "devices/virtual/powercap/intel-rapl/intel-rapl:0/energy_uj"


class Rig:
    """Meters on a fake node, with a clock of their own."""

    def __init__(self, node):
        self.node, self.notices, self.now_s = node, [], 1000.0
        self.meters = open_meters(node.roots, lambda notice: self.notices.append(notice.line))
        self.meters.sample(self.now_s)

    def step(self, seconds=1.0, powered=True):
        if powered:
            self.node.advance(seconds)
        self.now_s += seconds
        return dict(self.meters.sample(self.now_s))

    def await_answers(self, *names):
        """Slow meters are read by threads, in real time."""
        deadline_s = time.monotonic() + 20
        while not all(map(self.step(0.1).get, names)):
            assert time.monotonic() < deadline_s
            time.sleep(0.01)

    @property
    def energy_j(self):
        return self.meters.energy_j(self.now_s)

    @property
    def total(self):
        return [domain.name for domain in self.meters.domains if domain.in_total]


@pytest.fixture
def rig():
    rigs = []
    yield lambda node: rigs.append(Rig(node)) or rigs[-1]
    for one in rigs:
        one.meters.close()


@pytest.mark.parametrize(
    ("layout", "total_w", "apart"),
    [
        (fake_node.haswell, 236, {}),
        (fake_node.sapphire_rapids, 685, {"platform": 850}),
        (fake_node.epyc, 395, {}),
        (lambda folder: fake_node.epyc(folder, rapl=False), 395, {}),
        (fake_node.laptop, 3.93, {"platform": 9.61}),
        (fake_node.grace_hopper, 420, {"package-0": 100, "cores-0": 53, "sysio-0": 6.3}),
        (fake_node.cray_ex, 451, {"node-cpu": 33, "node-accel0": 103, "package-0": 200, "package-1": 195}),
    ],
)
def test_every_layout_counts_each_joule_once(tmp_path, rig, layout, total_w, apart):
    rig = rig(layout(tmp_path))
    rig.await_answers(*(domain.name for domain in rig.meters.domains))
    start_j = rig.energy_j
    watts = rig.step(10)
    assert sum(watts.pop(name) for name in rig.total) == approx(total_w)
    assert watts == approx(apart)
    assert rig.energy_j - start_j == approx(10 * total_w, rel=1e-3)
    assert (rig.meters.partial, rig.notices) == (False, [])


def test_the_zone_number_is_not_the_socket(tmp_path, rig):
    node = FakeNode(tmp_path).rapl("0", "package-0", 100).rapl("0:0", "dram", 10).rapl("1", "psys", 400)
    rig = rig(node.rapl("a", "package-1", 120).rapl("a:0", "dram", 15))
    assert rig.step() == approx(
        {"package-0": 100, "dram-0": 10, "platform": 400, "package-1": 120, "dram-1": 15}
    )
    assert rig.energy_j == approx(245)


def test_each_counter_wraps_at_its_own_range(tmp_path, rig):
    node = FakeNode(tmp_path).rapl("0", "package-0", 200, start_uj=262000000000)
    rig = rig(node.rapl("0:0", "dram", 20, start_uj=65700000000, range_uj=65712999613))
    assert rig.step() == approx({"package-0": 200, "dram-0": 20})
    assert node.get(PACKAGE_0) == "56671150"
    for _ in range(100):
        rig.step(30)
    assert (rig.energy_j, rig.meters.gaps) == (approx(220 * 3001), 0)


@pytest.mark.parametrize(
    ("second_uj", "second_w", "model", "total_w"),
    [(5000004000, 68, None, 68), (91000000000, 55, None, 123), (5000000000, 55, (0, 6, 0x55), 123)],
)
def test_dies_count_unless_they_mirror_one_counter(tmp_path, rig, second_uj, second_w, model, total_w):
    node = FakeNode(tmp_path).cpus(1, model=model).rapl("0", "package-0-die-0", 68, start_uj=5000000000)
    assert sum(
        rig(node.rapl("1", "package-0-die-1", second_w, start_uj=second_uj)).step().values()
    ) == approx(total_w)


def test_an_unreadable_counter_is_missing_not_zero(tmp_path, monkeypatch, rig):
    FakeKernel(node := fake_node.haswell(tmp_path), monkeypatch, root=False)
    rig = rig(node)
    assert (rig.step(), rig.energy_j) == ({}, None)
    assert len(rig.notices) == 1
    assert "intel-rapl:0/energy_uj" in rig.notices[0] and "lend_energy" in rig.notices[0]


def test_one_readable_package_of_two_is_partial(tmp_path, monkeypatch, rig):
    FakeKernel(node := fake_node.haswell(tmp_path), monkeypatch, root=False).grant(f"sys/{PACKAGE_0}")
    rig = rig(node)
    assert (rig.step(), rig.meters.partial) == ({"package-0": approx(105)}, True)
    assert len(rig.notices) == 1 and rig.notices[0].startswith("energy is partial")
    assert rig.meters.power_offset() == (30 + 2 * 60 + 200, "estimated")


def test_no_meter_at_all(tmp_path, rig):
    rig = rig(FakeNode(tmp_path))
    assert (rig.energy_j, len(rig.notices)) == (None, 1)


def test_a_counter_that_never_moves_gives_no_energy(tmp_path, rig):
    rig = rig(FakeNode(tmp_path).rapl("0", "package-0", 0))
    assert (rig.step(3), rig.energy_j) == ({"package-0": None}, None)
    assert "stuck" in rig.notices[0]


def test_a_counter_that_stalls_and_catches_up_shows_no_zero_and_no_spike(tmp_path, rig):
    rig = rig(FakeNode(tmp_path).rapl("0", "package-0", 100))
    watts = [rig.step(0.1, powered=False)["package-0"] for _ in range(9)]
    rig.node.advance(0.9)
    assert (watts, rig.step(0.1)) == ([None] * 9, {"package-0": approx(100)})
    assert (rig.energy_j, rig.meters.gaps > 0, rig.meters.partial) == (approx(100), True, False)


@pytest.mark.parametrize("reading", ["0", "200000000000", "-5", "18446744073709551615"])
def test_an_absurd_reading_is_a_gap(tmp_path, rig, reading):
    rig = rig(FakeNode(tmp_path).rapl("0", "package-0", 100, start_uj=90000000000))
    rig.step()
    rig.node.path(PACKAGE_0).write_text(reading + "\n")
    watts = [rig.step(powered=False), rig.step(), rig.step()]
    assert [sample["package-0"] for sample in watts] == [None, None, approx(100)]
    assert (rig.energy_j, rig.meters.partial) == (approx(200), True)
    assert len(rig.notices) == 1 and "absurd" in rig.notices[0]


def test_a_garbled_reading_loses_no_energy(tmp_path, rig):
    rig = rig(FakeNode(tmp_path).rapl("0", "package-0", 100))
    rig.node.advance(1)
    rig.node.path(PACKAGE_0).write_text("")
    assert [rig.step(powered=False), rig.step()] == [{"package-0": None}, {"package-0": approx(100)}]
    assert rig.energy_j == approx(200)


def test_a_silence_long_enough_to_hide_a_wrap_is_flagged(tmp_path, rig):
    rig = rig(FakeNode(tmp_path).rapl("0", "package-0", 400, range_uj=65532610987))
    rig.step()
    assert (rig.step(600), rig.meters.partial) == ({"package-0": None}, True)


@given(
    st.lists(
        st.tuples(
            st.floats(0, 5),
            st.none() | st.floats(-1e9, 1e9),
            st.none() | st.floats(-10, 1e5),
        ),
        max_size=30,
    )
)
def test_any_readings_give_rising_energy_and_no_zero_power(steps):
    readings = iter(steps)
    series = Series(Meter("m", "", Scope.PACKAGE, lambda: Reading(*next(readings)[1:]), range_j=262143.0))
    now_s = energy_j = 0.0
    for index, (seconds, *_) in enumerate(steps, 1):
        now_s += seconds
        series.update(now_s)
        assert energy_j <= series.energy_j <= 2000 * (now_s + 0.05 * index) + 1e-6
        energy_j, watts = series.energy_j, series.sample()
        assert watts is None or watts > 0


def test_a_coarse_counter_is_carried_forward_between_its_updates(tmp_path, rig):
    node = FakeNode(tmp_path).put("cray/pm_counters", power="450 W")
    rig = rig(node.counter("cray/pm_counters/energy", 450, spell=lambda joules: f"{int(joules)} J"))
    rig.step(1)
    assert (rig.step(0.06, powered=False), rig.energy_j) == ({"node": approx(450)}, approx(477))
    assert rig.meters.power_offset() == (0, "measured")
    assert rig.step(1, powered=False) == {"node": None}


def test_a_row_is_the_counters_mean_and_not_the_last_power(tmp_path, rig):
    node = FakeNode(tmp_path).put("cray/pm_counters", power="100 W")
    rig = rig(node.counter("cray/pm_counters/energy", 500, spell=lambda joules: f"{int(joules)} J"))
    assert [rig.step(), rig.step()] == [{"node": 500}] * 2


def test_a_cray_read_that_overlaps_a_scan_is_repeated(tmp_path, monkeypatch, rig):
    node = FakeNode(tmp_path).put("cray/pm_counters", freshness=1, energy="1000 J")
    kernel, rig = FakeKernel(node, monkeypatch), rig(node)
    node.put("cray/pm_counters", energy="1099 J")

    def scan_during_read(descriptor, size, offset):
        data = os.pread(descriptor, size, offset)
        if data == b"1099 J\n":
            node.put("cray/pm_counters", freshness=2, energy="1400 J")
        return data

    kernel.pread = scan_during_read
    assert rig.step() == {"node": 400}


@pytest.mark.parametrize(
    ("platform_w", "offset"), [(850, (approx(740), "measured")), (60, (70, "estimated"))]
)
def test_the_offset_is_measured_against_a_platform_meter_that_covers_the_node(
    tmp_path, rig, platform_w, offset
):
    rig = rig(fake_node.small(tmp_path).rapl("1", "psys", platform_w))
    assert rig.meters.power_offset() == (70, "estimated")
    for _ in range(6):
        rig.step()
    assert rig.meters.power_offset() == offset


@pytest.mark.parametrize("folder", ["hwmon7", "hwmon7/device"])
def test_an_acpi_meter_is_the_total_where_nothing_finer_exists(tmp_path, rig, folder):
    rig = rig(FakeNode(tmp_path).put(f"class/hwmon/{folder}", name="power_meter", power1_average=310000000))
    rig.await_answers("acpi")
    start_j = rig.energy_j
    assert (rig.step(2), rig.energy_j - start_j, rig.total) == ({"acpi": approx(310)}, approx(620), ["acpi"])
    assert rig.step(400) == {"acpi": None}  # the same to the microwatt for minutes


def ipmi_node(folder, monkeypatch, script):
    node = fake_node.small(folder)
    (node.roots.dev / "ipmi0").touch()
    (folder / "ipmitool").write_text(f'#!/bin/sh\n[ "$*" = "dcmi power reading" ] || exit 1\n{script}\n')
    (folder / "ipmitool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return node


def test_a_slow_meter_never_delays_a_fast_one(tmp_path, monkeypatch, rig):
    os.mkfifo(gate := tmp_path / "gate")
    answer = "echo '    Instantaneous power reading:                   260 Watts'"
    rig = rig(ipmi_node(tmp_path, monkeypatch, f"[ -p {gate} ] && read x <{gate} && rm {gate}; {answer}"))
    assert rig.step() == {"ipmi": None, "package-0": approx(100), "dram-0": approx(10)}
    assert rig.meters.gaps == 0
    gate.write_text("go\n")
    rig.await_answers("ipmi")
    for _ in range(6):
        rig.step()
    assert rig.meters.power_offset() == (approx(150), "measured")


def test_a_deactivated_controller_gives_no_zero(tmp_path, monkeypatch, rig):
    answer = "echo 'Instantaneous power reading: 0 Watts'; echo 'Power reading state is: deactivated'"
    assert rig(ipmi_node(tmp_path, monkeypatch, answer)).step().get("ipmi") is None


@pytest.mark.parametrize(
    ("watts", "accepted"), [((260, 260, 262), [False, False, True]), ((260,) * 3, [False] * 3)]
)
def test_a_reading_beside_deactivated_counts_once_it_moves(tmp_path, monkeypatch, watts, accepted):
    node = ipmi_node(
        tmp_path, monkeypatch, f"cat {tmp_path}/answer; echo 'Power reading state is: deactivated'"
    )
    (meter,), found = ipmi.find(node.roots), []
    for each in watts:
        (tmp_path / "answer").write_text(f"Instantaneous power reading: {each} Watts\n")
        try:
            found.append(meter.read().watts == each)
        except ValueError:
            found.append(False)
    assert found == accepted


@pytest.mark.parametrize(
    ("model", "counts", "watts"),
    [
        ((0, 6, 0x3F), {0x611: 100 << 14, 0x619: 10 << 16}, {"package-0": 100, "dram-0": 10}),
        ((0, 6, 0x8F), {0x611: 100 << 14, 0x619: 10 << 14}, {"package-0": 100, "dram-0": 10}),
        ((2, 0x19, 1), {0xC001029B: 100 << 14}, {"package-0": 100}),
    ],
)
def test_rapl_registers_have_their_units_and_wrap_at_32_bits(
    tmp_path, monkeypatch, rig, model, counts, watts
):
    node = FakeNode(tmp_path).cpus(2, model=model)
    node.msr(0, {})
    node.msr(1, {})
    kernel = FakeKernel(node, monkeypatch)
    kernel.registers = {(0, register): 2**32 - 7 for register in counts}
    kernel.registers[0, 0xC0010299 if model[0] else 0x606] = 0xA0E03
    rig = rig(node)
    kernel.registers |= {(0, register): count - 7 for register, count in counts.items()}
    assert rig.step() == approx(watts)


@pytest.mark.needs("root")
def test_rapl_by_perf_reads_a_real_event(tmp_path, rig):
    """The kernel's CPU clock stands in for the energy event: at 1e-7 J a nanosecond it draws 100 W."""
    pmu = "bus/event_source/devices/power"
    node = FakeNode(tmp_path).put(pmu, type=1, cpumask=min(os.sched_getaffinity(0))).put(CPU, online=0)
    meters = open_meters(
        node.put(f"{pmu}/events", **{"energy-pkg": "event=0x00", "energy-pkg.scale": 1e-7}).roots, print
    )
    first_s = time.monotonic()
    meters.energy_j(first_s)
    started_s = time.monotonic()
    time.sleep(0.1)
    ending_s = time.monotonic()
    energy_j = meters.energy_j(ending_s + 10)
    assert 99 * (ending_s - started_s) <= energy_j <= 101 * (time.monotonic() - first_s)
    assert [(domain.name, domain.source) for domain in meters.domains] == [("package-0", "RAPL (perf)")]
    meters.close()


# GPU 0 counts energy. GPU 1 is too old for that, and GPU 2 belongs to another job.
NVML = """
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = 8 + index; return index == 2 ? 4 : 0; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = gpu == 8 ? 250000 : 70000; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *millijoules) {
  static unsigned long long total;
  *millijoules = total += 25000;
  return gpu == 8 ? 0 : 3;
}
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    import pynvml

    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=NVML.encode(), check=True)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))


@pytest.mark.needs("gcc")
def test_gpus_count_through_the_real_binding_and_a_stand_in_library(tmp_path, monkeypatch, rig, nvml):
    node = fake_node.small(tmp_path)
    (node.roots.dev / "nvidia0").touch()
    rig = rig(node)
    rig.await_answers("gpu-0", "gpu-1")
    assert rig.total == ["package-0", "dram-0", "gpu-0", "gpu-1"]
    assert rig.step(0.1) == approx({"package-0": 100, "dram-0": 10, "gpu-0": 250, "gpu-1": 70})


def test_gpus_without_the_extra_raise_the_estimate(tmp_path, monkeypatch, rig):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    node = fake_node.small(tmp_path)
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (node.roots.dev / name).touch()
    rig = rig(node)
    assert rig.meters.power_offset() == (70 + 600, "estimated")
    assert "hpctune[gpu]" in rig.notices[0]


def gpu_node(folder, monkeypatch, opened):
    node = fake_node.small(folder)
    for number in range(4):
        (node.roots.dev / f"nvidia{number}").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: int(path.name[-1]) < opened)
    return node


@pytest.mark.needs("gcc")
@pytest.mark.parametrize(("job_gpus", "are_others", "gpus_w"), [("0,1,2,3", False, 600), ("0,1", True, 100)])
def test_gpus_that_other_tasks_are_bound_to_are_estimated_and_marked(
    tmp_path, monkeypatch, rig, nvml, job_gpus, are_others, gpus_w
):
    monkeypatch.setenv("SLURM_STEP_GPUS", job_gpus)
    rig = rig(gpu_node(tmp_path, monkeypatch, opened=2))
    assert (rig.meters.partial, rig.meters.power_offset()[0]) == (True, 70 + gpus_w)
    assert rig.meters.lacks_only_others_gpus == are_others
    assert "2 of 4 GPUs" in rig.notices[0]


def test_a_cpu_job_on_a_gpu_node_counts_the_gpus_as_idle(tmp_path, monkeypatch, rig):
    rig = rig(gpu_node(tmp_path, monkeypatch, opened=0))
    assert (rig.meters.partial, rig.meters.power_offset()[0]) == (True, 70 + 4 * 50)
    assert rig.meters.lacks_only_others_gpus
    assert "may use none" in rig.notices[0] and "extra" not in rig.notices[0]


@pytest.mark.parametrize("can_read_counters", [False, True])
def test_a_mistake_in_the_sites_file_is_told_in_one_line(tmp_path, monkeypatch, rig, can_read_counters):
    FakeKernel(node := fake_node.small(tmp_path), monkeypatch, root=can_read_counters)
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text("[site]\nlend_energy = true\nmax_slowdwn = 3")
    rig, more = rig(node), []
    assert knobs_or_notice(RunOptions(), node.roots, rig.meters, "7", more.append, is_capped=False) is None
    (line,) = [*rig.notices, *(notice.line for notice in more)]
    assert "administrator corrects" in line and "'max_slowdwn'" in line and "hooks" not in line
    assert line.endswith("perhaps you mean max_slowdown.")


def test_a_job_that_is_granted_no_counter_is_told_the_true_cause(tmp_path, monkeypatch, rig):
    FakeKernel(node := fake_node.small(tmp_path), monkeypatch, root=False)
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text("[site]\nlend_energy = true")
    allocation.hooks_dir(node.roots).mkdir(parents=True)
    allocation.verdict_path(node.roots, "7").write_text(allocation.SHARED)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (notice,) = rig(node).notices
    assert "--exclusive" in notice and "lend_energy" not in notice and "chmod" not in notice


GPU, OTHER_GPU = "0000:c1:00.0", "0000:c6:00.0"


def pci(node, address, vendor, kind="0x038000", **more):
    return node.put(f"bus/pci/devices/{address}", vendor=vendor, **{"class": kind}, **more)


def intel_gpu(node, driver, address=GPU, **channels_w):
    pci(node, address, "0x8086", "0x030000")
    (link := node.path(f"bus/pci/drivers/{driver}/{address}")).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(node.path(f"bus/pci/devices/{address}"))
    for channel, watts in channels_w.items():
        node.counter(f"bus/pci/devices/{address}/hwmon/hwmon4/{channel}_input", watts)
    return node


def write_metrics(node, revision, joules):
    """As the kernel's structures have it. Revision 9 is a list of values, each after its tag."""
    count = struct.pack("<Q", round(joules * 65536))
    if revision == 9:
        values = [(0, 2, 1, b"\x2d\0"), (41, 0, 3, b"\1\2\3"), (6, 6, 1, b"\7" * 8), (7, 6, 1, count)]
        body = struct.pack("<i", len(values))
        body += b"".join(
            struct.pack("<Q", 2 << 24 | t << 20 | name << 10 | n) + v for name, t, n, v in values
        )
    else:
        body = b"\7" * ({5: 88, 6: 16}.get(revision, 24) - 4) + count
    node.path(f"bus/pci/devices/{GPU}/gpu_metrics").write_bytes(struct.pack("<HBB", 0, 1, revision) + body)


@pytest.mark.parametrize(
    ("device", "revision"), [("0x740f", 3), *(("0x74a1", n) for n in range(4, 10)), ("0x7777", 9)]
)
def test_an_instincts_counter_is_found_in_each_layout(tmp_path, rig, device, revision):
    write_metrics(node := pci(fake_node.small(tmp_path), GPU, "0x1002", device=device), revision, 1000)
    rig = rig(node)
    write_metrics(node, revision, 1500)
    assert (rig.step()[f"gpu-{GPU}"], rig.energy_j) == (500, approx(610))
    assert (rig.meters.partial, rig.notices) == (False, [])


@pytest.mark.parametrize(
    ("device", "revision", "sensor"),
    [("0x738c", 3, "power1_average"), ("0x74a1", 12, "power1_input"), ("0x66a1", None, "power1_average")],
)
def test_an_amd_gpu_with_no_known_counter_is_metered_by_its_power(tmp_path, rig, device, revision, sensor):
    node = pci(fake_node.small(tmp_path), GPU, "0x1002", device=device)
    if revision:
        write_metrics(node, revision, 1000)
    rig = rig(node.put(f"bus/pci/devices/{GPU}/hwmon/hwmon3", **{sensor: 300_000_000}))
    rig.await_answers(f"gpu-{GPU}")
    start_j = rig.energy_j
    for _ in range(40):  # whole watts can stay the same for minutes
        rig.step(10)
    assert (rig.energy_j - start_j, rig.meters.partial) == (approx(400 * 410), False)


def test_an_unknown_layout_with_no_power_is_named_as_the_cause(tmp_path, rig):
    write_metrics(node := pci(fake_node.small(tmp_path), GPU, "0x1002", device="0x74a1"), 12, 1000)
    rig = rig(node)
    (notice,) = rig.notices
    assert "1.12" in notice and "upgrade" in notice and "lend_energy" not in notice
    assert (rig.meters.partial, rig.meters.power_offset()[0]) == (True, 70 + 300)


@given(st.binary(max_size=60), st.sampled_from([3, 8, 9]))
def test_any_table_gives_a_counter_or_a_reason(tmp_path_factory, body, revision):
    (path := tmp_path_factory.getbasetemp() / "gpu_metrics").write_bytes(bytes([0, 0, 1, revision]) + body)
    try:
        assert amd_gpus._read_counter(path, "0x740f").joules >= 0
    except OSError as error:
        assert error.strerror


def test_a_second_die_adds_no_meter_and_an_apus_counter_replaces_rapl(tmp_path, rig):
    node = fake_node.small(tmp_path).instinct(GPU).instinct(OTHER_GPU, joules=0)
    dies = rig(node)
    assert (dies.total[2:], dies.meters.partial) == ([f"gpu-{GPU}"], False)
    apus = rig(node.instinct(GPU, "0x74a0", 5).instinct(OTHER_GPU, "0x74a0", 5))
    assert (apus.total, apus.meters.partial) == (["module-0", "module-1"], False)


@pytest.mark.parametrize(
    ("driver", "channels_w"),
    [("xe", {"energy2": 300}), ("xe", {"energy1": 300, "energy2": 250}), ("i915", {"energy1": 300})],
)
def test_an_intel_gpu_counts_once(tmp_path, rig, driver, channels_w):
    node = intel_gpu(fake_node.small(tmp_path), driver, **channels_w)
    tile = f"bus/pci/devices/{GPU}/hwmon/hwmon5"
    rig = rig(node.put(tile, name="i915_gt0").counter(f"{tile}/energy1_input", 120))
    rig.step()
    assert (rig.energy_j, rig.meters.partial) == (approx(410), False)


def test_gpus_of_two_vendors_both_count(tmp_path, rig):
    node = intel_gpu(fake_node.small(tmp_path).instinct(GPU), "xe", OTHER_GPU, energy1=50)
    assert rig(node).total[2:] == [f"gpu-{GPU}", f"gpu-{OTHER_GPU}"]


@pytest.mark.parametrize(
    ("vendor", "kind"), [("0x1002", "0x038000"), ("0x8086", "0x030000"), ("0x1da3", "0x120000")]
)
def test_a_gpu_with_no_meter_makes_the_total_partial_and_raises_the_offset(tmp_path, rig, vendor, kind):
    rig = rig(pci(fake_node.small(tmp_path), GPU, vendor, kind))
    assert (rig.meters.partial, rig.meters.lacks_only_others_gpus) == (True, False)
    assert rig.meters.power_offset() == (70 + 300, "estimated")
    assert f"GPU at {GPU}" in rig.notices[0]


def test_consoles_and_integrated_gpus_are_not_missed(tmp_path, rig):
    node = pci(fake_node.small(tmp_path), "0000:03:00.0", "0x1a03", "0x030000")
    pci(node, "0000:00:02.0", "0x8086", "0x030000")
    pci(node, OTHER_GPU, "0x10de", "0x068000")  # an NVLink switch
    pci(node, GPU, "0x1002", "0x030000").path(f"bus/pci/devices/{GPU}/gpu_metrics").write_bytes(b"\0\0\2\1")
    rig = rig(node.put(f"bus/pci/devices/{GPU}/hwmon/hwmon3", power1_average=20_000_000))
    assert (rig.total, rig.meters.partial) == (["package-0", "dram-0"], False)


def test_a_package_with_no_zone_makes_the_total_partial(tmp_path, rig):
    node = fake_node.small(tmp_path).put(f"{CPU}/cpu1/topology", physical_package_id=1)
    rig = rig(node)
    assert (rig.meters.partial, rig.meters.power_offset()[0]) == (True, 30 + 80 + 20 + 200)
    assert "1 of 2 CPU packages" in rig.notices[0]


@pytest.mark.parametrize(("dead", "live_w", "offset_w"), [("gpu", 110, 370), ("dram", 400, 90)])
def test_a_counter_that_never_moves_leaves_the_rest_counted(tmp_path, rig, dead, live_w, offset_w):
    node = FakeNode(tmp_path).rapl("0", "package-0", 100).rapl("0:0", "dram", 0 if dead == "dram" else 10)
    rig = rig(intel_gpu(node, "xe", energy1=0 if dead == "gpu" else 300))
    rig.step()
    gaps = rig.meters.gaps
    rig.step(9)
    assert (rig.energy_j, rig.meters.partial, rig.meters.gaps) == (approx(10 * live_w), True, gaps)
    assert (len(rig.total), rig.meters.power_offset()[0]) == (2, offset_w)
    assert dead in rig.notices[0] and "not counted" in rig.notices[0]


def test_a_counter_that_starts_late_returns_to_the_total(tmp_path, rig):
    rig = rig(node := intel_gpu(fake_node.small(tmp_path), "xe", energy1=0))
    rig.step()
    node.put(f"bus/pci/devices/{GPU}/hwmon/hwmon4", energy1_input=330_000_000)
    gaps = rig.meters.gaps
    rig.step(0.1, powered=False)
    assert (rig.energy_j, rig.meters.partial, rig.meters.gaps) == (approx(440), False, gaps + 1)
    assert rig.meters.power_offset()[0] == 70


def test_a_dead_node_counter_gives_way_to_the_processors_but_nothing_is_tuned_by_them(tmp_path, rig):
    rig = rig(fake_node.small(tmp_path).put("cray/pm_counters", energy="1000 J"))
    rig.step()
    gaps = rig.meters.gaps
    rig.step()
    assert rig.meters.gaps > gaps
    assert (rig.total, rig.energy_j) == (["package-0", "dram-0"], approx(220))
    assert rig.meters.power_offset() == (70, "estimated")


def test_the_doctor_names_a_dead_counter_and_shows_the_rest(tmp_path, monkeypatch):
    node = intel_gpu(fake_node.small(tmp_path), "xe", energy1=0)
    clock = SimpleNamespace(sleep=node.advance, monotonic=iter([0.0, hardware_checks.WATCH_S]).__next__)
    monkeypatch.setattr(hardware_checks, "time", clock)
    dead, rest = hardware_checks.check_meters(node.roots, open_meters(node.roots, print))
    assert (dead.status, rest.status) == ("warning", "ok")
    assert GPU in dead.summary and rest.summary.startswith("110 W now")
