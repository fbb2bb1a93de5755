"""Each back end against the strict kernel."""

import errno
import os
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpctune.hardware.knobs import cpufreq
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.session.held_knobs import AxisError
from hpctune.model.errors import HpctuneError
from tests.support import fake_node
from tests.support.fake_kernel import UNLIMITED, FakeKernel
from tests.support.fake_node import CPU, UNCORE, FakeNode, limit, steps


@pytest.mark.parametrize(
    ("layout", "core_ends", "uncore_ends"),
    [
        (fake_node.haswell, (1200, 2501), (1200, 3000)),
        (fake_node.sapphire_rapids, (800, 3800), (800, 2500)),
        (fake_node.epyc, (1500, 2250), ()),
        (fake_node.laptop, (400, 4700), ()),
        (fake_node.grace_hopper, (100, 3400), ()),
        (fake_node.cray_ex, (1500, 2250), ()),
    ],
)
def test_every_layout_is_tuned_and_restored(
    tmp_path, monkeypatch, take, notices, layout, core_ends, uncore_ends
):
    kernel = FakeKernel(node := layout(tmp_path), monkeypatch)
    before = node.state(), [kernel.limits(number) for number in (0, 11)]
    held = take(node)
    assert (steps(held, "core")[0], steps(held, "core")[-1]) == core_ends
    assert steps(held, "uncore")[:1] + steps(held, "uncore")[-1:] == uncore_ends

    limit(held, "core", 2000, range(192))
    limit(held, "uncore", 1500)
    kernel.settle()
    assert {policy.limit["max"] for policy in kernel.policies.values()} == {2000000}
    assert [knob.read_cap_khz() for knob in held.knobs.get("uncore", ())] == [1500000] * len(uncore_ends)

    assert held.restore() == []
    assert (node.state(), [kernel.limits(number) for number in (0, 11)]) == before
    assert set(kernel.registers.values()) <= {0x0C1E}
    assert notices == []


@pytest.mark.parametrize(
    ("driver", "governor"),
    [
        ("intel_cpufreq", "schedutil"),
        ("intel_pstate", "powersave"),
        ("amd-pstate", "schedutil"),
        ("amd-pstate-epp", "powersave"),
        ("cppc_cpufreq", "performance"),
    ],
)
def test_a_driver_with_no_table_is_moved_by_its_upper_limit_alone(
    tmp_path, monkeypatch, take, notices, driver, governor
):
    node = FakeNode(tmp_path).cpus(1).policy([0], 800000, 3500000, driver, governor)
    kernel = FakeKernel(node, monkeypatch)
    held = take(node)
    limit(held, "core", 2000, [0])
    assert steps(held, "core") == tuple(range(800, 3501, 100))
    assert kernel.limits(0) == (800000, 2000000)
    assert {path.name for path in kernel.writes} == {"scaling_max_freq"}
    assert notices == []


def test_amd_pstate_stops_where_it_stops_saving(tmp_path, take):
    node = FakeNode(tmp_path).cpus(1)
    node.policy([0], 400000, 3707054, "amd-pstate", "schedutil", amd_pstate_lowest_nonlinear_freq=1804000)
    assert steps(take(node), "core") == (*range(1900, 3701, 100), 3707)


def test_a_step_that_is_no_whole_megahertz_is_still_reached(tmp_path, take):
    node = FakeNode(tmp_path).cpus(1).policy([0], 1036800, 2016000, table=[1036800, 1497600, 2016000])
    held = take(node)
    limit(held, "core", steps(held, "core")[1], [0])
    assert node.core_cap(0) == 1497600


def test_the_turbo_entry_is_only_the_top_of_the_grid(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.haswell(tmp_path), monkeypatch)
    held = take(node)
    assert cpufreq.stands_for_turbo(held.knobs["core"][0])
    limit(held, "core", 2500, [0])
    assert kernel.limits(0)[1] == 2500000
    limit(held, "core", 2501, [0])
    assert kernel.limits(0)[1] == 2501000


