"""Who may take the knobs, and how a dead run is undone."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hpctune.config.site import read_site
from hpctune.hardware.locks import locked
from hpctune.hardware.recovery import restore
from hpctune.hardware.recovery.restore import repair
from hpctune.model.errors import HpctuneError
from tests.support import fake_node
from tests.support.fake_kernel import FakeKernel
from tests.support.fake_node import CPU, FakeNode, limit, steps, tuning_process
from tests.support.hooked import AS_NOBODY, NOBODY, forget_nobody, need_nobody, public_folder


@pytest.fixture
def node(tmp_path):
    return fake_node.small(tmp_path)


def write_site(text):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(text)


def test_a_node_with_no_knobs_gets_one_notice(tmp_path, take, notices):
    assert take(FakeNode(tmp_path)) is None
    assert notices == ["this node has no frequency control: see `hpctune doctor`"]


def test_a_user_without_rights_gets_one_notice(node, monkeypatch, take, notices):
    FakeKernel(node, monkeypatch, root=False)
    assert take(node) is None
    assert len(notices) == 1 and "policy0/scaling_max_freq" in notices[0] and "Slurm hooks" in notices[0]


def test_nothing_is_written_without_a_journal(node, monkeypatch, take, notices):
    kernel = FakeKernel(node, monkeypatch)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(
            Path, "write_bytes", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "full"))
        )
        assert take(node) is None
    assert "cannot keep a journal" in notices[0] and kernel.writes == []
    assert take(node) is not None


def test_a_repeated_value_costs_no_write(node, monkeypatch, take):
    kernel = FakeKernel(node, monkeypatch)
    held = take(node)
    kernel.writes.clear()
    for mhz in (None, 3000, 2000, 2000, 2050):
        limit(held, "core", mhz, [1])
    assert len(kernel.writes) == 1


def test_a_second_run_waits_for_its_turn_whatever_its_run_dir(node, tmp_path, take, notices):
    first = take(node)
    assert take(node) is None
    node.roots = node.roots._replace(run_dir=tmp_path / "other")
    assert take(node) is None
    assert ["another hpctune run holds" in line for line in notices] == [True, True]
    first.restore()
    assert take(node) is not None
    with pytest.raises(HpctuneError, match="given back"):
        limit(first, "uncore", 1000)


def test_slurms_own_frequency_leaves_only_the_uncore(node, monkeypatch, take):
    kernel = FakeKernel(node, monkeypatch)
    monkeypatch.setenv("SLURM_CPU_FREQ_REQ", "2000000")
    held = take(node)
    limit(held, "core", 1000, [0])
    limit(held, "uncore", 2000)
    held.restore()
    assert steps(held, "core") == ()
    assert {path.name for path in kernel.writes} == {"max_freq_khz"}


@pytest.mark.parametrize(
    ("cpus", "granted", "tuned"), [("4", False, True), ("2", False, False), ("2", True, True)]
)
def test_without_hooks_a_job_on_a_shared_node_is_not_tuned(node, monkeypatch, take, cpus, granted, tuned):
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", cpus)
    assert (take(node, "7", granted=granted) is not None) == tuned


def test_the_sites_floors_hold(node, take):
    write_site("[Site]\nmin-core-mhz = 1950\nmin_uncore_mhz = 9000\nmax_slowdown = '7.5'")
    held = take(node)
    limit(held, "core", 800, [0])
    limit(held, "uncore", 800)
    assert (steps(held, "core")[0], steps(held, "uncore")) == (2000, (2400,))
    assert (node.core_cap(0), node.uncore_cap(), read_site().max_slowdown) == (2000000, 2400000, 7.5)


@pytest.mark.parametrize("line", ["min_core_mhz = 2000000", "lend_energi = true", "max_slowdown = nan"])
def test_a_wrong_site_table_stops_tuning_with_its_name(node, take, notices, line):
    write_site(f"[site]\n{line}")
    assert take(node) is None
    assert line.split()[0] in notices[0]


def test_the_shipped_site_file_names_every_setting():
    shipped = (Path(__file__).parents[2] / "slurm/config.toml").read_text()
    write_site(shipped)
    defaults = read_site()
    assert defaults == type(defaults)()
    write_site(re.sub(r"(?m)^#(?=[a-z\[])", "", shipped))
    assert (read_site().constraint, read_site(partition="gpu-long").max_slowdown) == ("hpctune", 3)
    assert all(f"\n#{name} = " in shipped for name in defaults.__struct_fields__)


def test_a_live_run_is_left_alone_and_a_killed_one_undone(node):
    before = node.state()
    with tuning_process(node) as process:
        assert (repair(node.roots), node.core_cap(0)) == ([], 900000)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert (repair(node.roots), node.state()) == ([], before)
    assert restore.own_journals(node.roots) == []


def test_a_stopped_run_still_owns_the_node(node):
    with tuning_process(node) as process:
        process.send_signal(signal.SIGSTOP)
        assert (repair(node.roots), node.core_cap(0)) == ([], 900000)


def test_the_next_run_starts_from_the_repaired_values(node, take):
    with tuning_process(node):
        pass
    assert dict(take(node).grid.top) == {"core": 3000, "uncore": 2400}


def test_many_repairers_all_return_to_a_restored_node(node):
    with tuning_process(node):
        pass
    code = (
        "import sys; from hpctune.hardware.recovery.restore import Roots, repair; "
        "roots = Roots.from_environ(); "
        "print(repair(roots), (roots.cpu / 'cpufreq/policy3/scaling_max_freq').read_text().split()[0])"
    )
    repairers = [
        subprocess.Popen([sys.executable, "-c", code], env=node.environ, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    assert [repairer.communicate()[0] for repairer in repairers] == ["[] 3000000\n"] * 4


def test_one_failed_restore_stops_no_other_and_can_be_retried(node, monkeypatch, take, notices):
    kernel = FakeKernel(node, monkeypatch)
    held = take(node)
    limit(held, "core", 1300, range(4))
    kernel.settle()
    kernel.failing[path := node.path(f"{CPU}/cpufreq/policy1/scaling_max_freq")] = errno.EBUSY
    assert held.restore() == [f"cannot restore {path} to 3000000: {os.strerror(errno.EBUSY)}"]
    assert [kernel.limits(cpu)[1] for cpu in range(4)] == [3000000, 1300000, 3000000, 3000000]
    assert take(node) is None and "hpctune restore" in notices[0]

    kernel.failing.clear()
    assert (repair(node.roots), kernel.limits(1)[1]) == ([], 3000000)


def test_a_write_that_does_not_stick_is_a_failed_restore(node, monkeypatch, take):
    kernel = FakeKernel(node, monkeypatch)
    held = take(node)
    limit(held, "uncore", 1500)
    kernel._write_uncore = lambda path, khz: None
    assert held.restore()[0].endswith("to 2400000: it reads 1500000")


@pytest.mark.parametrize("admins_khz", [2000000, 800000])
def test_a_stale_journal_spares_a_later_limit_of_the_administrators(node, admins_khz):
    with tuning_process(node):
        pass
    node.put(f"{CPU}/cpufreq/policy1", scaling_max_freq=admins_khz)
    assert repair(node.roots) == []
    assert ([node.core_cap(0), node.core_cap(1)], node.uncore_cap()) == ([3000000, admins_khz], 2400000)


def test_a_limit_that_the_driver_has_rounded_is_still_the_dead_runs(node):
    with tuning_process(node):
        pass
    node.put(f"{CPU}/cpufreq/policy0", scaling_max_freq=866151)
    node.put(f"{CPU}/cpufreq/policy1", scaling_max_freq=944892)
    assert (repair(node.roots), node.core_cap(0), node.core_cap(1)) == ([], 3000000, 3000000)


@pytest.fixture
def left_by_nobody():
    """A node with no hooks, whose limits all may write, after another user's run was killed."""
    need_nobody()
    with public_folder() as folder:
        node = fake_node.small(folder)
        for path in node.roots.cpu.rglob("*_freq*"):
            path.chmod(0o777 if path.is_dir() else 0o666)
        before = node.state()
        with tuning_process(node, **AS_NOBODY):
            pass
        yield node, before
        forget_nobody(node)


