"""The shipped scripts, run as slurmd runs them: by root, with no PATH, on a fake node."""

import errno
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpctune.hardware import allocation
from hpctune.hardware.recovery import restore
from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.errors import HpctuneError
from hpctune.privileged import DRAIN_STATUS, grants, run_hook
from tests.support import fake_node
from tests.support.fake_kernel import UNLIMITED, FakeKernel
from tests.support.fake_node import CPU, limit, tuning_process
from tests.support.hooked import (
    AS_NOBODY,
    HPCTUNE,
    NOBODY,
    forget_nobody,
    install,
    need_nobody,
    public_folder,
)

pytestmark = pytest.mark.needs("root")

CAP_0 = f"{CPU}/cpufreq/policy0/scaling_max_freq"
COUNTER = "class/powercap/intel-rapl:0/energy_uj"
# Far above the ids of any Slurm that runs on this machine.
JOB, OTHER_JOB = map(str, random.SystemRandom().sample(range(10**7, 10**8), 2))


class Host:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        self.node = fake_node.small(folder)
        self.site = folder / "site.toml"
        self.log = ""

    def environ(self, job=JOB, **slurm):
        slurm = {"JOB_ID": job, "JOB_UID": str(NOBODY), "JOB_CPUS_PER_NODE": "4"} | slurm
        variables = {f"SLURM_{name}": value for name, value in slurm.items() if value is not None}
        return self.node.environ | {"HPCTUNE_SITE_CONFIG": str(self.site)} | variables

    def hook(self, name, job=JOB, **slurm):
        """In this process, which is quicker, and lets the strict kernel serve it."""
        with self._monkeypatch.context() as patch:
            patch.setattr(os, "environ", self.environ(job, **slurm))
            status = run_hook(name)
        self.log = self._capsys.readouterr().err
        return status

    def command(self, *words, **options):
        return subprocess.run(
            [HPCTUNE, *words], env=self.environ(), capture_output=True, text=True, **options
        )

    def owner(self, name=CAP_0):
        return self.node.path(name).stat().st_uid

    def configure(self, text):
        self.site.write_text(f"[site]\n{text}\n")


@pytest.fixture
def host(monkeypatch, capsys):
    with public_folder() as folder:
        host = Host(folder, monkeypatch, capsys)
        yield host
        forget_nobody(host.node)


@pytest.fixture
def start():
    """Starts a shell that prints a line when ready, and then waits."""
    started = []

    def start(script, **options):
        pipe = subprocess.PIPE
        started.append(
            subprocess.Popen(["/bin/sh", "-c", f"{script}; echo; read x"], stdin=pipe, stdout=pipe, **options)
        )
        assert started[-1].stdout.readline() == b"\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def step(start):
    """Stands in for the slurmstepd of a running job."""
    return lambda job, **options: start(f": '[{job}.extern]'; printf slurmstepd >/proc/$$/comm", **options)


def test_a_killed_job_of_an_ordinary_user_is_undone(host):
    need_nobody()
    scripts = install(host.folder / "prefix")
    (link := host.folder / "zz-hpctune").symlink_to(scripts / "epilog.sh")
    host.configure("lend_energy = true")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(host.node.roots.dev / "log"))
        before = host.node.state()
        subprocess.run([scripts / "prolog.sh"], env=host.environ(), check=True, umask=0o077)
        assert host.owner() == host.owner(COUNTER) == NOBODY
        with tuning_process(host.node, {"SLURM_JOB_ID": JOB}, **AS_NOBODY):
            subprocess.run(
                ["chmod", "777", host.node.path(CAP_0), host.node.path(COUNTER)], check=True, **AS_NOBODY
            )
        assert host.node.core_cap(0) == 900000

        subprocess.run([link], env=host.environ(), check=True)
        assert host.node.state() == before
        assert [syslog.recv(999, socket.MSG_DONTWAIT).decode() for _ in range(2)] == [
            f"<29>hpctune: prolog of job {JOB}: saved 10 values; gave user {NOBODY} 12 files",
            f"<29>hpctune: epilog of job {JOB}: revoked access to 12 files; 6 of 10 values had changed",
        ]
    # The dead job's journal is void now: it must not undo what the site sets later.
    host.node.put(f"{CPU}/cpufreq/policy0", scaling_max_freq=2000000)
    assert host.command("restore", **AS_NOBODY).returncode == 0
    assert host.node.core_cap(0) == 2000000


