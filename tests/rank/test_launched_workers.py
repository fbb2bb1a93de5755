"""Jobs that start their program through a launcher or a script. The launchers here are small stand-ins."""

import os
import subprocess
import sys

import pytest

from hpctune.rank.job_name import JobName
from hpctune.rank.workers import later_workers
from tests.support.jobs import records, run, wrap

BURN = """
import os, sys, time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(1000))
"""
# Like the real one, it takes longer to load than a program needs to be named.
TORCHRUN = f"""{BURN}
import subprocess
burn(0.7)
command = [sys.executable, "-u", *sys.argv[2:]]
environments = [os.environ | {{"LOCAL_RANK": str(rank)}} for rank in range(int(sys.argv[1]))]
for worker in [subprocess.Popen(command, env=each) for each in environments]:
    worker.wait()
"""
# Each worker forks a loader. The last one fails, which this launcher forgives.
TRAIN = f"""{BURN}
if os.fork() == 0:
    time.sleep(1.5)
    os._exit(0)
if os.environ["LOCAL_RANK"] == "0":
    burn(1.0)
os.wait()
sys.exit(os.environ["LOCAL_RANK"] == "2")
"""
SPAWNING = f"""{BURN}
import multiprocessing
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=burn, args=(0.9,)).start()
"""


@pytest.fixture
def record_of(tmp_path):
    scripts = {"torchrun": TORCHRUN, "train.py": TRAIN, "spawning.py": SPAWNING}
    scripts |= dict.fromkeys(("a.py", "b.py"), f"{BURN}burn(0.9)")
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)

    def record_of(*command, script=""):
        (tmp_path / "job.sh").write_text(script.replace("python", sys.executable))
        job = run(*wrap(tmp_path / "r", "--policy", "monitor"), *command, cwd=tmp_path)
        assert job.returncode == 0, job.stderr
        (record,) = records(tmp_path / "r")
        return record

    return record_of


def python(script):
    return f"{os.path.basename(os.path.realpath(sys.executable))} {script}"


def test_a_launchers_workers_are_ranks_and_their_script_is_the_program(record_of):
    record = record_of(sys.executable, "torchrun", 3, "train.py")
    assert (record.program, record.ranks, record.ending) == (python("train.py"), [0, 1, 2], "completed")


def test_a_script_of_several_programs_is_filed_under_its_own_name(record_of):
    assert record_of("bash", "job.sh", script="python a.py\npython b.py\n").program == "bash job.sh"


def test_a_script_that_only_prepares_for_one_program_is_not(record_of):
    record = record_of("bash", "job.sh", script="LOCAL_RANK=1 python spawning.py\ntrue\n")
    assert (record.program, record.ranks) == (python("spawning.py"), [0])


def test_a_program_is_named_before_it_wins_the_samplers_lead(tmp_path):
    (tmp_path / "a.py").write_text(f"{BURN}burn(0.35); print(flush=True); input()")
    command = ["sh", "-c", f"{sys.executable} a.py; true"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert JobName(job.pid, command, 1, None).look((job.pid, 0.02)).name == python("a.py")
        job.communicate(b"\n")


def test_a_script_that_starts_copies_of_itself_is_the_first_worker(tmp_path):
    """Lightning does this, and gives the copies the script's full path."""
    script = tmp_path / "fit.sh"
    script.write_text(
        f'if [ "$LOCAL_RANK" ]; then echo $$; read line; else LOCAL_RANK=1 sh {script}; true; fi'
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "fit.sh"], cwd=tmp_path, **pipes) as job:
        copy = int(job.stdout.readline())
        assert later_workers(job.pid) == {1: copy}