def test_a_core_is_slowed_with_its_sibling(tmp_path, monkeypatch, take):
    node = FakeNode(tmp_path).cpus(4, threads=2).policies(range(4), 800000, 3000000)
    kernel = FakeKernel(node, monkeypatch, delay_s=0)
    held = take(node)
    limit(held, "core", 1500, [3])
    assert [kernel.core_khz(cpu) for cpu in range(4)] == [3000000, 1500000, 3000000, 1500000]
    assert held.groups["core"] == [{0, 2}, {1, 3}]


def test_an_offline_cpu_is_never_touched(tmp_path, monkeypatch, take):
    node = FakeNode(tmp_path).cpus(4).policies(range(4), 800000, 3000000).put(CPU, online="0,2-3")
    kernel = FakeKernel(node, monkeypatch)
    kernel.policies[1].offline = True
    held = take(node)
    limit(held, "core", 1000, range(4))
    assert [kernel.limits(cpu)[1] for cpu in range(4)] == [1000000, 3000000, 1000000, 1000000]
    assert held.restore() == []
    assert {path.parent.name for path in kernel.writes} == {"policy0", "policy2", "policy3"}


def test_unequal_cores_keep_to_their_own_range(tmp_path, monkeypatch, take, notices):
    node = (
        FakeNode(tmp_path).cpus(8).policy([0, 1, 2, 3], 200000, 1400000).policy([4, 5, 6, 7], 200000, 2000000)
    )
    kernel = FakeKernel(node, monkeypatch)
    held = take(node)
    kernel.writes.clear()
    limit(held, "core", 1800, range(8))
    assert (kernel.limits(0)[1], kernel.limits(4)[1]) == (1400000, 1800000)
    assert notices == ["1800 MHz is above the limit of policy0, which stays at 1400 MHz."]
    assert len(kernel.writes) == 1
    assert held.groups["core"] == [{0, 1, 2, 3}, {4, 5, 6, 7}]
    held.restore()
    assert (kernel.limits(0)[1], kernel.limits(4)[1]) == (1400000, 2000000)


def test_policies_that_are_only_under_each_cpu(tmp_path, take):
    node = FakeNode(tmp_path).cpus(1).policy([0], 800000, 3000000)
    node.path(f"{CPU}/cpu0/cpufreq").unlink()
    node.path(f"{CPU}/cpufreq/policy0").rename(node.path(f"{CPU}/cpu0/cpufreq"))
    limit(take(node), "core", 900, [0])
    assert node.get(f"{CPU}/cpu0/cpufreq/scaling_max_freq") == "900000"


def test_restoring_means_the_earlier_values(tmp_path, monkeypatch, take, notices):
    node = FakeNode(tmp_path).cpus(2)
    node.policy(
        [0], 1000000, 3700000, governor="schedutil", scaling_min_freq=1500000, scaling_max_freq=2100000
    )
    node.policy([1], 1000000, 3700000).uncore(highest=2400000, max_freq_khz=2000000)
    kernel, before = FakeKernel(node, monkeypatch), node.state()
    held = take(node)
    assert "already limited to 2100 of 3700 MHz" in notices[0]
    limit(held, "core", 1000, [0, 1])
    limit(held, "uncore", 800)
    assert kernel.limits(0) == (1000000, 1000000)
    assert held.restore() == []
    assert (kernel.limits(0), kernel.limits(1)) == ((1500000, 2100000), (1000000, 3700000))
    assert node.state() == before
    kernel.writes.clear()
    assert (held.restore(), kernel.writes) == ([], [])


def test_a_late_limit_is_not_taken_for_the_nodes_own(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch, delay_s=0.05)
    first = take(node)
    limit(first, "core", 1300, range(4))
    kernel.settle()
    first.restore()
    assert steps(take(node), "core")[-1] == 3000


