"""AMD's GPUs, on the fake kernel."""

import pytest

from hpctune.hardware.knobs import amdgpu
from hpctune.hardware.recovery.restore import repair
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.settings import Setting
from tests.kernel.nodes import NOBODY
from tests.kernel.sequences import hook
from tests.support import fake_node
from tests.support.fake_kernel import FakeKernel

FIRST, SECOND = "0000:c1:00.0", "0000:c6:00.0"


@pytest.fixture
def node(tmp_path):
    return (
        fake_node.small(tmp_path)
        .instinct(FIRST)
        .instinct(SECOND, joules=0)
        .instinct("0000:03:00.0", "0x73bf")
    )


def states(kernel):
    return [(gpu.level, gpu.range) for _, gpu in sorted(kernel.gpus.items())]


@pytest.mark.parametrize("own", [("auto", (500, 1700)), ("manual", (600, 1500))])
@pytest.mark.parametrize("is_killed", [False, True])
def test_both_dies_move_and_return_whatever_was_left_staged(node, monkeypatch, own, is_killed):
    kernel = FakeKernel(node, monkeypatch)
    for gpu in kernel.gpus.values():
        (gpu.level, gpu.range), gpu.staged = own, [1400, 1450]
    held = take_knobs(node.roots, None, print, ["gpu"])
    held.apply(Setting(gpu=1000))
    assert states(kernel) == [own, *[("manual", (own[1][0], 1000))] * 2]  # the first is no Instinct
    if is_killed:
        held._journal.close(is_restored=False)
    assert (repair(node.roots) if is_killed else held.restore(), states(kernel)) == ([], [own] * 3)


@pytest.mark.needs("root")
def test_the_hooks_grant_the_files_only_if_asked_and_retry_after_a_gpus_reset(node, monkeypatch):
    kernel, path = FakeKernel(node, monkeypatch), node.path(f"bus/pci/devices/{FIRST}/pp_od_clk_voltage")
    before, gpu = states(kernel), kernel.gpus[path.parent]
    hook(node, "prolog")
    assert path.stat().st_uid == 0
    hook(node, "epilog")
    hook(node, "prolog", "set_gpu_clocks = true")
    assert (path.stat().st_uid, states(kernel)) == (NOBODY, before)
    gpu.level, gpu.range, gpu.is_resetting = "manual", (900, 1000), True
    assert "cannot restore" in hook(node, "epilog")
    gpu.is_resetting = False
    hook(node, "epilog")
    assert (path.stat().st_uid, states(kernel)) == (0, before)


@pytest.mark.parametrize(
    "table",
    [
        "OD_SCLK:\n0: 500Mhz\n1: 1700Mhz\nOD_MCLK:\n0: 400Mhz\n1: 1600Mhz",
        "GFXCLK:\n0: 500Mhz \n1: 800Mhz *\n2: 1700Mhz \nMCLK:\n0: 400Mhz \n1: 700Mhz \n2: 1600Mhz *",
        "GFXCLK:\nS: 132Mhz *\n0: 500Mhz\n1: 1700Mhz\nMCLK:\n0: 900Mhz *",
        "GFXCLK:\n0: 500Mhz *\n1: 1700Mhz ",
        "GFXCLK:\n0: 500Mhz \n1: 1700Mhz *",
    ],
)
@pytest.mark.parametrize("device", ["0x740c", "0x75a0", "0x75a3"])
def test_the_present_clock_is_never_taken_for_an_end_of_the_range(tmp_path, table, device):
    node = fake_node.small(tmp_path).instinct(FIRST, device)
    node.put(f"bus/pci/devices/{FIRST}", pp_od_clk_voltage=table, power_dpm_force_performance_level="auto")
    (knob,) = amdgpu.find(node.roots)
    assert [(saved.lowest, saved.value) for saved in knob.saved()] == [(500, 1700)]


@pytest.mark.parametrize("table", ["unavailable", "GFXCLK:\n0: 800Mhz *\nMCLK:\n0: 400Mhz\n1: 1600Mhz"])
def test_a_gpu_that_shows_no_range_is_no_knob(tmp_path, table):
    node = fake_node.small(tmp_path).instinct(FIRST).put(f"bus/pci/devices/{FIRST}", pp_od_clk_voltage=table)
    assert amdgpu.find(node.roots) == []
