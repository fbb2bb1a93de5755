"""A run's record tells how it ended, whichever rank it was that failed, and each run has its own record."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from hpctune.protocol.messages import FollowersEnded
from hpctune.rank import notes
from hpctune.rank.exit_status import ExitStatus
from hpctune.rank.followers import Followers
from hpctune.store.records import job_ending
from tests.support.jobs import records, run, wrap
from tests.support.slurm import wait_for

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
keeps_statuses = pytest.mark.skipif(KERNEL < (6, 15), reason="older kernels keep no exit status for others")
# Runs the shell code that it is sent, so that all ranks have one command.
OBEYS = "sh", "-c", 'echo; read -r code; eval "$code"'


def environment(rank, **more):
    slurm = {"JOB_ID": 42, "STEP_ID": 0, "NTASKS": 2, "NNODES": 1, "LOCALID": rank, "PROCID": rank} | more
    return os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}


def start(folder, rank, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [*wrap(folder, "--quiet", "--policy", "monitor"), *command], env=environment(rank), **pipes
    )
    process.stdout.readline()
    return process


def record_when(folder, is_ready):
    def look():
        return any(folder.glob("nodes/*.json")) and next(filter(is_ready, records(folder)), None)

    return wait_for(look, "the record")


@pytest.mark.parametrize("is_collected", [False, pytest.param(True, marks=keeps_statuses)])
def test_the_status_of_anothers_child(is_collected):
    with subprocess.Popen(OBEYS, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        status = ExitStatus(process.pid)
        process.terminate()
        os.waitid(os.P_PID, process.pid, os.WEXITED | (0 if is_collected else os.WNOWAIT))
        assert status.take() == 128 + signal.SIGTERM


@keeps_statuses
@pytest.mark.parametrize(("code", "status"), [("exit 4", 4), ("kill -SEGV $$", 139)])
def test_a_follower_that_fails_fails_the_run(tmp_path, code, status):
    leader, follower = (start(tmp_path, rank, *OBEYS) for rank in range(2))
    record_when(tmp_path, lambda record: record.ranks == [0, 1])
    follower.communicate(code + "\n")
    leader.communicate("exit 0\n")
    record = record_when(tmp_path, lambda record: record.finished)
    assert (leader.returncode, record.exit_status, record.ending) == (0, status, "failed")


def test_a_killed_wrapper_leaves_the_end_unknown(tmp_path):
    with start(tmp_path, 0, *OBEYS) as wrapper:
        record_when(tmp_path, bool)
        wrapper.kill()
    assert record_when(tmp_path, lambda record: record.finished).ending == "unknown"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_program_that_stops_in_good_order_when_told_to_has_not_completed(tmp_path, number):
    program = (
        f"import signal as s; s.pthread_sigmask(0, [{number}]); print(flush=True); s.sigwait([{number}])"
    )
    with start(tmp_path, 0, sys.executable, "-c", program) as wrapper:
        wrapper.send_signal(number)
    assert (wrapper.returncode, job_ending(records(tmp_path))) == (0, "interrupted")


def test_each_task_of_a_farm_has_the_folder_that_it_asked_for(tmp_path):
    task = "hpctune run --quiet --policy monitor --out $SLURM_PROCID-$n -- true"
    script = f"for n in 1 2; do {task}; done"
    farm = [subprocess.Popen(["sh", "-c", script], env=environment(rank), cwd=tmp_path) for rank in range(2)]
    assert [rank.wait() for rank in farm] == [0, 0]
    found = {folder.name: [record.ranks for record in records(folder)] for folder in tmp_path.iterdir()}
    assert found == {"0-1": [[0]], "0-2": [[0]], "1-1": [[1]], "1-2": [[1]]}


@pytest.mark.parametrize("terminal", [{}, {"PTY_PORT": 4000}])
def test_programs_that_one_rank_runs_in_turn_are_runs_of_their_own(tmp_path, terminal):
    """Under `srun --pty` the other tasks take no part in them."""
    script = "hpctune run -- echo a; exec hpctune run -- echo b"
    variables = environment(0, TASK_PID=1, **terminal) | {"HPCTUNE_POLICY": "monitor"}
    assert run("sh", "-c", script, env=variables, cwd=tmp_path).stdout == "a\nb\n"
    found = {
        record.command[1]: (folder.name, record)
        for folder in tmp_path.iterdir()
        for record in records(folder)
    }
    if terminal:
        assert found["a"][0] != found["b"][0]
        assert [record.rank_count for _, record in found.values()] == [1, 1]
    else:
        assert (found["a"][0], found["b"][0]) == ("hpctune-42.0", "hpctune-42.0-2")


def test_energy_is_partial_where_the_program_launches_on_other_nodes_by_itself(tmp_path):
    script = f"import subprocess; subprocess.run('{shutil.copy('/bin/cat', tmp_path / 'srun')}')"
    variables = os.environ | {"SLURM_JOB_ID": "42", "SLURM_JOB_NUM_NODES": "2"}
    command = *wrap(tmp_path / "r", "--quiet", "--virtual-node"), sys.executable, "-c", script
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE):
        record = record_when(tmp_path / "r", lambda record: record.lacks_job_energy)
    assert any("starts srun by itself" in line for line in record.notices)


def test_a_follower_that_is_gone_at_the_first_look_leaves_the_end_of_a_long_job_unknown(tmp_path):
    with subprocess.Popen("true") as gone:
        notes.invite(claim := str(tmp_path / "claim"))
        (tmp_path / f"claim.notes/{gone.pid} 1 1").touch()
    sent = []
    followers = Followers(claim, (0, os.getpid()), sent.append, lambda follower: False, 0.0)
    followers.tend(0.0)
    assert FollowersEnded([], 1) in sent and FollowersEnded([None], 0) not in sent
    followers.tend(5.0)
    assert FollowersEnded([None], 0) in sent


def test_only_the_folders_of_launches_that_have_ended_are_cleared(tmp_path):
    with subprocess.Popen("true") as gone:
        for launcher in gone.pid, os.getpid():
            (tmp_path / f"{launcher}-1/claim.notes").mkdir(parents=True)
            os.utime(tmp_path / f"{launcher}-1", (0, 0))
    notes.clear_ended_launches(str(tmp_path / "own/claim"))
    assert os.listdir(tmp_path) == [f"{os.getpid()}-1"]
