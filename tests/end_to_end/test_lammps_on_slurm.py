import os
import re

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.support.jobs import MELT, as_json, records, run, wrap
from tests.support.slurm import MPI_ENVIRONMENT, TOOLS

pytestmark = pytest.mark.needs(*TOOLS, "lmp")

SRUN = "srun", "-N2", "--mpi=pmix"
LAMMPS = "lmp", "-in", MELT, "-var", "steps", 1200, "-log", "none"


def thermodynamics(result):
    assert result.returncode == 0, result.stderr
    rows = re.search(r"(?ms)^ *Step .*?^Loop", result.stdout)[0].splitlines()
    assert len(rows) > 10
    return rows


def usual_lag_s(folder):
    """From a switch on the second node to the nearest like it on the first."""
    rows = pq.read_table(folder / "timeline").to_pandas().sort_values("time")
    rows["setting"] = rows.core_mhz.astype(str) + "/" + rows.uncore_mhz.astype(str)
    first, second = (rows[rows.node == name] for name in ("n1", "n2"))
    pairs = pd.merge_asof(second, first.assign(other=first.time), "time", by="setting", direction="nearest")
    return (pairs.time - pairs.other).abs().median().total_seconds()


@pytest.fixture(scope="module")
def plain(slurm):
    return thermodynamics(slurm.run(*SRUN, *LAMMPS))


@pytest.mark.parametrize(
    ("form", "policy"), [("per rank", "guarded"), pytest.param("prefix", "paper", marks=pytest.mark.long)]
)
def test_lammps_on_two_nodes(slurm, plain, tmp_path, form, policy):
    hpctune = wrap("r", "--virtual-node", *(["--policy", policy] if policy != "guarded" else []))
    command = [*SRUN, *hpctune] if form == "per rank" else [*hpctune, *SRUN]
    result = slurm.run(*command, *LAMMPS, cwd=tmp_path)
    assert thermodynamics(result) == plain
    assert result.stderr.count("details: hpctune report r") == 1

    folder = tmp_path / "r"
    report = as_json("report", folder)
    region = max(report["regions"], key=lambda region: region["time_s"])
    assert report["simulated"]
    assert (region["path"][0], region["path"][-1]) == ("main", "LAMMPS_NS::Verlet::run")
    assert region["core_mhz"]
    assert region["uncore_mhz"]
    assert report["functions"][0]["name"] == "LAMMPS_NS::PairLJCut::compute"
    assert not [found for found in report["regions"] if "PairLJCut" in found["path"][-1]]
    for record in records(folder):
        assert (record.policy, record.finished, record.notices) == (policy, True, [])
        assert [found.work_unit[:19] for found in record.regions if found.windows] == ["call of LAMMPS_NS::"]
    if policy == "guarded":  # the agents found each other
        assert all(record.account.tuned_s > 0 for record in records(folder))
        assert usual_lag_s(folder) < 0.25  # half a beat
    assert "Verlet::run" in run("hpctune", "report", folder).stdout
    assert set(pq.read_table(folder / "power")["node"].to_pylist()) == {"n1", "n2"}
    phases = as_json("phases", folder)["phases"]
    assert {phase["node"] for phase in phases if "Verlet::run" in phase["label"]} == {"n1", "n2"}


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(
    "launcher", [("srun", "-N1", "-n2", "-O", "-K"), ("mpirun", "--oversubscribe", "-n", 2)]
)
def test_a_failing_rank_ends_the_job_whether_it_has_a_wrapper_or_not(slurm, tmp_path, launcher, failing):
    job = f"[ ${{OMPI_COMM_WORLD_RANK-$SLURM_PROCID}} = {failing} ] && sleep 1 && exit 3; exec sleep 999"
    command = *launcher, *wrap("r"), "sh", "-c", job
    if launcher[0] == "srun":
        assert slurm.run(*command, cwd=tmp_path).returncode in (3, 137, 143)
    else:
        assert run(*command, cwd=tmp_path, env=os.environ | MPI_ENVIRONMENT).returncode == 3
