"""Real programs through `hpctune run`, with no cluster."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.jobs import EXAMPLES, MELT, as_json, compile_c, records, run, shares, wrap
from tests.support.slurm import MPI_ENVIRONMENT, wait_for

PROGRAMS = Path(__file__).with_name("programs")
pytestmark = pytest.mark.needs("gcc")


@pytest.fixture
def mpi(monkeypatch):
    for name, value in MPI_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("script", ["exec ./spin", "./spin; echo done", "exec env A=1 nice ./spin"])
def test_the_program_is_found_behind_a_launcher_script(tmp_path, script):
    compile_c(PROGRAMS / "spin.c", tmp_path)
    (tmp_path / "job.sh").write_text(script + "\n")  # with no #! line, as shells allow
    (tmp_path / "job.sh").chmod(0o755)
    assert run(*wrap("r"), "./job.sh", cwd=tmp_path).returncode == 0
    assert shares(tmp_path / "r")["hot_a"] > 0.8


@pytest.mark.parametrize("replace", [False, True])
def test_a_program_deleted_or_rebuilt_during_the_run_keeps_its_names(tmp_path, replace):
    other = shutil.move(compile_c(PROGRAMS / "spin.c", tmp_path, "-DHOT=hot_b"), tmp_path / "other")
    spin = compile_c(PROGRAMS / "spin.c", tmp_path)
    with subprocess.Popen([*wrap(tmp_path / "r"), spin], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        other.replace(spin) if replace else spin.unlink()
    found = shares(tmp_path / "r")
    assert found["hot_a"] > 0.8
    assert "hot_b" not in found


@pytest.mark.long
def test_paper_finds_each_region_its_own_setting_and_saves_energy(tmp_path):
    program = compile_c(EXAMPLES / "c/two_regions.c", tmp_path)
    flags = "--virtual-node", "--policy", "paper", "--seed", 1
    assert run(*wrap(tmp_path / "r", *flags), program, 110, 0.8).returncode == 0
    report = as_json("report", tmp_path / "r")
    by_name = {region["path"][-1]: (region["core_mhz"], region["uncore_mhz"]) for region in report["regions"]}
    assert report["simulated"]
    assert set(by_name) == {"compute_bound", "memory_bound"}
    assert by_name["compute_bound"] != by_name["memory_bound"]

    assert (
        run(*wrap(tmp_path / "untuned", "--virtual-node", "--policy", "monitor"), program, 8, 0.8).returncode
        == 0
    )
    tuned, untuned = (records(tmp_path / name)[0].virtual for name in ("r", "untuned"))
    # Per second of the program's own CPU time: this machine's speed drifts between runs.
    assert tuned.energy_j / tuned.untuned_time_s < 0.98 * untuned.energy_j / untuned.untuned_time_s

    stored = as_json("learned", "list")
    assert "memory_bound" in str(stored)


@pytest.mark.needs("mpicc")
@pytest.mark.long
def test_eight_regions_are_all_tuned_and_polling_is_not(tmp_path, mpi):
    program = compile_c(PROGRAMS / "eight.c", tmp_path, compiler="mpicc")
    assert run(*wrap(tmp_path / "r", "--virtual-node", "--policy", "paper"), program).returncode == 0
    (record,) = records(tmp_path / "r")
    assert {found.path[-1] for found in record.outcome.maps if found.cells} == {
        f"region{n}" for n in range(8)
    }
    assert "poll_for_news" not in {region.path[-1] for region in record.regions}


def test_openmp_work_belongs_to_the_function_that_opened_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert run(*wrap(tmp_path / "r"), compile_c(PROGRAMS / "threads.c", tmp_path, "-fopenmp")).returncode == 0
    (record,) = records(tmp_path / "r")
    assert {region.path for region in record.regions} == {("main", "pressure"), ("main", "velocity")}
    total_s = sum(stack.time_s for stack in record.stacks)
    for name in "pressure", "velocity":
        under_s = sum(stack.time_s for stack in record.stacks if stack.path[:2] == ("main", name))
        assert under_s / total_s == pytest.approx(0.5, abs=0.12)


@pytest.mark.long
def test_functions_that_open_openmp_regions_are_measured(tmp_path, monkeypatch):
    """Uneven visits, as on a busy machine, delay the choice of a measure of work, so the job waits for it."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    folder, program = tmp_path / "r", compile_c(PROGRAMS / "threads.c", tmp_path, "-fopenmp")

    def measured():
        regions = records(folder)[0].regions if any(folder.glob("nodes/*.json")) else []
        return {region.path[-1] for region in regions if region.windows}

    with subprocess.Popen([*wrap(folder), program], stdin=subprocess.PIPE):
        wait_for(lambda: measured() == {"pressure", "velocity"}, "windows of both regions", limit_s=120)


@pytest.mark.needs("mpirun", "lmp")
def test_under_mpirun_two_ranks_share_one_agent(tmp_path, mpi):
    launch = "mpirun", "--oversubscribe", "-n", 2, "lmp", "-in", MELT, "-var", "steps", 100, "-log", "none"
    result = run(*wrap(tmp_path), *launch)
    assert result.returncode == 0
    assert result.stderr.count("details:") == 1
    assert [record.ranks for record in records(tmp_path)] == [[0, 1]]
