"""The examples for PyTorch, JAX and Julia, unmodified, on the virtual node.

scripts/test-long sets HPCTUNE_TESTS_ML_PYTHON to a Python with PyTorch and JAX, and HPCTUNE_TESTS_JULIA.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpctune.config.virtual_profile import DEFAULT_SHARE
from hpctune.model.errors import HpctuneError
from hpctune.simulation import node_model
from tests.support.jobs import EXAMPLES, as_json, records, wrap
from tests.support.slurm import TOOLS, wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

TRAIN, FIT, HEAT = EXAMPLES / "pytorch/train.py", EXAMPLES / "jax/fit.py", EXAMPLES / "julia/heat.jl"
FOR_EVER = 10**8


def program_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    return Path(os.environ[variable])


@pytest.fixture
def python(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return program_in("HPCTUNE_TESTS_ML_PYTHON")


@pytest.fixture
def julia():
    return program_in("HPCTUNE_TESTS_JULIA")


@contextlib.contextmanager
def running(folder, command, *flags):
    """Its output goes to a file, as in a batch job."""
    with (folder / "output").open("w") as output:
        line = [*wrap(folder / "r", "--virtual-node", *flags), *map(str, command)]
        job = subprocess.Popen(line, stdout=output, stderr=subprocess.STDOUT, cwd=folder)
    try:
        yield job
    finally:
        job.terminate()
        job.wait()


def tuned_run(folder, command, *flags, script=None):
    """The record of a run that went on until the tuner had measured lower clocks, in `script` if given."""

    def has_tried_clocks():
        assert job.poll() is None, (folder / "output").read_text()
        time.sleep(1)
        with contextlib.suppress(HpctuneError):
            maps = [each for record in records(folder / "r") for each in record.outcome.maps]
            tried = [cell.setting for each in maps if script in (None, each.path[0]) for cell in each.cells]
            return any(node_model.slowdown(setting, DEFAULT_SHARE) > 1.01 for setting in tried)

    with running(folder, command, *flags) as job:
        wait_for(has_tried_clocks, "a trial of lower clocks", limit_s=240)
    (record,) = records(folder / "r")
    assert record.virtual.untuned_time_s < record.virtual.time_s  # The lower clocks did reach the program.
    assert record.notices == []
    return record


def main_region(record):
    return max(record.regions, key=lambda region: region.time_s)


def assert_steps_are_the_programs(folder, record):
    """The count may miss the start, and the program prints only every tenth step."""
    printed = int(re.findall(r"step (\d+)", (folder / "output").read_text())[-1])
    assert 0.3 * printed < main_region(record).work <= printed + 20


def test_pytorch_alone(python, tmp_path):
    record = tuned_run(tmp_path, [python, TRAIN, "--steps", FOR_EVER])
    assert record.program.endswith(" train.py")
    assert main_region(record).path == ("train.py", "main", "train")
    assert_steps_are_the_programs(tmp_path, record)
    labels = [phase["label"] for phase in as_json("phases", tmp_path / "r")["phases"]]
    assert "train" in labels
    assert "unknown" not in labels


def test_pytorch_under_torchrun_with_loaders_and_evaluations(python, tmp_path):
    launcher = python.with_name("torchrun"), "--standalone", "--nproc-per-node", 2
    record = tuned_run(tmp_path, [*launcher, TRAIN, "--steps", FOR_EVER, "--workers", 2, "--eval-every", 50])
    assert record.program.endswith(" train.py")
    assert record.ranks == [0, 1]
    assert main_region(record).path == ("train.py", "main", "train")
    assert_steps_are_the_programs(tmp_path, record)
    assert [program["program"] for program in as_json("learned")["programs"]] == [record.program]


def test_jax(python, tmp_path):
    record = tuned_run(tmp_path, [python, FIT, "--steps", FOR_EVER, "--batch", 256])
    assert record.program.endswith(" fit.py")
    assert main_region(record).path == ("fit.py", "main")
    assert_steps_are_the_programs(tmp_path, record)


def test_julia_is_told_which_option_it_needs_and_is_tuned_with_that(julia, tmp_path_factory):
    command = julia, "--threads", "auto", HEAT, FOR_EVER
    folder = tmp_path_factory.mktemp("plain")
    with running(folder, command):
        advice = wait_for(
            lambda: re.search(r"--progress '(.*?)'", (folder / "output").read_text()), "advice", limit_s=60
        )
    folder = tmp_path_factory.mktemp("advised")
    record = tuned_run(folder, command, "--progress", advice[1])
    assert record.program == "julia heat.jl"
    assert_steps_are_the_programs(folder, record)


@pytest.mark.needs(*TOOLS)
def test_the_job_script_for_torchrun_on_two_nodes(python, slurm, tmp_path):
    shutil.copytree(EXAMPLES / "pytorch", tmp_path, dirs_exist_ok=True)
    variables = {"PATH": f"{os.environ['PATH']}:{python.parent}", "MASTER_ADDR": "localhost"}
    job = slurm.run("sbatch", "--wait", "--output=output", "job.sh", 30, cwd=tmp_path, env=variables)
    assert job.returncode == 0, (tmp_path / "output").read_text()
    (run,) = tmp_path.glob("hpctune-*")
    assert [record.ranks for record in records(run)] == [[0, 2], [1, 3]]
    assert all(record.program.endswith(" train.py") for record in records(run))
    assert as_json("report", run)["rank_count"] == 4


def test_the_same_script_is_one_case_at_any_pace(tmp_path, monkeypatch):
    """A loaded node is stood in for by a variable that makes each step longer."""
    loop = "import os\nfor step in range({}):\n    sum(range(int(os.environ['LENGTH'])))\n"
    (tmp_path / "prepare.py").write_text("import time\nwhile time.process_time() < 1.6:\n    pass\n")
    (tmp_path / "solve.py").write_text(loop.format(FOR_EVER))
    (tmp_path / "job.sh").write_text(f"{sys.executable} prepare.py\nexec {sys.executable} solve.py\n")
    for length in 400_000, 1_200_000, 700_000:
        monkeypatch.setenv("LENGTH", str(length))
        shutil.rmtree(tmp_path / "r", ignore_errors=True)
        record = tuned_run(tmp_path, ["bash", "job.sh"], script="solve.py")
        assert (record.program, record.outcome.case) == ("bash job.sh", "input 1")
    assert record.outcome.started_from == "input 1"
    (program,) = as_json("learned", "list", "job.sh")["programs"]
    assert [case["name"] for case in program["cases"]] == ["input 1"]
