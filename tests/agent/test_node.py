"""Real wrappers and a real agent on a tree of plain files."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import fake_node
from tests.support.jobs import as_json, descendants, records, run, wrap
from tests.support.slurm import wait_for

STATIC = ("--policy", "static", "--core-mhz", 1500, "--uncore-mhz", 1800)
NODE_W = 110
CHECKPOINTING = """
import signal, sys, time
def checkpoint(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1)
    open("checkpoint", "w").close()
    sys.exit(7)
signal.signal(signal.SIGTERM, checkpoint)
print(flush=True)
time.sleep(99)
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    fake = fake_node.small(tmp_path / "node", cpus=os.cpu_count())
    for name, value in fake.environ.items():
        monkeypatch.setenv(name, value)
    fake.before = fake.state()
    with fake.powered():
        yield fake


def wait_until_tuned(node):
    wait_for(lambda: node.uncore_cap() == 1_800_000, "the setting")
    assert node.core_cap(min(os.sched_getaffinity(0))) == 1_500_000


def logged(folder):
    """Seconds covered and joules, straight from the Parquet files."""
    rows = pq.read_table(folder / "power").to_pylist()
    times = sorted({row["time"] for row in rows})
    return (times[-1] - times[0]).total_seconds(), sum(
        (row["watts"] or 0) * row["interval_s"] for row in rows
    )