@pytest.mark.parametrize(
    ("body", "statuses"),
    [("exit 1", [0, 0]), ("kill -SEGV $$", [0, 0]), (None, [0, 0]), (f"exit {DRAIN_STATUS}", [0, 1])],
)
def test_only_a_wish_to_drain_fails_a_script(host, body, statuses):
    scripts = install(host.folder / "prefix")
    (command := host.folder / "prefix/bin/hpctune").unlink()
    if body:
        command.write_text(f"#!/bin/sh\n{body}\n")
        command.chmod(0o755)
    assert [
        subprocess.run([scripts / f"{name}.sh"], env={}).returncode for name in ("prolog", "epilog")
    ] == statuses


def test_the_hooks_load_nothing_heavy(host):
    code = "import sys; from hpctune.__main__ import main; main(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "prolog"], env=host.environ(), capture_output=True, text=True
    )
    assert host.owner() == NOBODY
    assert not {"typer", "rich", "numpy"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("site", "slurm", "advice"),
    [
        ("", {"JOB_CPUS_PER_NODE": "2"}, "--exclusive"),
        ("", {"JOB_CPUS_PER_NODE": None}, "exclusive_partitions"),
        ("", {"JOB_UID": None}, "SLURM_JOB_UID"),
        ("constraint = 'eco'", {"JOB_CONSTRAINTS": "ecology&big"}, "--constraint=eco"),
        ("lend_energy = 7", {}, "lend_energy"),
        ("[[", {}, "cannot read"),
    ],
)
def test_a_job_that_is_granted_nothing_is_told_why(host, site, slurm, advice):
    host.configure(site)
    before = host.node.state()
    assert host.hook("prolog", **slurm) == 0
    with pytest.raises(HpctuneError) as refusal:
        take_knobs(host.node.roots, JOB, print)
    assert advice in str(refusal.value) and advice in host.log
    assert host.node.state() == before
    assert host.hook("epilog") == 0
    assert [
        path.name for path in allocation.hooks_dir(host.node.roots).iterdir() if path.name != "cores.json"
    ] == ["lock"]


def test_opting_in_by_constraint(host):
    host.configure("constraint = 'eco'")
    host.hook("prolog", JOB_CONSTRAINTS="[big*2&eco]|small")
    assert (host.owner(), host.owner(COUNTER)) == (NOBODY, 0)


def test_the_tasks_of_a_heterogeneous_job_know_the_leaders_id(host):
    host.hook("prolog", HET_JOB_ID="5")
    with pytest.raises(HpctuneError):
        take_knobs(host.node.roots, "6", print)
    assert take_knobs(host.node.roots, "5", print).restore() == []


def test_an_epilog_with_no_prolog_does_nothing(host):
    assert (host.hook("epilog"), host.log, host.node.roots.run_dir.exists()) == (0, "", False)


def test_the_epilog_also_undoes_a_run_of_roots_own(host):
    before = host.node.state()
    with tuning_process(host.node):
        pass
    assert (host.hook("epilog"), host.node.state()) == (0, before)


@pytest.mark.parametrize("next_job", [OTHER_JOB, JOB], ids=["another job", "requeued"])
def test_the_next_prolog_repairs_after_a_skipped_epilog(host, next_job):
    before = host.node.state()
    host.hook("prolog")
    host.node.path(CAP_0).write_text("800000\n")
    host.hook("prolog", next_job, JOB_UID="1234")
    assert (host.owner(), host.node.core_cap(0)) == (1234, 3000000)
    host.hook("epilog", next_job)
    assert host.node.state() == before


