"""AMD's GPUs, on the fake kernel."""

import pytest

from hpctune.hardware.meters import open_meters
from hpctune.hardware.restoring import repair
from hpctune.hardware.taking import take_knobs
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
        held._locks.close()
    assert (repair(node.roots) if is_killed else held.restore(), states(kernel)) == ([], [own] * 3)


@pytest.mark.needs("root")
def test_the_hooks_lend_the_files_only_if_asked_and_retry_after_a_gpus_reset(node, monkeypatch):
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


@pytest.mark.parametrize("revision", [1, 4, 5, 6])
def test_the_counter_is_found_in_each_layout_and_a_second_die_adds_none(node, revision):
    node.instinct(FIRST, revision=revision, joules=7)
    total = open_meters(node.roots, pytest.fail).choice.total
    assert [(meter.name, meter.read().joules) for meter in total[2:]] == [(f"gpu-{FIRST}", 7)]


def test_an_unknown_layout_is_refused_and_an_apus_counter_replaces_rapl(node):
    notices = []
    assert open_meters(node.instinct(FIRST, revision=9).roots, notices.append).partial
    assert "1.9" in notices[0].line
    total = open_meters(node.instinct(FIRST, "0x74a0", 5).roots, pytest.fail).choice.total
    assert [meter.name for meter in total] == ["module-0"]
