"""On a real Slurm, a granted file never stays open beside another user's job."""

import pytest

from tests.support.hooked import hooked_cluster
from tests.support.slurm import TOOLS, wait_for

pytestmark = [pytest.mark.needs(*TOOLS), pytest.mark.long]
HOLD_COUNTER = "exec 5<$HPCTUNE_SYSFS_ROOT/class/powercap/intel-rapl:0/energy_uj && echo open && read line"


def test_a_cluster_with_gang_scheduling_grants_nothing():
    with hooked_cluster(settings={"PreemptMode": "GANG"}) as site:
        script = f"cat $HPCTUNE_RUN_DIR/slurm/job-$SLURM_JOB_ID; {HOLD_COUNTER}"
        output, errors = site.start("srun", "-N1", "--exclusive", "sh", "-c", script).communicate()
        assert "exclusive_partitions" in output and "Permission denied" in errors
        site.assert_as_before()


def test_a_suspended_job_cannot_go_on_reading_the_counter_beside_another_users_job():
    with hooked_cluster() as site:
        first = site.start("srun", "-wn1", "--exclusive", "sh", "-c", f"echo $$; {HOLD_COUNTER}")
        pid = first.stdout.readline().strip()
        assert first.stdout.readline() == "open\n"
        job_id = site.job_id()
        assert site.slurm.run("scontrol", "suspend", job_id).returncode == 0
        second = site.slurm.run("srun", "-wn1", "-n1", "sh", "-c", f"ls /proc/{pid}/fd/5 || echo closed")
        assert second.stdout == "closed\n"
        site.slurm.run("scontrol", "resume", job_id)
        wait_for(lambda: first.poll() is not None, "the first job's end")
        first.communicate()
        site.assert_as_before()