def test_another_jobs_epilog_leaves_the_grant_alone(host):
    host.hook("prolog")
    host.hook("epilog", OTHER_JOB)
    assert host.owner() == NOBODY


def test_when_a_second_job_comes_to_share_the_node_neither_tunes(host, step):
    before = host.node.state()
    host.hook("prolog")
    step(JOB)
    held = take_knobs(host.node.roots, JOB, print)
    limit(held, "uncore", 1000)
    held.check()

    host.hook("prolog", OTHER_JOB)
    assert f"job {JOB} is on this node too" in host.log and host.node.state() == before
    with pytest.raises(HpctuneError, match="taken back"):
        held.check()
    assert held.restore() == []
    host.node.path(CAP_0).write_text("800000\n")  # through a descriptor that it kept
    host.hook("epilog")
    assert host.node.state() == before


@pytest.mark.parametrize(("second_user", "is_killed"), [(1234, True), (NOBODY, False)])
def test_no_descriptor_outlasts_the_arrival_of_another_users_job(host, step, start, second_user, is_killed):
    host.configure("lend_energy = true")
    host.hook("prolog")
    step(JOB)
    cap, counter = host.node.path(CAP_0), host.node.path(COUNTER)
    holders = [start(f"exec 5>>{cap}", **AS_NOBODY), start(f"exec 5<{counter}", **AS_NOBODY)]
    rank = start(f"exec 5<{cap}", **AS_NOBODY)
    host.hook("prolog", OTHER_JOB, JOB_UID=str(second_user))
    if is_killed:
        assert [process.wait(10) for process in holders] == [-signal.SIGKILL] * 2
    else:
        assert [process.poll() for process in holders] == [None, None]
    assert (rank.poll(), host.owner(), host.owner(COUNTER)) == (None, 0, 0)


def slurm_answers(host, line):
    """Gives the SLURM_CONF of a Slurm whose squeue prints that line."""
    (squeue := host.folder / "bin/squeue").parent.mkdir()
    squeue.write_text(f"#!/bin/sh\necho '{line}'\n")
    squeue.chmod(0o755)
    (host.folder / "etc").mkdir()
    (conf := host.folder / "etc/slurm.conf").write_text("ClusterName=c\n")
    return conf


@pytest.mark.parametrize(
    ("settings", "site", "answer", "is_granted"),
    [
        ("PreemptMode=SUSPEND,GANG", "", "NO", False),
        ("preemptmode = requeue,gang", "", "NO", False),
        ("PreemptMode=GANG", "exclusive_partitions = ['top']", "NO", True),
        ("PreemptMode=REQUEUE # was GANG\n#PreemptMode=GANG", "", "NO", True),
        ("PartitionName=top OverSubscribe=FORCE:4", "", "YES", False),
        ("PartitionName=top Shared=YES", "", "YES", False),
        ("PartitionName=top OverSubscribe=YES", "", "NO", True),
        ("PartitionName=top OverSubscribe=EXCLUSIVE", "", "not asked", True),
    ],
)
def test_no_access_where_slurm_may_add_a_second_job(host, monkeypatch, settings, site, answer, is_granted):
    conf = slurm_answers(host, f"{JOB}|{answer}")
    monkeypatch.setattr(os, "defpath", "")
    conf.write_text("ClusterName=c\nInclude %c.conf\n")
    conf.with_name("c.conf").write_text(settings)
    host.configure(site)
    host.hook("prolog", CONF=str(conf), CLUSTER_NAME="c", JOB_PARTITION="top")
    assert (host.owner() == NOBODY) == is_granted, host.log


@pytest.mark.parametrize(("answer", "owner"), [("SUSPENDED|n[1-2]", 0), ("RUNNING|n3", 1234), ("", 1234)])
@pytest.mark.parametrize("cpus", ["4", "2"], ids=["granted", "not granted"])
def test_a_job_between_steps_still_counts_as_being_on_the_node(host, monkeypatch, answer, owner, cpus):
    conf = slurm_answers(host, f"{JOB}|{answer}")
    monkeypatch.setattr(os, "defpath", "")
    host.hook("prolog", JOB_CPUS_PER_NODE=cpus)
    host.node.environ["SLURMD_NODENAME"] = "n2"
    host.hook("prolog", OTHER_JOB, JOB_UID="1234", CONF=str(conf))
    assert host.owner() == owner