@pytest.mark.parametrize("cause", ["heat", "firmware"])
def test_a_throttle_is_not_made_permanent(tmp_path, monkeypatch, take, notices, cause):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch)
    kernel.policies[0].throttle = 1800000
    kernel.settle()
    if cause == "heat":
        node.put("class/thermal/cooling_device0", type="Processor", cur_state=2)
    else:
        node.put(f"{CPU}/cpufreq/policy0", bios_limit=1800000)
    held = take(node)
    limit(held, "core", 1300, range(4))
    held.restore()
    assert kernel.policies[0].request["max"] == UNLIMITED
    assert "throttling" in notices[0]


def test_a_throttle_at_the_end_is_no_failed_restore(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch)
    held = take(node)
    limit(held, "core", 1300, [0])
    kernel.policies[0].throttle = 1800000
    node.put("class/thermal/cooling_device0", type="Processor", cur_state=2)
    kernel.settle()
    assert held.restore() == []
    assert kernel.policies[0].request["max"] == 3000000


@pytest.mark.parametrize("switch", [{"no_turbo": 1}, {"max_perf_pct": 70}])
@pytest.mark.parametrize("shown_highest", [3000000, 2100000])
def test_cores_under_a_switch_of_the_sites_are_tuned_and_rise_when_it_is_off(
    tmp_path, monkeypatch, take, switch, shown_highest
):
    kernel = FakeKernel(node := fake_node.small(tmp_path).put(f"{CPU}/intel_pstate", **switch), monkeypatch)
    for number, policy in kernel.policies.items():
        policy.throttle = 2100000
        if "no_turbo" in switch:
            node.put(f"{CPU}/cpufreq/policy{number}", cpuinfo_max_freq=shown_highest)
    kernel.settle()
    limit(held := take(node), "core", 1300)
    assert (steps(held, "core")[-1], kernel.limits(3)[1], held.restore()) == (2100, 1300000, [])
    for policy in kernel.policies.values():
        policy.throttle = UNLIMITED
    assert {kernel.limits(cpu) for cpu in range(4)} == {(1200000, 3000000)}


def test_steps_that_intel_pstate_rounds_up_to_the_top_are_merged(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch, delay_s=0)
    for policy in kernel.policies.values():
        policy.turbo_from = 2600000
    assert steps(take(node), "core")[-3:] == (2500, 2600, 3000)


def test_a_packages_minimum_shrinks_the_axis_of_its_clusters(tmp_path, monkeypatch, take, notices):
    node = FakeNode(tmp_path).cpus(1).uncore("uncore00", min_freq_khz=1800000, package_id=0)
    FakeKernel(node, monkeypatch).uncore_floor_khz = 1600000
    before, held = node.state(), take(node)
    limit(held, "uncore", 800)
    assert (steps(held, "uncore")[0], node.uncore_cap("uncore00")) == (1600, 1600000)
    assert (held.restore(), node.state(), notices) == ([], before, [])


def test_a_check_that_cannot_read_the_delivered_clock_says_so(tmp_path, monkeypatch, take, notices):
    node = FakeNode(tmp_path).cpus(1).uncore(current_freq_khz=2500000)
    FakeKernel(node, monkeypatch, root=False).grant(f"sys/{UNCORE}/*/m??_freq_khz")
    take(node)
    assert "current_freq_khz, so an ignored frequency limit goes unnoticed" in notices[0]


