import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpctune.config.virtual_profile import DEFAULT_SHARE, Profile
from hpctune.hardware.meters import open_meters
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.settings import Setting
from hpctune.protocol.tap import Tap
from hpctune.simulation import node_model
from hpctune.simulation.virtual.handle import VirtualNode


def test_the_innermost_matching_function_decides():
    profile = Profile("Pair*=0.2, operator==0.4,")
    assert profile.memory_share(("main", "memory_bound", "PairLJ", "exp")) == 0.2
    assert profile.memory_share(("main", "memory_bound", "[wait]")) == 1
    assert profile.memory_share(("operator=",)) == 0.4
    assert profile.memory_share(("main",)) == DEFAULT_SHARE


def cpu_s(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


@pytest.mark.parametrize(("function", "memory_share"), [("compute_bound", 0), ("memory_bound", 1)])
def test_production_knobs_and_meters_close_the_loop(tmp_path_factory, function, memory_share):
    folder, setting = tmp_path_factory.mktemp("v"), Setting(core=1800, uncore=2400)
    node = VirtualNode(folder, folder / "tap", "")
    held = take_knobs(node.roots, None, pytest.fail)
    assert held.grid == node_model.GRID
    held.apply(setting)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as job:
        try:
            before_s = cpu_s(job.pid)
            Tap(folder / "tap", 0).tell(job.pid, job.pid, ("main", function))
            time.sleep(0.3)
            meters, start_s = open_meters(node.roots, pytest.fail), time.monotonic()
            meters.energy_j(start_s)
            time.sleep(1.5)
            watts = meters.energy_j(time.monotonic()) / (time.monotonic() - start_s)
            ran_s, account = cpu_s(job.pid) - before_s, node.stop()
        finally:
            job.kill()
    assert held.restore() == []
    assert watts == pytest.approx(sum(node_model.power(setting, memory_share)), rel=0.05)
    taken_s = account.time_s - account.untuned_time_s
    assert 1 + taken_s / ran_s == pytest.approx(node_model.slowdown(setting, memory_share), abs=0.06)
    assert taken_s + ran_s < account.time_s + 0.1  # the time taken is time in which the job did not run


def test_work_that_a_sleeping_thread_waits_for_is_slowed_too(tmp_path_factory):
    folder, setting = tmp_path_factory.mktemp("v"), Setting(core=1800, uncore=2400)
    node = VirtualNode(folder, folder / "tap", "")
    held = take_knobs(node.roots, None, pytest.fail)
    held.apply(setting)
    program = "import threading, time\ndef work():\n  while time.thread_time() < 0.5: pass\n"
    with subprocess.Popen([sys.executable, "-c", f"{program}threading.Thread(target=work).start()"]) as job:
        Tap(folder / "tap", 0).tell(job.pid, job.pid, ("main", "compute_bound"))
    account = node.stop()
    assert held.restore() == []
    taken_s = account.time_s - account.untuned_time_s
    assert 1 + taken_s / 0.5 == pytest.approx(node_model.slowdown(setting, 0), abs=0.15)