def test_a_user_cannot_pose_as_a_running_job(host, step):
    host.hook("prolog")
    step(JOB, **AS_NOBODY)
    host.hook("prolog", OTHER_JOB, JOB_UID="1234")
    assert host.owner() == 1234


def test_only_the_jobs_processes_that_hold_a_right_are_killed(host, start):
    host.configure("lend_energy = true")
    host.hook("prolog")
    cap, counter = host.node.path(CAP_0), host.node.path(COUNTER)
    doomed = [start(f"exec 5>>{cap}", **AS_NOBODY), start(f"exec 5<{counter}", **AS_NOBODY)]
    spared = [start(f"exec 5<{cap}", **AS_NOBODY), start(f"exec 5>>{cap} 6<{counter}")]
    host.hook("epilog")
    assert [process.wait(10) for process in doomed] == [-signal.SIGKILL] * 2
    assert [process.poll() for process in spared] == [None, None]
    assert f"killed process {doomed[0].pid}" in host.log
    assert allocation.node_grant(host.node.roots) is None


OWN_TABLE = """
import ctypes, sys, threading
def hold():
    assert ctypes.CDLL(None).unshare(0x400) == 0  # CLONE_FILES
    with open(sys.argv[1], "a"):
        print(flush=True)
        sys.stdin.read()
threading.Thread(target=hold).start()
"""


def test_a_thread_with_a_descriptor_table_of_its_own_is_found(host, start):
    need_nobody()
    host.hook("prolog")
    holder = start(f"exec {sys.executable} -c '{OWN_TABLE}' {host.node.path(CAP_0)}", **AS_NOBODY)
    host.hook("epilog")
    assert holder.wait(10) == -signal.SIGKILL


def test_a_file_that_is_open_under_another_name_is_found(host, start):
    if "ino:" not in Path("/proc/self/fdinfo/1").read_text():
        pytest.skip("this kernel does not show a descriptor's inode")
    host.hook("prolog")
    (other_name := host.folder / "other").hardlink_to(host.node.path(CAP_0))
    holder = start(f"exec 5>>{other_name}", **AS_NOBODY)
    host.hook("epilog")
    assert holder.wait(10) == -signal.SIGKILL


def test_a_scan_that_runs_out_of_time_still_restores_and_keeps_the_grant_open(host, start, monkeypatch):
    before = host.node.state()
    host.hook("prolog")
    host.node.path(CAP_0).write_text("800000\n")
    start(":", **AS_NOBODY)
    monkeypatch.setattr(grants, "SCAN_LIMIT_S", 0)
    host.hook("epilog")
    assert "too many open files" in host.log and host.node.state() == before
    assert allocation.node_grant(host.node.roots).withdrawn


def test_another_users_process_with_a_granted_file_keeps_the_grant_open(host, start):
    host.hook("prolog")
    host.node.path(CAP_0).chmod(0o666)
    friend = start(f"exec 5>>{host.node.path(CAP_0)}", **AS_NOBODY | {"user": 4321})
    host.hook("epilog")
    assert f"process {friend.pid} of user 4321" in host.log and friend.poll() is None
    assert allocation.node_grant(host.node.roots).withdrawn


