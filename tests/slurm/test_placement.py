import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune.slurm.placement import Placement, locate


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


BATCH = variables("""
    SLURM_JOB_ID=42 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=7 SLURM_NNODES=3
    SLURM_TASK_PID=99 SLURMD_NODENAME=n1
""")
STEP = BATCH | variables("""
    SLURM_STEP_ID=3 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),3
    SLURMD_NODENAME=n3
""")
OPEN_MPI = variables("""
    OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=12 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4
    PMIX_NAMESPACE=prterun-n1-700@1
""")


@pytest.mark.parametrize("more", ["", "PMI_RANK=5 PMI_SIZE=7", "PALS_RANKID=5 PALS_LOCAL_RANKID=1"])
def test_a_task_of_srun(more):
    placement = locate(STEP | variables(more))
    assert placement == Placement(5, 7, 1, 3, "n3", 2, 3, "42", "42.3")
    assert placement.default_folder_name == "hpctune-42.3"


def test_a_requeued_job_gets_another_name():
    assert locate(STEP | {"SLURM_RESTART_COUNT": "2"}).run_id == "42.3-r2"


@pytest.mark.parametrize("per_node", ["4", "4(x2)"])
def test_the_least_that_slurm_may_tell(per_node):
    environ = variables(f"SLURM_JOB_ID=42 SLURM_NTASKS_PER_NODE={per_node} SLURM_LOCALID=3 SLURM_PROCID=3")
    assert locate(environ) == Placement(3, None, 3, 4, os.uname().nodename, None, None, "42", "42.0")


@pytest.mark.parametrize(
    "more", ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=0 SLURM_NTASKS=1 SLURM_PTY_PORT=4000"]
)
def test_a_batch_script_or_an_interactive_shell_is_no_rank(more):
    placement = locate(BATCH | variables(more))
    assert placement[:8] == (0, 1, 0, 1, "n1", 0, 1, "42")
    assert re.fullmatch(r"42\.\d{8}-\d{6}-\w{8}", placement.run_id)


def test_open_mpi_outranks_the_variables_that_describe_its_daemon():
    beside_mpirun, remote = locate(BATCH | OPEN_MPI), locate(STEP | OPEN_MPI)
    assert remote[:8] == (9, 12, 1, 4, "n3", None, None, "42")
    assert remote.run_id == beside_mpirun.run_id
    assert remote.run_id != locate(STEP | OPEN_MPI | {"PMIX_NAMESPACE": "prterun-n1-701@1"}).run_id


def test_ranks_started_over_ssh_share_the_name_of_those_that_know_the_job():
    over_ssh = OPEN_MPI | {"OMPI_MCA_plm": "rsh"}
    assert locate(over_ssh).run_id == locate(BATCH | over_ssh).run_id


def test_a_rank_of_pals():
    environ = variables("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PALS_NODEID=1 PALS_APID=a-b")
    assert locate(environ)[:8] == (5, None, 1, 4, os.uname().nodename, 1, None, None)
    assert locate(environ).run_id != locate(environ | {"PALS_APID": "a-c"}).run_id


NAMES = [*STEP, *OPEN_MPI, "PMI_RANK", "MPI_LOCALRANKID", "PALS_RANKID", "PALS_APID", "SLURM_RESTART_COUNT"]


@given(
    st.dictionaries(st.sampled_from(NAMES), st.text(max_size=6) | st.sampled_from(["0", "1", "../x", "²"]))
)
def test_any_environment_gives_a_short_safe_name(environ):
    placement = locate(environ)
    assert re.fullmatch(r"[0-9m][0-9a-z.-]{0,50}", placement.run_id)
    assert min(placement.rank, placement.local_rank) >= 0


def test_a_job_id_that_comes_round_again_is_another_run_in_the_same_default_folder():
    first, second = (
        locate(STEP | {"SLURM_WORKING_CLUSTER": f"test:head:{port}"}) for port in ("40001", "40002")
    )
    assert first.run_id != second.run_id
    assert first.default_folder_name == second.default_folder_name == "hpctune-42.3"


def test_equal_job_ids_of_two_clusters_differ_with_no_working_cluster():
    task = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}
    clusters = (
        {"SLURM_CLUSTER_NAME": "a"},
        {"SLURM_CLUSTER_NAME": "b"},
        {"SLURM_JOB_START_TIME": "1750000000"},
    )
    placements = [locate(task | cluster) for cluster in clusters]
    assert len({placement.run_id for placement in placements}) == 3
    assert {placement.default_folder_name for placement in placements} == {"hpctune-7.0"}
