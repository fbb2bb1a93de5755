"""Slurm as sites configure it: hardware threads, job containers and cgroup plugins."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.faults import kill_all, tuned_job
from tests.support.hooked import NOBODY, hooked_cluster
from tests.support.slurm import TOOLS

pytestmark = pytest.mark.needs(*TOOLS, "gcc")
SHOW_VERDICT = ("sh", "-c", "cat $HPCTUNE_RUN_DIR/slurm/job-$SLURM_JOB_ID")


def test_one_thread_on_every_core_is_granted_the_node_and_both_on_half_of_them_are_not():
    with hooked_cluster(cpus=8, threads=2, node_extra="CPUs=8 CoresPerSocket=4 ThreadsPerCore=2") as site:
        for options, is_granted in (
            ("--exclusive --hint=nomultithread", True),
            ("-n4 --threads-per-core=1", True),
            ("-c4", False),
        ):
            verdict = site.start("srun", "-wn1", *options.split(), *SHOW_VERDICT).communicate()[0]
            assert (verdict.strip() == "", "--exclusive" in verdict) == (is_granted, not is_granted), options
            site.assert_as_before()


@pytest.mark.long
def test_a_job_container_costs_neither_the_restore_nor_the_doctors_warning(programs):
    """Its /tmp and /dev/shm are its own, and vanish with it."""
    if Path(__file__).is_relative_to("/tmp") or Path(sys.prefix).is_relative_to("/tmp"):
        pytest.skip("the job would not see this checkout or its environment")
    with tempfile.TemporaryDirectory(dir="/var/lib") as base, pytest.MonkeyPatch.context() as patch:
        os.chmod(base, 0o755)
        patch.setattr(tempfile, "tempdir", base)
        (job := Path(base, "job")).write_bytes((programs / "job").read_bytes())
        job.chmod(0o755)
        containers = "".join(f"NodeName={n} AutoBasePath=true BasePath={base}/{n}\n" for n in ("n1", "n2"))
        settings = {"JobContainerType": "job_container/tmpfs", "PrologFlags": "Contain"}
        with hooked_cluster(settings=settings, files={"job_container.conf": containers}) as site:
            with site.start("srun", "-N2", "--exclusive", *tuned_job(Path(base), "killed")) as srun:
                site.wait_until_tuned()
                for node in site.nodes.values():
                    assert kill_all(node, owner=NOBODY)
                srun.communicate()
            site.assert_as_before()
            doctor = "env", "HPCTUNE_RUN_DIR=/tmp/state", "hpctune", "doctor", "--json"
            checks = json.loads(site.start("srun", "-wn1", "--exclusive", *doctor).communicate()[0])["checks"]
            assert [check["status"] for check in checks if check["area"] == "journal"] == ["problem"]


@pytest.mark.long
def test_a_job_confined_by_cgroups_is_tuned_and_restored(programs):
    if not os.access("/sys/fs/cgroup/cpuset/tasks", os.W_OK):
        pytest.skip("needs cgroups of version 1")
    settings = {
        "ProctrackType": "proctrack/cgroup",
        "TaskPlugin": "task/cgroup,task/affinity",
        "JobAcctGatherType": "jobacct_gather/cgroup",
        "PrologFlags": "Contain",
    }
    confined = "CgroupPlugin=cgroup/v1\nConstrainCores=yes\nConstrainDevices=yes"
    with hooked_cluster(settings=settings, cgroup_conf=confined) as site:
        with site.start("srun", "-wn1", "--exclusive", *tuned_job(programs, "confined")) as srun:
            assert srun.stdout.readline() == "started\n"
            assert site.nodes["n1"].uncore_cap() == 1200000
            assert srun.communicate()[0] == "result\n"
        site.assert_as_before()