@pytest.mark.parametrize("governor", ["powersave", "userspace"])
def test_a_governor_that_holds_the_clock_is_reported(tmp_path, take, notices, governor):
    take(FakeNode(tmp_path).cpus(1).policy([0], 800000, 3000000, "acpi-cpufreq", governor))
    assert governor in notices[0] and "cpupower frequency-set -g performance" in notices[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(requests=st.lists(st.none() | st.integers(-5, 9000), max_size=8), before_qos=st.booleans())
def test_any_requests_keep_the_limits_in_order_and_are_undone(
    tmp_path_factory, monkeypatch, take, requests, before_qos
):
    node = fake_node.small(tmp_path_factory.mktemp("node"), cpus=1)
    kernel, before = FakeKernel(node, monkeypatch, before_qos=before_qos, delay_s=0.001), node.state()
    held = take(node)
    for mhz in requests:
        limit(held, "core", mhz, [0])
        limit(held, "uncore", mhz)
        wanted_khz = max((mhz if mhz is not None else 9000) // 100 * 100000, 800000)
        assert kernel.limits(0) == (min(wanted_khz, 1200000), min(wanted_khz, 3000000))
        assert node.uncore_cap() == min(wanted_khz, 2400000)
    assert held.restore() == []
    assert (kernel.limits(0), node.state(), kernel.crossed_limits) == ((1200000, 3000000), before, False)


@pytest.mark.parametrize("agent_types", [True, False])
def test_with_tpmi_only_the_clusters_are_written(tmp_path, monkeypatch, take, agent_types):
    node = FakeNode(tmp_path).cpus(1).uncore()
    for name, highest, agents in (("00", 2200000, "core"), ("01", 2200000, "core"), ("02", 2500000, "io")):
        node.uncore(
            f"uncore{name}", highest=highest, package_id=0, **{"agent_types": agents} if agent_types else {}
        )
    kernel, before = FakeKernel(node, monkeypatch, root=False), node.state()
    kernel.grant(f"sys/{UNCORE}/*/m??_freq_khz")
    held = take(node)
    limit(held, "uncore", 2300)
    assert [node.uncore_cap(f"uncore0{n}") for n in range(3)] == [2200000, 2200000, 2300000]
    limit(held, "uncore", 1000)
    held.restore()
    assert {path.parent.name for path in kernel.writes} == {"uncore00", "uncore01", "uncore02"}
    assert node.state() == before


def msr_node(folder, name="msr", bits=0x0C1E, model=(0, 6, 0x3F)):
    node = FakeNode(folder).cpus(2, packages=2, model=model)
    for cpu in range(2):
        node.msr(cpu, {0x620: bits}, name)
    return node


@pytest.mark.parametrize("name", ["msr", "msr_safe"])
def test_the_uncore_register_keeps_its_other_bits(tmp_path, monkeypatch, take, name):
    kernel = FakeKernel(node := msr_node(tmp_path, name, 0xAB0000_9898), monkeypatch)
    held = take(node)
    limit(held, "uncore", 1500)
    assert kernel.registers == {(0, 0x620): 0xAB0000_8F8F, (1, 0x620): 0xAB0000_8F8F}
    held.restore()
    assert set(kernel.registers.values()) == {0xAB0000_9898}


def test_msr_safe_that_drops_the_bits_is_noticed(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := msr_node(tmp_path, "msr_safe"), monkeypatch, root=False)
    kernel.grant("dev/cpu/*/msr_safe")
    kernel.allow_list[0x620] = 0x7F00
    with pytest.raises(HpctuneError, match="0x7f7f"):
        limit(take(node), "uncore", 1500)


def test_owning_the_raw_msr_device_grants_nothing(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := msr_node(tmp_path), monkeypatch, root=False)
    kernel.grant("dev/cpu/*/msr")
    assert take(node) is None


def test_lockdown_is_named(tmp_path, monkeypatch, take, notices):
    node = msr_node(tmp_path).put("kernel/security", lockdown="none [integrity] confidentiality")
    kernel = FakeKernel(node, monkeypatch)
    kernel.lockdown = True
    assert take(node) is None
    assert "lockdown" in notices[0] and kernel.writes == []


@pytest.mark.parametrize(
    ("model", "bits"), [((2, 0x19, 1), 0x0C1E), ((0, 6, 0xAD), 0x0C1E), ((0, 6, 0x55), 0)]
)
def test_the_register_is_left_alone_on_amd_tpmi_and_hypervisors(tmp_path, take, model, bits):
    assert take(msr_node(tmp_path, model=model, bits=bits)) is None


def test_where_only_the_upper_limit_is_open_it_wins_over_the_lower(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch, root=False)
    kernel.grant(f"sys/{CPU}/cpufreq/*/scaling_max_freq")
    held = take(node)
    limit(held, "core", 800, [0])
    assert (steps(held, "core")[0], steps(held, "uncore"), kernel.limits(0)) == (
        800,
        (),
        (800000, 800000),
    )


def check_often(held, count):
    """Lets each look at the speeds finish, as the second between two checks does."""
    for _ in range(count):
        before = set(threading.enumerate())
        held.check()
        for thread in set(threading.enumerate()) - before:
            thread.join()


def test_a_knob_that_does_nothing_is_named(tmp_path, monkeypatch, take, notices):
    node = FakeNode(tmp_path).cpus(16).policies(range(16), 800000, 3000000, scaling_cur_freq=0)
    kernel = FakeKernel(node, monkeypatch, delay_s=0)
    held = take(node)
    limit(held, "core", 1500, range(16))
    check_often(held, 20)
    assert notices == []
    kernel.policies[13].obeys = False
    with pytest.raises(AxisError, match=r"policy13 .intel_pstate. was limited to 1500 MHz but reads 2998"):
        check_often(held, 20)


def test_a_slow_read_of_the_speed_holds_up_neither_a_check_nor_a_switch(tmp_path, monkeypatch, take):
    reading, released = threading.Event(), threading.Event()

    def read_slowly(knob):
        reading.set()
        assert released.wait(30)
        return 3000000

    monkeypatch.setattr(Knob, "read_speed_khz", read_slowly)
    held = take(node := fake_node.small(tmp_path, cpus=1))
    limit(held, "core", 1500)
    held.check()
    assert reading.wait(30)
    held.check()
    limit(held, "core", 2000)
    assert node.core_cap(0) == 2000000
    released.set()


def test_an_idle_core_that_shows_its_base_frequency_is_no_fault(tmp_path, take, notices):
    node = (
        FakeNode(tmp_path)
        .cpus(1)
        .policy([0], 800000, 3000000, scaling_cur_freq=2099998, base_frequency=2100000)
    )
    held = take(node)
    limit(held, "core", 1000, [0])
    check_often(held, 10)
    assert notices == []


def test_a_limit_that_a_daemon_resets_is_noticed(tmp_path, take):
    held = take(node := fake_node.small(tmp_path))
    limit(held, "uncore", 1500)
    node.put(f"{UNCORE}/package_00_die_00", max_freq_khz=2400000)
    with pytest.raises(HpctuneError, match="1500 MHz but reads 2400"):
        for _ in range(5):
            held.check()


def test_a_refused_write_names_the_file_and_is_undone(tmp_path, monkeypatch, take):
    kernel = FakeKernel(node := fake_node.small(tmp_path), monkeypatch)
    held = take(node)
    kernel.failing[node.path(f"{CPU}/cpufreq/policy0/scaling_max_freq")] = errno.EIO
    with pytest.raises(HpctuneError, match=f"policy0/scaling_max_freq .{os.strerror(errno.EIO)}"):
        limit(held, "core", 800, [0])
    assert held.restore() == []
    assert kernel.limits(0) == (1200000, 3000000)


@pytest.mark.parametrize("tpmi", [False, True])
def test_each_package_has_its_own_uncore(tmp_path, take, tpmi):
    node = FakeNode(tmp_path).cpus(4, packages=2)
    names = [f"uncore0{n}" if tpmi else f"package_0{n // 2}_die_0{n % 2}" for n in range(4)]
    for number, name in enumerate(names):
        node.uncore(name, **{"package_id": number // 2} if tpmi else {})
    limit(take(node), "uncore", 1500, [3])
    assert [node.uncore_cap(name) // 1000 for name in names] == [2500, 2500, 1500, 1500]


@pytest.mark.parametrize("mhz", [1500, 2300])
def test_a_daemon_is_noticed_though_our_own_writes_hide_it_half_the_time(tmp_path, take, mhz):
    held = take(node := fake_node.small(tmp_path))
    with pytest.raises(HpctuneError, match="stop the daemon"):
        for _ in range(8):
            limit(held, "uncore", None)
            limit(held, "uncore", mhz)
            held.check()
            node.put(f"{fake_node.UNCORE}/package_00_die_00", max_freq_khz=2400000)
            held.check()
            assert held.may_be_overruled