@pytest.mark.parametrize(("site", "status"), [("", 0), ("drain_on_failed_restore = true", DRAIN_STATUS)])
def test_a_failed_restore_stops_no_other_and_is_retried(host, monkeypatch, site, status):
    kernel = FakeKernel(host.node, monkeypatch)
    host.configure(site)
    host.hook("prolog")
    for policy in kernel.policies.values():
        policy.request["max"] = 1500000
    kernel.settle()
    kernel.failing[host.node.path(CAP_0)] = errno.EIO
    assert host.hook("epilog") == status
    assert ([kernel.limits(cpu)[1] for cpu in range(4)], host.owner()) == ([1500000] + [3000000] * 3, 0)

    assert (host.hook("prolog", OTHER_JOB), host.owner()) == (0, 0)
    assert "hpctune restore" in allocation.prolog_verdict(host.node.roots, OTHER_JOB)
    kernel.failing.clear()
    host.hook("prolog", OTHER_JOB)
    assert (kernel.limits(0)[1], host.owner()) == (3000000, NOBODY)


def test_a_minimum_hidden_behind_the_maximum_is_restored(host, monkeypatch):
    kernel = FakeKernel(host.node, monkeypatch)
    host.hook("prolog")
    kernel.policies[0].request = {"min": 2800000, "max": 1200000}
    kernel.policies[0].due_s = time.monotonic() + 0.005  # written as the job died
    host.hook("epilog")
    assert kernel.limits(0) == (1200000, 3000000)
    assert kernel.policies[1].request["max"] == UNLIMITED  # what the job left alone is not written


@pytest.mark.parametrize(("site", "owners"), [("", [0, 0]), ("lend_msr_safe = true", [NOBODY, 0])])
def test_raw_msr_access_is_never_granted(host, site, owners):
    shutil.rmtree(host.node.path(fake_node.UNCORE))
    host.node.put(f"{CPU}/cpu2/topology", physical_package_id=1)
    devices = [host.node.msr(0, {0x620: 0x0C1E}, "msr_safe"), host.node.msr(2, {0x620: 0x0C1E})]
    host.configure(site)
    before = host.node.state()
    host.hook("prolog")
    assert [device.stat().st_uid for device in devices] == owners
    host.node.msr(0, {0x620: 0x0C0C}, "msr_safe")
    host.hook("epilog")
    assert host.node.state() == before


@pytest.mark.parametrize(("site", "level", "during"), [("true", 4, 2), ("true", 0, 0), ("false", 4, 4)])
def test_perf_events_are_allowed_for_the_job_alone(host, site, level, during):
    host.node.put("../proc/sys/kernel", perf_event_paranoid=level)
    host.configure(f"allow_perf_events = {site}")
    levels = []
    for hook in ("prolog", "epilog"):
        host.hook(hook)
        levels.append(int(host.node.get("../proc/sys/kernel/perf_event_paranoid")))
    assert levels == [during, level]


def test_root_trusts_no_site_file_or_state_that_a_user_can_alter(host):
    host.configure("lend_energy = true")
    os.chown(host.site, NOBODY, NOBODY)
    assert (host.hook("prolog"), host.owner(COUNTER)) == (0, 0) and "others can alter" in host.log

    host.site.unlink()
    host.hook("prolog")
    host.node.path(CAP_0).write_text("800000\n")
    os.chown(allocation.hooks_dir(host.node.roots), NOBODY, NOBODY)
    assert (host.hook("epilog"), host.node.core_cap(0)) == (0, 800000) and "others can alter" in host.log


def test_a_link_in_place_of_a_kernel_file_is_not_followed(host):
    (target := host.folder / "roots-own").write_text("3000000\n")
    host.node.path(CAP_0).unlink()
    host.node.path(CAP_0).symlink_to(target)
    assert (host.hook("prolog"), target.stat().st_uid) == (0, 0) and "is a link" in host.log


def test_restore_leaves_a_running_job_alone_unless_forced(host, step):
    before = host.node.state()
    host.hook("prolog")
    host.node.path(CAP_0).write_text("800000\n")
    step(JOB)
    assert "still runs" in host.command("restore").stdout and host.node.core_cap(0) == 800000
    assert json.loads(host.command("restore", "--force", "--json").stdout)["failures"] == []
    assert host.node.state() == before


