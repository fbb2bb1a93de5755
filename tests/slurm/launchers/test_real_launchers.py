"""Launch lines through `hpctune run`, under the real srun, Open MPI and MPICH."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from hpctune.store.run_folder.reader import open_run
from tests.support.slurm import MPI_ENVIRONMENT, TOOLS

pytestmark = pytest.mark.needs("mpirun.openmpi", "mpiexec.mpich")

# Not on PATH: only a launcher would find it by its bare name.
RANK = """#!/bin/sh
grep -q hpctune-main /proc/$PPID/cmdline && how=wrapped || how=bare
echo "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}} $* $how"
"""
STEPS = {
    "per rank": "srun -n3 hpctune run -- rank a",
    "heterogeneous": "hpctune run -- env A=1 srun -N1 -n2 rank a : -N1 -n1 rank b",
    "open mpi": "hpctune run -- mpirun.openmpi --mca a b --bind-to none -H n1:2,n2 -n 2 rank a : -n 1 rank b",
    "mpich": "hpctune run -- sh -c 'mpiexec.mpich -hosts n1:2,n2 -n 2 ./rank a : -n 1 ./rank b | cat'",
    "refused": "hpctune run -- srun -n1 -N1 --multi-prog ranks.conf",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rank").write_text(RANK)
    (tmp_path / "rank").chmod(0o755)
    return tmp_path


def ranks_by_node(run_folder):
    records = list(open_run(run_folder).records())
    assert all(record.finished and record.exit_status == 0 for record in records)
    return {record.node: sorted(record.ranks) for record in records}


def said(output):
    """Each rank with its arguments. The run's records show that hpctune knew of it."""
    return sorted(re.findall(r"(?m)^(\d.*) (?:wrapped|bare)$", output))


def submit(slurm, folder, script, *options):
    (folder / "job.sh").write_text(f"#!/bin/sh\nset -e\n{script}\n")
    job = slurm.run("sbatch", "--parsable", *options, "job.sh", cwd=folder)
    assert job.returncode == 0, job.stderr
    slurm.wait_until_idle()
    return job.stdout.strip()


@pytest.mark.needs(*TOOLS)
def test_each_step_of_a_batch_script_is_a_run_of_its_own(slurm, folder):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    (folder / "ranks.conf").write_text("0 ./rank c\n")
    script = "\n".join(f"{line} >'{name}.out' 2>'{name}.err'" for name, line in STEPS.items())
    job = submit(slurm, folder, script, "--nodes=2", "--ntasks-per-node=2")
    outputs = {name: (folder / f"{name}.out").read_text() for name in STEPS}

    assert said(outputs["per rank"]) == ["0 a", "1 a", "2 a"]
    for name in ("heterogeneous", "open mpi", "mpich"):
        assert said(outputs[name]) == ["0 a", "1 a", "2 b"], name
    assert outputs["refused"] == "0 c bare\n"
    assert "srun [OPTIONS] hpctune run -- PROGRAM" in (folder / "refused.err").read_text()

    runs = sorted(folder.glob("hpctune-*"))
    names = [re.sub(r"mpi-\w{8}", "mpi", run.name.removeprefix(f"hpctune-{job}.")) for run in runs]
    assert names == ["0", "1", "mpi", "mpi"]
    assert [ranks_by_node(run) for run in runs] == [{"n1": [0, 1], "n2": [2]}] * 4


@pytest.mark.needs(*TOOLS)
def test_the_tasks_of_an_array_keep_apart_on_one_node(slurm, folder):
    submit(slurm, folder, "hpctune run -- srun ./rank", "--array=1-2", "--nodelist=n1", "--ntasks=1")
    assert [ranks_by_node(run) for run in folder.glob("hpctune-*")] == [{"n1": [0]}] * 2


@pytest.mark.needs(*TOOLS)
@pytest.mark.parametrize(("around", "job"), [("", "app"), ("salloc -Q -J outer", "outer")])
def test_a_job_and_its_step_keep_their_names(slurm, folder, around, job):
    (folder / "app").write_text(
        "#!/bin/sh\necho $SLURM_JOB_NAME $(squeue -h -o %j -j $SLURM_JOB_ID)"
        " $(squeue -h -o %j -s $SLURM_JOB_ID.$SLURM_STEP_ID)\n"
    )
    (folder / "app").chmod(0o755)
    done = slurm.run(*around.split(), "hpctune", "run", "--", "srun", "-n1", "./app", cwd=folder)
    assert done.stdout.split() == [job, job, "app"], done.stderr
    assert [ranks_by_node(run) for run in folder.glob("hpctune-*")] in ([{"n1": [0]}], [{"n2": [0]}])


@pytest.mark.parametrize("launcher", ["mpirun.openmpi --oversubscribe", "mpiexec.mpich"])
def test_launches_outside_slurm_keep_apart(folder, launcher):
    command = [
        "hpctune",
        "run",
        "--",
        *launcher.split(),
        "-n",
        "1",
        "./rank",
        "a b",
        ":",
        "-n",
        "1",
        "./rank",
        "-n",
    ]
    options = {"cwd": folder, "env": os.environ | MPI_ENVIRONMENT, "stdin": subprocess.DEVNULL, "text": True}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, **options) as first,
        subprocess.Popen(command, stdout=subprocess.PIPE, **options) as second,
    ):
        assert said(first.stdout.read()) == said(second.stdout.read()) == ["0 a b", "1 -n"]
    assert [ranks_by_node(run) for run in folder.glob("hpctune-mpi-*")] == [{os.uname().nodename: [0, 1]}] * 2


# By conda-forge's package, as `scripts/test-long` installs them.
NEWER = {
    "openmpi": "mpirun --oversubscribe --bind-to none -H n1:2,n2",
    "mpich": "mpiexec -hosts n1:2,n2",
    "impi_rt": "mpiexec -bootstrap slurm -hosts n1,n2 -ppn 2",
}


@pytest.mark.long
@pytest.mark.needs(*TOOLS)
@pytest.mark.parametrize("package", NEWER)
def test_both_forms_under_newer_launchers(slurm, folder, package):
    tools = Path(os.environ.get("HPCTUNE_TESTS_LAUNCHERS", "/nonexistent"), package, "bin")
    if not tools.exists():
        pytest.skip(f"needs conda-forge's {package} under HPCTUNE_TESTS_LAUNCHERS")
    line = f"{tools}/{NEWER[package]} -n 3"
    script = f"""
        export PATH=$PATH:{tools} I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=0
        {line} hpctune run --out per-rank -- ./rank a >per-rank.out
        hpctune run --out prefix -- {line} ./rank a >prefix.out
    """
    submit(slurm, folder, script, "--nodes=2", "--ntasks-per-node=2")
    for form in ("per-rank", "prefix"):
        assert said((folder / f"{form}.out").read_text()) == ["0 a", "1 a", "2 a"]
        assert ranks_by_node(folder / form) == {"n1": [0, 1], "n2": [2]}