@pytest.mark.parametrize("per_node", ["4", "4(x2)"])
def test_four_ranks_count_energy_once_and_leave_whole_data(node, tmp_path, per_node):
    folder, ranks = tmp_path / "r", []
    for number in range(4):
        slurm = {"JOB_ID": 42, "NTASKS_PER_NODE": per_node, "LOCALID": number, "PROCID": number}
        environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        command = [*wrap(folder, *STATIC), "sh", "-c", "echo; exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        ranks.append(subprocess.Popen(command, env=environment, **pipes))
        if number == 0:  # so that the agent is the child of the rank that ends first
            wait_until_tuned(node)
    assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * 4  # Each has met the agent by now.
    helpers = descendants(ranks[0].pid)
    leftover = os.pidfd_open(helpers["hpctune-agent"])
    wait_for(lambda: (folder / "nodes").is_dir() and len(list((folder / "nodes").iterdir())), "a record")
    first_said = ranks[0].communicate()[1]
    time.sleep(2)
    assert node.uncore_cap() == 1_800_000
    for rank in ranks[1:]:
        rank.stdin.close()
    for rank in ranks[1:]:
        assert rank.wait() == 0
    with contextlib.suppress(ProcessLookupError):  # as Slurm does when the last task ends
        signal.pidfd_send_signal(leftover, signal.SIGKILL)

    (record,) = records(folder)
    covered_s, logged_j = logged(folder)
    assert record.finished
    assert record.ranks == [0, 1, 2, 3]
    assert covered_s > 2
    assert record.energy_j == pytest.approx(NODE_W * covered_s, rel=0.15)
    assert as_json("report", folder)["energy_j"] == pytest.approx(logged_j, rel=0.02)
    assert node.state() == node.before
    assert b"".join([first_said, *(rank.stderr.read() for rank in ranks[1:])]).count(b"details:") == 1


def test_a_rank_that_ends_before_the_others_come_does_not_wait_for_their_end(node, tmp_path):
    def start(number):
        slurm = {"JOB_ID": 42, "NTASKS_PER_NODE": 2, "LOCALID": number, "PROCID": number}
        environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        return subprocess.Popen(
            [*wrap(tmp_path / "r", *STATIC), "cat"], env=environment, stdin=subprocess.PIPE
        )

    first = start(0)
    wait_until_tuned(node)
    first.stdin.close()
    with start(1) as second:
        assert first.wait(timeout=40) == 0  # its wrapper would give up after 60 s
    assert (second.returncode, node.state()) == (0, node.before)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_cancelled_job_writes_its_checkpoint(node, tmp_path, send):
    command = [*wrap(tmp_path / "r", *STATIC), sys.executable, "-c", CHECKPOINTING]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as job:
        job.stdout.readline()
        wait_until_tuned(node)
        send(job.pid, signal.SIGCONT)
        send(job.pid, signal.SIGTERM)
    assert job.returncode == 7
    assert (tmp_path / "checkpoint").exists()
    assert node.state() == node.before
    assert logged(tmp_path / "r")[0] > 0.9


def test_sigterm_restores_the_node_at_once_since_sigkill_may_follow(node, tmp_path):
    command = [*wrap(tmp_path / "r", *STATIC), "sh", "-c", "trap '' TERM; echo; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        wait_until_tuned(node)
        job.terminate()
        wait_for(lambda: node.state() == node.before, "the restore")
        assert job.poll() is None


def test_sigkill_of_everything_loses_only_the_last_seconds(node, tmp_path):
    folder = tmp_path / "r"
    with subprocess.Popen([*wrap(folder, *STATIC), "sleep", "99"]) as job:
        wait_for(lambda: list(folder.glob("power/*")) and logged(folder)[0] > 5, "the second flush")
        everything = [job.pid, *descendants(job.pid).values()]
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in everything:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        killed_unix_s = time.time()
    last = max(pq.read_table(folder / "power")["time"].to_pylist())
    assert killed_unix_s - last.timestamp() < 10
    assert as_json("report", folder)["energy_j"] > 4 * NODE_W
    assert node.state() != node.before
    assert run("hpctune", "restore").returncode == 0
    assert node.state() == node.before


@pytest.mark.parametrize("victims", [["agent"], ["watcher"], ["signals"], ["watcher", "agent"]])
def test_the_job_and_the_node_survive_the_death_of_helpers(node, tmp_path, victims):
    command = [*wrap(tmp_path / "r", *STATIC), "sh", "-c", "cat; exit 5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        wait_until_tuned(node)
        helpers = descendants(job.pid)
        for number in signal.SIGSTOP, signal.SIGKILL:
            for victim in victims:
                os.kill(helpers[f"hpctune-{victim}"], number)
        if victims != ["signals"]:
            wait_for(lambda: node.state() == node.before, "the restore, while the job still runs")
        assert job.communicate(b"fine")[0] == b"fine"
    assert job.returncode == 5
    assert node.state() == node.before


def test_monitor_writes_no_setting_and_leaves_no_file_on_the_node(node, tmp_path):
    knobs = [path for path in node.roots.cpu.rglob("*freq*") if path.is_file()]
    stamps = [path.stat().st_mtime_ns for path in knobs]
    assert run(*wrap(tmp_path / "r", "--policy", "monitor", "--core-mhz", 1500), "sleep", "1").returncode == 0
    assert [path.stat().st_mtime_ns for path in knobs] == stamps
    assert records(tmp_path / "r")[0].energy_j > 0
    assert not [path for path in Path(node.roots.run_dir).rglob("*") if not path.is_dir()]


def test_power_from_a_stand_in_for_sys_is_said_to_be_so(node, tmp_path):
    said = run(*wrap(tmp_path / "r", "--policy", "monitor"), "true").stderr
    (notice,) = records(tmp_path / "r")[0].notices
    assert f"power comes from {node.roots.sysfs}, not from /sys" in notice
    assert notice in said


def test_slurms_own_cpu_freq_keeps_the_cores(node, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPU_FREQ_REQ", "2000000")
    with subprocess.Popen([*wrap(tmp_path / "r", *STATIC), "cat"], stdin=subprocess.PIPE):
        wait_for(lambda: node.uncore_cap() == 1_800_000, "the setting")
        assert {node.core_cap(cpu) for cpu in range(os.cpu_count())} == {3_000_000}


def test_a_node_with_no_meter_and_no_knob_says_so_in_one_line_and_still_profiles(tmp_path):
    result = run(
        *wrap(tmp_path), sys.executable, "-c", "def spin():\n  for _ in range(40_000_000): pass\nspin()"
    )
    missing = [line for line in result.stderr.splitlines() if "doctor" in line]
    assert len(missing) == 1
    assert "no power meter and no frequency control" in missing[0]
    report = as_json("report", tmp_path)
    assert (report["energy_j"], report["saving"], report["simulated"]) == (None, None, False)
    assert report["functions"][0]["name"] == "spin"


@pytest.mark.needs("gcc")
@pytest.mark.parametrize("stops_all", [True, False])
def test_a_suspension_is_left_out_and_named(node, tmp_path, programs, stops_all):
    folder = tmp_path / "r"
    with subprocess.Popen(
        [*wrap(folder, *STATIC), programs / "job", "0", "steady"], stdin=subprocess.PIPE
    ) as job:
        wait_for(lambda: any(folder.glob("nodes/*.json")) and records(folder)[0].regions, "a region")
        processes = descendants(job.pid)
        stopped = [pid for name, pid in processes.items() if stops_all or name == "job"]
        for number, wait_s in (signal.SIGSTOP, 5), (signal.SIGCONT, 1):
            for pid in stopped:
                os.kill(pid, number)
            time.sleep(wait_s)
    (record,) = records(folder)
    assert record.account.suspended_s > 3.5
    assert sum(region.time_s for region in record.regions) < record.runtime_s - 3.5
    assert sum(stack.time_s for stack in record.stacks) < record.runtime_s - 3.5
    assert "suspended" in run("hpctune", "report", folder).stdout


@pytest.mark.needs("gcc")
def test_open_mpi_nodes_find_their_leader_though_rank_0_joins_late(tmp_path, programs):
    """Open MPI 5 numbers no nodes and exports no count of them."""
    folder, jobs = tmp_path / "r", []
    with contextlib.ExitStack() as running:
        nodes = [
            running.enter_context(fake_node.small(tmp_path / name, os.cpu_count()).powered()) for name in "ab"
        ]
        for rank, node, local_rank, local_size in (1, 0, 1, 2), (2, 1, 0, 1), (0, 0, 0, 2):
            place = {"RANK": rank, "SIZE": 3, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
            environment = (
                os.environ | nodes[node].environ | {"PMIX_NAMESPACE": "7", "SLURMD_NODENAME": "ab"[node]}
            )
            environment |= {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in place.items()}
            command = [*wrap(folder, "--max-slowdown", 100), programs / "job", "0", "steady"]
            jobs.append(
                running.enter_context(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
            )
            running.callback(jobs[-1].kill)
            if rank:
                wait_for(lambda rank=rank: len(list(folder.glob("nodes/*.json"))) == rank, "a record")
        wait_for(lambda: nodes[1].uncore_cap() < 2_400_000, "the second node to follow a plan")
        for job in jobs:
            job.stdin.close()
        assert [job.wait() for job in jobs] == [0, 0, 0]
    assert [(record.ranks, record.node_count) for record in records(folder)] == [([0, 1], 2), ([2], 2)]


def test_given_clocks_are_set_before_any_rank_starts_its_program(node, tmp_path):
    ranks, cpus = [], sorted(os.sched_getaffinity(0))[:2]
    for number, cpu in enumerate(cpus):
        slurm = {
            "JOB_ID": 42,
            "STEP_ID": 0,
            "NTASKS": len(cpus),
            "NNODES": 1,
            "LOCALID": number,
            "PROCID": number,
        }
        environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        script = f"head -1 {node.roots.cpu}/cpufreq/policy$CPU/scaling_max_freq; read line"
        command = ["taskset", "-c", str(cpu), *wrap(tmp_path / "r", *STATIC), "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ranks.append(subprocess.Popen(command, env=environment | {"CPU": str(cpu)}, **pipes))
    seen = [rank.stdout.readline() for rank in ranks]
    for rank in ranks[::-1]:
        rank.communicate()
    assert seen == [b"1500000\n"] * len(cpus)