@pytest.mark.needs("root")
def test_another_users_killed_run_is_undone_once(left_by_nobody, take):
    node, before = left_by_nobody
    held = take(node)
    assert (dict(held.grid.top), held.restore(), node.state()) == ({"core": 3000, "uncore": 2400}, [], before)
    # An administrator now happens to choose the very limit that the dead run wrote.
    node.put(f"{CPU}/cpufreq/policy0", scaling_max_freq=900000)
    assert (take(node).restore(), node.core_cap(0)) == ([], 900000)


@pytest.mark.needs("root")
def test_another_users_journal_counts_only_for_limits_that_this_user_could_write(left_by_nobody, take):
    node, _ = left_by_nobody
    node.path(f"{CPU}/cpufreq/policy0/scaling_max_freq").chmod(0o644)
    node.put(f"{CPU}/cpufreq/policy1", scaling_max_freq=2000000)
    (other := node.roots.sysfs.parent / "no limit").write_text("900000\n")
    other.chmod(0o666)
    folder = list(restore.user_dirs(node.roots, NOBODY))[1]
    (public,) = folder.parent.glob(f"{folder.name}.*.json")
    limit_3 = str(node.path(f"{CPU}/cpufreq/policy3/scaling_max_freq"))
    with public.open("r+") as file:
        text = file.read().replace(limit_3, str(other))
        file.seek(0)
        file.truncate(file.write(text))
    take(node).restore()
    assert ([node.core_cap(n) // 1000 for n in range(3)], other.read_text()) == (
        [900, 2000, 3000],
        "900000\n",
    )


def test_a_users_journal_lies_where_the_end_of_a_job_does_not_wipe_it(node, take):
    node.roots.run_dir.touch()  # so no folder can be made there
    take(node)
    (journal,) = restore.own_journals(node.roots)
    assert journal.is_relative_to("/var/tmp")
    shutil.rmtree(journal.parent)
    for public in journal.parents[1].glob(f"{journal.parent.name}.*"):
        public.unlink()


def test_a_journal_from_before_a_reboot_is_dropped(node, monkeypatch):
    with tuning_process(node):
        pass
    monkeypatch.setattr(restore, "boot_id", lambda: "another")
    assert (repair(node.roots), node.core_cap(0), restore.own_journals(node.roots)) == ([], 900000, [])


def test_a_damaged_journal_is_reported_and_kept(node, take):
    with tuning_process(node):
        pass
    (journal,) = restore.own_journals(node.roots)
    journal.write_text("{")
    assert str(journal) in repair(node.roots)[0]
    assert take(node) is None and journal.exists()


def test_only_the_axes_asked_for_are_taken(node, take):
    assert [axis.name for axis in take(node, axes=["uncore"]).grid.axes] == ["uncore"]


def test_a_repair_that_cannot_get_its_turn_says_so_and_writes_nothing(node, monkeypatch):
    with tuning_process(node):
        pass
    monkeypatch.setattr(restore, "TURN_WAIT_S", 0)
    with locked(restore.turn_lock(*restore.own_journals(node.roots))):
        assert "locked" in repair(node.roots)[0]
    assert node.core_cap(0) == 900000