@pytest.mark.parametrize(("job_can_write", "limit_after"), [(False, 2000000), (True, 3000000)])
def test_a_limit_set_after_a_forced_restore_outlasts_the_epilog(
    host, step, start, job_can_write, limit_after
):
    host.hook("prolog")
    step(JOB)
    holder = start(f"exec 5>>{host.node.path(CAP_0)}" if job_can_write else ":", **AS_NOBODY)
    assert host.command("restore", "--force").returncode == 0 and holder.poll() is None
    host.node.path(CAP_0).write_text("2000000\n")
    host.hook("epilog")
    assert (host.node.core_cap(0), allocation.node_grant(host.node.roots)) == (limit_after, None)


def test_root_replays_a_users_journal_with_only_that_users_rights(host):
    need_nobody()
    for path in host.node.roots.cpu.rglob("*_freq*"):
        path.chmod(0o666)
    before = host.node.state()
    with tuning_process(host.node, **AS_NOBODY):
        pass
    (roots_own := host.folder / "roots-own").write_text("1\n")
    folders = restore.user_dirs(host.node.roots, NOBODY)
    (path,) = filter(Path.exists, (restore.journal_path(host.node.roots, folder) for folder in folders))
    journal = json.loads(path.read_text())
    path.write_text(
        json.dumps(journal | {"values": [*journal["values"], {"path": str(roots_own), "value": 2}]})
    )

    done = host.command("restore")
    assert (done.returncode, roots_own.read_text(), host.node.state()) == (1, "1\n", before)
    assert f"cannot restore {roots_own}" in done.stdout


def test_each_partition_is_granted_what_its_table_says(host, monkeypatch):
    host.configure(
        "[site.partition.Big-mem]\nlend_energy = true\nmin_core_mhz = 2000\n"
        "[site.partition.debug]\nlend_clocks = false"
    )
    for partition, owners in (("other", [NOBODY, 0]), ("debug", [0, 0]), ("Big-mem", [NOBODY, NOBODY])):
        host.hook("epilog")
        host.hook("prolog", JOB_PARTITION=partition)
        assert [host.owner(), host.owner(COUNTER)] == owners
    monkeypatch.setenv("HPCTUNE_SITE_CONFIG", str(host.site))
    monkeypatch.setenv("SLURM_JOB_PARTITION", "other")  # as any user can
    monkeypatch.setenv("SLURM_JOB_ID", JOB)
    assert allocation.job_site(host.node.roots).min_core_mhz == 2000


def test_a_partition_that_grants_no_clocks_is_still_measured(host, monkeypatch):
    host.configure("lend_energy = true\nlend_clocks = false")
    monkeypatch.setenv("HPCTUNE_SITE_CONFIG", str(host.site))
    before = host.node.state()
    for cpus, owners in (("2", [0, 0]), ("4", [0, NOBODY])):
        host.hook("prolog", JOB_CPUS_PER_NODE=cpus)
        assert [host.owner(), host.owner(COUNTER)] == owners
        with pytest.raises(HpctuneError, match="does not let jobs set clocks"):
            take_knobs(host.node.roots, JOB, print)
        assert host.hook("epilog") == 0
        assert host.node.state() == before and host.owner(COUNTER) == 0


@pytest.mark.parametrize(
    ("name", "context", "hook"),
    [
        ("prolog.sh", "", "prolog"),
        ("tick.sh", "epilog_slurmd", "tick"),
        ("link", "", "epilog"),
        ("copy", "epilog_slurmd", "epilog"),
        ("copy", "prolog_slurmd", "prolog"),
        ("copy", "", "tick"),
    ],
)
def test_the_script_knows_which_hook_it_is_under_any_name(tmp_path, name, context, hook):
    scripts = install(tmp_path)
    (tmp_path / "bin/hpctune").unlink()
    (tmp_path / "bin/hpctune").symlink_to("/bin/echo")
    (scripts / "link").symlink_to(scripts / "epilog.sh")
    shutil.copy(scripts / "hook.sh", scripts / "copy")
    assert (
        subprocess.check_output([scripts / name], env={"SLURM_SCRIPT_CONTEXT": context})
        == f"{hook}\n".encode()
    )
